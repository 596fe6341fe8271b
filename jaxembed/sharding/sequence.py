"""One device's part in a sequence lookup of sharded tables. Each stack has an exchange of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.descriptors import Divisor, FeatureLayout, LookupPlan
from jaxembed.ops.jagged.layout import take
from jaxembed.sharding import exchange
from jaxembed.sharding.layout import ShardedLayout
from jaxembed.tables.matching import Inputs
from jaxembed.tables.request import Request, check_addressable


def send(
    layout: ShardedLayout, home: Request, is_split: bool, implementation: str | None
) -> tuple[list[Request], jax.Array | None, Any]:
    """This device's request for each stack, whether any device lacked room, and what `finish` needs."""
    axes, devices = layout.plan.mesh.axis_names, layout.plan.mesh.size
    where, weights = exchange.addresses(layout, home), home.weights
    weights = None if weights is None else jnp.where(where.stack >= 0, weights, 0)
    by_id = weights, home.divisors
    if not is_split:
        where = jax.tree.map(lambda x: exchange.pad_for_devices(x, 0, devices, -1), where)
        by_id = jax.tree.map(
            lambda x: exchange.own_share(exchange.pad_for_devices(x, 0, devices), 0, axes), by_id
        )

    incoming, places, overflows = [], [], []
    for stack in home.plan.stacks_read:
        spread, place = layout.spreads[stack], None
        ids = jnp.where(where.stack == stack, where.row, -1)
        if spread.kind == "replicated":
            ids = ids if is_split else exchange.own_share(ids, 0, axes)
        elif not is_split:  # every device has all ids, and picks its own
            ids = jnp.where(where.device == lax.axis_index(axes), ids, -1) if spread.is_scattered else ids
        else:
            count = devices if spread.is_scattered else 1
            room = int(min(layout.plan._room(spread.kind, home.samples), len(ids)))
            ids, place, totals = _pack(ids, where.device % count, count, room, implementation)
            overflows += [totals.max() > room] if room < len(place) else []
            if spread.is_scattered:
                ids = lax.all_to_all(ids, axes, 0, 0, tiled=True)
            else:
                ids = lax.all_gather(ids, axes, tiled=True)
        incoming.append(ids)
        places.append(place)

    overflow = exchange.any_device(overflows, axes)
    requests = [
        _as_request(layout, stack, ids if overflow is None else jnp.where(overflow, -1, ids))
        for stack, ids in zip(home.plan.stacks_read, incoming, strict=True)
    ]
    return requests, overflow, (places, *by_id)


def _pack(
    ids: jax.Array, devices: jax.Array, count: int, room: int, implementation: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A buffer with `room` for each device, where each id went (or -1), and how many each device gets."""
    buckets, everything = jnp.where(ids >= 0, devices, count), jnp.array([0, len(ids)], jnp.int32)
    totals, ordered, _, ranks = exchange.sort_by_device(
        ids, buckets, count, everything, implementation, with_places=True
    )
    starts, along = jnp.cumsum(totals) - totals, jnp.arange(room)
    packed = jnp.where(along < totals[:, None], take(ordered, starts[:, None] + along), -1)
    ranks -= take(starts, buckets)
    return packed.ravel(), jnp.where((ids >= 0) & (ranks < room), buckets * room + ranks, -1), totals


def _as_request(layout: ShardedLayout, stack: int, ids: jax.Array) -> Request:
    spread, (num_rows, dim) = layout.spreads[stack], layout.local_shapes[stack]
    bank = layout.banks[spread]
    slot = FeatureLayout(bank.index(stack), 0, num_rows, 0, Divisor.ONE)
    plan = LookupPlan((slot,), tuple(layout.local_shapes[at] for at in bank), dim, pooled=False)
    check_addressable(len(ids) * dim, plan.unit)
    return Request(ids, jnp.array([0, len(ids)], jnp.int32), None, plan, (None,), spread=spread)


def finish(
    layout: ShardedLayout,
    plan: LookupPlan,
    inputs: Inputs,
    results: list[jax.Array],
    kept: Any,
    is_split: bool,
) -> jax.Array:
    """The rows for this device's ids, from those that it read of each stack."""
    (places, weights, divisors), parts = kept, []
    for stack, rows, place in zip(plan.stacks_read, results, places, strict=True):
        spread = layout.spreads[stack]
        if not spread.is_scattered:
            rows = exchange.bring_home(layout, spread.kind, rows)
        else:
            rows = exchange.trade(layout, rows, 0) if is_split else exchange.bring_home(layout, "row", rows)
        rows = rows if place is None else take(rows, place)
        parts.append(jnp.pad(rows, ((0, 0), (0, plan.width - rows.shape[1]))))
    output = sum(parts[1:], parts[0])  # each id has zeros in all but one
    output = output if weights is None else output * weights[:, None]
    return output + (divisors - 1)[:, None]  # each divisor is 1 or NaN
