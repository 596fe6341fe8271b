"""Where the whole tables lie. This is the store in host memory; `disk` has the one in files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import humanize
import numpy as np

from jaxembed.data.specs import TableSpec
from jaxembed.host import memory
from jaxembed.offload.cache_groups import Column

type Contents = Mapping[TableSpec, Sequence[Column]]


SUM_BYTES = 4  # on disk, for the checksum of each column of each row


class Table(Protocol):
    """Its methods take an array for each column, and may run in several threads for different rows."""

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        """Returns which of `rows` have been written. What is read for the others means nothing."""

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None: ...


class StoredTable(NamedTuple):
    """A `Table` that is changed in place."""

    columns: list[np.ndarray]  # uint8 [rows, bytes of a row]
    written: np.ndarray  # a byte for each row: 0 if it still has its first values, which are not stored

    def is_full(self) -> bool:
        return bool(self.written.all())

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        written = self.written[rows] != 0
        if written.any():
            rows = np.where(written, rows, rows[written.argmax()])  # so that unused pages stay untouched
            for column, out in zip(self.columns, into, strict=True):
                np.take(column, rows, 0, as_bytes(out), "clip")
        return written

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None:
        for column, new in zip(self.columns, values, strict=True):
            column[rows] = as_bytes(np.ascontiguousarray(new))
        self.written[rows] = 1


class Store:
    def __init__(self, tables: list[Table]) -> None:
        self.tables = tables
        self.shared: dict[str, Any] = {}  # for each table on disk, its record from `shared_state`
        self.init_by_row: frozenset[str] = (
            frozenset()
        )  # the tables whose `init` must not see their number of rows

    @property
    def is_kept(self) -> bool:
        """Whether what this process commits outlives it."""
        return False

    @classmethod
    def in_memory(cls, contents: Contents) -> Self:
        needed = sum(x.rows * (1 + sum(y.bytes for y in columns)) for x, columns in contents.items())
        if needed > (have := memory.total_bytes()):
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
        """Called before the store is written to."""

    def commit(self) -> None:
        """Called when it holds the latest of every row, and no thread is using it."""

    def roll_back(self) -> None:
        """May drop what was written since the last commit."""

    def close(self) -> None:
        self.tables = []


def size(count: int) -> str:
    return humanize.naturalsize(count, binary=True)


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:], dtype=int))).view(np.uint8)
