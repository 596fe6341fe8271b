"""One table of a store on disk, whose files keep the last flush while its rows change.

Each column of a row has a checksum, which is 0 if the row is not stored. Between flushes, a new row is
written in place, and its checksums go to the journal `added`. A row that was already stored goes whole to the
journal `changed`. A flush lists the journals in the manifest, and only then copies them into place.
"""

import functools
import hashlib
import math
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxembed.data.packing import offsets_of
from jaxembed.offload.folder import Folder
from jaxembed.offload.store import SUM_BYTES, as_bytes

_BLOCK_BYTES = 2**24  # copied at a time


def widths_of(about: Mapping[str, Any]) -> list[int]:
    """Returns the bytes per row of each column, given a table's entry in the manifest."""
    return [math.prod(x["shape"]) * jnp.dtype(x["dtype"]).itemsize for x in about["columns"]]


def files_of(number: int, about: Mapping[str, Any]) -> dict[str, int]:
    """Returns the names and sizes of a table's files other than its journals. The checksums come last."""
    rows, widths = about["rows"], widths_of(about)
    files = {f"{number}.{at}.rows": rows * width for at, width in enumerate(widths)}
    return files | {f"{number}.sums": rows * len(widths) * SUM_BYTES}


def journals_of(number: int) -> tuple[str, str]:
    return f"{number}.added", f"{number}.changed"


def columns_read(folder: Folder, columns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the columns to read. A read-only store needs only the weights and any scales."""
    return columns[:1] if folder.weights_only and "quantized" not in columns[0] else columns


def map_columns(folder: Folder, number: int, about: Mapping[str, Any]) -> list[np.ndarray]:
    files = list(files_of(number, about).items())[: len(columns_read(folder, about["columns"]))]
    return [folder.map(*file, scattered=True).reshape(about["rows"], -1) for file in files]


def checksums(number: int, rows: np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    """Returns nonzero checksums, `[rows, columns]`, by a multiply-shift hash, as NumPy has no per-row CRC."""
    sums = np.empty((len(rows), len(values)), np.uint32)
    for at, data in enumerate(values):
        words = data.view(f"<u{math.gcd(data.shape[1], 4)}")
        factors = _factors(number, at, words.shape[1] + 2)
        total = factors[0] + factors[1] * rows.astype(np.uint64) + np.einsum("ij,j->i", words, factors[2:])
        sums[:, at] = np.maximum(total >> np.uint64(32), 1)
    return sums


@functools.lru_cache(4096)
def _factors(number: int, column: int, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(f"{number}.{column}".encode()).digest(8 * count), "<u8")


class _Journal:
    """A growing file with one record for each row that is appended."""

    def __init__(self, folder: Folder, name: str, record: np.dtype, count: int) -> None:
        self._folder, self.name, self.count = folder, name, count
        self.records = np.zeros(0, record)
        if count:
            self.records = folder.map(name, count * record.itemsize, at_least=True).view(record)

    @property
    def used(self) -> np.ndarray:
        return self.records[: self.count]

    def append(self, rows: np.ndarray) -> np.ndarray:
        """Adds a record for each of `rows`, and returns the records' indices."""
        start, stop, record = self.count, self.count + len(rows), self.records.dtype
        if stop > len(self.records):
            length = stop * 5 // 4 * record.itemsize
            try:
                self._folder.reserve(self.name, length)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"The disk of {self._folder.path} refused the rows that have changed ({error.strerror}). "
                    "The store keeps its last flush. Free some space, open it again, and flush more often.",
                ) from error
            # Other threads may keep using the old memory map, which shares the same pages.
            self.records = self._folder.map(self.name, length).view(record)
        self.records["row"][start:stop], self.count = rows, stop
        return np.arange(start, stop)


class DiskTable:
    """A stored table in memory-mapped files. Only `read` and `write` may run in several threads."""

    def __init__(self, folder: Folder, number: int, about: Mapping[str, Any]) -> None:
        self._folder, self._number, self._name = folder, number, about["name"]
        self._files, self._edges = files_of(number, about), offsets_of(widths_of(about))
        self._columns, self._lock = map_columns(folder, number, about), threading.Lock()
        self._sums = folder.map(*list(self._files.items())[-1]).view("<u4").reshape(about["rows"], -1)
        journal = about.get("journal", {})
        self._start(journal.get("added", 0), journal.get("changed", 0))
        if journal and journal["crc32"] != self._journal_checksum():
            raise folder.damaged(f"the checksum of the journal of table {self._name!r} is wrong")
        self._places[self._added.used["row"]] = -1 - np.arange(self._added.count)
        self._places[self._changed.used["row"]] = 1 + np.arange(self._changed.count)
        # Check the total, since a checksum lost to zeros would make its row look unwritten.
        if self._total(int(self._sums.sum(dtype=np.uint64))) != about["total"]:
            raise folder.damaged(f"the checksums of table {self._name!r} are not those of its last flush")

    def is_full(self) -> bool:
        """Returns whether every row is stored."""
        return bool(((self._sums[:, 0] != 0) | (self._places != 0)).all())

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        places, sums = self._places[rows], self._sums[rows]
        added, changed = places < 0, places > 0
        sums[added] = self._added.records["sums"][-1 - places[added]]
        records = self._changed.records[places[changed] - 1]
        sums[changed], written = records["sums"], sums[:, 0] != 0
        in_place, values = written & ~changed, [as_bytes(x) for x in into]
        for at, (column, out) in enumerate(zip(self._columns, values, strict=True)):
            out[in_place] = column[rows[in_place]]
            out[changed] = records["data"][:, self._edges[at] : self._edges[at + 1]]
        if (
            wrong := written & (checksums(self._number, rows, values) != sums[:, : len(values)]).any(1)
        ).any():
            raise self._folder.damaged(f"the checksum of row {rows[wrong][0]} of {self._name!r} is wrong")
        return written

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None:
        values = [as_bytes(np.ascontiguousarray(x)) for x in values]
        sums, flushed = checksums(self._number, rows, values), self._sums[rows]
        is_new = self._places[rows] == 0
        same = np.flatnonzero(is_new & (sums == flushed).all(1))
        for column, new in zip(self._columns, values, strict=True):
            same = same[(column[rows[same]] == new[same]).all(1)]
        is_new[same] = False  # rows that were only read need no record
        unused, stored = rows[is_new & (flushed[:, 0] == 0)], rows[is_new & (flushed[:, 0] != 0)]
        with self._lock:
            self._places[unused] = -1 - self._added.append(unused)
            self._places[stored] = 1 + self._changed.append(stored)

        places = self._places[rows]
        added, changed = places < 0, places > 0
        self._added.records["sums"][-1 - places[added]] = sums[added]
        self._changed.records["sums"][places[changed] - 1] = sums[changed]
        for at, (column, new) in enumerate(zip(self._columns, values, strict=True)):
            column[rows[added]] = new[added]
            part = slice(self._edges[at], self._edges[at + 1])
            self._changed.records["data"][places[changed] - 1, part] = new[changed]

    def prepare(self, total: int) -> dict[str, Any]:
        """Syncs the changes, and returns the table's new manifest fields. `total` is its old total."""
        if not (journals := [x.name for x in (self._added, self._changed) if x.count]):
            return {}
        self._folder.sync([*journals, *self._files])
        counts = {"added": self._added.count, "changed": self._changed.count}
        return {"total": self._total(total), "journal": counts | {"crc32": self._journal_checksum()}}

    def settle(self) -> None:
        """Copies the journals into place. It is safe to repeat."""
        for records in self._blocks():
            self._sums[records["row"]] = records["sums"]
            for at, column in enumerate(self._columns if records["data"].size else ()):
                column[records["row"]] = records["data"][:, self._edges[at] : self._edges[at + 1]]
        if self._added.count or self._changed.count:
            self._folder.sync(self._files)

    def drop_journals(self) -> None:
        """Deletes the journals. Call it only while the manifest does not list them."""
        self._start(0, 0)
        self._folder.remove(journals_of(self._number))

    def _start(self, *counts: int) -> None:
        # For each row: 0 if it has no record, 1 + i for record i of `changed`, or -1 - i for that of `added`.
        self._places = np.zeros(len(self._sums), np.int32)
        head = [("row", "<i4"), ("sums", "<u4", self._sums.shape[1:])]
        self._added, self._changed = (
            _Journal(self._folder, name, np.dtype([*head, ("data", "u1", (int(width),))]), count)
            for name, width, count in zip(
                journals_of(self._number), (0, self._edges[-1]), counts, strict=True
            )
        )

    def _blocks(self) -> Iterator[np.ndarray]:
        for records in (self._added.used, self._changed.used):
            step = max(_BLOCK_BYTES // records.itemsize, 1)
            yield from (records[at : at + step] for at in range(0, len(records), step))

    def _total(self, in_place: int) -> int:
        """Returns the sum of all checksums once the journals are applied, given their sum before that."""
        for records in self._blocks():
            in_place += int(records["sums"].sum(dtype=np.uint64))
            in_place -= int(self._sums[records["row"]].sum(dtype=np.uint64))
        return in_place % 2**64

    def _journal_checksum(self) -> int:
        """Returns a CRC of the journals' row numbers. Their data is covered by the row checksums."""
        return functools.reduce(lambda crc, x: zlib.crc32(x["row"].tobytes(), crc), self._blocks(), 0)
