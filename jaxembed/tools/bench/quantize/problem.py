"""The inputs of quantization and of quantized lookups, and the checks of their results."""

import dataclasses
from typing import Any

import numpy as np

from jaxembed.tools.bench.device import Footprint
from jaxembed.tools.bench.tbe.problem import HOST_OVERHEAD, TbeProblem, compare, initial_weights
from jaxembed.tools.bench.timing import INPUT_SETS

BITS = {"int8": 8, "int4": 4}
FORMATS = ("mx4", *BITS)


@dataclasses.dataclass(frozen=True)
class RoundTripProblem:
    """Float32 rows, quantized and then dequantized."""

    format: str  # "mx4", "int8" or "int4"
    rows: int
    dim: int

    @property
    def row_bytes(self) -> int:
        dim = self.dim
        return {"mx4": -(-dim // 32) * 17, "int8": dim + 8, "int4": -(-dim // 2) + 4}[self.format]

    @property
    def footprint(self) -> Footprint:
        return Footprint((INPUT_SETS + 1) * self.least_bytes()["quantize"])

    def least_bytes(self) -> dict[str, int]:
        return dict.fromkeys(["quantize", "dequantize"], self.rows * (4 * self.dim + self.row_bytes))

    @property
    def sample(self) -> np.ndarray:
        """The rows that are checked."""
        return np.linspace(0, self.rows - 1, 64, dtype=int)

    def check(self, packed_shape: tuple[int, ...], decoded: np.ndarray) -> None:
        """Checks that the `sample` rows of the first input are within half a quantization step."""
        np.testing.assert_equal(packed_shape, (self.rows, self.row_bytes), "wrong size")
        # The values lie within ±0.5, for which MX4's scale is at most 1/8, and its codes up to 4 are 1 apart.
        step = 1 / 8 if self.format == "mx4" else 1 / (2 ** BITS[self.format] - 1)
        expected = initial_weights(self.sample[:, None], np.arange(self.dim))
        compare(decoded, expected, step / 2 + 1e-7, "round trip")


@dataclasses.dataclass(frozen=True)
class ServingProblem(TbeProblem):
    """A workload's lookup from integer tables into float16. The format holds the values exactly."""

    format: str

    @property
    def scale_and_bias(self) -> tuple[float, float]:
        """The scale and the bias, which are the same for every row."""
        return 2.0 ** -BITS[self.format], -0.5

    def codes(self, rows: Any, columns: Any) -> Any:
        """Returns the integer codes, in any array library. A row starts with the least and the greatest."""
        levels = 2 ** BITS[self.format]
        past_first, past_second = columns.clip(0, 1), (columns - 1).clip(0, 1)
        mixed = (rows % 1009 * 31 + columns * 17) % 251 % levels
        return mixed * past_second + (levels - 1) * (past_first - past_second)

    def values(self, rows: Any, columns: Any) -> Any:
        scale, bias = self.scale_and_bias
        return self.codes(rows, columns) / round(1 / scale) + bias  # strict JAX refuses int * float

    @property
    def footprint(self) -> Footprint:
        work = self.workload  # the tables are made in float16 first
        tables = np.array(work.rows, float) @ (2 * np.array(work.dims) + self._row_bytes)
        return Footprint(
            tables + work.input_bytes() + 2 * work.mean_sizes()[2], HOST_OVERHEAD * work.input_bytes()
        )

    @property
    def _row_bytes(self) -> np.ndarray:
        return -(-np.array(self.workload.dims) * BITS[self.format] // 8) + 4

    def draw(self) -> None:
        _ = self._output_samples

    def least_bytes(self) -> dict[str, int]:
        """Returns the bytes that a lookup must move, if each distinct row moves only once."""
        work, batch = self.workload, self.batches[0]
        streamed = batch.ids.nbytes * (1 + work.weighted) + batch.offsets.nbytes + 2 * work.output_size(batch)
        return {"lookup": int(work.distinct_rows(batch) @ self._row_bytes) + streamed}

    def check(self, output: np.ndarray) -> None:
        np.testing.assert_equal(output.dtype, np.float16, "wrong dtype")
        self.check_output(output, rtol=2.0**-11)
