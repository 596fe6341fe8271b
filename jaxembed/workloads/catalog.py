"""The benchmark's workloads, drawn with NumPy so that every contender sees the same ids."""

import dataclasses
from typing import NamedTuple

import numpy as np

# The table heights and bag sizes of MLPerf's DLRM-DCNv2 on Criteo, with heights capped at four million.
_CAP = 4_000_000
_DLRM_ROWS = (_CAP, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _CAP, 3067956, 405282, 10, 2209, 11938, 155,
              4, 976, 14, _CAP, _CAP, _CAP, 590152, 12973, 108, 36)  # fmt: skip
_DLRM_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_SCATTER = 2654435761  # a prime, which spreads the popular ranks over the table


class Batch(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # bags are ordered by table, then by sample


@dataclasses.dataclass(frozen=True)
class Workload:
    """One sum-pooled feature per table."""

    rows: tuple[int, ...]
    dim: int
    dtype: str
    batch: int
    bag_sizes: tuple[int, ...]  # the mean of each table
    ragged: bool = False  # lengths are then uniform from 0 to twice the mean
    exponent: float | None = None  # of the ids' power law; None for uniform ids

    def draw(self, seed: int) -> Batch:
        rng = np.random.default_rng(seed)
        lengths = [
            rng.integers(0, 2 * size + 1, self.batch) if self.ragged else np.full(self.batch, size)
            for size in self.bag_sizes
        ]
        ids = [self._ids(rng.random(n.sum()), rows) for rows, n in zip(self.rows, lengths, strict=True)]
        offsets = np.pad(np.cumsum(lengths), (1, 0))
        return Batch(np.concatenate(ids).astype(np.int32), offsets.astype(np.int32))

    def _ids(self, quantiles: np.ndarray, rows: int) -> np.ndarray:
        if self.exponent is None:
            return (quantiles * rows).astype(np.int64)
        power = 1 - self.exponent
        ranks = (1 + quantiles * ((rows + 1.0) ** power - 1)) ** (1 / power)
        return np.clip(ranks.astype(np.int64) - 1, 0, rows - 1) * _SCATTER % rows

    def least_bytes(self, batch: Batch) -> dict[str, int]:
        """What a lookup, and a row-wise Adagrad step, must move if each distinct row moves only once."""
        edges = batch.offsets[:: self.batch]
        distinct = sum(len(np.unique(ids)) for ids in np.split(batch.ids, edges[1:-1]))
        row = self.dim * (4 if self.dtype == "float32" else 2)
        streamed = batch.ids.nbytes + batch.offsets.nbytes + self.batch * len(self.rows) * self.dim * 4
        forward = streamed + distinct * row
        return {"forward": forward, "step": forward + streamed + 2 * distinct * (row + 4)}


WORKLOADS = {
    "uniform": Workload((2_000_000,) * 16, 128, "float32", 8192, (32,) * 16),
    "zipf": Workload((2_000_000,) * 16, 128, "float32", 8192, (32,) * 16, ragged=True, exponent=1.05),
    "dlrm": Workload(_DLRM_ROWS, 128, "float32", 16384, _DLRM_BAGS, exponent=1.05),
    "onehot": Workload(_DLRM_ROWS, 128, "float32", 65536, (1,) * 26, exponent=1.05),
    "narrow": Workload((1_000_000,) * 64, 32, "float16", 4096, (16,) * 64, ragged=True),
}
