"""Batches of 64-bit keys, some of which are new in every call, and the check of a step on them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxembed.tools.bench.tbe.problem import TbeProblem, compare

ROUNDS = 5  # in `timing.measure`; on a CPU, two more calls come first


class KeyBatch(NamedTuple):
    keys: np.ndarray  # int64, padded to the same length in all batches
    offsets: np.ndarray
    is_new: np.ndarray  # marks every occurrence of the keys that each call replaces by new ones


@dataclasses.dataclass(frozen=True)
class ManagedProblem(TbeProblem):
    """Steps on tables that have first been given `load` times their rows in keys that never return."""

    load: float
    new_share: float  # of a batch's distinct keys
    calls: int  # in each round
    growth: int = 1  # how many times the workload's rows the tables have

    def keys_of(self, table: Any, ids: np.ndarray) -> np.ndarray:
        """Returns a key for each id of a table, by a bijection that scatters them over all 64 bits."""
        numbers = ids.astype(np.uint64) * np.uint64(len(self.workload.rows)) + np.uint64(table) + np.uint64(1)
        return (numbers * np.uint64(0xD1342543DE82EF95)).view(np.int64)

    @functools.cached_property
    def key_batches(self) -> list[KeyBatch]:
        capacity, rng, found = max(len(x.ids) for x in self.batches), np.random.default_rng(0), []
        for ids, offsets, _, _ in self.batches:
            counts = np.diff(offsets[:: self.workload.batch_size])
            keys = self.keys_of(np.repeat(np.arange(len(counts)), counts), ids)
            distinct, index = np.unique(keys, return_inverse=True)
            is_new = (rng.permutation(len(distinct)) < self.new_share * len(distinct))[index]
            padding = (0, capacity - len(keys))
            found.append(KeyBatch(np.pad(keys, padding), offsets, np.pad(is_new, padding)))
        return found

    def fillers(self) -> Iterator[np.ndarray]:
        """Yields the keys that load the tables, for the offsets of the first batch."""
        rng, count = np.random.default_rng(1), len(self.batches[0].ids)
        for _ in range(round(self.load * self.growth * sum(self.workload.rows) / count)):
            yield rng.integers(0, 2**63, len(self.key_batches[0].keys))

    def salts(self) -> np.ndarray:
        """Returns, for each call, what to XOR the keys that must be new with."""
        return np.random.default_rng(2).integers(0, 2**63, ROUNDS * self.calls + 2)

    def least_bytes(self) -> dict[str, int]:
        return {}

    def values(self, rows: Any, columns: Any) -> Any:
        """A step is checked by how it changes rows, as if they were zero before."""
        return 0.0 * (rows + columns)

    def check_step(
        self, read: Callable[[int, np.ndarray], np.ndarray], step: Callable[[], np.ndarray]
    ) -> None:
        """Checks the output and the update of `step`, the first with a gradient, on the first batch.

        `read` takes a table and keys, and returns their rows.
        """
        ids, offsets, _, _ = self.batches[0]
        sample = int(np.diff(offsets[: self.workload.batch_size + 1]).argmax())
        pooled = read(0, self.keys_of(0, ids[offsets[sample] : offsets[sample + 1]])).sum(0)
        before = {table: read(table, self.keys_of(table, rows)) for table, rows, _, _ in self._update_samples}
        compare(step()[sample, : len(pooled)], pooled, 1e-4, "lookup")
        self.check_update(lambda table, rows: read(table, self.keys_of(table, rows)) - before[table])
