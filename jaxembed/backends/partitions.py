"""Work partitions: how the Triton and Pallas kernels divide long lists into chunks that fill a GPU.

The sizes were tuned with Triton on an H100.
"""

import jax
import numpy as np

WARP = 32  # threads
FULL_GRID = 4096  # about the number of warps that are resident at once
PARTITION_CHUNK = 512  # the ids that one program handles when sorting by bucket
CHUNKS_PER_GROUP = 32  # the update sums a hot row's chunks in groups of this many, and then sums the groups


def bucket_buffer(ids: int, count: int) -> jax.ShapeDtypeStruct:
    """Returns the type of the buffer that holds each id's bucket, a number from 0 to `count`.

    The buffer is padded to whole chunks, so that kernels can read it without a mask.
    """
    return jax.ShapeDtypeStruct((ids + -ids % PARTITION_CHUNK,), np.uint8 if count < 256 else np.int32)


def chunk_length(dim: int, entries: int) -> int:
    """Returns the shortest chunk, in entries, that the update should use.

    With long chunks, fewer rows cross a chunk's edge and need a second pass. But a small batch needs short
    chunks to fill the GPU. So do narrow rows, which use DRAM well only if a warp's chunks are close together.
    """
    return 16 if dim <= 32 or entries < 2**17 else 32 if entries < 2**20 else 64


def most_chunks(entries: int, share: int, length: int, per_warp: int) -> int:
    """Returns how many chunks to launch for an update that is expected to have `share` of the sorted entries.

    Only the device knows how many it has. So this allows for 1.5 times as many, and for at least enough to
    fill the GPU. An update with more entries uses longer chunks.
    """
    return min(-(-entries // length), max(share * 3 // (2 * length), FULL_GRID * per_warp))


def parts_per_row(programs: int, mean: float) -> int:
    """Returns how many programs should split each row's sum, so that a few long rows still fill the GPU."""
    return int(max(min(256 // programs, mean // 512), 1))
