"""The store, which holds whole offloaded tables. This one is in host memory, and `disk` has the other."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import humanize
import numpy as np

from jaxembed.data.specs import TableSpec
from jaxembed.host import memory
from jaxembed.offload.cache_groups import Column

type Contents = Mapping[TableSpec, Sequence[Column]]


SUM_BYTES = 4  # the size of a checksum on disk, where each column of each row has one


class Table(Protocol):
    """A stored table. Its methods take an array per column, and may run in parallel on different rows."""

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        """Reads `rows` into `into`, and returns which were ever written. The others' values are undefined."""

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None: ...


class StoredTable(NamedTuple):
    """A `Table` that is changed in place."""

    columns: list[np.ndarray]  # uint8 [rows, bytes of a row]
    written: np.ndarray  # a byte for each row: 0 if it still has its initial values, which are not stored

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
        # The tables whose `init` is called for one row, so that it does not see the table's number of rows.
        self.init_by_row: frozenset[str] = frozenset()

    @property
    def is_persistent(self) -> bool:
        """Whether the rows that this process commits persist after it exits."""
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
        """Prepares the store for writes. Call it before writing."""

    def commit(self) -> None:
        """Completes a flush. The store must hold every row's latest values, with no thread using it."""

    def roll_back(self) -> None:
        """Discards the writes since the last commit, if the store is able to."""

    def close(self) -> None:
        self.tables = []


def size(count: int) -> str:
    return humanize.naturalsize(count, binary=True)


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), int(np.prod(rows.shape[1:], dtype=int))).view(np.uint8)
