"""Tile shapes for the quantization kernels, as pure functions of shapes. Measured on an H100."""

from typing import Any, NamedTuple

from jaxembed.backends.partitions import WARP
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.triton.tuning import PoolConfig, power_of_two

WIDEST_ROW = 8192  # the most columns that one program holds


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @property
    def settings(self) -> dict[str, Any]:
        """The tile as keyword arguments of `launch`."""
        return {"ROWS": self.rows, "COLUMNS": self.columns, "warps": self.warps}


def for_streaming(dim: int, rows: int) -> Tile:
    """Returns the tile for a kernel that reads and writes everything once. Each thread takes 32 numbers."""
    if rows >= 2**31:  # the kernels take it as a 32-bit argument
        raise UnsupportedCase(f"the Triton kernel takes under 2**31 rows or groups, but got {rows:,}.")
    columns = min(max(power_of_two(dim), 4), WIDEST_ROW)
    num_rows = min(max(1024 // columns, 1), power_of_two(rows))
    return Tile(num_rows, columns, max(num_rows * columns // (32 * WARP), 1))


def for_pooling(dim: int, bits: int, ids_per_bag: float) -> PoolConfig:
    """Configures the pooling of quantized rows.

    Each thread sums 16 columns. For long bags it sums only 8, if their codes fill at least a 32-bit word.
    """
    columns = min(max(power_of_two(dim), 16), 512)
    numbers, unroll = (max(8, 32 // bits), 4) if ids_per_bag >= 12 else (16, 1 if ids_per_bag < 2 else 2)
    return PoolConfig(min(max(numbers * WARP // columns, 1), WARP // 2), 1, columns, unroll)
