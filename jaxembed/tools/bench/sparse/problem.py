"""The inputs of the sparse and pooled ops, and the NumPy references that contenders must match."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxembed.tools.bench.catalog import Workload
from jaxembed.tools.bench.device import Footprint
from jaxembed.tools.bench.tbe.problem import HOST_OVERHEAD, PERIOD, initial_weights
from jaxembed.tools.bench.timing import INPUT_SETS

BUCKETS = 8
OPS = ("permute", "bucketize", "select", "regroup")


@dataclasses.dataclass(frozen=True)
class SparseProblem:
    """One op on a workload's ids, or on float32 pooled embeddings of its shape."""

    workload: Workload
    op: str

    @property
    def keys(self) -> list[str]:
        return [f"feature{at}" for at in range(len(self.workload.features))]

    @property
    def order(self) -> np.ndarray:
        """The new order of the features, for a permute or a regrouping."""
        return np.random.default_rng(0).permutation(len(self.keys)).astype(np.int32)

    @property
    def samples(self) -> np.ndarray:
        """The samples to select. There are as many as the batch has, with repeats."""
        return np.random.default_rng(0).integers(
            0, self.workload.batch_size, self.workload.batch_size, np.int32
        )

    @property
    def block_sizes(self) -> np.ndarray:
        work = self.workload
        return np.array([-(-work.rows[table] // BUCKETS) for table, _ in work.features], np.int32)

    @property
    def regrouping(self) -> tuple[list[list[str]], list[list[int]], list[list[str]]]:
        """The keys of two arrays, their dims, and the keys of the two results."""

        def halves(items: Any) -> list[Any]:
            return [part.tolist() for part in np.array_split(items, 2)]

        return halves(self.keys), halves(self.workload.feature_dims), halves(np.array(self.keys)[self.order])

    @property
    def footprint(self) -> Footprint:
        work = self.workload
        if self.op == "regroup":
            pooled = 4 * work.mean_sizes()[2]
            return Footprint((INPUT_SETS + 1) * pooled, (INPUT_SETS + 5) * pooled)
        return Footprint(BUCKETS * work.input_bytes(), 2 * HOST_OVERHEAD * work.input_bytes())

    @functools.cached_property
    def input_sets(self) -> list[list[np.ndarray]]:
        """For a regrouping, each set is two pooled arrays. Otherwise it is lengths, offsets and ids."""
        work = self.workload
        if self.op == "regroup":
            period = initial_weights(np.arange(PERIOD)[:, None], np.arange(work.feature_dims.sum()))
            halves = np.split(period.astype("f"), [sum(self.regrouping[1][0])], 1)
            rows = [(np.arange(work.batch_size) + number) % PERIOD for number in range(INPUT_SETS)]
            return [[np.ascontiguousarray(half[x]) for half in halves] for x in rows]
        return [[np.diff(x.offsets).reshape(len(work.features), -1), x.offsets, x.ids] for x in work.batches]

    def obstacle(self) -> str | None:
        """Says why the op cannot run on this workload, or returns None if it can."""
        if self.op == "regroup" and len(self.keys) < 2:
            return "Regrouping needs two features or more."
        if self.op == "bucketize" and self.workload.bad_ids(self.workload.batches[0]):
            return "Bucketizing is checked only on ids that lie within their tables."
        return None

    def size(self, inputs: Sequence[np.ndarray]) -> int:
        """Returns the number of ids in the result."""
        return int((inputs[0][:, self.samples] if self.op == "select" else inputs[0]).sum())

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        """The results for the first input set: a regrouping's two arrays, or else new lengths and ids."""
        inputs = self.input_sets[0]
        if self.op == "regroup":
            columns = np.split(np.concatenate(inputs, 1), np.cumsum(self.workload.feature_dims)[:-1], 1)
            blocks = dict(zip(self.keys, columns, strict=True))
            return [np.concatenate([blocks[key] for key in group], 1) for group in self.regrouping[2]]
        lengths, offsets, ids = inputs
        bags = np.arange(lengths.size).reshape(lengths.shape)
        if self.op == "bucketize":
            bag = np.repeat(bags, lengths.ravel())
            bucket, new = np.divmod(ids, self.block_sizes[bag // self.workload.batch_size])
            counts = np.bincount(bucket * bags.size + bag, minlength=BUCKETS * bags.size)
            return [counts, new[np.argsort(bucket, stable=True)]]
        chosen, rows = (
            bags[self.order] if self.op == "permute" else bags[:, self.samples],
            np.split(ids, offsets[1:-1]),
        )
        return [lengths.ravel()[chosen], np.concatenate([rows[at] for at in chosen.ravel()])]

    def least_bytes(self) -> dict[str, int]:
        """Returns the bytes that must move, counting one read and one write for each value of the result."""
        return {"forward": 2 * 4 * sum(x.size for x in self.expected)}

    def check(self, results: Sequence[np.ndarray]) -> None:
        """Compares the results for the first input set, which may be padded with zeros."""
        for actual, expected in zip(results, self.expected, strict=True):
            wanted = np.pad(expected.ravel(), (0, max(actual.size - expected.size, 0)))
            if not np.array_equal(actual.ravel(), wanted):
                raise AssertionError(f"wrong {self.op}")
