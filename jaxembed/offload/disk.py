"""The store on disk: a folder of memory-mapped files.

`store.json` describes the tables. The files of the table at index `t` there are `t.written` and, for its
column `c`, `t.c.rows`. The empty file `whole` exists only while they all hold one flushed state.
"""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import pathlib
import re
import shutil
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxembed.offload.pools import Column
from jaxembed.offload.store import Contents, Store, StoredTable, size, stored_bytes
from jaxembed.tables.specs import TableSpec, abridge

FORMAT = 1
_MANIFEST, _WHOLE = "store.json", "whole"
_DATA = re.compile(r"\d+\.(written|\d+\.rows)")
_START_AGAIN = 'Pass existing="replace", and restore a checkpoint.'


class DiskStore(Store):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        contents: Contents,
        samples: Mapping[str, list[float]],
        existing: str,
        read_only: bool,
    ) -> None:
        """`samples` has the start of each table's first fresh row, by which a key and an `init` are known."""
        super().__init__([])
        self._path, self._read_only = pathlib.Path(directory).expanduser().absolute(), read_only
        self._maps: list[mmap.mmap] = []
        if self._path.exists() and not self._path.is_dir():
            raise NotADirectoryError(f"`directory` is the file {self._path}; pass a folder.")
        if existing == "open" and not (self._path / _MANIFEST).exists():
            raise FileNotFoundError(f"{self._path} holds no store; pass its folder, or leave out `existing`.")
        self._path.mkdir(parents=True, exist_ok=True)
        self._folder = os.open(self._path, os.O_RDONLY)
        self._unlock = weakref.finalize(self, os.close, self._folder)
        try:
            self._lock()
            if existing != "open":
                self._create(contents, samples, existing == "replace")
            self._is_whole = existing == "open"
            stored = self._read_manifest()
            self.tables = [self._open(x, columns, stored, samples[x.name]) for x, columns in contents.items()]
        except BaseException:
            self.close()
            raise

    def begin_changes(self) -> None:
        if self._read_only:
            raise ValueError(
                f"The store in {self._path} is open for reading only, because `rule` is None. Give the "
                "`rule` it was made with, or when restoring, name its tables in `skip_tables`."
            )
        if self._is_whole:
            (self._path / _WHOLE).unlink(missing_ok=True)
            os.fsync(self._folder)
            self._is_whole = False

    def end_changes(self) -> None:
        if not self._is_whole:
            for mapped in self._maps:
                mapped.flush()
            (self._path / _WHOLE).touch()
            self._is_whole = True
            os.fsync(self._folder)

    def close(self) -> None:
        super().close()
        self._maps = []  # each is unmapped with the last array that views it
        self._unlock()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._folder, (fcntl.LOCK_SH if self._read_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"The store in {self._path} is in use by another TableCache. Close that, or pass another "
                "`directory`; only readers can share one."
            ) from None

    def _create(self, contents: Contents, samples: Mapping[str, list[float]], replace: bool) -> None:
        found = [
            x.name for x in self._path.iterdir() if not x.name.startswith(".") and x.name != "lost+found"
        ]
        if found and not self._is_store():
            raise FileExistsError(
                f"`directory` is {self._path}, which holds other files; pass an empty folder."
            )
        if found and not replace:
            raise FileExistsError(
                f'{self._path} already holds a store. Pass existing="open" to use its rows, or '
                'existing="replace" to delete them.'
            )
        old = sum(x.stat().st_blocks * 512 for x in self._data_files())
        if (needed := stored_bytes(contents)) > (free := shutil.disk_usage(self._path).free + old):
            raise self._no_room(needed, f"has {size(free)} free")
        self._delete()
        about = [
            {"name": x.name, "rows": x.rows, "columns": list(map(_describe, y)), "sample": samples[x.name]}
            for x, y in contents.items()
        ]
        try:
            with (self._path / _MANIFEST).open("w", encoding="utf-8") as file:
                file.write(json.dumps({"jaxembed_store": FORMAT, "tables": about}))
                file.flush()
                os.fsync(file.fileno())
            for at, (table, columns) in enumerate(contents.items()):
                _reserve(self._path / f"{at}.written", table.rows)
                for number, column in enumerate(columns):
                    _reserve(self._path / f"{at}.{number}.rows", table.rows * column.bytes)
        except OSError as error:
            self._delete()
            raise self._no_room(needed, f"refused them ({error.strerror})") from error

    def _no_room(self, needed: int, fault: str) -> OSError:
        return OSError(
            errno.ENOSPC,
            f"The offloaded tables and their state take {size(needed)}, but the disk of {self._path} "
            f"{fault}. Free some space, or pass another `directory`.",
        )

    def _is_store(self) -> bool:
        """Also if its making was cut short."""
        with contextlib.suppress(OSError), (self._path / _MANIFEST).open("rb") as file:
            start = file.read(64)
            return not start or b'"jaxembed_store"' in start
        return False

    def _data_files(self) -> list[pathlib.Path]:
        return [x for x in self._path.iterdir() if _DATA.fullmatch(x.name)]

    def _delete(self) -> None:
        (self._path / _WHOLE).unlink(missing_ok=True)
        os.fsync(self._folder)
        for file in (*self._data_files(), self._path / _MANIFEST):
            file.unlink(missing_ok=True)

    def _read_manifest(self) -> dict[str, tuple[int, Any]]:
        if self._is_whole and not (self._path / _WHOLE).exists():
            raise ValueError(
                f"The store in {self._path} is half-written: it was not flushed after its last change. "
                + _START_AGAIN
            )
        try:
            manifest = json.loads((self._path / _MANIFEST).read_bytes())
            if (version := manifest["jaxembed_store"]) == FORMAT:
                return {
                    x["name"]: (at, (x["rows"], list(x["columns"]), np.array(x["sample"], float)))
                    for at, x in enumerate(manifest["tables"])
                }
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{_MANIFEST}: {error!r:.100}") from error
        raise ValueError(
            f"The store in {self._path} has format {version!r}, and this jaxembed reads {FORMAT}; upgrade it."
        )

    def _open(
        self, table: TableSpec, columns: Sequence[Column], stored: Mapping[str, Any], sample: list[float]
    ) -> StoredTable:
        if table.name not in stored:
            raise ValueError(
                f"The store in {self._path} has the tables {abridge(stored)}, but not {table.name!r}. Make "
                "that `resident`, or pass the specs that the store was made with."
            )
        at, (rows, saved, saved_sample) = stored[table.name]
        # A reader needs the weights alone. A writer that left state behind would make it stale.
        if (rows, saved[:1] if self._read_only else saved) != (table.rows, list(map(_describe, columns))):
            raise ValueError(
                f"The store in {self._path} has {rows} rows of {saved} for {table.name!r}, but the cache has "
                f"{table.rows} of {list(map(_describe, columns))}. Pass the specs, `dtype` and `rule` that "
                "it was made with; to change them, go through a checkpoint."
            )
        written = self._map(f"{at}.written", rows, 1)[:, 0]
        # Devices differ in the last bits of random floats.
        same = saved_sample.shape == (len(sample),) and np.allclose(sample, saved_sample, 0.01, 1e-7)
        if not same and not written.all():
            raise ValueError(
                f"The store in {self._path} was made with another `key` or `init`, which the unused rows of "
                f"{table.name!r} come from. Pass the same ones."
            )
        return StoredTable(
            [self._map(f"{at}.{n}.rows", rows, x.bytes) for n, x in enumerate(columns)], written
        )

    def _map(self, name: str, rows: int, width: int) -> np.ndarray:
        path = self._path / name
        if not path.is_file() or path.stat().st_size != rows * width:
            raise self._damaged(f"{name} should have {rows * width:,} bytes")
        with path.open("rb" if self._read_only else "rb+") as file:
            if not self._read_only:
                _allocate(file.fileno(), rows * width)  # a copy of the store may have holes
            mapped = mmap.mmap(
                file.fileno(), 0, access=mmap.ACCESS_READ if self._read_only else mmap.ACCESS_WRITE
            )
        mapped.madvise(mmap.MADV_RANDOM)
        self._maps.append(mapped)
        return np.frombuffer(mapped, np.uint8).reshape(rows, width)

    def _damaged(self, fault: str) -> ValueError:
        return ValueError(f"The store in {self._path} is damaged or half-copied ({fault}). {_START_AGAIN}")


def _describe(column: Column) -> dict[str, Any]:
    return {"field": column.field, "shape": list(column.shape), "dtype": column.dtype.name}


def _reserve(path: pathlib.Path, length: int) -> None:
    with path.open("xb") as file:
        _allocate(file.fileno(), length)
        file.truncate(length)
        os.fsync(file.fileno())


def _allocate(descriptor: int, length: int) -> None:
    """Claims the space now: a write through a map that finds the disk full kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, length)
