"""Tile shapes for the jagged kernels, by shapes and dtypes. Measured on an H100.

`mean` is a buffer's capacity divided by its row count. `arithmetic` is None for 16-bit operands. Many GPUs
have only 99 KB of shared memory for a program, so add the largest case of a new tile to the tests'
`kernel_programs.py`.
"""

from typing import NamedTuple

from jaxembed.triton.compat import compute_capability
from jaxembed.triton.tuning import power_of_two

SHORT = 32  # the mean length up to which one warp per program is fastest


class Tile(NamedTuple):
    num_rows: int
    width: int
    depth: int = 1  # of each step of a product
    warps: int = 4
    stages: int = 1

    @property
    def settings(self) -> dict[str, int]:
        """The tile as keyword arguments of `launch`, for a matrix product kernel."""
        sizes = {"ROWS": self.num_rows, "WIDTH": self.width, "DEPTH": self.depth}
        return sizes | {"warps": self.warps, "stages": self.stages}


def side(size: float, most: int = 256) -> int:
    """Returns the smallest tile side that the tensor cores accept and that covers `size`, up to `most`."""
    return min(max(power_of_two(size), 16), most)


def for_copying(width: int, itemsize: int) -> Tile:
    elements = 8192 // max(itemsize, 2) if width % 4 == 0 else 1024
    run = min(power_of_two(width), elements)
    return Tile(min(elements // run, 512), run)


def for_filling(mean: float) -> Tile:
    return Tile(8, side(mean, 128), warps=4 if mean > SHORT else 1)


def for_softmax(mean: float, dim: int, read_far_ahead: bool = False) -> Tile:
    if mean <= SHORT:
        width = min(power_of_two(dim), 64)
        return Tile(min(512 // width, 32), width, warps=1)
    width = min(power_of_two(dim), 32)
    num_rows = min(power_of_two(mean), 2048 // width, 512)
    return Tile(
        num_rows, width, warps=min(max(num_rows * width // 256, 1), 4), stages=6 if read_far_ahead else 3
    )


def for_block_softmax(transposed: bool) -> Tile:
    return Tile(32, 64) if transposed else Tile(64, 8)


def _for_float32(mean: float, width: int, arithmetic: str) -> Tile:
    if arithmetic == "ieee":  # on the ordinary cores, fully unrolled
        return Tile(side(mean, 64), side(width, 64), 16, stages=2)
    # With 64 rows, Triton would use Hopper's wgmma, which need float32 operands transposed on loading.
    return Tile(side(mean, 32), side(width, 128), 32, stages=3)


def for_times_dense(mean: float, k: int, m: int, arithmetic: str | None) -> Tile:
    if arithmetic:
        return _for_float32(mean, m, arithmetic)
    return Tile(side(mean, 64), side(m, 128), side(k, 128), stages=2)


def for_outer_sums(mean: float, k: int, m: int, arithmetic: str | None) -> Tile:
    if arithmetic:
        return _for_float32(k, m, arithmetic)
    return Tile(side(k, 128), side(m, 64), side(mean, 64), stages=4)


def for_to_blocks(mean: float, k: int, arithmetic: str | None) -> Tile:
    if arithmetic == "ieee":
        return _for_float32(mean, 64, arithmetic)
    if mean <= SHORT:
        return Tile(16, 32, side(k, 128), warps=1)
    stages = 2 if arithmetic == "tf32x3" and compute_capability() != 90 else 3  # three need 104 KB
    return Tile(side(mean, 64), side(mean, 32 if arithmetic else 64), side(k, 128), stages=stages)


def for_blocks_times(mean: float, m: int, arithmetic: str | None) -> Tile:
    if arithmetic:
        return _for_float32(mean, m, arithmetic)
    return Tile(side(mean, 64), side(m, 128), side(mean, 32), stages=3)
