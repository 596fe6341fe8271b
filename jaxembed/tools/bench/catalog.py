"""The benchmark's workloads, drawn with NumPy so that every contender sees the same ids."""

import concurrent.futures
import dataclasses
import functools
import math
from typing import NamedTuple, Self

import numpy as np

from jaxembed.backends.descriptors import PADDING_ID
from jaxembed.data.specs import Pooling
from jaxembed.tools.bench.timing import INPUT_SETS

# The rows and bag sizes of the tables of MLPerf's DLRM-DCNv2 on Criteo.
_MOST = 40_000_000
MLPERF_ROWS = (_MOST, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _MOST, 3067956, 405282, 10, 2209, 11938,
               155, 4, 976, 14, _MOST, _MOST, _MOST, 590152, 12973, 108, 36)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_DLRM_ROWS = tuple(min(rows, 4_000_000) for rows in MLPERF_ROWS)  # so that one GPU holds them
_SCATTER = 2654435761  # a prime, which scatters the popular ranks over the table
# For each optimizer, the number of state arrays that are as large as the table.
OPTIMIZERS = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 0, "adam": 2}


class Feature(NamedTuple):
    table: int
    pooling: Pooling = "sum"


class NumpyBatch(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # bags are ordered by feature, then by rank and sample
    weights: np.ndarray | None
    sizes: np.ndarray  # [features, ranks]: the number of bags


@dataclasses.dataclass(frozen=True)
class Workload:
    """Tables, each with one feature, and how to draw batches for them."""

    rows: tuple[int, ...]
    dims: tuple[int, ...]
    dtype: str
    batch_size: int
    bag_sizes: tuple[int, ...]  # the mean of each feature
    ragged: bool = False  # lengths are then uniform from 0 to twice the mean
    exponent: float | None = None  # of the ids' power law; None for uniform ids, and infinity for one id
    optimizer: str = "rowwise_adagrad"
    weighted: bool = False
    learns_weights: bool = False  # a step then also computes the gradient of the per-id weights
    pooled: bool = True
    ranks: int = 0  # if set, batch sizes vary: each rank sends from 0 to 2 * batch_size / ranks samples
    long_bag: int = 0  # if set, the first feature's middle bag has this many ids

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        return tuple(map(Feature, range(len(self.rows))))

    @functools.cached_property
    def feature_dims(self) -> np.ndarray:
        return np.array([self.dims[feature.table] for feature in self.features])

    @functools.cached_property
    def batches(self) -> list[NumpyBatch]:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return list(threads.map(self.draw, range(INPUT_SETS)))

    def resized(self, max_rows: int | None, batch_size: int | None) -> Self:
        rows = tuple(min(rows, max_rows or rows) for rows in self.rows)
        return dataclasses.replace(self, rows=rows, batch_size=batch_size or self.batch_size)

    def mean_sizes(self) -> tuple[float, float, float]:
        """Returns the mean number of bags, ids and output values in a batch, without drawing one."""
        bags = self.batch_size * len(self.features)
        ids = self.batch_size * sum(self.bag_sizes) + self.long_bag
        return (
            bags,
            ids,
            self.batch_size * sum(self.feature_dims.tolist()) if self.pooled else ids * self.dims[0],
        )

    def input_bytes(self) -> float:
        """Returns the bytes of all batches together."""
        bags, ids, _ = self.mean_sizes()
        return INPUT_SETS * 4 * (bags + ids * (1 + self.weighted))

    def row_bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes of one row of each table, and the bytes of that row's optimizer state."""
        dims, state = np.array(self.dims, float), 4 * (self.optimizer == "rowwise_adagrad")
        return dims * (4 if self.dtype == "float32" else 2), state + 4 * OPTIMIZERS[self.optimizer] * dims

    def draw(self, seed: int) -> NumpyBatch:
        rng = np.random.default_rng(seed)
        sizes = np.full((len(self.rows), 1), self.batch_size)
        if self.ranks:
            sizes = rng.integers(0, 2 * self.batch_size // self.ranks + 1, (len(self.rows), self.ranks))
        lengths = [
            rng.integers(0, 2 * size + 1, bags) if self.ragged else np.full(bags, size)
            for size, bags in zip(self.bag_sizes, sizes.sum(1), strict=True)
        ]
        if self.long_bag:
            lengths[0][len(lengths[0]) // 2] = self.long_bag
        ids = [self._ids(rng.random(n.sum()), rows) for rows, n in zip(self.rows, lengths, strict=True)]
        offsets = np.pad(np.cumsum(np.concatenate(lengths)), (1, 0))
        weights = rng.uniform(0.5, 1.5, offsets[-1]).astype(np.float32) if self.weighted else None
        return NumpyBatch(np.concatenate(ids).astype(np.int32), offsets.astype(np.int32), weights, sizes)

    def output_size(self, batch: NumpyBatch) -> int:
        return int(batch.sizes.sum(1) @ self.feature_dims) if self.pooled else len(batch.ids) * self.dims[0]

    def _ids(self, quantiles: np.ndarray, rows: int) -> np.ndarray:
        if self.exponent is None:
            return (quantiles * rows).astype(np.int64)
        power = 1 - self.exponent
        ranks = (1 + quantiles * ((rows + 1.0) ** power - 1)) ** (1 / power)
        return np.clip(ranks.astype(np.int64) - 1, 0, rows - 1) * _SCATTER % rows

    def distinct_rows(self, batch: NumpyBatch) -> np.ndarray:
        """Counts the distinct rows of each table that the batch reads."""
        return np.array([len(np.unique(ids)) for ids in self._valid_ids(batch)])

    def bad_ids(self, batch: NumpyBatch) -> int:
        return int((batch.ids != PADDING_ID).sum()) - sum(map(len, self._valid_ids(batch)))

    def _valid_ids(self, batch: NumpyBatch) -> list[np.ndarray]:
        """Returns, for each table, the batch's ids that lie within it."""
        edges = batch.offsets[np.cumsum(batch.sizes.sum(1))[:-1]]
        read = [[batch.ids[:0]] for _ in self.rows]
        for (table, _), ids in zip(self.features, np.split(batch.ids, edges), strict=True):
            read[table].append(ids[(ids >= 0) & (ids < self.rows[table])])
        return list(map(np.concatenate, read))

    def least_bytes(self, batch: NumpyBatch) -> dict[str, int]:
        """Returns the bytes that a lookup and a step must move, if each distinct row moves only once."""
        distinct = self.distinct_rows(batch)
        rows, state = (int(distinct @ each) for each in self.row_bytes())
        streamed = batch.ids.nbytes * (1 + self.weighted) + batch.offsets.nbytes + self.output_size(batch) * 4
        step = 2 * streamed + 3 * rows + 2 * state + batch.ids.nbytes * self.learns_weights
        return {"lookup": streamed + rows, "step": step}


_ZIPF = Workload((2_000_000,) * 16, (128,) * 16, "float32", 8192, (32,) * 16, ragged=True, exponent=1.05)
_MIXED_DIMS = ((8, 12, 16, 20, 24, 32, 48, 64, 96, 100, 128, 160, 192, 256) * 3)[-40:]
_MANY_DIMS = ((16, 32, 48, 64, 96, 128) * 67)[:400]

HEADLINE = {
    "uniform": dataclasses.replace(_ZIPF, ragged=False, exponent=None),
    "zipf": _ZIPF,
    "dlrm": Workload(_DLRM_ROWS, (128,) * 26, "float32", 16384, MLPERF_BAGS, exponent=1.05),
    "onehot": Workload(_DLRM_ROWS, (128,) * 26, "float32", 65536, (1,) * 26, exponent=1.05),
    "narrow": Workload((1_000_000,) * 64, (32,) * 64, "float16", 4096, (16,) * 64, ragged=True),
}
VARIANTS = {
    "adam": dataclasses.replace(_ZIPF, optimizer="adam"),
    "weighted": dataclasses.replace(_ZIPF, weighted=True),
    "learned": dataclasses.replace(_ZIPF, weighted=True, learns_weights=True),
    "mixed": dataclasses.replace(_ZIPF, rows=(1_000_000,) * 40, dims=_MIXED_DIMS, bag_sizes=(12,) * 40),
    "small": dataclasses.replace(_ZIPF, batch_size=512),
    "variable": dataclasses.replace(_ZIPF, ranks=8),
    "sequence": dataclasses.replace(_ZIPF, batch_size=1024, pooled=False),
}
# Shapes on which a kernel can easily be slow.
EXTREMES = {
    "one-id": dataclasses.replace(_ZIPF, exponent=math.inf),
    "odd-dims": dataclasses.replace(_ZIPF, dims=(100,) * 16),
    "many": Workload((100_000,) * 400, _MANY_DIMS, "float32", 2048, (4,) * 400, ragged=True, exponent=1.05),
    "long-bags": Workload((2_000_000,) * 4, (128,) * 4, "float32", 16, (20_000,) * 4, ragged=True),
    "one-long-bag": Workload((2_000_000,), (128,), "float32", 8192, (32,), ragged=True, long_bag=50_000),
}
WORKLOADS = HEADLINE | VARIANTS | EXTREMES
