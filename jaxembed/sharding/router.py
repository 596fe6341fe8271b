"""A lookup of sharded tables: ids travel to the owners of their rows, and results travel back.

Sending the ids and assembling the output are `shard_map`s that JAX differentiates. Between them, each owner
does an ordinary read. So a gradient is logged on the device that owns its rows, and the update does not have
to route it again.

A sharding group is read by one of two methods. With `pooling`, owners send back a sum for each bag. With
`fetching`, they send each distinct row once, and the sender pools. A pooled lookup of a split batch uses
whichever sends less data.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import UNREAD, LookupPlan
from jaxembed.data import validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.specs import TableSpec
from jaxembed.ops.varying import vary_like
from jaxembed.sharding import exchange, fetching, pooling
from jaxembed.sharding.batches import Counted
from jaxembed.sharding.distribution import Distribution
from jaxembed.sharding.exchange import Context
from jaxembed.sharding.mesh import add_axis, constrain, drop_axis, on_devices
from jaxembed.sharding.placement import MeshPlacement
from jaxembed.tables.layout import Layout
from jaxembed.tables.request import Options, Request, flat_weights
from jaxembed.tables.routing import Router, Shards
from jaxembed.tables.screening import Fault


@dataclasses.dataclass(frozen=True)
class MeshRouter(Router):
    distribution: Distribution

    def shards(self, table: TableSpec) -> Shards:
        return self.distribution.shards(table)

    def by_row(self) -> MeshPlacement:
        return MeshPlacement("row", mesh=self.distribution.mesh)

    def check_planned_for(self, layout: Layout) -> None:
        self.distribution.check_planned_for(layout.tables, layout.features)

    def make_request(
        self, make: Callable[..., Request], layout: Layout, options: Options, ids: Any, *arrays: Any
    ) -> Request:
        if not (isinstance(ids, Jagged | KeyedJagged) and (ids.values.ndim, ids.offsets.ndim) == (2, 2)):
            return make(layout, options, ids, *arrays)
        mesh, (weights, batch_sizes, _) = self.distribution.mesh, arrays
        if (len(ids.values), len(ids.offsets)) != (mesh.size,) * 2:
            raise ValueError(
                f"`ids` has values of shape {ids.values.shape}, but the tables lie on {mesh.size} devices. "
                "Pass one batch, as it was packed or as their plan's `split` gives it."
            )
        is_unnamed = isinstance(ids, Jagged) and ids.key is None
        if batch_sizes is not None or (is_unnamed and len(options.features or layout.features) > 1):
            raise TypeError(
                "`ids` was split as if each bag were a sample, which suits a Jagged of one feature only. "
                "Split a KeyedJagged, with any `batch_sizes` in it."
            )
        flat = None if weights is None else flat_weights(weights, ids)
        # Jagged weights are passed with their offsets, so that each device can compare them with the ids'.
        arguments, each = (
            (ids, weights if isinstance(weights, Jagged | KeyedJagged) else flat),
            jax.P(mesh.axis_names),
        )
        static: dict[str, Any] = {"make": make, "layout": layout, "options": options}
        request = on_devices(mesh, _own_request, arguments, each, each, differentiable=True, **static)
        # ExchangeSizes count ids by owner, so they are invalid for another plan, or after an id map.
        loads = ids.loads if isinstance(ids, Counted) and not layout.id_map.tables else None
        if loads and not (
            loads.distribution == self.distribution and {*request.inputs} <= {None, *loads.features}
        ):
            loads = None
        return dataclasses.replace(request, placement=MeshPlacement("batch", mesh=mesh), loads=loads)

    def report(
        self, request: Request, count: Callable[..., Any], check: Callable[..., Any], **static: Any
    ) -> Any:
        mesh = self.distribution.mesh
        axes = mesh.axis_names if request.is_split else ()
        spec = jax.P(axes) if axes else jax.P()
        counts = on_devices(mesh, _total, (request,), spec, jax.P(), count=count, axes=axes)
        if not validation.is_traced(counts):
            return check(request, counts, **static)
        return on_devices(mesh, check, (request, counts), (spec, jax.P()), spec, **static)

    def read(
        self,
        layout: Layout,
        request: Request,
        read: Callable[..., jax.Array],
        dtype: Any,
        implementation: Any,
    ) -> jax.Array:
        if request.is_empty:
            return jnp.full(request.full_output_shape, jnp.where(request.is_faulty, jnp.nan, 0), dtype)
        requests, finish = self._send(layout, request, dtype, implementation)
        return finish([read(x, jnp.dtype(jnp.float32)) for x in requests])

    def route_gradient(
        self, layout: Layout, request: Request, cotangent: jax.Array, implementation: Any
    ) -> list[tuple[jax.Array, Request]]:
        if request.is_empty:
            return []
        mesh, (requests, finish) = (
            self.distribution.mesh,
            self._send(layout, request, jnp.float32, implementation),
        )
        each = jax.P(mesh.axis_names)
        blanks = [constrain(jnp.zeros(x.full_output_shape, jnp.float32), mesh, each) for x in requests]
        cotangent = constrain(cotangent.astype(jnp.float32), mesh, _output_spec(mesh, request))
        return list(zip(jax.vjp(finish, blanks)[1](cotangent)[0], requests, strict=True))

    def _send(
        self, layout: Layout, request: Request, dtype: Any, implementation: str | None
    ) -> tuple[list[Request], Callable[[list[jax.Array]], jax.Array]]:
        """Sends the ids. Returns the owners' requests, and a function from their results to the output."""
        mesh, request = self.distribution.mesh, dataclasses.replace(request, keys=None)
        each, spec = jax.P(mesh.axis_names), _output_spec(mesh, request)
        context = Context(layout, self.distribution, request.is_split, request.loads, implementation)
        static: dict[str, Any] = {"differentiable": True, "context": context, "ways": _ways(context, request)}
        sent = on_devices(mesh, _send, (request,), each if request.is_split else jax.P(), each, **static)
        requests, overflow, kept = sent
        if overflow is not None and not validation.is_traced(overflow) and overflow.any():
            raise ValueError(
                "`ids` has more ids for one device than the tables' plan has room for. Give plan_sharding a "
                "larger `headroom`, or none, and do not change ids after `split`."
            )
        static |= {"dtype": jnp.dtype(dtype), "shape": request.output_shape, "is_replicated": spec != each}

        def finish(results: list[jax.Array]) -> jax.Array:
            left = iter(results)
            by_way = [[next(left) for _ in own] for own in requests]
            return on_devices(mesh, _finish, (by_way, overflow, kept), each, spec, **static)

        return [x for own in requests for x in own], finish


class _LookupPart(NamedTuple):
    """The part of a lookup that `pooling` or `fetching` serves."""

    method: ModuleType
    plan: LookupPlan  # the features that the other method serves are marked `UNREAD`
    columns: tuple[int, ...]  # where each of this part's columns goes in the lookup's output


def _ways(context: Context, request: Request) -> tuple[_LookupPart, ...]:
    plan = request.plan
    if not request.joins_samples:
        return (_LookupPart(fetching, plan, ()),)
    fetched: set[int] = set()
    for route in pooling.routes(context.layout, plan, request.inputs) if context.is_split else ():
        stacks = set(context.layout.sharding_groups[route.placement]) & set(plan.stacks_read)
        rows = sum(fetching.room(context, request, at) * context.layout.local_shapes[at][1] for at in stacks)
        if (
            route.placement.kind != "replicated"
            and context.devices > 1
            and rows < request.samples * route.plan.width
        ):
            fetched |= stacks
    parts = (pooling, frozenset(plan.stacks_read) - fetched), (fetching, frozenset(fetched))
    return tuple(_LookupPart(method, *_restricted(plan, stacks)) for method, stacks in parts if stacks)


@functools.lru_cache(maxsize=256)
def _restricted(plan: LookupPlan, stacks: frozenset[int]) -> tuple[LookupPlan, tuple[int, ...]]:
    """Returns the pooled plan that reads only `stacks`, and the columns of the full output that it fills."""
    features, columns = [UNREAD] * len(plan.features), list[int]()
    for at, feature in sorted(enumerate(plan.features), key=lambda pair: pair[1].column):
        if feature.stack in stacks:
            features[at] = feature._replace(column=len(columns))
            columns += range(feature.column, feature.column + plan.shapes[feature.stack][1])
    return dataclasses.replace(plan, features=tuple(features), width=len(columns)), tuple(columns)


def _output_spec(mesh: jax.sharding.Mesh, request: Request) -> jax.P:
    """Returns the output's partition spec: sharded by sample if possible, and otherwise replicated."""
    is_even = request.is_split or (request.joins_samples and request.samples % mesh.size == 0)
    return jax.P(mesh.axis_names) if is_even else jax.P()


def _own_request(
    ids: Any, weights: Any, make: Callable[..., Request], layout: Layout, options: Options
) -> Request:
    return add_axis(make(layout, options, *drop_axis((ids, weights)), None, None))


def _total(request: Request, count: Callable[..., Any], axes: tuple[Any, ...]) -> jax.Array:
    return lax.psum(count(drop_axis(request)), axes) if axes else count(request)


def _send(request: Request, context: Context, ways: tuple[_LookupPart, ...]) -> Any:
    device = lax.axis_index(context.axes)
    request = (
        drop_axis(request) if context.is_split else jax.tree.map(lambda x: vary_like(x, device), request)
    )
    sent = [way.method.send(context, dataclasses.replace(request, plan=way.plan)) for way in ways]
    overflow = exchange.any_device([flag for x in sent for flag in x.overflows], context.axes)
    assert request.faults is not None
    # Each device keeps only its own faults. The update is skipped if any device has one.
    faults = request.faults if overflow is None else Fault.EXCHANGE_OVERFLOW.where(overflow) | request.faults
    requests = [[dataclasses.replace(x, faults=faults, is_routed=True) for x in own.requests] for own in sent]
    return add_axis((requests, overflow, [x.kept for x in sent]))


def _finish(
    results: list[list[jax.Array]],
    overflow: jax.Array | None,
    kept: list[Request],
    context: Context,
    ways: tuple[_LookupPart, ...],
    dtype: Any,
    shape: tuple[int, int],
    is_replicated: bool,
) -> jax.Array:
    output, *others = (
        x.method.finish(context, *y) for x, *y in zip(ways, *drop_axis((kept, results)), strict=True)
    )
    if others:
        order = np.argsort(np.concatenate([way.columns for way in ways]))
        output = exchange.take_columns(jnp.concatenate([output, *others], 1), order)
    output = output if overflow is None else jnp.where(overflow[0], jnp.nan, output)
    if not is_replicated:
        return output.astype(dtype) if kept[0].joins_samples else output.astype(dtype)[None]
    if kept[0].variable_batch is not None:  # each device has pooled a part of the ids
        return lax.psum(output, context.axes).astype(dtype)
    return lax.all_gather(output.astype(dtype), context.axes, tiled=True, to="invarying")[: shape[0]]
