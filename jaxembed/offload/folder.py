"""The folder of a store on disk: its lock, its manifest, and its memory-mapped files."""

import contextlib
import fcntl
import json
import mmap
import os
import pathlib
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxembed.host import drafts

FORMAT = 2
MANIFEST = "store.json"
START_AGAIN = 'Copy it again, or pass existing="replace" and restore a checkpoint.'


class Folder:
    """A store's folder, locked until it is closed. Readers share the lock, and a writer holds it alone."""

    def __init__(self, path: pathlib.Path, read_only: bool) -> None:
        self.path, self.read_only = path, read_only
        self.weights_only = read_only  # a reader needs no optimizer state
        self._maps: dict[str, mmap.mmap] = {}
        self._descriptor = os.open(path, os.O_RDONLY)
        self._unlock = weakref.finalize(self, _unlock, self._descriptor)
        _FOLDERS.add(self)
        try:
            fcntl.flock(self._descriptor, (fcntl.LOCK_SH if read_only else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise BlockingIOError(
                f"The store in {path} is in use by another TableCache. Close that, or pass another "
                "`directory`; only readers can share one."
            ) from None

    @property
    def is_open(self) -> bool:
        return self._unlock.alive

    def close(self) -> None:
        self._maps = {}  # each is unmapped with the last array that views it
        self._unlock()

    def has_store(self) -> bool:
        """Returns whether the folder holds a store, even a damaged or partly created one."""
        with contextlib.suppress(OSError), (self.path / MANIFEST).open("rb") as file:
            return b'"jaxembed_store"' in file.read(64)
        return False

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version = manifest["jaxembed_store"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST}: {error!r:.100}") from error
        if version not in (1, FORMAT):
            raise ValueError(
                f"The store in {self.path} has format {version!r:.40}, and this jaxembed reads 1 and "
                f"{FORMAT}; upgrade it."
            )
        if version == FORMAT and manifest.pop("crc32", None) != _checksum(manifest):
            raise self.damaged(f"the checksum of {MANIFEST} is wrong")
        return manifest

    def write_manifest(self, **entries: Any) -> None:
        """Replaces the manifest atomically, after syncing the earlier creation and removal of files."""
        manifest = {"jaxembed_store": FORMAT, **entries}
        os.fsync(self._descriptor)
        with drafts.writing(self.path / MANIFEST) as file:
            file.write(json.dumps(manifest | {"crc32": _checksum(manifest)}).encode())

    def reserve(self, name: str, length: int) -> None:
        """Makes a file of zeros, or lengthens one."""
        with (self.path / name).open("ab") as file:
            _allocate(file.fileno(), length)
            file.truncate(length)
            os.fsync(file.fileno())

    def map(self, name: str, length: int, *, at_least: bool = False, scattered: bool = False) -> np.ndarray:
        """Memory-maps the first `length` bytes of a file. `scattered` turns off read-ahead."""
        path = self.path / name
        if not path.is_file() or (size := path.stat().st_size) < length or (size > length and not at_least):
            raise self.damaged(f"{name} should have {length:,} bytes")
        with path.open("rb" if self.read_only else "rb+") as file:
            if not self.read_only:
                _allocate(file.fileno(), length)  # a copy of the store may have holes
            access = mmap.ACCESS_READ if self.read_only else mmap.ACCESS_WRITE
            self._maps[name] = mapped = mmap.mmap(file.fileno(), length, access=access)
        if scattered:
            mapped.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapped, np.uint8)

    def sync(self, names: Iterable[str]) -> None:
        """Waits until the writes to these mapped files are on the disk."""
        for name in names:
            self._maps[name].flush()

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._maps.pop(name, None)
            (self.path / name).unlink(missing_ok=True)

    def damaged(self, fault: str) -> ValueError:
        return ValueError(f"The store in {self.path} is damaged or half-copied ({fault}). {START_AGAIN}")


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _allocate(descriptor: int, length: int) -> None:
    """Allocates the disk space now, since a write to a memory map on a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, length)


def _unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough while a new child still has its copy
    os.close(descriptor)


def _leave_locks_to_parent() -> None:
    """Closes the locks in a forked child, which would otherwise hold them after its parent is killed."""
    for folder in _FOLDERS:
        if folder._unlock.detach():
            os.close(folder._descriptor)


_FOLDERS = weakref.WeakSet[Folder]()
os.register_at_fork(after_in_child=_leave_locks_to_parent)
