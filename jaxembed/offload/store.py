"""Where the whole tables lie. This is the store in host memory; `disk` maps the same arrays from files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import humanize
import numpy as np

from jaxembed import host_memory
from jaxembed.offload.pools import Column
from jaxembed.tables.specs import TableSpec

type Contents = Mapping[TableSpec, Sequence[Column]]


class StoredTable(NamedTuple):
    """Its methods take an array for each column, and may run in several threads for different rows."""

    columns: list[np.ndarray]  # uint8 [rows, bytes of a row]
    written: np.ndarray  # a byte for each row: 0 if it still has its first values, which are not stored

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        """Returns which of `rows` have been written. What is read for the others means nothing."""
        written = self.written[rows] != 0
        if written.any():
            rows = np.where(written, rows, rows[written.argmax()])  # so that unused pages stay untouched
            for column, out in zip(self.columns, into, strict=True):
                np.take(column, rows, 0, _as_bytes(out), "clip")
        return written

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None:
        for column, new in zip(self.columns, values, strict=True):
            column[rows] = _as_bytes(np.ascontiguousarray(new))
        self.written[rows] = 1


class Store:
    def __init__(self, tables: list[StoredTable]) -> None:
        self.tables = tables

    @classmethod
    def in_memory(cls, contents: Contents) -> Self:
        needed = stored_bytes(contents)
        if needed > (have := host_memory.total_bytes()):
            raise MemoryError(
                f"The offloaded tables and their state take {size(needed)}, but this host has {size(have)} "
                "of memory. Pass `directory` to keep them on disk."
            )
        return cls(
            [
                StoredTable(
                    [np.zeros((x.rows, y.bytes), np.uint8) for y in columns], np.zeros(x.rows, np.uint8)
                )
                for x, columns in contents.items()
            ]
        )

    def begin_changes(self) -> None:
        """Called before the store falls behind the cache, or is written to."""

    def end_changes(self) -> None:
        """Called when it holds the latest of every row."""

    def close(self) -> None:
        self.tables = []


def stored_bytes(contents: Contents) -> int:
    return sum(table.rows * (1 + sum(x.bytes for x in columns)) for table, columns in contents.items())


def size(count: int) -> str:
    return humanize.naturalsize(count, binary=True)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:], dtype=int))).view(np.uint8)
