"""The per-device steps of a lookup that fetches each distinct row once, and then reads the rows locally.

The local read is an ordinary lookup, so its derivative sums the gradients of equal ids before they are sent.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import UNREAD, Divisor, FeatureLayout, LookupPlan
from jaxembed.ops.jagged.layout import take
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.sharding import exchange
from jaxembed.sharding.exchange import Context, Sent
from jaxembed.tables import derivatives
from jaxembed.tables.layout import Layout
from jaxembed.tables.placement import ONE_DEVICE
from jaxembed.tables.request import Request, check_addressable

_NO_ROW = np.uint32(2**32 - 1)


def room(context: Context, request: Request, stack: int) -> int:
    """Returns how many distinct rows of `stack` one device may request from another."""
    layout = context.layout
    exchange = str(layout.placements[stack].kind), layout.shapes[stack][1]
    planned = context.distribution.room(exchange, request.samples, context.loads)
    return (
        int(min(planned, _most(context, request, stack)))
        if context.is_split
        else _most(context, request, stack)
    )


def _most(context: Context, request: Request, stack: int) -> int:
    return min(request.ids.shape[-1], context.layout.local_shapes[stack][0])


def send(context: Context, request: Request) -> Sent:
    """Sends the distinct ids to their owners, and makes a request for each stack.

    The sender keeps `request`, with its ids renumbered to index the rows that will arrive.
    """
    layout, plan = context.layout, request.plan
    request = request if context.is_split else _own_positions(context, request)
    where, (first_shards, first_keys) = exchange.addresses(layout, request), _numbering(layout)
    # One sort finds the distinct rows of all stacks, and leaves those of each shard side by side.
    shard = jnp.asarray(first_shards)[where.stack] + where.device
    keys = jnp.where(where.row < 0, _NO_ROW, jnp.asarray(first_keys)[shard] + where.row.astype(jnp.uint32))
    keys, order = sort_with_order(keys)
    numbers = jnp.cumsum(run_starts(keys), dtype=jnp.int32) - 1
    distinct = jnp.full_like(keys, _NO_ROW).at[numbers].set(keys, indices_are_sorted=True)
    starts = jnp.searchsorted(distinct, first_keys, method="scan_unrolled").astype(jnp.int32)
    ranks = jnp.zeros_like(numbers).at[order].set(numbers, unique_indices=True) - starts[shard]

    requests, overflows, ids = [], [], jnp.full_like(ranks, -1)
    shapes = [(1, dim) for _, dim in plan.shapes]
    for stack in plan.stacks_read:
        size, shards = room(context, request, stack), slice(*first_shards[stack : stack + 2])
        counts, along = jnp.diff(starts)[shards], jnp.arange(size, dtype=jnp.int32)[None]
        rows = take(distinct, starts[:-1][shards, None] + along) - first_keys[:-1][shards, None]
        rows = jnp.where(along < counts[:, None], rows.astype(jnp.int32), -1).ravel()
        requests.append(_as_request(context, stack, rows))
        overflows += [counts.max() > size] if size < _most(context, request, stack) else []
        ids = jnp.where((where.stack == stack) & (ranks < size), where.device * size + ranks, ids)
        shapes[stack] = len(rows), shapes[stack][1]
    features = tuple(
        x if x == UNREAD else x._replace(first_row=0, rows=shapes[x.stack][0]) for x in plan.features
    )
    plan = dataclasses.replace(plan, features=features, shapes=tuple(shapes))
    return Sent(requests, overflows, dataclasses.replace(request, ids=ids, plan=plan, placement=ONE_DEVICE))


def finish(context: Context, request: Request, results: list[jax.Array]) -> jax.Array:
    """Sends the rows that this device read to their requesters, and returns this device's output."""
    stacks = [jnp.zeros(shape, jnp.float32) for shape in request.plan.shapes]
    for stack, rows in zip(request.plan.stacks_read, results, strict=True):
        kind = context.layout.placements[stack].kind
        stacks[stack] = (
            rows if kind == "replicated" else exchange.all_to_all(context, rows, int(kind == "column"))
        )
    return derivatives.read(stacks, request, jnp.dtype(jnp.float32), context.implementation)


def _own_positions(context: Context, request: Request) -> Request:
    """Returns this device's equal slice of a replicated batch's ids. Bags are cut at the slice's edges."""

    def own(x: jax.Array, padding: int = 0) -> jax.Array:
        return exchange.own_part(exchange.pad_for_devices(x, 0, context.devices, padding), 0, context.axes)

    ids, weights = own(request.ids, -1), jax.tree.map(own, request.weights)
    first = lax.axis_index(context.axes) * len(ids)
    offsets = jnp.clip(request.offsets, first, first + len(ids)) - first
    divisors = request.divisors if request.plan.pooled else jax.tree.map(own, request.divisors)
    return dataclasses.replace(request, ids=ids, offsets=offsets, weights=weights, divisors=divisors)


@functools.lru_cache(maxsize=256)
def _numbering(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Returns each stack's first shard and each shard's first row, both numbered across all stacks."""
    used = [np.zeros(x.row_shards, np.int64) for x in layout.placements]
    for stack, (rows_each, _) in enumerate(layout.local_shapes):
        # Only used rows are numbered: with each shard's padding rows, the total might not fit in 32 bits.
        for block in layout.span(stack).blocks:
            device, first = divmod(block.at, rows_each)
            used[stack][device] = max(int(used[stack][device]), first + block.rows)
    first_shards = np.cumsum([0, *map(len, used)], dtype=np.int32)
    return first_shards, np.cumsum([0, *np.concatenate(used)]).astype(np.uint32)


def _as_request(context: Context, stack: int, rows: jax.Array) -> Request:
    """Sends each shard its part of `rows`, and returns a request for the rows asked of this device."""
    layout, placement = context.layout, context.layout.placements[stack]
    if placement.kind == "column":
        rows = lax.all_gather(rows, context.axes, tiled=True)
    elif placement.kind != "replicated":
        rows = lax.all_to_all(rows, context.axes, 0, 0, tiled=True)
    group, (num_rows, dim) = layout.sharding_groups[placement], layout.local_shapes[stack]
    feature = FeatureLayout(group.index(stack), 0, num_rows, 0, Divisor.ONE)
    plan = LookupPlan((feature,), tuple(layout.local_shapes[at] for at in group), dim, pooled=False)
    check_addressable(len(rows) * dim, plan.unit)
    return Request(rows, jnp.array([0, len(rows)], jnp.int32), None, plan, (None,), placement=placement)
