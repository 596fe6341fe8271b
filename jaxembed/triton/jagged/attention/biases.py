"""Looks up the biases by position and by time for a tile of scores.

Both tables, and the times, have been padded so that a whole tile is read without a mask.
"""

import triton
import triton.language as tl

from jaxembed.triton.jagged.attention.instructions import look_up, time_bucket
from jaxembed.triton.jagged.attention.masks import Row, along
from jaxembed.triton.jagged.attention.settings import BUCKETS, MARGIN
from jaxembed.triton.jagged.tiles import clamp


@triton.jit
def position_index(ahead: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Returns the flat index of the bias for a key that is so many places ahead of its query."""
    MIDDLE: tl.constexpr = HOW.position_size // 2
    REACH: tl.constexpr = MIDDLE - MARGIN // 2
    return tl.program_id(1) % HOW.position_heads * HOW.position_size + MIDDLE + clamp(ahead, -REACH, REACH)


@triton.jit
def touches_targets(row: Row, place: tl.tensor, keys: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(place + HOW.tile_queries, keys + HOW.tile_keys) > row.history


@triton.jit
def _position_bias(row: Row, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    place, i, j = queries + row.lead, along(0, False, HOW), along(0, True, HOW)
    if HOW.has_targets and touches_targets(row, place, keys, HOW):
        ahead = tl.minimum(keys + j, row.history) - tl.minimum(place + i, row.history)
        result = look_up(row.by_position, position_index(ahead, HOW))
    else:
        # These bits differ within a thread. Added last, they become constants, and equal loads merge.
        OF_I: tl.constexpr = ~7 if HOW.owns_keys else 8
        OF_J: tl.constexpr = 8 if HOW.owns_keys else ~7
        corner = row.by_position + position_index(keys - place, HOW)
        result = look_up(corner + ((j & ~OF_J) - (i & ~OF_I)) + ((j & OF_J) - (i & OF_I)), 0)
    return result


@triton.jit
def relative_biases(row: Row, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr) -> tl.tuple:
    """Returns the sum of a tile's two biases, and its time buckets. Each is 0 if there is none."""
    total, buckets = 0.0, 0
    if HOW.position_heads:
        total = _position_bias(row, queries, keys, HOW)
    if HOW.time_heads:
        now = tl.load(row.query_times + row.query_start + queries + tl.arange(0, HOW.tile_queries))
        then = tl.load(row.key_times + row.key_start + keys + tl.arange(0, HOW.tile_keys))
        now, then = (now[None, :], then[:, None]) if HOW.owns_keys else (now[:, None], then[None, :])
        buckets = time_bucket(now, then)
        by_time = look_up(row.by_time + tl.program_id(1) % HOW.time_heads * BUCKETS, buckets)
        total = total + by_time if HOW.position_heads else by_time
    return total, buckets
