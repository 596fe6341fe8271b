"""The inputs that all contenders share, and what each is checked against."""

import dataclasses
from typing import Any

import numpy as np

from jaxembed.bench.tbe.problem import Problem, initial_weights

CALLS = 30
BITS = {"int8": 8, "int4": 4}


@dataclasses.dataclass(frozen=True)
class Stream:
    """Float32 rows, quantized and then dequantized."""

    format: str  # "mx4", "int8" or "int4"
    rows: int = 2**21
    dim: int = 128

    @property
    def row_bytes(self) -> int:
        return {"mx4": self.dim // 32 * 17, "int8": self.dim + 8, "int4": self.dim // 2 + 4}[self.format]

    @property
    def least_bytes(self) -> int:
        """In either direction."""
        return self.rows * (4 * self.dim + self.row_bytes)

    @property
    def sample(self) -> np.ndarray:
        """The rows that are checked."""
        return np.linspace(0, self.rows - 1, 64, dtype=int)

    def check(self, packed_shape: tuple[int, ...], decoded: np.ndarray) -> None:
        """Checks that the `sample` of the first input came back to within half of the widest step."""
        np.testing.assert_equal(packed_shape, (self.rows, self.row_bytes), "wrong size")
        # The values lie within ±0.5, for which MX4's scale is at most 1/8, and its codes up to 4 are 1 apart.
        step = 1 / 8 if self.format == "mx4" else 1 / (2 ** BITS[self.format] - 1)
        expected = initial_weights(self.sample[:, None], np.arange(self.dim))
        np.testing.assert_allclose(decoded, expected, atol=step / 2, err_msg="wrong round trip")


@dataclasses.dataclass(frozen=True)
class Served(Problem):
    """A workload's lookup from integer tables into float16. The format holds the values exactly."""

    format: str

    @property
    def scale_and_bias(self) -> tuple[float, float]:
        """Of every row."""
        return 2.0 ** -BITS[self.format], -0.5

    def codes(self, rows: Any, columns: Any) -> Any:
        """At these positions, in any array library. Each row starts with the least and the greatest code."""
        levels = 2 ** BITS[self.format]
        return (rows % 1009 * 31 + columns * 17) % 251 % levels * (columns > 1) + (levels - 1) * (
            columns == 1
        )

    def values(self, rows: Any, columns: Any) -> Any:
        scale, bias = self.scale_and_bias
        return self.codes(rows, columns) * scale + bias

    @property
    def least_bytes(self) -> int:
        """If each distinct row moves only once."""
        work, batch = self.workload, self.batches[0]
        rows = work.distinct_rows(batch) @ (np.array(work.dims) * BITS[self.format] // 8 + 4)
        return int(rows) + batch.ids.nbytes + batch.offsets.nbytes + 2 * work.output_size(batch)

    def check(self, output: np.ndarray) -> None:
        np.testing.assert_equal(output.dtype, np.float16, "wrong dtype")
        self.check_output(output, rtol=2.0**-11)
