"""The inputs that all contenders share, and what each is checked against."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxembed.tools.bench.catalog import Workload
from jaxembed.tools.bench.device import Footprint
from jaxembed.tools.bench.tbe.problem import DRAWING, PERIOD, initial_weights
from jaxembed.tools.bench.timing import INPUT_SETS

BUCKETS = 8
OPS = ("permute", "bucketize", "select", "regroup")


@dataclasses.dataclass(frozen=True)
class Routed:
    """One op on a workload's ids, or on float32 pooled embeddings of its shape."""

    workload: Workload
    op: str

    @property
    def keys(self) -> list[str]:
        return [f"feature{at}" for at in range(len(self.workload.features))]

    @property
    def order(self) -> np.ndarray:
        """Of the features, after a permute or a regrouping."""
        return np.random.default_rng(0).permutation(len(self.keys)).astype(np.int32)

    @property
    def samples(self) -> np.ndarray:
        """To select: as many as the batch has, with repeats."""
        return np.random.default_rng(0).integers(0, self.workload.batch, self.workload.batch, np.int32)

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
        return Footprint(BUCKETS * work.input_bytes(), 2 * DRAWING * work.input_bytes())

    @functools.cached_property
    def input_sets(self) -> list[list[np.ndarray]]:
        """Each has two pooled arrays for a regrouping; else `[features, batch]` lengths, offsets and ids."""
        work = self.workload
        if self.op == "regroup":
            period = initial_weights(np.arange(PERIOD)[:, None], np.arange(work.feature_dims.sum()))
            halves = np.split(period.astype("f"), [sum(self.regrouping[1][0])], 1)
            rows = [(np.arange(work.batch) + number) % PERIOD for number in range(INPUT_SETS)]
            return [[np.ascontiguousarray(half[x]) for half in halves] for x in rows]
        return [[np.diff(x.offsets).reshape(len(work.features), -1), x.offsets, x.ids] for x in work.batches]

    def obstacle(self) -> str | None:
        """Why the op does not suit the workload."""
        if self.op == "regroup" and len(self.keys) < 2:
            return "Regrouping needs two features or more."
        if self.op == "bucketize" and self.workload.bad_ids(self.workload.batches[0]):
            return "Bucketizing is checked only on ids that lie within their tables."
        return None

    def size(self, inputs: Sequence[np.ndarray]) -> int:
        """How many ids the result has."""
        return int((inputs[0][:, self.samples] if self.op == "select" else inputs[0]).sum())

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        """For the first inputs: the two results of a regrouping, or else the new lengths and ids."""
        inputs = self.input_sets[0]
        if self.op == "regroup":
            columns = np.split(np.concatenate(inputs, 1), np.cumsum(self.workload.feature_dims)[:-1], 1)
            blocks = dict(zip(self.keys, columns, strict=True))
            return [np.concatenate([blocks[key] for key in group], 1) for group in self.regrouping[2]]
        lengths, offsets, ids = inputs
        bags = np.arange(lengths.size).reshape(lengths.shape)
        if self.op == "bucketize":
            bag = np.repeat(bags, lengths.ravel())
            bucket, new = np.divmod(ids, self.block_sizes[bag // self.workload.batch])
            counts = np.bincount(bucket * bags.size + bag, minlength=BUCKETS * bags.size)
            return [counts, new[np.argsort(bucket, stable=True)]]
        chosen, rows = (
            bags[self.order] if self.op == "permute" else bags[:, self.samples],
            np.split(ids, offsets[1:-1]),
        )
        return [lengths.ravel()[chosen], np.concatenate([rows[at] for at in chosen.ravel()])]

    def least_bytes(self) -> dict[str, int]:
        """If what is written is read once too."""
        return {"forward": 2 * 4 * sum(x.size for x in self.expected)}

    def check(self, results: Sequence[np.ndarray]) -> None:
        """Results may end in padding."""
        for actual, expected in zip(results, self.expected, strict=True):
            wanted = np.pad(expected.ravel(), (0, max(actual.size - expected.size, 0)))
            if not np.array_equal(actual.ravel(), wanted):
                raise AssertionError(f"wrong {self.op}")
