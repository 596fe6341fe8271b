"""Combines a table's saved rows with the rows that it has gained in the target."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxembed.checkpoint import streaming
from jaxembed.checkpoint.entries import Entry

type Fields = Mapping[str | None, Any]


def grows(entry: Entry, saved: Any) -> bool:
    """Returns whether the target's `entry` has more rows than its `saved` array."""
    return entry.rows is not None and entry.rows.stop - entry.rows.start > saved.shape[0]


def overlay(values: np.ndarray, saved: Any, index: streaming.Index) -> None:
    """Overwrites `values`, which is the part `index` of a table, with those of its rows that `saved` has."""
    rows, *others = index
    if (stop := min(rows.stop, saved.shape[0])) > rows.start:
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
