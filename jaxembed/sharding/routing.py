"""A lookup of sharded tables: ids travel to their rows, each device reads its own, and results travel home.

The first and the last stage are `shard_map`s that JAX differentiates. Between them is an ordinary read of
each bank, so a gradient is logged where its rows lie, and the update needs no exchange of its own.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.descriptors import LookupPlan
from jaxembed.data import validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.ops.varying import vary_like
from jaxembed.sharding import pooled as pooling
from jaxembed.sharding import sequence
from jaxembed.sharding.layout import ShardedLayout
from jaxembed.sharding.placement import add_axis, constrain, drop_axis, on_devices
from jaxembed.tables.cached import stamp_of_stacks
from jaxembed.tables.gradient_log import LoggedStack
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.matching import Ids, Inputs
from jaxembed.tables.request import Request, check_tables, flat_weights, request_for
from jaxembed.tables.screening import Checks, Fault


def is_sharded(tables: Any) -> bool:
    return isinstance(getattr(tables, "layout", None), ShardedLayout)


def home_request(
    tables: Any, ids: Ids, weights: Any, features: Iterable[str] | None, pooled: bool, checks: Checks
) -> Request:
    """The request as its sender has it. For a split batch, its arrays have a first axis of devices."""
    check_tables(tables)
    layout = tables.layout
    is_split = isinstance(ids, Jagged | KeyedJagged) and (ids.values.ndim, ids.offsets.ndim) == (2, 2)
    if not (is_split and is_sharded(tables)):
        stamp = stamp_of_stacks(
            layout, [x.unwrap() if isinstance(x, LoggedStack) else x for x in tables.stacks]
        )
        return request_for(layout, ids, weights, features, pooled, checks, stamp)
    mesh = layout.plan.mesh
    if (len(ids.values), len(ids.offsets)) != (mesh.size,) * 2:
        raise ValueError(
            f"`ids` has values of shape {ids.values.shape}, but the tables lie on {mesh.size} devices. "
            "Pass one batch, as it was packed or as their plan's `split` gives it."
        )
    names = features if features is None or isinstance(features, str) else tuple(features)
    if isinstance(ids, Jagged) and ids.key is None and len(names or layout.features) > 1:
        raise TypeError(
            "`ids` is a Jagged that was split as if each bag were a sample, which suits one feature only. "
            "Split a KeyedJagged."
        )
    flat = None if weights is None else flat_weights(weights, ids)
    # Packed weights bring their offsets along, for each device to compare with those of its ids.
    arguments = ids, weights if isinstance(weights, Jagged | KeyedJagged) else flat
    each = jax.P(mesh.axis_names)
    options: dict[str, Any] = {"layout": layout, "features": names, "pooled": pooled, "checks": checks}
    return on_devices(mesh, _own_request, arguments, each, each, differentiable=True, **options)


def _own_request(ids: Ids, weights: Any, layout: ShardedLayout, **options: Any) -> Request:
    return add_axis(request_for(layout, *drop_axis((ids, weights)), **options))


def output_shape(home: Request) -> tuple[int, ...]:
    """Pooled outputs are joined. The rows for split ids keep the axis of devices, as the ids do."""
    (rows, width), leading = home.output_shape, home.ids.shape[:-1]
    return (leading[0] * rows, width) if leading and home.plan.pooled else (*leading, rows, width)


def round_trip(
    layout: ShardedLayout,
    home: Request,
    read: Callable[[Request], jax.Array],
    dtype: Any,
    implementation: str | None,
) -> jax.Array:
    """The lookup's output, where `read` answers the request of each device in float32."""
    if home.is_empty:
        return jnp.full(output_shape(home), jnp.where(home.is_faulty, jnp.nan, 0), dtype)
    requests, finish = _prepare(layout, home, dtype, implementation)
    return finish([read(request) for request in requests])


def parts_of(layout: Any, home: Request, cotangent: jax.Array) -> list[LookupGradient]:
    """What the backward pass of `round_trip` would log."""
    if home.is_empty:
        return []
    mesh, (requests, finish) = layout.plan.mesh, _prepare(layout, home, jnp.float32, None)
    blanks = [
        constrain(jnp.zeros((mesh.size, *x.output_shape), jnp.float32), mesh, jax.P(mesh.axis_names))
        for x in requests
    ]
    (cotangents,) = jax.vjp(finish, blanks)[1](
        constrain(cotangent.astype(jnp.float32), mesh, _spec(layout, home))
    )
    return list(map(LookupGradient, cotangents, requests))


def _spec(layout: ShardedLayout, home: Request) -> jax.P:
    """Of the output. Its samples are split over the devices if they can be."""
    mesh = layout.plan.mesh
    is_even = home.ids.ndim > 1 or (home.plan.pooled and home.output_shape[0] % mesh.size == 0)
    return jax.P(mesh.axis_names) if is_even else jax.P()


def _prepare(
    layout: ShardedLayout, home: Request, dtype: Any, implementation: str | None
) -> tuple[list[Request], Callable[[list[jax.Array]], jax.Array]]:
    mesh, is_split, spec = layout.plan.mesh, home.ids.ndim > 1, _spec(layout, home)
    each = jax.P(mesh.axis_names)
    options: dict[str, Any] = {"differentiable": True, "layout": layout, "is_split": is_split}
    name = "xla" if implementation == "pallas" else implementation  # Pallas has no kernels that move ids
    sent = on_devices(
        mesh, _send, (home,), each if is_split else jax.P(), each, implementation=name, **options
    )
    requests, overflow, kept = sent
    if overflow is not None and not validation.is_traced(overflow) and overflow.any():
        raise ValueError(
            "`ids` has more ids for one device than the tables' plan has room for. Give plan_sharding a "
            "larger `headroom`, or none."
        )

    def finish(results: list[jax.Array]) -> jax.Array:
        about: dict[str, Any] = {"plan": home.plan, "inputs": home.inputs, "dtype": jnp.dtype(dtype)}
        about["whole"] = None if spec == each else home.output_shape[0]
        return on_devices(mesh, _finish, (results, overflow, kept), each, spec, **about, **options)

    return requests, finish


def _send(home: Request, layout: ShardedLayout, is_split: bool, implementation: str | None) -> Any:
    device = lax.axis_index(layout.plan.mesh.axis_names)
    home = drop_axis(home) if is_split else jax.tree.map(lambda x: vary_like(x, device), home)
    stage = pooling if home.plan.pooled else sequence
    requests, overflow, kept = stage.send(layout, home, is_split, implementation)
    assert home.faults is not None
    # Each device keeps just its own faults. The gradient is skipped if any device has one.
    faults = home.faults if overflow is None else Fault.NO_ROOM.where(overflow) | home.faults
    return add_axis(([dataclasses.replace(x, faults=faults) for x in requests], overflow, kept))


def _finish(
    results: list[jax.Array],
    overflow: jax.Array | None,
    kept: Any,
    layout: ShardedLayout,
    plan: LookupPlan,
    inputs: Inputs,
    is_split: bool,
    dtype: Any,
    whole: int | None,
) -> jax.Array:
    stage = pooling if plan.pooled else sequence
    output = stage.finish(layout, plan, inputs, *drop_axis((results, kept)), is_split)
    output = (output if overflow is None else jnp.where(overflow[0], jnp.nan, output)).astype(dtype)
    if whole is not None:
        return lax.all_gather(output, layout.plan.mesh.axis_names, tiled=True, to="invarying")[:whole]
    return output if plan.pooled else output[None]
