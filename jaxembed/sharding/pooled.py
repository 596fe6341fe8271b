"""One device's part in a pooled lookup of sharded tables.

All devices run one program, which pools a fixed list of *slots* over the whole batch. Which feature fills a
slot may differ by device. Bags are summed where their rows lie, and divided where their sample does.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import Divisor, FeatureLayout, LookupPlan
from jaxembed.ops.jagged.gather import Selection
from jaxembed.ops.jagged.layout import take
from jaxembed.sharding import exchange
from jaxembed.sharding.layout import ShardedLayout
from jaxembed.sharding.placement import Spread
from jaxembed.tables.matching import Inputs
from jaxembed.tables.request import Request, check_addressable


class _Route(NamedTuple):
    """How the features that read one bank are pooled."""

    spread: Spread
    plan: LookupPlan  # of one device
    inputs: np.ndarray  # [devices, or 1 if alike, slots]: the input in each slot; one past the last for none


class _Bags(NamedTuple):
    """For each of some devices and each slot, a run of ids and the lengths of its bags."""

    buffers: tuple[jax.Array, jax.Array | None]  # of ids and weights
    starts: jax.Array  # [devices, slots]
    lengths: jax.Array  # [devices, slots, samples]

    def of_device(self, device: jax.Array) -> "_Bags":
        if len(self.starts) == 1:
            return self
        return _Bags(self.buffers, self.starts[device][None], self.lengths[device][None])


@functools.lru_cache(maxsize=256)
def _routes(layout: ShardedLayout, plan: LookupPlan, inputs: Inputs) -> list[_Route]:
    routes, in_output_order = [], sorted(range(len(inputs)), key=lambda at: plan.features[at].column)
    for spread, stacks in layout.banks.items():
        assert spread is not None
        shapes = tuple(layout.local_shapes[stack] for stack in stacks)
        # A device's nth feature on a stack shares a slot with the nth of every other device.
        slots: dict[tuple[int, int], np.ndarray] = {}
        taken = np.zeros((spread.devices if spread.kind == "table" else 1, len(layout.shapes)), int)
        for at in in_output_order:
            if (feature := inputs[at]) is not None and (stack := plan.features[at].stack) in stacks:
                owner = layout.plan._homes[feature.table][1]
                slot = stacks.index(stack), int(taken[owner, stack])
                slots.setdefault(slot, np.full(len(taken), len(inputs)))[owner] = at
                taken[owner, stack] += 1
        if slots:
            columns = np.cumsum([0, *(shapes[stack][1] for stack, _ in slots)]).tolist()
            local = tuple(
                FeatureLayout(stack, 0, shapes[stack][0], column, Divisor.ONE)
                for (stack, _), column in zip(slots, columns, strict=False)
            )
            routes.append(
                _Route(spread, LookupPlan(local, shapes, columns[-1], True), np.stack([*slots.values()], 1))
            )
    return routes


def send(
    layout: ShardedLayout, home: Request, is_split: bool, implementation: str | None
) -> tuple[list[Request], jax.Array | None, Any]:
    """This device's request for each bank, whether any device lacked room, and what `finish` needs."""
    axes, devices = layout.plan.mesh.axis_names, layout.plan.mesh.size
    routes, where = _routes(layout, home.plan, home.inputs), exchange.addresses(layout, home)
    offsets = jnp.clip(home.offsets, 0, len(home.ids))
    lengths = jnp.maximum(jnp.diff(offsets), 0).reshape(len(home.inputs), -1)
    starts = offsets[: -1 : lengths.shape[1]]
    if not is_split:
        lengths = exchange.pad_for_devices(lengths, 1, devices)

    outgoing, rooms, overflows = [], [], []
    for route in routes:
        if route.spread.kind == "row" and devices > 1:
            bags = _cut_by_row(layout, route, home, where, is_split, implementation)
        else:
            blank = jnp.pad(starts, (0, 1)), jnp.pad(lengths, ((0, 1), (0, 0)))
            bags = _Bags((where.row, home.weights), *(_pick(x, route.inputs) for x in blank))
        if not is_split:  # every device has all ids, and picks its own
            bags = bags.of_device(lax.axis_index(axes))
            bags = _own_samples(bags, axes) if route.spread.kind == "replicated" else bags
        room = layout.plan._room(route.spread.kind, bags.lengths.shape[2])
        if room < len(home.ids):
            overflows.append(bags.lengths.sum((1, 2)).max() > room)
        outgoing.append(bags)
        rooms.append(int(min(room, len(home.ids))))

    overflow, requests = exchange.any_device(overflows, axes), []
    for route, bags, room in zip(routes, outgoing, rooms, strict=True):
        if overflow is not None:
            bags = bags._replace(lengths=jnp.where(overflow, 0, bags.lengths))
        if is_split and route.spread.kind != "replicated":
            bags = _deliver(bags, route.spread, room, implementation)
        requests.append(_as_request(route, bags, room * len(bags.starts), implementation))
    return requests, overflow, _own_divisors(home, is_split, axes)


def _pick(x: jax.Array, inputs: np.ndarray) -> jax.Array:
    in_order = inputs.size == len(x) - 1 and (np.diff(inputs.ravel()) == 1).all() and inputs[0, 0] == 0
    return x[:-1].reshape(*inputs.shape, *x.shape[1:]) if in_order else x[inputs]


def _cut_by_row(
    layout: ShardedLayout,
    route: _Route,
    home: Request,
    where: exchange.Addresses,
    is_split: bool,
    implementation: str | None,
) -> _Bags:
    spread, here = route.spread, jnp.isin(where.stack, np.array(layout.banks[route.spread]))
    if is_split:
        count, buckets = spread.devices, jnp.where(here, where.device, spread.devices)
    else:
        count, buckets = 1, ~here | (where.device != lax.axis_index(spread.axes))
    lengths, ids, order, _ = exchange.sort_by_device(
        where.row, buckets, count, home.offsets, implementation, with_order=home.weights is not None
    )
    lengths = lengths.reshape(count, len(home.inputs), -1)
    totals = lengths.sum(2)
    starts = jnp.cumsum(totals).reshape(totals.shape) - totals
    lengths = lengths if is_split else exchange.pad_for_devices(lengths, 2, spread.devices)
    weights = None if home.weights is None else take(home.weights, order)
    return _Bags((ids, weights), starts[:, route.inputs[0]], lengths[:, route.inputs[0]])


def _own_samples(bags: _Bags, axes: tuple[Any, ...]) -> _Bags:
    before = jnp.cumsum(bags.lengths, 2) - bags.lengths
    starts = bags.starts + exchange.own_share(before, 2, axes)[..., 0]
    return _Bags(bags.buffers, starts, exchange.own_share(bags.lengths, 2, axes))


def _deliver(bags: _Bags, spread: Spread, room: int, implementation: str | None) -> _Bags:
    """From the bags for each device, to those from each. One set alone goes to all."""
    totals, count = bags.lengths.sum(2), len(bags.starts)
    # Each device's share is filled up to `room` by a last run, which nobody reads.
    edges = _edges(totals, room)
    offsets = jnp.append(edges.ravel(), jnp.int32(count * room))
    runs = Selection(jnp.pad(bags.starts, ((0, 0), (0, 1))).ravel(), offsets, count * room)
    packed = jax.tree.map(lambda x: runs.copy(x, implementation), bags.buffers), bags.lengths
    if count == 1:
        buffers, lengths = lax.all_gather(packed, spread.axes, tiled=True)
    else:
        buffers, lengths = lax.all_to_all(packed, spread.axes, 0, 0, tiled=True)
    return _Bags(buffers, _edges(lengths.sum(2), room)[:, :-1], lengths)


def _edges(totals: jax.Array, room: int) -> jax.Array:
    """Where runs start and the last ends, if each device's are given `room`."""
    within = jnp.minimum(jnp.cumulative_sum(totals, axis=1, include_initial=True), room)
    return within + room * jnp.arange(len(totals), dtype=jnp.int32)[:, None]


def _as_request(route: _Route, bags: _Bags, capacity: int, implementation: str | None) -> Request:
    """Puts the bags in the order of a lookup: by slot, device and sample."""
    devices, slots, samples = bags.lengths.shape
    check_addressable(devices * samples * route.plan.width, route.plan.unit)
    offsets = jnp.cumulative_sum(bags.lengths.swapaxes(0, 1).ravel(), include_initial=True)
    runs = Selection(bags.starts.T.ravel(), offsets[::samples], capacity)
    ids, weights = jax.tree.map(lambda x: runs.copy(x, implementation), bags.buffers)
    return Request(ids, offsets, weights, route.plan, (None,) * slots, spread=route.spread)


def _own_divisors(home: Request, is_split: bool, axes: tuple[Any, ...]) -> jax.Array:
    """`[this device's samples, inputs]`."""
    assert home.divisors is not None
    divisors = home.divisors.reshape(len(home.inputs), -1).T
    if is_split:
        return divisors
    return exchange.own_share(exchange.pad_for_devices(divisors, 0, lax.axis_size(axes), 1), 0, axes)


def finish(
    layout: ShardedLayout,
    plan: LookupPlan,
    inputs: Inputs,
    results: list[jax.Array],
    divisors: Any,
    is_split: bool,
) -> jax.Array:
    """The output for this device's samples, from what it pooled for each bank."""
    arrived, sources, owners, before = [], np.empty(plan.width, int), np.empty(plan.width, int), 0
    for route, result in zip(_routes(layout, plan, inputs), results, strict=True):
        arrived.append(exchange.bring_home(layout, route.spread.kind, result))
        for (device, slot), at in np.ndenumerate(route.inputs):
            if at < len(inputs):
                local = route.plan.features[slot]
                senders = (
                    np.arange(route.spread.devices) if route.spread.kind == "column" else np.array([device])
                )
                columns = local.column + np.arange(route.plan.shapes[local.stack][1])
                columns = before + (senders[:, None] * route.plan.width + columns).ravel()
                there = slice(plan.features[at].column, plan.features[at].column + len(columns))
                sources[there], owners[there] = columns, at
        before += arrived[-1].shape[1]
    output = _take_columns(jnp.concatenate(arrived, 1), sources)
    # Without a mean each divisor is 1 or NaN, and adding leaves the backward pass nothing to do.
    return output / divisors[:, owners] if plan.divides else output + (divisors - 1)[:, owners]


def _take_columns(x: jax.Array, columns: np.ndarray) -> jax.Array:
    """`x[:, columns]`, for distinct columns, moved in the longest pieces that will do."""
    if np.array_equal(columns, np.arange(x.shape[1])):
        return x
    jumps = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    unit = math.gcd(x.shape[1], len(columns), *jumps.tolist(), *columns[jumps].tolist())
    pieces = x.reshape(len(x), -1, unit).at[:, columns[::unit] // unit].get(unique_indices=True)
    return pieces.reshape(len(x), -1)
