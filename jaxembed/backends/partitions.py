"""How kernels of either kind cut long work into shares that fill a GPU. Measured with Triton, on an H100."""

import jax
import numpy as np

FULL_GRID = 4096  # about as many warps as are resident at once
PARTITION_CHUNK = 512  # ids


def bucket_buffer(ids: int, count: int) -> jax.ShapeDtypeStruct:
    """What holds each id's bucket, from 0 to `count`. It fills whole chunks, which kernels read unmasked."""
    return jax.ShapeDtypeStruct((ids + -ids % PARTITION_CHUNK,), np.uint8 if count < 256 else np.int32)


def chunk_length(dim: int, entries: int) -> int:
    """For the update. Long chunks leave fewer runs unfinished, but a small batch needs short ones.

    So do narrow rows, which use DRAM well only if a warp's chunks lie near one another.
    """
    return 16 if dim <= 32 or entries < 2**17 else 32 if entries < 2**21 else 64


def most_chunks(entries: int, sharers: int, length: int, per_warp: int) -> int:
    """The chunks to launch for one of several updates that share `entries`, in shares that are not known.

    It is somewhat more than an equal share needs, and enough to fill the GPU. A larger gets longer chunks.
    """
    every = -(-entries // length)
    return min(every, max(every * 3 // (2 * sharers), FULL_GRID * per_warp))


def parts_per_row(programs: int, mean: float) -> int:
    """Among how many programs to share each row's sum, so that a few long rows still fill the GPU."""
    return int(max(min(256 // programs, mean // 512), 1))
