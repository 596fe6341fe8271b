"""The store on disk: a folder of memory-mapped files, which a crash at any moment leaves at its last flush.

The manifest is replaced atomically, and decides what the other files mean. The manual gives the format.
"""

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.offload.cache_groups import Column
from jaxembed.offload.disk_table import (
    DiskTable,
    checksums,
    columns_read,
    files_of,
    journals_of,
    map_columns,
    widths_of,
)
from jaxembed.offload.folder import FORMAT, MANIFEST, START_AGAIN, Folder
from jaxembed.offload.store import Contents, Store, StoredTable, size

# Returns the first initial values of each table's row 0, which identify a key and an `init`. Its argument is
# the set of tables whose `init` is called for one row.
type Sampler = Callable[[frozenset[str]], Mapping[str, list[float]]]
type About = dict[str, Any]  # a table's entry in the manifest

_WHOLE = "whole"  # in format 1, this empty file exists only while the others hold one flushed state
_BLOCK_BYTES = 2**24
_NO_RULE = (
    "`rule` is None. Give the `rule` it was made with, or when restoring, name its tables in `skip_tables`"
)
_FLOAT16_STATE = (
    "it keeps optimizer state in float16, and `rule` does not. Save a checkpoint from this cache, and "
    "restore that into a new store"
)


class DiskStore(Store):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        contents: Contents,
        resident: set[str],
        sample: Sampler,
        existing: str,
        read_only: bool,
    ) -> None:
        super().__init__([])
        self._path = path = pathlib.Path(directory).expanduser().absolute()
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"`directory` is the file {path}; pass a folder.")
        if existing == "open" and not (path / MANIFEST).exists():
            raise self._no_store()
        path.mkdir(parents=True, exist_ok=True)
        self._folder = Folder(path, read_only)
        self._why_read_only = _NO_RULE
        self._about: list[About] = []  # as of the last flush
        self._all: dict[int, DiskTable] = {}  # a writer also opens the tables that it does not use
        self._is_settled = True  # whether the manifest is known to name no journal
        try:
            if existing != "open":
                self._create(contents, sample(frozenset()), existing == "replace")
            self._open(contents, resident, sample)
        except BaseException:
            self._all = {}
            self.close()
            raise

    @property
    def is_persistent(self) -> bool:
        return self._folder.is_open and not self._folder.read_only

    def begin_changes(self) -> None:
        if self._folder.read_only:
            raise ValueError(
                f"The store in {self._path} is open for reading only, because {self._why_read_only}."
            )
        if not self._folder.is_open:
            raise ValueError(
                f"The store in {self._path} belongs to the process that this one was forked from."
            )
        if not self._is_settled:  # a flush was interrupted
            self._publish()

    def commit(self) -> None:
        if self._folder.read_only:
            return
        self.begin_changes()
        about = [x | self._all[at].prepare(x["total"]) for at, x in enumerate(self._about)]
        about = [x | {"shared": self.shared[x["name"]]} for x in about]
        if about != self._about:
            self._about, self._is_settled = about, False
            self._publish()

    def roll_back(self) -> None:
        self.begin_changes()
        for table in self._all.values():
            table.drop_journals()

    def close(self) -> None:
        try:
            if self.is_persistent and self._is_settled:
                self.roll_back()
        finally:
            super().close()
            self._all = {}
            self._folder.close()

    def _publish(self) -> None:
        """Writes `_about` to the manifest, then applies and deletes the journals. It is safe to repeat."""
        self._folder.write_manifest(tables=self._about)
        if any("journal" in x for x in self._about):
            for table in self._all.values():
                table.settle()
            self._about = [{key: x[key] for key in x if key != "journal"} for x in self._about]
            self._folder.write_manifest(tables=self._about)
        for table in self._all.values():
            table.drop_journals()
        self._is_settled = True

    def _create(self, contents: Contents, samples: Mapping[str, list[float]], replace: bool) -> None:
        about: list[About] = [
            {"name": x.name, "rows": x.rows, "columns": list(map(_describe, y)), "sample": samples[x.name]}
            | {"init_by_row": False, "total": 0, "shared": {}}
            for x, y in contents.items()
        ]
        files = {name: length for at, x in enumerate(about) for name, length in files_of(at, x).items()}
        old = self._replaceable(_names(about), replace)
        held = sum((self._path / name).stat().st_blocks * 512 for name in old)
        if (needed := sum(files.values())) > (free := shutil.disk_usage(self._path).free + held):
            raise self._no_room(needed, f"has {size(free)} free")
        # This manifest marks the folder as holding no store, and lists the files that may be deleted.
        self._folder.write_manifest(tables=None, leftovers=sorted({*old, *files}))
        self._folder.remove(old)
        try:
            for file in files.items():
                self._folder.reserve(*file)
        except OSError as error:
            self._folder.remove([*files, MANIFEST])
            raise self._no_room(needed, f"refused them ({error.strerror})") from error
        self._folder.write_manifest(tables=about)

    def _replaceable(self, wanted: set[str], replace: bool) -> set[str]:
        """Returns the files of an earlier store, to be deleted.

        Raises if the folder has files but no store, if a `wanted` name is taken by a file that is not the
        store's, or if it holds a store and `replace` is false.
        """
        found = {x.name for x in self._path.iterdir() if not x.name.startswith(".")} - {"lost+found"}
        if not found:
            return set()
        ours, is_made = set(), False
        if self._folder.has_store():
            ours, is_made = wanted, True  # assumed if the manifest is damaged
            with contextlib.suppress(ValueError), self._explaining_damage():
                manifest = self._folder.read_manifest()
                ours = _names(manifest["tables"] or (), manifest["jaxembed_store"])
                ours, is_made = {*ours, *manifest.get("leftovers", ())}, manifest["tables"] is not None
        if not self._folder.has_store() or found & (wanted - ours):
            raise FileExistsError(
                f"`directory` is {self._path}, which holds other files; pass an empty folder."
            )
        if is_made and not replace:
            raise FileExistsError(
                f'{self._path} already holds a store. Pass existing="open" to use its rows, or '
                'existing="replace" to delete them.'
            )
        return found & ours

    def _open(self, contents: Contents, resident: set[str], sample: Sampler) -> None:
        folder, manifest = self._folder, self._folder.read_manifest()
        is_old = manifest["jaxembed_store"] != FORMAT
        if is_old and not (self._path / _WHOLE).exists():
            raise ValueError(
                f"The store in {self._path} is half-written: it was not flushed after its last change. "
                + START_AGAIN
            )
        if not is_old and manifest.get("tables") is None:
            raise self._no_store()
        with self._explaining_damage():
            about = [_checked(x, is_old) for x in manifest["tables"]]
        numbers = {x["name"]: at for at, x in enumerate(about)}
        if hidden := sorted(resident & numbers.keys()):
            raise ValueError(
                f"`resident` names {abridge(hidden)}, whose rows are in the store in {self._path}. Resident "
                "tables start from new values, so leave these out of `resident`, and give them a `fraction`."
            )
        for table, columns in contents.items():
            if is_old and table.name in numbers and _outgrows_float16(about[numbers[table.name]], columns):
                folder.read_only, self._why_read_only = True, _FLOAT16_STATE
            else:
                self._check_fits(table, columns, about, numbers)
        used = [numbers[table.name] for table in contents]
        opened: dict[int, Any] = {
            at: (_OldTable if is_old else DiskTable)(folder, at, about[at])
            for at in (used if folder.read_only else range(len(about)))
        }
        self.init_by_row = frozenset(about[at]["name"] for at in used if about[at]["init_by_row"])
        samples = sample(self.init_by_row)
        for at in used:
            if (
                not _is_close(samples[name := about[at]["name"]], about[at]["sample"])
                and not opened[at].is_full()
            ):
                raise ValueError(
                    f"The store in {self._path} was made with another `key` or `init`, which the unused rows "
                    f"of {name!r} come from. Pass the same ones."
                )
        if not folder.read_only:
            leftovers = set(manifest.get("leftovers", ()))
            if is_old:
                leftovers = _names(about, 1) - _names(about)
                about = [x | self._add_checksums(at, x, opened[at].stored) for at, x in enumerate(about)]
                folder.write_manifest(tables=about, leftovers=sorted(leftovers))
                opened = {at: DiskTable(folder, at, x) for at, x in enumerate(about)}
            folder.remove(leftovers & _names(about, 1))
            self._about, self._all = about, opened
            self._is_settled = not leftovers and not any("journal" in x for x in about)
            self.roll_back()
        self.tables, self.shared = [opened[at] for at in used], {x["name"]: x["shared"] for x in about}

    def _check_fits(
        self, table: TableSpec, columns: Sequence[Column], about: list[About], numbers: Mapping[str, int]
    ) -> None:
        if table.name not in numbers:
            raise ValueError(
                f"The store in {self._path} has the tables {abridge(numbers)}, but not {table.name!r}. Make "
                "that `resident`, or pass the specs that the store was made with."
            )
        rows, saved = (about[numbers[table.name]][key] for key in ("rows", "columns"))
        ours = list(map(_describe, columns))
        # A reader needs only the weights. A writer needs every column, or the stored state would go stale.
        if (rows, columns_read(self._folder, saved)) != (table.rows, ours):
            raise ValueError(
                f"The store in {self._path} has {rows} rows of {saved} for {table.name!r}, but the cache has "
                f"{table.rows} of {ours}. Pass the specs, `dtype`, `formats` and `rule` that it was made "
                "with; to change them, go through a checkpoint."
            )

    def _add_checksums(self, number: int, about: About, table: StoredTable) -> About:
        """Upgrades a table from format 1 to format 2, and returns its new manifest fields."""
        name, length = list(files_of(number, about).items())[-1]
        self._folder.remove([name])
        self._folder.reserve(name, length)
        sums = self._folder.map(name, length).view("<u4").reshape(about["rows"], -1)
        step = max(_BLOCK_BYTES // sum(widths_of(about)), 1)
        for start in range(0, len(sums), step):
            rows = start + np.flatnonzero(table.written[start : start + step])
            sums[rows] = checksums(number, rows, [column[rows] for column in table.columns])
        self._folder.sync([name])
        total = int(sums.sum(dtype=np.uint64))
        return {"total": total, "shared": None if total else {}}

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._folder.damaged(f"{MANIFEST}: {error!r:.100}") from error

    def _no_store(self) -> OSError:
        return FileNotFoundError(f"{self._path} holds no store; pass its folder, or leave out `existing`.")

    def _no_room(self, needed: int, fault: str) -> OSError:
        return OSError(
            errno.ENOSPC,
            f"The offloaded tables and their state take {size(needed)}, but the disk of {self._path} "
            f"{fault}. Free some space, or pass another `directory`.",
        )


def _describe(column: Column) -> dict[str, Any]:
    about = {"field": column.field, "shape": list(column.shape), "dtype": column.dtype.name}
    return about | ({"quantized": list(column.quantized)} if column.quantized else {})


def _outgrows_float16(about: About, columns: Sequence[Column]) -> bool:
    """Returns whether a stored table differs from `columns` only in having optimizer state in float16."""
    saved, ours = about["columns"], list(map(_describe, columns))
    if saved == ours or len(saved) != len(ours) or saved[0] != ours[0]:
        return False
    return all(old in (new, new | {"dtype": "float16"}) for old, new in zip(saved, ours, strict=True))


def _checked(about: About, is_old: bool) -> About:
    """Validates a table's manifest entry, and completes one of format 1, which called `init` for one row."""
    about = about | {"init_by_row": True, "total": 0, "shared": None} if is_old else about
    if not (isinstance(about["name"], str) and isinstance(about["rows"], int) and min(widths_of(about)) > 0):
        raise ValueError(about["name"])
    return about | {"sample": list(map(float, about["sample"]))}


def _names(about: Sequence[About], version: int = FORMAT) -> set[str]:
    """Returns the files that a store of these tables may have, besides the manifest."""
    names = {name for at, x in enumerate(about) for name in (*files_of(at, x), *journals_of(at))}
    return names if version == FORMAT else {*names, _WHOLE, *(f"{at}.written" for at in range(len(about)))}


class _OldTable:
    """A table of format 1, which is only read. Its columns are cast to the dtypes that are asked for."""

    def __init__(self, folder: Folder, number: int, about: About) -> None:
        written = folder.map(f"{number}.written", about["rows"])
        self.stored = StoredTable(map_columns(folder, number, about), written)
        self.is_full, self._dtypes = self.stored.is_full, [jnp.dtype(x["dtype"]) for x in about["columns"]]

    def read(self, rows: np.ndarray, into: Sequence[np.ndarray]) -> np.ndarray:
        values = [np.zeros(out.shape, dtype) for out, dtype in zip(into, self._dtypes, strict=False)]
        written = self.stored.read(rows, values)
        for out, own in zip(into, values, strict=True):
            out[...] = own
        return written


def _is_close(ours: list[float], saved: list[float]) -> bool:
    """Compares initial values with a tolerance, since devices differ in the last bits of random floats."""
    return len(ours) == len(saved) and np.allclose(ours, saved, 0, 1e-4 * max(map(abs, saved)))
