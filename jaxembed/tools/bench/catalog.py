"""The benchmark's workloads, drawn with NumPy so that every contender sees the same ids."""

import concurrent.futures
import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from jaxembed.backends.descriptors import PADDING_ID
from jaxembed.data.specs import Pooling
from jaxembed.tools.bench.timing import INPUT_SETS

# The table heights and bag sizes of MLPerf's DLRM-DCNv2 on Criteo.
_MOST = 40_000_000
MLPERF_ROWS = (_MOST, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, _MOST, 3067956, 405282, 10, 2209, 11938,
               155, 4, 976, 14, _MOST, _MOST, _MOST, 590152, 12973, 108, 36)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_DLRM_ROWS = tuple(min(rows, 4_000_000) for rows in MLPERF_ROWS)  # so that one GPU holds them
_SCATTER = 2654435761  # a prime, which spreads the popular ranks over the table
RULES = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 0, "adam": 2}  # and how many full rows of state each has


class Feature(NamedTuple):
    table: int
    pooling: Pooling = "sum"


class Batch(NamedTuple):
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
    batch: int
    bag_sizes: tuple[int, ...]  # the mean of each feature
    ragged: bool = False  # lengths are then uniform from 0 to twice the mean
    exponent: float | None = None  # of the ids' power law; None for uniform ids
    rule: str = "rowwise_adagrad"
    weighted: bool = False
    learns_weights: bool = False  # a step then gives their gradient too
    pooled: bool = True
    ranks: int = 0  # for variable batch sizes: each then sends from 0 to twice its share of the batch

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        return tuple(map(Feature, range(len(self.rows))))

    @functools.cached_property
    def feature_dims(self) -> np.ndarray:
        return np.array([self.dims[feature.table] for feature in self.features])

    @functools.cached_property
    def batches(self) -> list[Batch]:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return list(threads.map(self.draw, range(INPUT_SETS)))

    def resized(self, max_rows: int | None, batch: int | None) -> Self:
        rows = tuple(min(rows, max_rows or rows) for rows in self.rows)
        return dataclasses.replace(self, rows=rows, batch=batch or self.batch)

    def mean_sizes(self) -> tuple[float, float, float]:
        """The bags, the ids and the output values of a batch, without drawing one."""
        bags, ids = self.batch * len(self.features), self.batch * sum(self.bag_sizes)
        return bags, ids, self.batch * sum(self.feature_dims.tolist()) if self.pooled else ids * self.dims[0]

    def input_bytes(self) -> float:
        """Of all batches."""
        bags, ids, _ = self.mean_sizes()
        return INPUT_SETS * 4 * (bags + ids * (1 + self.weighted))

    def row_bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """For a row of each table: its weights, and its optimizer state."""
        dims, state = np.array(self.dims, float), 4 * (self.rule == "rowwise_adagrad")
        return dims * (4 if self.dtype == "float32" else 2), state + 4 * RULES[self.rule] * dims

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
        return int(batch.sizes.sum(1) @ self.feature_dims) if self.pooled else len(batch.ids) * self.dims[0]

    def _ids(self, quantiles: np.ndarray, rows: int) -> np.ndarray:
        if self.exponent is None:
            return (quantiles * rows).astype(np.int64)
        power = 1 - self.exponent
        ranks = (1 + quantiles * ((rows + 1.0) ** power - 1)) ** (1 / power)
        return np.clip(ranks.astype(np.int64) - 1, 0, rows - 1) * _SCATTER % rows

    def distinct_rows(self, batch: Batch) -> np.ndarray:
        """How many rows of each table the batch reads."""
        return np.array([len(np.unique(ids)) for ids in self._valid_ids(batch)])

    def bad_ids(self, batch: Batch) -> int:
        return int((batch.ids != PADDING_ID).sum()) - sum(map(len, self._valid_ids(batch)))

    def _valid_ids(self, batch: Batch) -> list[np.ndarray]:
        """Of each table."""
        edges = batch.offsets[np.cumsum(batch.sizes.sum(1))[:-1]]
        read = [[batch.ids[:0]] for _ in self.rows]
        for (table, _), ids in zip(self.features, np.split(batch.ids, edges), strict=True):
            read[table].append(ids[(ids >= 0) & (ids < self.rows[table])])
        return list(map(np.concatenate, read))

    def least_bytes(self, batch: Batch) -> dict[str, int]:
        """What a lookup and a step must move, if each distinct row moves only once."""
        distinct = self.distinct_rows(batch)
        rows, state = (int(distinct @ each) for each in self.row_bytes())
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
