"""The inputs of a lookup and a training step, and the NumPy reference that contenders must match."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxembed.tools.bench.catalog import NumpyBatch, Workload
from jaxembed.tools.bench.device import Footprint

LR, EPS = 0.01, 1e-8
PERIOD = 1009  # the tables' initial values repeat after this many rows
HOST_OVERHEAD = 10  # drawing and checking batches takes this many times their size in host memory
_ROUNDING = 1e-6  # the error of a float32 sum, relative to the sum of its terms' magnitudes
_LAST_BIT = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class FeatureIds(NamedTuple):
    """The valid ids of one feature in the first batch."""

    ids: np.ndarray
    weights: np.ndarray  # each id's weight, divided as its bag's pooling requires
    output_offsets: np.ndarray  # where each id's bag starts in the flattened output
    weight_errors: np.ndarray  # a bound on each weight's rounding error


def initial_weights(rows: Any, columns: Any) -> Any:
    """Returns the stacked tables' initial values, which are exact in 16 bits. Any array library will do."""
    return ((rows % PERIOD * 31 + columns * 17) % 251 - 125) / 256


@dataclasses.dataclass(frozen=True)
class TbeProblem:
    """A lookup and a training step on a workload. `with_loss` adds a step that also computes a loss."""

    workload: Workload
    with_loss: bool = dataclasses.field(default=False, kw_only=True)

    @functools.cached_property
    def batches(self) -> list[NumpyBatch]:
        return self.workload.batches

    @functools.cached_property
    def cotangent(self) -> np.ndarray:
        """The flat output gradient of a step, and the target of the loss. Smaller outputs use its start."""
        size = max(map(self.workload.output_size, self.batches))
        return np.random.default_rng(0).standard_normal(size, np.float32)

    def values(self, rows: Any, columns: Any) -> Any:
        return initial_weights(rows, columns)

    def first_row(self, table: int) -> int:
        """Returns the row at which a table starts, in the stack of all tables with its dim."""
        work = self.workload
        return sum(work.rows[at] for at in range(table) if work.dims[at] == work.dims[table])

    @property
    def footprint(self) -> Footprint:
        work = self.workload
        tables, output = np.sum(work.row_bytes(), 0) @ np.array(work.rows, float), 4 * work.mean_sizes()[2]
        return Footprint(
            tables + work.input_bytes() + 2 * output, HOST_OVERHEAD * work.input_bytes() + output
        )

    def least_bytes(self) -> dict[str, int]:
        return self.workload.least_bytes(self.batches[0])

    def draw(self) -> None:
        """Draws the inputs and works out the expected results now, rather than on first use."""
        _ = self.cotangent, self._output_samples, self._update_samples

    def check_output(self, output: np.ndarray, rtol: float = 1e-7) -> None:
        """Compares a sample of the first batch's output."""
        for offset, expected, tolerance in self._output_samples:
            actual = output.ravel()[offset : offset + len(expected)]
            compare(actual, expected, tolerance + rtol * abs(expected), "lookup")

    @functools.cached_property
    def _output_samples(self) -> list[tuple[int, np.ndarray, float]]:
        samples = []
        for feature, (table, _) in enumerate(self.workload.features):
            ids, weights, output_offsets, weight_errors = self.feature_ids(feature)
            for offset in output_offsets[:: len(output_offsets) // 16 + 1]:
                mine = output_offsets == offset
                expected = weights[mine] @ self._rows(table, ids[mine])
                samples.append(
                    (offset, expected, 1e-4 + _error_growth(mine.sum()) * weight_errors[mine].sum() / 2)
                )
        return samples

    def check_weight_gradient(self, gradient: np.ndarray) -> None:
        """Compares a sample of the gradient of the first batch's per-sample weights."""
        first = 0
        for feature, (table, _) in enumerate(self.workload.features):
            ids, _, output_offsets, _ = self.feature_ids(feature)
            at = np.arange(0, len(ids), len(ids) // 16 + 1)
            expected = (self._rows(table, ids[at]) * self._cotangents(table, output_offsets[at])).sum(1)
            compare(gradient[first + at], expected, 1e-4, "weight gradient")
            first += len(ids)

    def check_update(self, read_rows: Callable[[int, np.ndarray], np.ndarray]) -> None:
        """Compares rows of every table, the hottest among them, after one step on the first batch."""
        for table, rows, expected, tolerance in self._update_samples:
            compare(read_rows(table, rows), expected, tolerance, "update")

    @functools.cached_property
    def _update_samples(self) -> list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        work, readers, samples = self.workload, collections.defaultdict(list), []
        for feature, (table, _) in enumerate(work.features):
            readers[table].append(feature)
        for table, features in readers.items():
            ids, weights, output_offsets, weight_errors = map(
                np.concatenate, zip(*map(self.feature_ids, features), strict=True)
            )
            if not len(ids):
                continue
            distinct, counts = np.unique(ids, return_counts=True)
            rows = np.array([distinct[counts.argmax()], *ids[np.linspace(0, len(ids) - 1, 8, dtype=int)]])
            gradients, error = np.zeros((2, len(rows), work.dims[table]))
            for at, row in enumerate(rows):
                mine = np.flatnonzero(ids == row)
                starts, bags = np.unique(output_offsets[mine], return_inverse=True)
                terms = self._cotangents(table, starts)
                gradients[at] = np.bincount(bags, weights[mine]) @ terms
                error[at] = np.bincount(bags, weight_errors[mine]) @ abs(terms) * _error_growth(len(mine))
            expected = self._rows(table, rows) - self._first_step(gradients)
            # Adagrad normalizes the gradient, so near zero a rounding error changes the step a lot.
            tolerance = 1e-5 + abs(self._first_step(gradients + error) - self._first_step(gradients - error))
            tolerance += _LAST_BIT[work.dtype] * np.maximum(abs(expected), 0.5)
            samples.append((table, rows, expected, tolerance))
        return samples

    def feature_ids(self, feature: int) -> FeatureIds:
        work, batch = self.workload, self.batches[0]
        (table, pooling), dims, sizes = work.features[feature], work.feature_dims, batch.sizes[feature]
        edges = batch.offsets[batch.sizes[:feature].sum() :][: sizes.sum() + 1]
        positions, lengths = np.arange(edges[0], edges[-1]), np.diff(edges)
        if not work.pooled:
            output_offsets = positions * dims[feature]
        elif work.ranks:
            blocks = np.pad(np.cumsum(batch.sizes.T * dims), (1, 0))[feature : -1 : len(dims)]
            bags = [
                first + np.arange(size) * dims[feature] for first, size in zip(blocks, sizes, strict=True)
            ]
            output_offsets = np.repeat(np.concatenate(bags), lengths)
        else:
            output_offsets = np.repeat(
                np.arange(work.batch_size) * dims.sum() + dims[:feature].sum(), lengths
            )
        weights = np.ones(len(positions)) if batch.weights is None else batch.weights[positions].astype(float)
        ids = batch.ids[positions]
        weights, weight_errors = _divide_by_pooling(weights, ids != -1, lengths, pooling)
        valid = (ids >= 0) & (ids < work.rows[table])
        return FeatureIds(ids[valid], weights[valid], output_offsets[valid], weight_errors[valid])

    def _first_step(self, gradients: np.ndarray) -> np.ndarray:
        if self.workload.optimizer == "sgd":
            return LR * gradients
        by_row = self.workload.optimizer == "rowwise_adagrad"
        squares = np.mean(gradients**2, 1, keepdims=True) if by_row else gradients**2
        return LR * gradients / (np.sqrt(squares) + EPS)

    def _cotangents(self, table: int, output_offsets: np.ndarray) -> np.ndarray:
        return self.cotangent[output_offsets[:, None] + np.arange(self.workload.dims[table])]

    def _rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        rows = self.first_row(table) + ids.astype(np.int64)
        return self.values(rows[:, None], np.arange(self.workload.dims[table]))


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: Any, what: str) -> None:
    errors = abs(actual.astype(float) - expected)
    if len(wrong := np.flatnonzero(~(errors <= tolerance))):
        found, wanted = actual.ravel()[wrong[0]], expected.ravel()[wrong[0]]
        raise AssertionError(f"wrong {what}: {float(found):.7g} instead of {wanted:.7g}")


def _error_growth(terms: int) -> float:
    """Returns the factor by which a very long sum's error may exceed `_ROUNDING`."""
    return max(terms**0.5 / 100, 1)


def _divide_by_pooling(
    weights: np.ndarray, counts: np.ndarray, lengths: np.ndarray, pooling: str
) -> tuple[np.ndarray, np.ndarray]:
    """Divides weights by their bag's divisor. Also returns a bound on each result's error in float32."""
    if pooling == "sum":
        return weights, _ROUNDING * abs(weights)
    bag = np.repeat(np.arange(len(lengths)), lengths)
    terms = {"mean": np.ones_like(weights), "weighted_mean": weights, "sqrtn": weights**2}[pooling] * counts
    totals, magnitudes = (np.bincount(bag, x)[bag] for x in (terms, abs(terms)))
    totals = np.where(totals == 0, np.inf, totals)
    weights = weights / (np.sqrt(totals) if pooling == "sqrtn" else totals)
    return weights, _ROUNDING * abs(weights) * (1 + magnitudes / abs(totals))
