"""Estimates a distribution of ids that gives as many distinct rows as the observed ids did."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxembed.workloads import popularity
from jaxembed.workloads.popularity import UNIFORM, Zipf

_MAX_HITTERS = 20  # as in FBGEMM's reports
_LEAST_HITS = 25  # a row seen this often has its probability estimated to within 20%
_STEEPEST = 8  # the largest exponent that is tried
_SUPPORTS = np.array([1, 1.05, 1.2, 1.5, 2, 3, 5, 10])  # the supports to try, over the rows seen
_COARSE = 1.2  # distinct rows are counted over blocks of ranks, each this much wider than the one before
_NOISE_SIGMAS = 4  # a difference within this many standard deviations is treated as noise


class Tally(NamedTuple):
    """The distinct ids in sorted order, and how often each occurred."""

    ids: np.ndarray
    hits: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray) -> Self:
        return cls(*np.unique(ids, return_counts=True))

    def common(self, other: "Tally") -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices, in each tally, of the ids that both have."""
        return np.intersect1d(self.ids, other.ids, assume_unique=True, return_indices=True)[1:]

    def plus(self, other: "Tally") -> "Tally":
        ids, hits = map(np.concatenate, zip(self, other, strict=True))
        order = np.argsort(ids, kind="stable")  # a stable sort merges the two sorted runs quickly
        firsts = np.flatnonzero(np.diff(ids[order], prepend=-1))
        return Tally(ids[order[firsts]], np.add.reduceat(hits[order], firsts))


class Profile(NamedTuple):
    """A compact summary of a batch: how many rows were hit once, twice and so on."""

    hits: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, tally: Tally) -> Self:
        return cls(*np.unique(tally.hits, return_counts=True))

    @property
    def size(self) -> int:
        return int(self.hits @ self.rows)

    def distinct(self, size: np.ndarray) -> np.ndarray:
        """Returns the expected number of distinct rows in a random subset of the ids, for each size."""
        return (1 - (1 - size[:, None] / self.size) ** self.hits) @ self.rows


class Reuse:
    """Counts the ids that batches copied from the ones before.

    Half of one batch and half of the next have as many distinct rows as a whole batch, unless some ids are
    copies. The shortfall tells how many, with no need for a model of the distribution.
    """

    def __init__(self) -> None:
        self._shortfall = self._variance = self._copies = self._ids = 0.0

    def add(self, before: Tally, after: Tally) -> None:
        sizes = np.array([before.hits.sum(), after.hits.sum()], float)
        if not (size := sizes.min()):
            return
        whole, half = 1 - size / sizes, 1 - size / sizes / 2  # the chances that an id is left out
        # Rows that only one batch has are taken together, by their number of hits.
        mine, theirs = before.common(after)
        gone, fresh = Tally.of(np.delete(before.hits, mine)), Tally.of(np.delete(after.hits, theirs))
        old = np.concatenate([before.hits[mine], gone.ids, 0 * fresh.ids])
        new = np.concatenate([after.hits[theirs], 0 * gone.ids, fresh.ids])
        rows = np.concatenate([np.ones(len(mine)), gone.hits, fresh.hits])
        by_row = half[0] ** old * half[1] ** new - (whole[0] ** old + whole[1] ** new) / 2
        parts = size * np.linspace(0.5, 1, 33)
        curve = (Profile.of(before).distinct(parts) + Profile.of(after).distinct(parts)) / 2
        if (shortfall := by_row @ rows) > 0:
            lost = size - np.interp(curve[-1] - shortfall, curve, parts)
        else:  # a negative shortfall is noise, which is kept so that it cancels out over many batches
            lost = max(shortfall * (parts[1] - parts[0]) / max(curve[-1] - curve[-2], 1e-9), -size / 4)
        self._copies += lost / np.prod(1 - half)
        self._ids += sizes[1]
        self._shortfall += shortfall
        self._variance += by_row**2 @ rows

    @property
    def fraction(self) -> float:
        """The fraction of copied ids, or 0 if it is within noise, as when batches read the whole table."""
        if self._shortfall <= _NOISE_SIGMAS * np.sqrt(self._variance) + 1e-6:
            return 0
        return round(float(np.clip(self._copies / self._ids, 0, 1)), 3)


def distribution(rows: int, batches: Sequence[Profile], combined: Tally, independent: float) -> Zipf:
    """Fits a distribution to one feature's ids.

    Args:
      rows: the number of rows in the feature's table.
      batches: the profile of each batch.
      combined: the ids of several batches together.
      independent: how many of the ids in `combined` are not copies from an earlier batch.
    """
    batches = [batch for batch in batches if batch.size]
    samples = [batches] if independent < combined.hits.sum() else [batches, [Profile.of(combined)]]
    if not batches or all(_is_uniform(rows, sample) for sample in samples):
        return UNIFORM
    top = -np.sort(-combined.hits[combined.hits >= _LEAST_HITS])[: min(_MAX_HITTERS, rows - 1)]
    hitters = np.floor(top / combined.hits.sum() * 1e9) / 1e9

    # The distinct rows among a usual batch's ids, among fewer, and among more.
    usual = np.median([batch.size for batch in batches])
    batches = [batch for batch in batches if batch.size >= 0.9 * usual]
    sizes = min(batch.size for batch in batches) / 4.0 ** np.arange(6)
    sizes = sizes[: max((sizes >= 32).sum(), 1)]
    seen = np.append(np.mean([batch.distinct(sizes) for batch in batches], 0), len(combined.ids))
    repeats = np.append(np.full(len(sizes), len(batches)), 1)
    curve = _Curve(np.append(sizes, independent), seen, repeats)

    error, zipf = curve.closest(hitters, rows)
    if error > 2 * _NOISE_SIGMAS:  # as when a small vocabulary is hashed into a large table
        for support in map(int, np.unique(np.ceil(len(combined.ids) * _SUPPORTS))):
            if support < rows and (found := curve.closest(hitters[: support - 1], support))[0] < error - 1:
                error, zipf = found[0], dataclasses.replace(found[1], support=support)
    return zipf


def without_support(zipf: Zipf, rows: int, size: float) -> Zipf:
    """Returns a distribution over the whole table that gives about as many distinct rows in `size` ids."""
    if zipf.support is None or zipf.support >= rows:
        return zipf
    cumulative, edges = popularity.quantiles(zipf, zipf.support)
    sizes, widths = np.array([1, 1 / 4, 4]) * max(size, 32), np.diff(edges)
    curve = _Curve(sizes, _distinct(np.diff(cumulative) / widths, widths, sizes), np.full(3, 100))
    return curve.closest(np.array(zipf.hitters[: zipf.support]), rows)[1]


class _Curve(NamedTuple):
    """How the number of distinct rows grows with the number of ids. A fit favours the first point.

    `distinct[i]` is the mean number of distinct rows in `repeats[i]` samples of `sizes[i]` ids.
    """

    sizes: np.ndarray
    distinct: np.ndarray
    repeats: np.ndarray

    def closest(self, hitters: np.ndarray, rows: int) -> tuple[float, Zipf]:
        """Fits a power law after the hitters. Returns its squared error in deviations, and the fit."""
        informative = np.clip(np.minimum(self.sizes, rows) - self.distinct, 0, self.distinct)
        misfit = np.where(np.arange(len(self.sizes)), 0.05, 0.002)
        variance = (informative + 1) / self.repeats + (misfit * informative) ** 2
        wanted = self.distinct - _distinct(hitters, np.ones(len(hitters)), self.sizes)
        edges = popularity.block_edges(len(hitters), rows, _COARSE)
        widths, left = np.diff(edges), max(1 - hitters.sum(), 0)

        # For each shift, a search for the exponent narrows down a grid.
        shifts = 4.0 ** np.arange(np.log2(rows) / 2 + 1)[:, None]
        best, step = np.full(shifts.shape, _STEEPEST / 2), _STEEPEST / 8
        for _ in range(6):
            exponents = np.clip(best + step * np.arange(-4, 5), 0, _STEEPEST)
            probabilities = popularity.block_probabilities(edges, exponents[..., None], shifts[..., None])
            squares = (_distinct(left * probabilities / widths, widths, self.sizes) - wanted) ** 2 / variance
            # The loss is robust for all points but the first, which prevails if no power law fits them all.
            errors = squares[..., 0] + 4 * np.log1p(squares[..., 1:] / 4).sum(-1)
            # FBGEMM's rejection sampler needs about 10**digits tries for each id, so slow fits are penalized.
            digits = (exponents - 1) * np.log10(shifts + len(hitters))
            errors += 4 * np.maximum(digits - 3, 0) ** 2
            best, step = np.take_along_axis(exponents, errors.argmin(1)[:, None], 1), step / 4
        least = errors.min(1)
        at = int(np.argmax(least <= least.min() + 1))  # the smallest shift that does about as well as any
        return least[at], Zipf(round(best[at, 0], 4), shifts[at, 0], hitters.tolist())


def _distinct(chances: np.ndarray, widths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the expected distinct rows for each size, given the probability of one row in each block."""
    misses = np.log1p(-np.minimum(chances, 1 - 1e-12))
    return -np.expm1(misses[..., None, :] * sizes[:, None]) @ widths


def _is_uniform(rows: int, batches: Sequence[Profile]) -> bool:
    """Tests for uniform ids by counting equal pairs, of which any other distribution gives more."""
    pairs = sum(float(batch.hits * (batch.hits - 1.0) @ batch.rows) for batch in batches) / 2
    expected = sum(batch.size * (batch.size - 1) for batch in batches) / 2 / rows
    # The second term allows for tiny tables, where noise in one row's count enters the pairs squared.
    excess = (
        _NOISE_SIGMAS * np.sqrt(expected) + _NOISE_SIGMAS**2 * max(batch.size for batch in batches) / rows / 2
    )
    return bool(pairs <= expected + excess + 1)


def offsets(rows: int, zipfs: Sequence[Zipf], batch: Sequence[Tally]) -> list[int]:
    """Returns an offset for each feature of one table, so that they share as many rows as in `batch`."""
    rng = np.random.default_rng(0)
    tried = np.unique(
        np.concatenate([np.geomspace(1, rows, 32), np.linspace(0, rows, 17)]).astype(int) % rows
    )
    seen = drawn = np.zeros(0, np.int64)  # the rows of the features so far
    found = []
    for zipf, tally in zip(zipfs, batch, strict=True):
        ranks = np.unique(popularity.draw_ranks(rng, zipf, rows, tally.hits.sum()))
        offset = 0
        if zipf != UNIFORM and len(drawn) and len(ranks):
            common = _common(seen, tally.ids)
            errors = np.array([abs(_common(drawn, (ranks + x) % rows) - common) for x in tried])
            chance = 2 * np.sqrt(common * (1 - common / min(len(seen), len(tally.ids))) + 0.25)
            offset = int(tried[np.argmax(errors <= errors.min() + chance)])
        seen, drawn = np.union1d(seen, tally.ids), np.union1d(drawn, (ranks + offset) % rows)
        found.append(offset)
    return found


def _common(ordered: np.ndarray, others: np.ndarray) -> int:
    return int((ordered[np.searchsorted(ordered[:-1], others)] == others).sum())
