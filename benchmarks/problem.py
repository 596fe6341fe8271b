"""The inputs that all contenders share, and the NumPy reference that each is checked against."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxembed.workloads.catalog import Batch, Workload

LR, EPS = 0.01, 1e-8
INPUT_SETS = 3


def initial_weights(rows: Any, columns: Any) -> Any:
    """The stacked tables' values at these integer positions, in any array library. Exact in float16."""
    return ((rows % 1009 * 31 + columns * 17) % 251 - 125) / 256


@dataclasses.dataclass(frozen=True)
class Problem:
    workload: Workload

    @functools.cached_property
    def batches(self) -> list[Batch]:
        return [self.workload.draw(seed) for seed in range(INPUT_SETS)]

    @functools.cached_property
    def cotangent(self) -> np.ndarray:
        """The output gradient of a step, and the target of the loss."""
        shape = (self.workload.batch, len(self.workload.rows) * self.workload.dim)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def check_output(self, output: np.ndarray) -> None:
        """Compares a sample of the first batch's pooled output."""
        work, (ids, offsets) = self.workload, self.batches[0]
        output = output.reshape(work.batch, len(work.rows), work.dim)
        for table in range(len(work.rows)):
            for sample in np.linspace(0, work.batch - 1, 16, dtype=int):
                bag = table * work.batch + sample
                expected = self._rows(table, ids[offsets[bag] : offsets[bag + 1]]).sum(0)
                np.testing.assert_allclose(output[sample, table], expected, atol=1e-4, err_msg="wrong lookup")

    def check_update(self, read_rows: Callable[[np.ndarray], np.ndarray]) -> None:
        """Compares rows of every table, the hottest among them, after one step on the first batch."""
        work, (ids, offsets) = self.workload, self.batches[0]
        cotangent = self.cotangent.reshape(work.batch, len(work.rows), work.dim)
        rows, expected = [], []
        for table in range(len(work.rows)):
            edges = offsets[table * work.batch : (table + 1) * work.batch + 1]
            mine = ids[edges[0] : edges[-1]]
            samples = np.repeat(np.arange(work.batch), np.diff(edges))
            for row in {np.bincount(mine).argmax(), *mine[:: len(mine) // 8 + 1]}:
                gradient = cotangent[samples[mine == row], table].sum(0, np.float64)
                change = LR * gradient / (np.sqrt(np.mean(gradient**2)) + EPS)
                rows.append(sum(work.rows[:table]) + row)
                expected.append(self._rows(table, np.array([row]))[0] - change)
        tolerance = 1e-5 if work.dtype == "float32" else 2.0**-11  # one float16 step near 0.5
        np.testing.assert_allclose(
            read_rows(np.array(rows)), expected, atol=tolerance, err_msg="wrong update"
        )

    def _rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        rows = sum(self.workload.rows[:table]) + ids.astype(np.int64)
        return initial_weights(rows[:, None], np.arange(self.workload.dim))
