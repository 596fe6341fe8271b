"""The inputs that all contenders share, and what each is checked against."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxembed.bench.catalog import Workload
from jaxembed.bench.tbe.problem import initial_weights

CALLS, BUCKETS = 30, 8
OPS = ("permute", "bucketize", "select", "regroup")


@dataclasses.dataclass(frozen=True)
class Routed:
    """One op on a workload's ids, or on float32 pooled embeddings of its shape."""

    workload: Workload
    op: str

    @property
    def keys(self) -> list[str]:
        return [f"feature{at}" for at in range(len(self.workload.rows))]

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
        return -(-np.array(self.workload.rows, np.int32) // BUCKETS)

    @property
    def regrouping(self) -> tuple[list[list[str]], list[list[int]], list[list[str]]]:
        """The keys of two arrays, their dims, and the keys of the two results."""

        def halves(items: Any) -> list[Any]:
            return [part.tolist() for part in np.array_split(items, 2)]

        return halves(self.keys), halves(self.workload.dims), halves(np.array(self.keys)[self.order])

    def inputs(self, number: int) -> list[np.ndarray]:
        """Two pooled arrays for a regrouping; else `[features, batch]` lengths, offsets and ids."""
        work = self.workload
        if self.op == "regroup":
            pooled = initial_weights(np.arange(work.batch)[:, None] + number, np.arange(sum(work.dims)))
            return [x.astype("f", order="C") for x in np.split(pooled, [sum(self.regrouping[1][0])], 1)]
        batch = work.draw(number)
        return [np.diff(batch.offsets).reshape(len(work.rows), -1), batch.offsets, batch.ids]

    def size(self, inputs: Sequence[np.ndarray]) -> int:
        """How many ids the result has."""
        return int((inputs[0][:, self.samples] if self.op == "select" else inputs[0]).sum())

    def expected(self) -> list[np.ndarray]:
        """For the first inputs: the two results of a regrouping, or else the new lengths and ids."""
        inputs = self.inputs(0)
        if self.op == "regroup":
            columns = np.split(np.concatenate(inputs, 1), np.cumsum(self.workload.dims)[:-1], 1)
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

    def least_bytes(self) -> int:
        """If what is written is read once too."""
        return 2 * 4 * sum(x.size for x in self.expected())

    def check(self, results: Sequence[np.ndarray]) -> None:
        """Results may end in padding."""
        for actual, expected in zip(results, self.expected(), strict=True):
            wanted = np.pad(expected.ravel(), (0, max(actual.size - expected.size, 0)))
            np.testing.assert_array_equal(actual.ravel(), wanted, f"wrong {self.op}")
