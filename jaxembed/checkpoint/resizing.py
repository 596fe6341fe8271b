"""Combines a resized table's saved rows with the other rows that it has in the target."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxembed.checkpoint import streaming
from jaxembed.checkpoint.entries import Entry

type Fields = Mapping[str | None, Any]


@dataclasses.dataclass(frozen=True)
class Moved:
    """A saved array of a managed table, whose rows go to other rows of the target."""

    saved: Any
    sources: np.ndarray  # as in `rehashing.Moves`
    vacate: Callable[[np.ndarray], np.ndarray] | None = None  # is first applied to the target's rows

    def overlay(self, values: np.ndarray, index: streaming.Index) -> None:
        """Does what `overlay` does, and reads only the windows of `saved` that hold its rows.

        Tables of all sizes keep their buckets in the order of the hash, so these are few and adjacent.
        """
        if self.vacate is not None:
            values[...] = self.vacate(values)
        sources = self.sources[index[0]]
        order = np.argsort(sources)[np.count_nonzero(sources < 0) :]
        sources, done = sources[order], 0
        while done < len(sources):
            window = next(streaming.windows(self.saved, int(sources[done]), self.saved.shape[0]))
            some = slice(done, done := int(np.searchsorted(sources, window.stop)))
            rows = self.saved[slice(window.start, int(sources[done - 1]) + 1), *index[1:]]
            values[order[some]] = rows[sources[some] - window.start]


def needs_target(entry: Entry, saved: Any, leaf: Any) -> bool:
    """Returns whether some rows of `entry` keep the values that they have in the target's `leaf`."""
    if isinstance(saved, Moved):  # no lookup reads a row without a key, so a table may be abstract
        return entry.group is not None or not isinstance(leaf, jax.ShapeDtypeStruct)
    return grows(entry, saved)


def grows(entry: Entry, saved: Any) -> bool:
    """Returns whether the target's `entry` has more rows than its `saved` array."""
    return entry.rows is not None and entry.rows.stop - entry.rows.start > saved.shape[0]


def overlay(values: np.ndarray, saved: Any, index: streaming.Index) -> None:
    """Overwrites `values`, which is the part `index` of a table, with those of its rows that `saved` has."""
    rows, *others = index
    if isinstance(saved, Moved):
        saved.overlay(values, index)
    elif (stop := min(rows.stop, saved.shape[0])) > rows.start:
        values[: stop - rows.start] = saved[slice(rows.start, stop), *others]


def extended(saved: Fields, blocks: Iterator[tuple[slice, Fields]]) -> dict[str | None, Any]:
    """Continues each saved field of an offloaded table with the rows of its store, which `blocks` yields.

    The results must be read in those same blocks, in order, since only one block is held at a time.
    """
    held: tuple[slice | None, Fields] = None, {}

    def stored(block: slice) -> Fields:
        nonlocal held
        while held[0] != block:
            held = next(blocks)
        return held[1]

    return {field: _Extended(field, array, stored) for field, array in saved.items()}


@dataclasses.dataclass(frozen=True)
class _Extended:
    field: str | None
    saved: Any
    stored: Callable[[slice], Fields]

    def __getitem__(self, index: streaming.Index) -> np.ndarray:
        if index[0].stop <= self.saved.shape[0]:
            return np.asarray(self.saved[index])
        values = np.array(self.stored(index[0])[self.field])
        overlay(values, self.saved, index)
        return values
