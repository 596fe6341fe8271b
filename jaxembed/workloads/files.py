"""Paths, and writing a file so that it appears whole or not at all."""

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
    """A hidden draft, which takes the place of `path` once it is complete."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; add a file's name.")
    path = path.resolve()  # writes through a link
    path.parent.mkdir(parents=True, exist_ok=True)
    return drafts.writing(path)


@contextlib.contextmanager
def blaming(path: pathlib.Path) -> Iterator[None]:
    """Turns a complaint about a value into one about the file that held it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
