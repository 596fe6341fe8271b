"""Fits a config to given batches."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxembed.backends.descriptors import PADDING_ID
from jaxembed.data import packing
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.specs import FeatureSpec, TableSpec
from jaxembed.workloads import checks, estimates
from jaxembed.workloads.batches import Batch, HostBatch, to_host
from jaxembed.workloads.config import Config, tables_read
from jaxembed.workloads.estimates import Profile, Tally
from jaxembed.workloads.popularity import Zipf

_MAX_COMBINED = 2**20  # this many ids of a feature are enough to estimate its heavy hitters


def fit(
    batches: Iterable[Batch | KeyedJagged | Jagged],
    specs: Iterable[TableSpec],
    features: Iterable[FeatureSpec] | None = None,
) -> Config:
    """The config whose batches are like these in their sizes, their distinct rows, and their reuse.

    It holds statistics, and no id. Ids outside their table count in bag sizes, but not in the distribution.

    Args:
      batches: consecutive batches, or just their ids, which are matched to features as in a lookup. They are
        read one at a time. If their number of samples differs, the config has the largest.
      specs: the tables, as for `Tables.create`.
      features: as for `Tables.create`. By default, one for each table.

    >>> ids = KeyedJagged.from_dict({"item": [[1, 2, 3], [4, 5]]})
    >>> config = fit([ids], [TableSpec("item", 5000, 16)])
    >>> config.batch_size, config.bag_size
    ((2,), (2.5,))
    """
    if isinstance(batches, Batch | Jagged | KeyedJagged) or not isinstance(batches, Iterable):
        raise TypeError(
            f"`batches` must be a list of batches, but is a {type(batches).__name__}; pass [batch]."
        )
    survey = Survey(*checks.tables_and_features(specs, features))
    for batch in batches:
        survey.add(to_host(survey.features, *(batch if isinstance(batch, Batch) else [batch])))
    if not survey.batches:
        raise ValueError("`batches` is empty; pass at least one. An iterator that was used before is spent.")
    return survey.config()


class Survey:
    """Accumulates the statistics that a config needs, without keeping the batches."""

    def __init__(self, specs: Sequence[TableSpec], features: Sequence[FeatureSpec]) -> None:
        self._specs, self.features = specs, features
        self._seen = [_FeatureSurvey(table.rows) for table in tables_read(specs, features)]
        self._sizes: list[np.ndarray] = []
        self._ranks: int | None = None
        self._weighted = False

    @property
    def batches(self) -> int:
        return len(self._sizes)

    def add(self, batch: HostBatch) -> None:
        sizes = batch.batch_sizes
        ranks = None if sizes is None else sizes.shape[1]
        if self._sizes and ranks != self._ranks:
            raise ValueError(
                f"`batch_sizes` has {ranks or 'no'} ranks, but had {self._ranks or 'none'} in the batch "
                "before. Give every batch the same number, with a size of 0 for an idle rank."
            )
        if sizes is None:
            sizes = np.full((len(self.features), 1), len(batch.lengths) // len(self.features))
        edges = np.cumsum(sizes.sum(1))[:-1]
        ids = np.split(batch.ids, packing.offsets_of(batch.lengths)[edges])
        for feature, *parts in zip(self._seen, ids, np.split(batch.lengths, edges), strict=True):
            feature.add(*parts)
        self._sizes.append(sizes)
        self._ranks, self._weighted = ranks, self._weighted or batch.weights is not None

    def config(self) -> Config:
        sizes = np.stack(self._sizes, 1)  # [features, batches, ranks]
        totals = sizes.sum(2)
        varies = (np.ptp(totals, 1) > 0) | (np.ptp(sizes, (1, 2)) > 1)
        spreads = [x.std(ddof=1) if varied else 0 for x, varied in zip(sizes, varies, strict=True)]
        return Config(
            self._specs,
            self.features,
            batch_size=np.round(totals.mean(1), 3).tolist() if self._ranks else totals.max(),
            bag_size=[_rounded(feature.bag_size) for feature in self._seen],
            bag_spread=[_rounded(feature.bag_spread) for feature in self._seen],
            ids=self._zipfs(),
            reuse=[feature.reuse.fraction for feature in self._seen],
            weighted=self._weighted,
            ranks=self._ranks,
            batch_spread=[_rounded(spread) for spread in spreads] if self._ranks else 0,
        )

    def statistics(self) -> dict[str, dict[str, float]]:
        """Returns each feature's mean counts in a batch."""
        return {
            spec.name: {name: total / self.batches for name, total in feature.totals.items()}
            for spec, feature in zip(self.features, self._seen, strict=True)
        }

    def _zipfs(self) -> list[Zipf]:
        zipfs = [feature.zipf() for feature in self._seen]
        readers = collections.defaultdict(list)
        for at, feature in enumerate(self.features):
            readers[feature.table].append(at)
        for sharing in (sharing for sharing in readers.values() if len(sharing) > 1):
            first = [self._seen[at].first for at in sharing]
            offsets = estimates.offsets(self._seen[sharing[0]].rows, [zipfs[at] for at in sharing], first)
            for at, offset in zip(sharing, offsets, strict=True):
                zipfs[at] = dataclasses.replace(zipfs[at], offset=offset)
        return zipfs


class _FeatureSurvey:
    """The statistics of one feature."""

    def __init__(self, rows: int) -> None:
        self.rows, self.reuse = rows, estimates.Reuse()
        self.totals = dict.fromkeys(("bags", "ids", "distinct_rows", "bad_ids"), 0)
        self.first = self._last = self._combined = Tally.of(np.zeros(0, np.int32))
        self._lengths: collections.Counter[int] = collections.Counter()
        self._profiles: list[Profile] = []
        self._combined_sizes: list[int] = []

    def add(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        good = ids[(ids >= 0) & (ids < self.rows)]
        tally = Tally.of(good)
        counts = len(lengths), len(ids), len(tally.ids), int((ids != PADDING_ID).sum()) - len(good)
        for name, count in zip(self.totals, counts, strict=True):
            self.totals[name] += count
        self._lengths.update(dict(zip(*(x.tolist() for x in Tally.of(lengths)), strict=True)))
        self._profiles.append(Profile.of(tally))
        self.reuse.add(self._last, tally)
        self.first, self._last = self.first if len(self.first.ids) else tally, tally
        if sum(self._combined_sizes) < _MAX_COMBINED:
            self._combined = self._combined.plus(tally)
            self._combined_sizes.append(len(good))

    @property
    def bag_size(self) -> float:
        return self.totals["ids"] / max(self.totals["bags"], 1)

    @property
    def bag_spread(self) -> float:
        """The deviation of bag sizes, or 0 if every size is the mean, rounded up or down."""
        lengths = np.array(list(self._lengths))
        if not len(lengths) or np.ptp(lengths) <= 1:
            return 0
        return np.sqrt(np.average((lengths - self.bag_size) ** 2, weights=list(self._lengths.values())))

    def zipf(self) -> Zipf:
        sizes = np.array(self._combined_sizes)
        copies = np.minimum(self.reuse.fraction * sizes[1:], sizes[:-1]).sum()
        return estimates.distribution(self.rows, self._profiles, self._combined, sizes.sum() - copies)


def _rounded(value: Any) -> float:
    """Rounds to six digits, which keeps the config's file readable."""
    return float(f"{value:.6g}")
