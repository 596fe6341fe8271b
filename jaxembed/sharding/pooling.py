"""The per-device steps of a lookup in which the owners of the rows do the pooling.

All devices run the same code, which pools a fixed list of *local features* over the whole batch. On different
devices, a local feature may stand for different features of the user's. The sender divides the returned sums
by the bags' divisors.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import Divisor, FeatureLayout, LookupPlan
from jaxembed.backends.partitions import bucket_buffer
from jaxembed.ops.jagged.gather import Selection
from jaxembed.ops.jagged.layout import take
from jaxembed.ops.sparse.bucketize import partition
from jaxembed.sharding import exchange
from jaxembed.sharding.exchange import Context, Sent
from jaxembed.tables.layout import Layout
from jaxembed.tables.matching import Inputs
from jaxembed.tables.placement import Placement
from jaxembed.tables.request import Request, check_addressable


class Route(NamedTuple):
    """How the features that read one sharding group are pooled."""

    placement: Placement
    plan: LookupPlan  # the lookup that each owner runs on its shards
    # [devices, local features]: the index of the input that each local feature reads, or the number of inputs
    # if it reads none. The first axis has size 1 if all devices read the same inputs.
    inputs: np.ndarray


class _Bags(NamedTuple):
    """Bags grouped by device and local feature. Each such pair has one contiguous run of `buffers`."""

    buffers: tuple[jax.Array, jax.Array | None]  # the ids and their weights
    starts: jax.Array  # [devices, local features]
    lengths: jax.Array  # [devices, local features, samples]

    def of_device(self, device: jax.Array) -> "_Bags":
        if len(self.starts) == 1:
            return self
        return _Bags(self.buffers, self.starts[device][None], self.lengths[device][None])


@functools.lru_cache(maxsize=256)
def routes(layout: Layout, plan: LookupPlan, inputs: Inputs) -> list[Route]:
    found, in_output_order = [], sorted(range(len(inputs)), key=lambda at: plan.features[at].column)
    for placement, stacks in layout.sharding_groups.items():
        shapes = tuple(layout.local_shapes[stack] for stack in stacks)
        # A device's nth feature on a stack shares a local feature with the nth of every other device.
        filled: dict[tuple[int, int], np.ndarray] = {}
        taken = np.zeros((placement.row_shards if placement.kind == "table" else 1, len(layout.shapes)), int)
        for at in in_output_order:
            if (feature := inputs[at]) is not None and (stack := plan.features[at].stack) in stacks:
                owner = layout.router.shards(layout.whole[feature.table]).first_device
                which = stacks.index(stack), int(taken[owner, stack])
                filled.setdefault(which, np.full(len(taken), len(inputs)))[owner] = at
                taken[owner, stack] += 1
        if filled:
            columns = np.cumsum([0, *(shapes[stack][1] for stack, _ in filled)]).tolist()
            local = tuple(
                FeatureLayout(stack, 0, shapes[stack][0], column, Divisor.ONE)
                for (stack, _), column in zip(filled, columns, strict=False)
            )
            found.append(
                Route(
                    placement, LookupPlan(local, shapes, columns[-1], True), np.stack([*filled.values()], 1)
                )
            )
    return found


def send(context: Context, request: Request) -> Sent:
    """Sends the bags to their owners, and makes a request for each sharding group.

    The sender keeps only the divisors of its own samples.
    """
    axes, is_split = context.axes, context.is_split
    # Pallas has no kernels for partitioning or copying ids.
    kernels = "xla" if context.implementation == "pallas" else context.implementation
    where, offsets = (
        exchange.addresses(context.layout, request),
        jnp.clip(request.offsets, 0, len(request.ids)),
    )
    lengths = jnp.maximum(jnp.diff(offsets), 0).reshape(len(request.inputs), -1)
    starts = offsets[: -1 : lengths.shape[1]]
    if not is_split:
        lengths = exchange.pad_for_devices(lengths, 1, context.devices)

    requests, overflows = [], []
    for route in routes(context.layout, request.plan, request.inputs):
        kind = str(route.placement.kind)
        if kind == "row" and context.devices > 1:
            bags = _bucketize_by_owner(context, route, request, where, kernels)
        else:
            blank = jnp.pad(starts, (0, 1)), jnp.pad(lengths, ((0, 1), (0, 0)))
            bags = _Bags((where.row, request.weights), *(_pick(x, route.inputs) for x in blank))
        if not is_split:  # every device has all ids, and picks its own
            bags = bags.of_device(lax.axis_index(axes))
            bags = _own_samples(bags, axes) if kind == "replicated" else bags
        room = int(
            min(context.distribution.room(kind, bags.lengths.shape[2], context.loads), len(request.ids))
        )
        if room < len(request.ids):
            overflows.append(bags.lengths.sum((1, 2)).max() > room)
            bags = bags._replace(lengths=jnp.where(overflows[-1], 0, bags.lengths))
        if is_split and kind != "replicated":
            bags = _exchange_bags(bags, axes, room, kernels)
        requests.append(_as_request(route, bags, room * len(bags.starts), kernels))

    divisors = jnp.ones(request.bags, jnp.float32) if request.divisors is None else request.divisors
    divisors, nothing = divisors.reshape(len(request.inputs), -1).T, request.offsets[:0]
    if not is_split:
        divisors = exchange.own_part(exchange.pad_for_devices(divisors, 0, context.devices, 1), 0, axes)
    kept = dataclasses.replace(request, ids=nothing, offsets=nothing, weights=None, divisors=divisors)
    return Sent(requests, overflows, kept)


def _pick(x: jax.Array, inputs: np.ndarray) -> jax.Array:
    in_order = inputs.size == len(x) - 1 and (np.diff(inputs.ravel()) == 1).all() and inputs[0, 0] == 0
    return x[:-1].reshape(*inputs.shape, *x.shape[1:]) if in_order else x[inputs]


def _bucketize_by_owner(
    context: Context, route: Route, request: Request, where: exchange.Addresses, implementation: str | None
) -> _Bags:
    """Buckets each bag's ids by row-wise owner. Ids of other sharding groups go to an unread last bucket."""
    here = jnp.isin(where.stack, np.array(context.layout.sharding_groups[route.placement]))
    if context.is_split:
        count, buckets = context.devices, jnp.where(here, where.device, context.devices)
    else:
        count, buckets = 1, ~here | (where.device != lax.axis_index(context.axes))
    buffer, is_weighted = bucket_buffer(len(buckets), count), request.weights is not None
    lengths, ids, order, _ = partition(
        where.row,
        jnp.pad(buckets.astype(buffer.dtype), (0, buffer.size - len(buckets))),
        lax.cummax(jnp.clip(request.offsets, 0, len(buckets))),
        count=count,
        with_order=is_weighted,
        with_places=False,
        implementation=implementation,
    )
    lengths = lengths.reshape(count, len(request.inputs), -1)
    totals = lengths.sum(2)
    starts = jnp.cumsum(totals).reshape(totals.shape) - totals
    lengths = lengths if context.is_split else exchange.pad_for_devices(lengths, 2, context.devices)
    weights = None if request.weights is None else take(request.weights, order)
    return _Bags((ids, weights), starts[:, route.inputs[0]], lengths[:, route.inputs[0]])


def _own_samples(bags: _Bags, axes: tuple[Any, ...]) -> _Bags:
    before = jnp.cumsum(bags.lengths, 2) - bags.lengths
    starts = bags.starts + exchange.own_part(before, 2, axes)[..., 0]
    return _Bags(bags.buffers, starts, exchange.own_part(bags.lengths, 2, axes))


def _exchange_bags(bags: _Bags, axes: tuple[Any, ...], room: int, implementation: str | None) -> _Bags:
    """Exchanges bags with an all-to-all, or an all-gather if every device needs the same ones.

    Returns the bags that this device receives.
    """
    totals, count = bags.lengths.sum(2), len(bags.starts)
    # An extra run, which is never read, pads each device's part to `room` ids.
    edges = _edges(totals, room)
    offsets = jnp.append(edges.ravel(), jnp.int32(count * room))
    runs = Selection(jnp.pad(bags.starts, ((0, 0), (0, 1))).ravel(), offsets, count * room)
    packed = jax.tree.map(lambda x: runs.copy(x, implementation), bags.buffers), bags.lengths
    if count == 1:
        buffers, lengths = lax.all_gather(packed, axes, tiled=True)
    else:
        buffers, lengths = lax.all_to_all(packed, axes, 0, 0, tiled=True)
    return _Bags(buffers, _edges(lengths.sum(2), room)[:, :-1], lengths)


def _edges(totals: jax.Array, room: int) -> jax.Array:
    """Returns the offsets of each device's runs, in a buffer that has `room` positions for each device."""
    within = jnp.minimum(jnp.cumulative_sum(totals, axis=1, dtype=jnp.int32, include_initial=True), room)
    return within + room * jnp.arange(len(totals), dtype=jnp.int32)[:, None]


def _as_request(route: Route, bags: _Bags, capacity: int, implementation: str | None) -> Request:
    """Builds the owner's request, with the bags ordered by local feature, then device, then sample."""
    devices, features, samples = bags.lengths.shape
    check_addressable(devices * samples * route.plan.width, route.plan.unit)
    offsets = jnp.cumulative_sum(bags.lengths.swapaxes(0, 1).ravel(), dtype=jnp.int32, include_initial=True)
    runs = Selection(bags.starts.T.ravel(), offsets[::samples], capacity)
    ids, weights = jax.tree.map(lambda x: runs.copy(x, implementation), bags.buffers)
    return Request(ids, offsets, weights, route.plan, (None,) * features, placement=route.placement)


def finish(context: Context, request: Request, results: list[jax.Array]) -> jax.Array:
    """Sends the pooled sums back to their senders, and returns the output for this device's samples."""
    plan, divisors = request.plan, request.divisors
    arrived, sources, inputs, before = [], np.empty(plan.width, int), np.empty(plan.width, int), 0
    for route, sums in zip(routes(context.layout, plan, request.inputs), results, strict=True):
        if (kind := route.placement.kind) == "row":
            sums = exchange.reduce_scatter(context, sums)
        elif kind != "replicated":
            sums = exchange.all_to_all(context, sums, 1)
        for (device, which), at in np.ndenumerate(route.inputs):
            if at < len(plan.features):
                local, owners = route.plan.features[which], device + np.arange(route.placement.column_shards)
                columns = local.column + np.arange(route.plan.shapes[local.stack][1])
                columns = before + (owners[:, None] * route.plan.width + columns).ravel()
                there = slice(plan.features[at].column, plan.features[at].column + len(columns))
                sources[there], inputs[there] = columns, at
        arrived.append(sums)
        before += sums.shape[1]
    output = exchange.take_columns(jnp.concatenate(arrived, 1), sources)
    assert divisors is not None
    # If no feature divides, each divisor is 1 or NaN. Adding spreads the NaN at no cost in the backward pass.
    return output / divisors[:, inputs] if plan.divides else output + (divisors - 1)[:, inputs]
