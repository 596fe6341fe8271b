"""Adds the gradient of a tile of scores, whose rows are queries, to those of the biases."""

import triton
import triton.language as tl

from jaxembed.triton.exact_sums import add_exactly
from jaxembed.triton.jagged.attention.biases import position_index, touches_targets
from jaxembed.triton.jagged.attention.instructions import time_bucket
from jaxembed.triton.jagged.attention.masks import Row
from jaxembed.triton.jagged.attention.settings import BUCKETS
from jaxembed.triton.jagged.products import dot


@triton.jit
def _diagonal_sums(x: tl.tensor, HOW: tl.constexpr) -> tl.tuple:
    """Returns the sum of each diagonal of a tile, and how many columns it lies right of the main one.

    The tensor cores sum the diagonals of small square blocks, which leaves a few terms for each whole one.
    """
    SIDE: tl.constexpr = 8 if HOW.rows * HOW.width >= 1024 else 4
    DOWN: tl.constexpr = HOW.rows // SIDE
    ACROSS: tl.constexpr = HOW.width // SIDE
    COUNT: tl.constexpr = 2 * max(HOW.rows, HOW.width)
    blocks = x.reshape(DOWN, SIDE, ACROSS, SIDE).permute(0, 2, 1, 3).reshape(DOWN * ACROSS, SIDE * SIDE)
    cell = tl.arange(0, SIDE * SIDE)[:, None]
    is_on = cell % SIDE - cell // SIDE + SIDE == tl.arange(0, 16)[None, :]  # which leaves column 0 empty
    parts = dot(blocks, tl.where(is_on, 1.0, 0.0).to(x.dtype), None, HOW.arithmetic)

    # In each band of blocks, a diagonal passes through two neighbours.
    term, offset = tl.arange(0, 2 * DOWN)[:, None], tl.arange(0, COUNT)
    block = offset[None, :] // SIDE - DOWN + term // 2 + term % 2
    index = (term // 2 * ACROSS + block) * 16 + offset[None, :] % SIDE + (1 - term % 2) * SIDE
    index = tl.where((block >= 0) & (block < ACROSS), index, 0).reshape(2 * DOWN * COUNT)
    terms = tl.gather(parts.reshape(DOWN * ACROSS * 16), index, 0)
    return tl.sum(terms.reshape(2 * DOWN, COUNT), 0), offset - HOW.rows


@triton.jit
def add_position_gradient(
    total: tl.tensor, x: tl.tensor, row: Row, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr
) -> None:
    """Adds each entry of `x` to the exact sum in `total` for its distance."""
    SIZE: tl.constexpr = HOW.position_heads * HOW.position_size
    place = queries + row.lead
    if HOW.has_targets:  # they all have one place, so their terms lie along rows and columns
        if touches_targets(row, place, keys, HOW):
            i, j = place + tl.arange(0, HOW.rows), keys + tl.arange(0, HOW.width)
            is_target = (i >= row.history)[:, None]
            ahead = tl.minimum(j, row.history) - row.history
            sums = tl.sum(tl.where(is_target, x.to(tl.float32), 0.0), 0)
            add_exactly(total, position_index(ahead, HOW), sums, SIZE)
            x = tl.where(is_target, tl.zeros_like(x), x)
            if HOW.mask != "causal":
                is_target = (j >= row.history)[None, :]
                sums = tl.sum(tl.where(is_target, x.to(tl.float32), 0.0), 1)
                add_exactly(total, position_index(row.history - i, HOW), sums, SIZE)
                x = tl.where(is_target, tl.zeros_like(x), x)
    sums, offset = _diagonal_sums(x, HOW)
    add_exactly(total, position_index(keys - place + offset, HOW), sums, SIZE)


@triton.jit
def query_span(row: Row, queries: tl.tensor, HOW: tl.constexpr) -> tl.tuple:
    """Returns the earliest and the latest time of a tile's queries."""
    query = tl.minimum(queries + tl.arange(0, HOW.rows), row.queries - 1)
    times = tl.load(row.query_times + row.query_start + query)
    return tl.min(times), tl.max(times)


@triton.jit
def bucket_range(
    span: tl.tuple, key_spans: tl.tensor, row: Row, keys: tl.tensor, HOW: tl.constexpr
) -> tl.tuple:
    """Returns the lowest and the highest time bucket that a tile may have.

    `span` is from `query_span`. `key_spans` has the same for the tile of keys that starts at each position.
    """
    first_query, last_query = span
    own = key_spans + 2 * (row.key_start + keys)
    first_key, last_key = tl.load(own), ~tl.load(own + 1)
    low = tl.where(
        last_key < first_query,
        time_bucket(first_query, last_key),
        tl.where(last_query < first_key, time_bucket(last_query, first_key), 0),
    )
    return low, tl.maximum(time_bucket(first_query, last_key), time_bucket(last_query, first_key))


@triton.jit
def add_by_bucket(
    sums: tl.tensor, x: tl.tensor, buckets: tl.tensor, present: tl.tuple, HOW: tl.constexpr
) -> tl.tensor:
    """Adds `x` to `sums`, which has a column for each bucket, and a row for each warp's 16 queries."""
    low, high = present
    if low <= high:  # always, but Triton would not prefetch in a loop that holds another directly
        for bucket in range(low, high + 1):
            own = tl.sum(tl.sum(tl.where(buckets == bucket, x, 0.0), 1).reshape(HOW.rows // 16, 16), 1)
            sums += tl.where(tl.arange(0, sums.shape[1])[None, :] == bucket, own[:, None], 0.0)
    return sums


@triton.jit
def add_time_gradient(total: tl.tensor, sums: tl.tensor, HOW: tl.constexpr) -> None:
    """Adds what `add_by_bucket` has collected to the exact sums in `total`."""
    bucket = tl.minimum(tl.arange(0, sums.shape[1]), BUCKETS - 1)
    index = tl.program_id(1) % HOW.time_heads * BUCKETS + bucket
    add_exactly(total, index, tl.sum(sums, 0), HOW.time_heads * BUCKETS)
