"""The inputs that all contenders share, and the NumPy reference that each is checked against."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxembed.bench.catalog import Batch, Workload

LR, EPS = 0.01, 1e-8
INPUT_SETS = 3
PERIOD = 1009  # rows, after which the first values repeat


def initial_weights(rows: Any, columns: Any) -> Any:
    """The stacked tables' values at these integer positions, in any array library. Exact in float16."""
    return ((rows % PERIOD * 31 + columns * 17) % 251 - 125) / 256


@dataclasses.dataclass(frozen=True)
class Problem:
    workload: Workload

    @functools.cached_property
    def batches(self) -> list[Batch]:
        return [self.workload.draw(seed) for seed in range(INPUT_SETS)]

    @functools.cached_property
    def cotangent(self) -> np.ndarray:
        """The flat output gradient of a step, and the target of the loss. Smaller outputs use its start."""
        size = max(map(self.workload.output_size, self.batches))
        return np.random.default_rng(0).standard_normal(size, np.float32)

    def values(self, rows: Any, columns: Any) -> Any:
        return initial_weights(rows, columns)

    def first_row(self, table: int) -> int:
        """Among the tables of its dim."""
        work = self.workload
        return sum(work.rows[at] for at in range(table) if work.dims[at] == work.dims[table])

    def check_output(self, output: np.ndarray, rtol: float = 1e-7) -> None:
        """Compares a sample of the first batch's output."""
        for table, dim in enumerate(self.workload.dims):
            ids, weights, places = self.entries(table)
            for place in places[:: len(places) // 16 + 1]:
                expected = weights[places == place] @ self._rows(table, ids[places == place])
                actual = output.ravel()[place : place + dim]
                np.testing.assert_allclose(actual, expected, rtol, atol=1e-4, err_msg="wrong lookup")

    def check_weight_gradient(self, gradient: np.ndarray) -> None:
        """Compares a sample of the gradient of the first batch's per-sample weights."""
        first = 0
        for table, dim in enumerate(self.workload.dims):
            ids, _, places = self.entries(table)
            at = np.arange(0, len(ids), len(ids) // 16 + 1)
            expected = (self._rows(table, ids[at]) * self.cotangent[places[at, None] + np.arange(dim)]).sum(1)
            np.testing.assert_allclose(
                gradient[first + at], expected, atol=1e-4, err_msg="wrong weight gradient"
            )
            first += len(ids)

    def check_update(self, read_rows: Callable[[int, np.ndarray], np.ndarray]) -> None:
        """Compares rows of every table, the hottest among them, after one step on the first batch."""
        work = self.workload
        tolerance = 1e-5 if work.dtype == "float32" else 2.0**-11  # one float16 step near 0.5
        for table, dim in enumerate(work.dims):
            ids, weights, places = self.entries(table)
            rows = np.array([np.bincount(ids).argmax(), *ids[np.linspace(0, len(ids) - 1, 8, dtype=int)]])
            gradients = np.array(
                [
                    weights[ids == row] @ self.cotangent[places[ids == row, None] + np.arange(dim)]
                    for row in rows
                ]
            )
            squares = gradients**2 if work.rule == "adam" else np.mean(gradients**2, 1, keepdims=True)
            expected = self._rows(table, rows) - LR * gradients / (np.sqrt(squares) + EPS)
            np.testing.assert_allclose(
                read_rows(table, rows), expected, atol=tolerance, err_msg="wrong update"
            )

    def entries(self, table: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A table's ids in the first batch, their weights, and each one's place in the flat output."""
        work, batch = self.workload, self.batches[0]
        dims, sizes = np.array(work.dims), batch.sizes[table]
        edges = batch.offsets[batch.sizes[:table].sum() :][: sizes.sum() + 1]
        positions = np.arange(edges[0], edges[-1])
        if not work.pooled:
            places = positions * dims[table]
        elif work.ranks:
            blocks = np.pad(np.cumsum(batch.sizes.T * dims), (1, 0))[table : -1 : len(dims)]
            bags = [first + np.arange(size) * dims[table] for first, size in zip(blocks, sizes, strict=True)]
            places = np.repeat(np.concatenate(bags), np.diff(edges))
        else:
            places = np.repeat(np.arange(work.batch) * dims.sum() + dims[:table].sum(), np.diff(edges))
        weights = np.ones(len(positions)) if batch.weights is None else batch.weights[positions].astype(float)
        return batch.ids[positions], weights, places

    def _rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        rows = self.first_row(table) + ids.astype(np.int64)
        return self.values(rows[:, None], np.arange(self.workload.dims[table]))
