"""What the kernels of the sort share: the tables that describe their work, and the search for bags."""

import numpy as np
import triton
import triton.language as tl

from jaxembed.backends.descriptors import LookupPlan
from jaxembed.triton.lanes import within
from jaxembed.triton.threads import fill_forward, load_shared, maximize_shared, store_shared

TILE = tl.constexpr(8192)  # entries of one program, which must be few enough to count in 16 bits
WARPS = tl.constexpr(8)
THREADS = tl.constexpr(32 * WARPS)

# The columns of the table of parts: a part's index in the input, its segment, its first key less the
# segment's, its number of rows, the segment's first key, and its column in the output.
INDEX, SEGMENT, KEY_OFFSET, ROWS, FIRST_KEY, COLUMN, PART_COLUMNS = map(tl.constexpr, range(7))
# The columns of the table of tiles: a tile's first position, its size and its part. The others help to find
# bags: the first position as the bags' offsets count it, the part's first bag, and bounds on the tile's bags.
START, SIZE, PART, ORIGIN, FIRST_BAG, LOW, HIGH = map(tl.constexpr, range(7))
TILE_COLUMNS = tl.constexpr(8)
# A tile's row of `starts` has this many numbers after the digits'. The first of them counts its entries.
PAD = tl.constexpr(16)


def describe_parts(plan: LookupPlan) -> tuple[np.ndarray, np.ndarray]:
    """Returns the table of parts for the first pass, which are the features, and for the later passes."""
    keys = plan.key_table().tolist()
    features, segments = [], list[list[int]]()
    for index in sorted(range(len(keys)), key=lambda at: (not keys[at][1], keys[at][0])):
        first_key, rows, column = keys[index]
        if not segments or (rows and first_key >= segments[-1][FIRST_KEY] + segments[-1][ROWS]):
            segments.append([len(segments), len(segments), 0, 0, first_key, 0])
        segment = segments[-1]
        offset = first_key - segment[FIRST_KEY]
        features.append([index, segment[SEGMENT], offset, rows, segment[FIRST_KEY], column])
        if rows:
            segment[ROWS] = max(segment[ROWS], offset + rows)
    features.sort(key=lambda x: (x[SEGMENT], x[INDEX]))  # as in the input, which keeps the sort stable
    return np.array(features, np.int32), np.array(segments, np.int32)


@triton.jit
def bags_of_tile(
    marks: tl.tensor,
    offsets: tl.tensor,
    every_32nd: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    origin: tl.tensor,
    size: tl.tensor,
    position: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    """Returns the bag of each of a tile's positions `position + step`, given that of every 32nd.

    Each of the bags from `low` to `high` marks its first position in shared memory, at `marks`. A warp then
    reads 32 marks at a time, and fills the gaps.
    """
    each = tl.arange(0, TILE)
    store_shared(marks + 4 * (each % THREADS) + 4 * (each // THREADS * THREADS), -1)
    tl.debug_barrier()
    for first in range(low, high, 2048):
        bag = first + 1 + tl.arange(0, 2048)
        at = tl.load(offsets + bag, bag <= high, -1) - origin
        maximize_shared(marks + 4 * at, bag, within(at, size))  # of several, all but the last are empty
    known = tl.arange(0, TILE // 32) * 32
    maximize_shared(marks + 4 * known, every_32nd, known >= 0)
    tl.debug_barrier()
    return fill_forward(load_shared(marks + 4 * position + 4 * step))
