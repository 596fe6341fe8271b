"""Writes files and folders atomically, and removes the drafts that killed writers left behind.

A writer builds its draft under a name that no other program would choose, and locks a file of that name. The
operating system releases the lock when the writer dies, which tells the next writer that the draft can go.
"""

import contextlib
import errno
import os
import pathlib
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME = re.compile(r"jaxembed-([0-9a-f]{16})([0-9a-f]{8})")
_ABANDONED = 24 * 3600  # seconds until a draft counts as abandoned, on a file system without locks
_NAMES_PER_WRITE = 1000  # larger folders are swept less often, or filling one would take quadratic time

_held: set[int] = set()  # the descriptors of this process's locks
_unswept: dict[pathlib.Path, int] = {}  # for a crowded folder, the writes until its next sweep


def new_name() -> str:
    """Returns a random name that ends in its own checksum, so that no user's file matches it by chance."""
    token = secrets.token_hex(8)
    return f"jaxembed-{token}{zlib.crc32(token.encode()):08x}"


def is_ours(name: str) -> bool:
    """Returns whether `name` came from `new_name`."""
    match = _NAME.fullmatch(name)
    return match is not None and zlib.crc32(match[1].encode()) == int(match[2], 16)


@contextlib.contextmanager
def writing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """Yields a hidden file, which replaces `path` once it is complete."""
    with folder_in(path.parent) as folder:
        folder.mkdir()
        with (draft := folder / "file").open("wb") as file:
            if path.exists():  # a private file's draft is private too
                draft.chmod(path.stat().st_mode | 0o600)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
        sync(path.parent)


@contextlib.contextmanager
def folder_in(parent: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path for a hidden folder, removed on exit, or by a later writer if this one is killed."""
    _sweep(parent)
    while True:
        lock = parent / f".{new_name()}"
        try:
            with _opened(lock, os.O_CREAT | os.O_EXCL) as descriptor:
                # Until the file is locked, another writer's sweep may remove it as abandoned.
                if _lock(descriptor) is not False and lock.exists():
                    yield lock.with_name(f"{lock.name}.draft")
                    return
        finally:
            _remove(lock)


def sync(path: str | os.PathLike[str]) -> None:
    """Waits until a file's bytes, or a folder's list of names, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a folder may allow writing but not listing
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # not every system can sync these
            raise
    finally:
        os.close(descriptor)


def _sweep(parent: pathlib.Path) -> None:
    if left := _unswept.pop(parent, 0):
        _unswept[parent] = left - 1
        return
    names = os.listdir(parent) if os.access(parent, os.R_OK) else []
    if len(names) >= _NAMES_PER_WRITE:
        _unswept[parent] = len(names) // _NAMES_PER_WRITE
    stems = {re.sub(r"\.(draft|trash)$", "", name) for name in names if name.startswith(".jaxembed-")}
    for path in (parent / stem for stem in stems if is_ours(stem[1:])):
        # Ignore errors: the draft may be another user's, or another sweep may be removing it.
        with (
            contextlib.suppress(OSError),
            _opened(path, os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)) as descriptor,
        ):
            locked = _lock(descriptor)
            if locked or (locked is None and time.time() - os.fstat(descriptor).st_mtime > _ABANDONED):
                _remove(path)


def _remove(lock: pathlib.Path) -> None:
    draft, trash = (lock.with_name(f"{lock.name}.{suffix}") for suffix in ("draft", "trash"))
    shutil.rmtree(trash, ignore_errors=True)
    # Rename first. If locks do not span hosts, the writer may be alive, and must not publish half a folder.
    with contextlib.suppress(OSError):
        draft.rename(trash)
    shutil.rmtree(trash, ignore_errors=True)
    lock.unlink(missing_ok=True)


def _lock(descriptor: int) -> bool | None:
    """Tries to take the lock, and returns whether it did, or None if the file system has no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def _opened(path: pathlib.Path, flags: int) -> Iterator[int]:
    _held.add(descriptor := os.open(path, os.O_RDWR | flags, 0o666))
    try:
        yield descriptor
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


def _let_go_in_child() -> None:
    """Releases a forked child's copies of the locks, which would otherwise outlive a killed parent."""
    while _held:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), _held.pop(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)
