"""The benchmark's workloads, drawn with NumPy so that every contender sees the same ids."""

import dataclasses
from typing import NamedTuple

import numpy as np

# The table heights and bag sizes of MLPerf's DLRM-DCNv2 on Criteo.
_MOST = 40_000_000
MLPERF_ROWS = (_MOST, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _MOST, 3067956, 405282, 10, 2209, 11938,
               155, 4, 976, 14, _MOST, _MOST, _MOST, 590152, 12973, 108, 36)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_DLRM_ROWS = tuple(min(rows, 4_000_000) for rows in MLPERF_ROWS)  # so that one GPU holds them
_SCATTER = 2654435761  # a prime, which spreads the popular ranks over the table


class Batch(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # bags are ordered by table, then by rank and sample
    weights: np.ndarray | None
    sizes: np.ndarray  # [tables, ranks]: the number of bags


@dataclasses.dataclass(frozen=True)
class Workload:
    """One feature per table."""

    rows: tuple[int, ...]
    dims: tuple[int, ...]
    dtype: str
    batch: int
    bag_sizes: tuple[int, ...]  # the mean of each table
    ragged: bool = False  # lengths are then uniform from 0 to twice the mean
    exponent: float | None = None  # of the ids' power law; None for uniform ids
    rule: str = "rowwise_adagrad"  # or "adam"
    weighted: bool = False
    learns_weights: bool = False  # a step then gives their gradient too
    pooled: bool = True  # by sum
    ranks: int = 0  # for variable batch sizes: each then sends from 0 to twice its share of the batch

    def draw(self, seed: int) -> Batch:
        rng = np.random.default_rng(seed)
        sizes = np.full((len(self.rows), 1), self.batch)
        if self.ranks:
            sizes = rng.integers(0, 2 * self.batch // self.ranks + 1, (len(self.rows), self.ranks))
        lengths = [
            rng.integers(0, 2 * size + 1, bags) if self.ragged else np.full(bags, size)
            for size, bags in zip(self.bag_sizes, sizes.sum(1), strict=True)
        ]
        ids = [self._ids(rng.random(n.sum()), rows) for rows, n in zip(self.rows, lengths, strict=True)]
        offsets = np.pad(np.cumsum(np.concatenate(lengths)), (1, 0))
        weights = rng.uniform(0.5, 1.5, offsets[-1]).astype(np.float32) if self.weighted else None
        return Batch(np.concatenate(ids).astype(np.int32), offsets.astype(np.int32), weights, sizes)

    def output_size(self, batch: Batch) -> int:
        return int(batch.sizes.sum(1) @ self.dims) if self.pooled else len(batch.ids) * self.dims[0]

    def _ids(self, quantiles: np.ndarray, rows: int) -> np.ndarray:
        if self.exponent is None:
            return (quantiles * rows).astype(np.int64)
        power = 1 - self.exponent
        ranks = (1 + quantiles * ((rows + 1.0) ** power - 1)) ** (1 / power)
        return np.clip(ranks.astype(np.int64) - 1, 0, rows - 1) * _SCATTER % rows

    def distinct_rows(self, batch: Batch) -> np.ndarray:
        """How many rows of each table the batch reads."""
        edges = batch.offsets[np.cumsum(batch.sizes.sum(1))[:-1]]
        return np.array([len(np.unique(ids)) for ids in np.split(batch.ids, edges)])

    def least_bytes(self, batch: Batch) -> dict[str, int]:
        """What a lookup and a step must move, if each distinct row moves only once."""
        distinct = self.distinct_rows(batch)
        rows = int(distinct @ self.dims) * (4 if self.dtype == "float32" else 2)
        state = int(8 * distinct @ self.dims if self.rule == "adam" else 4 * distinct.sum())
        streamed = batch.ids.nbytes * (1 + self.weighted) + batch.offsets.nbytes + self.output_size(batch) * 4
        step = 2 * streamed + 3 * rows + 2 * state + batch.ids.nbytes * self.learns_weights
        return {"forward": streamed + rows, "step": step}


_ZIPF = Workload((2_000_000,) * 16, (128,) * 16, "float32", 8192, (32,) * 16, ragged=True, exponent=1.05)
_MIXED_DIMS = ((8, 12, 16, 20, 24, 32, 48, 64, 96, 100, 128, 160, 192, 256) * 3)[-40:]

HEADLINE = {
    "uniform": dataclasses.replace(_ZIPF, ragged=False, exponent=None),
    "zipf": _ZIPF,
    "dlrm": Workload(_DLRM_ROWS, (128,) * 26, "float32", 16384, MLPERF_BAGS, exponent=1.05),
    "onehot": Workload(_DLRM_ROWS, (128,) * 26, "float32", 65536, (1,) * 26, exponent=1.05),
    "narrow": Workload((1_000_000,) * 64, (32,) * 64, "float16", 4096, (16,) * 64, ragged=True),
}
WORKLOADS = HEADLINE | {
    "adam": dataclasses.replace(_ZIPF, rule="adam"),
    "weighted": dataclasses.replace(_ZIPF, weighted=True),
    "learned": dataclasses.replace(_ZIPF, weighted=True, learns_weights=True),
    "mixed": dataclasses.replace(_ZIPF, rows=(1_000_000,) * 40, dims=_MIXED_DIMS, bag_sizes=(12,) * 40),
    "small": dataclasses.replace(_ZIPF, batch=512),
    "variable": dataclasses.replace(_ZIPF, ranks=8),
    "sequence": dataclasses.replace(_ZIPF, batch=1024, pooled=False),
}
