"""Tile shapes for attention, measured on an H100. They fit the shared memory of any GPU from Ampere on."""

from typing import NamedTuple

from jaxembed.triton.compat import compute_capability
from jaxembed.triton.jagged.attention.settings import Settings
from jaxembed.triton.jagged.tuning import SHORT, side

MAX_HEAD_DIM = 256  # a program holds whole heads
MAX_HEADS = 65535  # the limit of the second axis of a CUDA grid


class Tile(NamedTuple):
    num_rows: int  # spans the side that a program owns
    width: int  # spans the other side
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a limit that lets one more program share a multiprocessor
    together: int = 1  # the most heads that a program takes


# By the largest dim, for the forward kernel, the one that owns queries, and the one that owns keys.
_LONG_SILU = {  # for Hopper alone, since some need more shared memory than other GPUs have
    64: (Tile(64, 64, 4, 3), Tile(128, 64, 8, 3, registers=128), Tile(64, 64, 4, 3, registers=168)),
    128: (Tile(64, 32, 4, 3), Tile(128, 32, 8, 3, registers=128), Tile(64, 32, 4, 3)),
}
_RELATIVE = {
    64: (Tile(64, 32, 4, 3, together=2), Tile(64, 64, 4, 2, together=2), Tile(64, 32, 4, 3, together=2)),
    128: (Tile(64, 32, 4, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 3)),
}


def tile_for(kernel: int, mine: float, theirs: float, how: Settings) -> Tile:
    """Returns a tile for the kernel at that index above. `mine` and `theirs` are each side's mean length."""
    dim, is_relative = max(how.depth, how.v_depth, 64), how.position_heads or how.time_heads
    is_light = kernel == 0 and not how.is_biased
    if how.arithmetic == "ieee" or (how.arithmetic and dim > 128):
        return Tile(16, 16)
    if dim > 128:
        return Tile(side(mine, 32), side(theirs, 32))
    if how.arithmetic:
        return Tile(side(mine, 32), side(theirs, 32), warps=2, stages=2 if is_light else 1)
    if max(mine, theirs) <= SHORT:
        return Tile(16, 16, warps=1)
    if is_relative and mine > SHORT:
        return _RELATIVE[dim][kernel]
    is_plain_silu = how.silu and not (how.is_ranked or how.dropout or is_relative)
    if is_plain_silu and min(mine, theirs) >= 512 and compute_capability() == 90:
        return _LONG_SILU[dim][kernel]
    return Tile(side(mine, 64), side(theirs, 64 if is_light else 32), stages=3)
