"""Which keys a query sees, and so which tiles a program visits. `ops/jagged/relations.py` has the terms."""

from typing import NamedTuple

import triton
import triton.language as tl

from jaxembed.triton.jagged.tiles import clamp
from jaxembed.triton.rounding import random_bits


class Row(NamedTuple):
    """One row of the queries and of the keys. Both are numbered along it. It also has the whole arrays."""

    number: tl.tensor
    query_start: tl.tensor
    key_start: tl.tensor
    queries: tl.tensor  # how many count, after the limit
    keys: tl.tensor
    lead: tl.tensor  # the place of the first query
    history: tl.tensor
    length: tl.tensor
    by_position: tl.tensor  # float32 that are already scaled, as is `by_time`
    by_time: tl.tensor  # has an entry for each of the `BUCKETS`
    query_times: tl.tensor  # int32
    key_times: tl.tensor
    seed: tl.tensor


class Route(NamedTuple):
    """The tiles that a program visits: `turn` of them from `start`, and the rest from `resume`."""

    steps: tl.tensor
    start: tl.tensor
    turn: tl.tensor
    resume: tl.tensor


@triton.jit
def open_row(number: tl.tensor, of_q: tl.tuple, of_k: tl.tuple, inputs: tl.tuple, HOW: tl.constexpr) -> Row:
    """`of_q` and `of_k` are the start and the length of the row on each side."""
    by_position, by_time, query_times, key_times, seed, num_targets = inputs
    length, history = of_k[1], of_k[1]
    if HOW.has_targets:
        history -= clamp(tl.load(num_targets + number), 0, length)
    queries, keys = tl.minimum(of_q[1], HOW.query_limit), tl.minimum(length, HOW.key_limit)
    return Row(
        number,
        of_q[0],
        of_k[0],
        queries,
        keys,
        length - of_q[1],
        history,
        length,
        by_position,
        by_time,
        query_times,
        key_times,
        seed,
    )


@triton.jit
def plan_route(row: Row, first: tl.tensor, HOW: tl.constexpr) -> Route:
    """Finds the tiles of the other side that may matter to the program's own, which starts at `first`."""
    zero = first * 0
    if HOW.owns_keys:
        place, shift, count = first, row.lead, tl.where(first < row.keys, row.queries, 0)
    else:
        place, shift, count = first + row.lead, zero, tl.where(first < row.queries, row.keys, 0)
    end, low, high = place + HOW.rows, shift, row.length
    if HOW.window:
        low = tl.minimum(place, row.history) - HOW.window
        high = tl.maximum(end, HOW.context).to(tl.int64) + HOW.window
        low = tl.where(low < HOW.context, 0, low)
        high = tl.where(high > row.history, row.length, high).to(tl.int32)
    if HOW.mask == "causal":
        if HOW.owns_keys:
            low = place
        else:
            high = end
    early, early_end = shift, shift  # a second range, before the main one
    if HOW.context:
        if HOW.owns_keys:
            early_end = zero + HOW.context
        else:
            high = tl.where(place < HOW.context, tl.maximum(high, row.history), high)
    if HOW.has_targets:  # a tile of targets needs the history and itself
        is_late = place >= row.history
        early, early_end = tl.where(is_late, low, early), tl.where(is_late, row.history, early_end)
        low, high = tl.where(is_late, place, low), tl.where(is_late, end, high)
    start = clamp(early - shift, 0, count)
    turn = tl.cdiv(clamp(early_end - shift, start, count) - start, HOW.width)
    resume = tl.maximum(tl.minimum(low - shift, count), start + turn * HOW.width)
    rest = tl.cdiv(tl.maximum(tl.minimum(high - shift, count) - resume, 0), HOW.width)
    # If the loop might not run, the assembler would serialize its products. A spare tile is all masked.
    return Route(tl.maximum(turn + rest, 1), start, turn, resume)


@triton.jit
def visit(route: Route, step: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Returns where the tile of a step starts."""
    start = route.resume
    if HOW.context or HOW.has_targets:
        start = tl.where(step < route.turn, route.start, route.resume - route.turn * HOW.width)
    return start + step * HOW.width


@triton.jit
def along(first: tl.tensor, OF_KEYS: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    """Numbers a tile's keys or queries from `first`, along their axis of the scores."""
    if HOW.owns_keys == OF_KEYS:
        numbers = first + tl.arange(0, HOW.rows)[:, None]
    else:
        numbers = first + tl.arange(0, HOW.width)[None, :]
    return numbers


@triton.jit
def hide(scores: tl.tensor, row: Row, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Masks the tile of scores that starts at these queries and keys. Most tiles need no mask, and skip it.

    Queries past the row's end have zeros for values and cotangents, so only a bias could make them matter.
    """
    place, last = queries + row.lead, keys + HOW.tile_keys - 1
    is_whole = last < tl.minimum(row.keys, row.history)
    if HOW.mask == "causal":
        is_whole &= last <= place
    if HOW.window:
        is_whole &= tl.maximum(place + HOW.tile_queries - 1 - keys, last - place) <= HOW.window
    if HOW.is_biased:
        is_whole &= queries + HOW.tile_queries <= row.queries
    if not is_whole:
        i, j = along(place, False, HOW), along(keys, True, HOW)
        if HOW.is_ranked:
            lowest = clamp(row.history - 1, 0, max(HOW.context - 1, 0))
            of_query, of_key = clamp(i, lowest, row.history), clamp(j, lowest, row.history)
            distance = of_query - of_key
            if HOW.mask != "causal":
                distance = tl.abs(distance)
            seen = distance > 0
            if HOW.window:
                seen &= distance <= HOW.window
            if HOW.context:
                seen |= (of_query == lowest) & (of_key < row.history)
            seen = (seen | (i == j)) & (j < row.keys)
        elif HOW.mask == "causal":
            seen = j < tl.minimum(i + 1, row.keys)
        else:
            seen = j < row.keys
        if HOW.is_biased:
            seen = seen & (i - row.lead < row.queries)
        scores = tl.where(seen, scores, HOW.hidden)
    return scores


@triton.jit
def drop(
    x: tl.tensor, row: Row, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """Zeroes the weights that go after the activation, or their gradients."""
    query, key = along(queries, False, HOW), along(keys, True, HOW)
    if HOW.mask == "upper":
        x = tl.where(key >= query, x, 0.0)
    if HOW.dropout > 0:
        seed = random_bits(head, tl.load(row.seed), tl.load(row.seed + 1))
        noise = random_bits(row.query_start.to(tl.int32) + query, key, seed)
        x = tl.where(noise >= tl.full((), HOW.lowest_kept, tl.uint32), x, 0.0)
    return x
