"""Estimates of an id distribution, chosen so that it gives as many distinct rows as the ids seen did."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxembed.workloads import popularity
from jaxembed.workloads.popularity import UNIFORM, Zipf

_MAX_HITTERS = 20  # as in FBGEMM's reports
_LEAST_HITS = 25  # to know a row's probability within a fifth
_STEEPEST = 8
_COARSE = 1.2  # the growth of the blocks over which distinct rows are counted
_DOUBT = 4  # standard deviations, within which a difference is put down to chance


class Tally(NamedTuple):
    """Distinct ids in order, and how often each occurred."""

    ids: np.ndarray
    hits: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray) -> Self:
        return cls(*np.unique(ids, return_counts=True))

    def beside(self, other: "Tally") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids of either, and their hits in each."""
        ids = np.sort(np.concatenate([self.ids, other.ids]), kind="stable")
        ids = ids[np.diff(ids, prepend=-1) > 0]
        hits = np.zeros((2, len(ids)), np.int64)
        for row, tally in zip(hits, (self, other), strict=True):
            row[np.searchsorted(ids, tally.ids)] = tally.hits
        return ids, hits[0], hits[1]


class Profile(NamedTuple):
    """How many rows were hit once, twice and so on: all that matters of a batch, in little room."""

    hits: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, tally: Tally) -> Self:
        return cls(*np.unique(tally.hits, return_counts=True))

    @property
    def size(self) -> int:
        return int(self.hits @ self.rows)

    def distinct(self, size: np.ndarray) -> np.ndarray:
        """The expected number of distinct rows in a random part of the ids."""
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
        _, old, new = before.beside(after)
        whole, half = 1 - size / sizes, 1 - size / sizes / 2  # the chances that an id is left out
        by_row = half[0] ** old * half[1] ** new - (whole[0] ** old + whole[1] ** new) / 2
        parts = size * np.linspace(0.5, 1, 33)
        curve = (Profile.of(before).distinct(parts) + Profile.of(after).distinct(parts)) / 2
        if (shortfall := by_row.sum()) > 0:
            lost = size - np.interp(curve[-1] - shortfall, curve, parts)
        else:  # by chance, which must cancel out over many batches
            lost = max(shortfall * (parts[1] - parts[0]) / max(curve[-1] - curve[-2], 1e-9), -size / 4)
        self._copies += lost / np.prod(1 - half)
        self._ids += sizes[1]
        self._shortfall += shortfall
        self._variance += by_row @ by_row

    @property
    def share(self) -> float:
        """0 where copies cannot be told from chance, as when every batch reads the whole table."""
        if self._shortfall <= _DOUBT * np.sqrt(self._variance) + 1e-6:
            return 0
        return round(float(np.clip(self._copies / self._ids, 0, 1)), 3)


def distribution(rows: int, batches: Sequence[Profile], pooled: Tally, independent: float) -> Zipf:
    """The distribution of these batches. `pooled` has several together, of which this many are not copies."""
    batches = [batch for batch in batches if batch.size]
    samples = [batches] if independent < pooled.hits.sum() else [batches, [Profile.of(pooled)]]
    if not batches or all(_is_uniform(rows, sample) for sample in samples):
        return UNIFORM
    top = -np.sort(-pooled.hits[pooled.hits >= _LEAST_HITS])[: min(_MAX_HITTERS, rows - 1)]
    hitters = np.floor(top / pooled.hits.sum() * 1e9) / 1e9

    # The distinct rows among a usual batch's ids, among fewer, and among more. The first matters most.
    usual = np.median([batch.size for batch in batches])
    batches = [batch for batch in batches if batch.size >= 0.9 * usual]
    sizes = min(batch.size for batch in batches) / 4.0 ** np.arange(6)
    sizes = sizes[: max((sizes >= 32).sum(), 1)]
    seen = np.append(np.mean([batch.distinct(sizes) for batch in batches], 0), len(pooled.ids))
    repeats, misfit = np.append(np.full(len(sizes), len(batches)), 1), np.full(len(seen), 0.05)
    sizes, misfit[0] = np.append(sizes, independent), 0.002
    telling = np.clip(np.minimum(sizes - seen, rows - seen), 0, seen)
    variance = (telling + 1) / repeats + (misfit * telling) ** 2

    edges = popularity.block_edges(len(hitters), rows, _COARSE)
    widths, left = np.diff(edges), 1 - hitters.sum()
    seen = seen - _distinct(hitters, np.ones(len(hitters)), sizes)

    # For each shift, a search for the exponent narrows down a grid.
    shifts = 4.0 ** np.arange(np.log2(rows) / 2 + 1)[:, None]
    best, step = np.full(shifts.shape, _STEEPEST / 2), _STEEPEST / 8
    for _ in range(6):
        exponents = np.clip(best + step * np.arange(-4, 5), 0, _STEEPEST)
        chances = left * popularity.block_shares(edges, exponents[..., None], shifts[..., None]) / widths
        errors = ((_distinct(chances, widths, sizes) - seen) ** 2 / variance).sum(-1)
        best, step = np.take_along_axis(exponents, errors.argmin(1)[:, None], 1), step / 4
    least = errors.min(1)
    at = int(np.argmax(least <= least.min() + 1))  # the smallest shift that does about as well as any
    return Zipf(round(best[at, 0], 4), shifts[at, 0], hitters)


def _distinct(chances: np.ndarray, widths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The expected number of distinct rows for each size, given the chance of one row of each block."""
    misses = np.log1p(-np.minimum(chances, 1 - 1e-12))
    return -np.expm1(misses[..., None, :] * sizes[:, None]) @ widths


def _is_uniform(rows: int, batches: Sequence[Profile]) -> bool:
    """Whether no more pairs of ids are equal than chance explains. Uniform ids give the fewest."""
    pairs = sum(float(batch.hits * (batch.hits - 1.0) @ batch.rows) for batch in batches) / 2
    expected = sum(batch.size * (batch.size - 1) for batch in batches) / 2 / rows
    # Were one row to take the whole of chance, as in a tiny table, it would be squared.
    excess = _DOUBT * np.sqrt(expected) + _DOUBT**2 * max(batch.size for batch in batches) / rows / 2
    return pairs <= expected + excess + 1


def offsets(rows: int, laws: Sequence[Zipf], batch: Sequence[Tally]) -> list[int]:
    """For the features of one table: offsets with which they have as many rows in common as in this batch."""
    rng = np.random.default_rng(0)
    tried = np.unique(
        np.concatenate([np.geomspace(1, rows, 32), np.linspace(0, rows, 17)]).astype(int) % rows
    )
    seen = drawn = np.zeros(0, np.int64)  # the rows of the features so far
    found = []
    for law, tally in zip(laws, batch, strict=True):
        ranks = np.unique(popularity.draw_ranks(rng, law, rows, tally.hits.sum()))
        offset = 0
        if law != UNIFORM and len(drawn) and len(ranks):
            common = _common(seen, tally.ids)
            errors = np.array([abs(_common(drawn, (ranks + x) % rows) - common) for x in tried])
            chance = 2 * np.sqrt(common * (1 - common / min(len(seen), len(tally.ids))) + 0.25)
            offset = int(tried[np.argmax(errors <= errors.min() + chance)])
        seen, drawn = np.union1d(seen, tally.ids), np.union1d(drawn, (ranks + offset) % rows)
        found.append(offset)
    return found


def _common(ordered: np.ndarray, others: np.ndarray) -> int:
    return int((ordered[np.searchsorted(ordered[:-1], others)] == others).sum())
