"""The changes between two versions of a set of tables, on the host."""

import dataclasses
import os
from typing import NamedTuple, Self

import numpy as np

from jaxembed.changes import files
from jaxembed.changes.versions import Version


class TableChanges(NamedTuple):
    """The changes of one table. The fields from `keys` on are None unless it is managed."""

    table_rows: int  # the size of the whole table
    rows: np.ndarray  # int32, ascending: the rows that have new values, or a new key
    values: np.ndarray  # `[len(rows), dim]`, in the dtype that the table is trained in
    keys: np.ndarray | None = None  # int64: the key that now has each of `rows`
    removed_keys: np.ndarray | None = None  # int64, ascending: the keys that were evicted or have expired
    freed_rows: np.ndarray | None = None  # int32, ascending: the rows that had a key and now have none
    header: np.ndarray | None = None  # the table's row of `KeyMap.header`, with its reach and its counts


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Changes:
    """What `export` returns: the rows that turn the tables' version `since` into the version `until`.

    `tables[name]` has a table's changed `rows` and their `values`, in NumPy. For a managed table, it also has
    the `keys` of those rows, and the `removed_keys`, which were evicted or have expired.
    """

    since: Version
    until: Version
    tables: dict[str, TableChanges]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file with checksums. It appears under `path` only once it is whole."""
        files.write(path, self.since, self.until, {name: x._asdict() for name, x in self.tables.items()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file that `save` wrote. A damaged file is a `ValueError`."""
        since, until, tables = files.read(path)
        return cls(since, until, {name: TableChanges(**fields) for name, fields in tables.items()})

    def __repr__(self) -> str:
        rows = sum(len(x.rows) for x in self.tables.values())
        removed = sum(len(x.removed_keys) for x in self.tables.values() if x.removed_keys is not None)
        return f"Changes(from {self.since} to {self.until}: {rows:,} rows, {removed:,} removed keys)"
