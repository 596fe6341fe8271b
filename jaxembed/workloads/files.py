"""Checks the paths that users pass, and names the file in errors about its contents."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxembed.host import drafts

type Path = str | os.PathLike[str]


def local_path(argument: str, path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`{argument}` must be a path, but got {path!r:.80}.")
    if "://" in os.fspath(path):
        raise ValueError(f"`{argument}` is the URL {path}; pass a local path, such as a mounted bucket's.")
    return pathlib.Path(path).expanduser()


def writing(path: pathlib.Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """Opens `path` for an atomic write, creating its folder if need be."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; add a file's name.")
    path = path.resolve()  # writes through a link
    path.parent.mkdir(parents=True, exist_ok=True)
    return drafts.writing(path)


@contextlib.contextmanager
def blaming(path: pathlib.Path) -> Iterator[None]:
    """Adds the file's path to any error about a value that was read from it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
