"""Manages step folders: lists the finished steps, adds a step, and removes old ones.

Writers do not lock, since a bucket has no locks. Three rules protect other writers and the user's files:

- Each writer puts its arrays under its own random name, which the manifest, written last, records.
- A writer removes only steps below the one that it has finished, so the highest finished step always stays.
- Only files known to be jaxembed's are removed. A step stops counting as finished before it loses any file.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from jaxembed.host import drafts

type PathLike = str | os.PathLike[str]

MANIFEST = "jaxembed/metadata"
_COMMIT = "commit_success.txt"
_ORBAX = "_CHECKPOINT_METADATA"  # in formats 1 and 2
_DELETED = ".deleted"


@dataclasses.dataclass(frozen=True)
class _Step:
    folder: epath.Path
    ours: list[str]  # the names in it that we wrote, in an order that is safe to remove them in
    others: list[str]

    @property
    def is_deleted(self) -> bool:
        return any(name.endswith(_DELETED) for name in self.ours)

    @property
    def is_finished(self) -> bool:
        is_committed = _COMMIT in self.ours or not _is_bucket(self.folder)
        return bool(self.ours) and is_committed and not self.is_deleted


def path_of(directory: PathLike) -> epath.Path:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"`directory` must be the path of a folder, but got {directory!r:.80}.")
    text = os.fspath(directory)
    path = epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"`directory` is the file {path}; for safetensors, use load_safetensors.")
    return path


def finished_steps(path: epath.Path) -> list[int]:
    return [number for number, step in _steps(path).items() if step.is_finished]


@contextlib.contextmanager
def drafting(path: epath.Path, step: int) -> Iterator[epath.Path]:
    """Yields an empty folder for a new step's arrays. It is removed on exit, unless `commit` was called."""
    for old in _steps(path).values():
        if old.is_deleted:
            _remove(old.folder)
    _check_is_next(path, step)
    new = [x for x in (path, *path.parents) if not x.exists()] if _is_local(path) else []
    path.mkdir(parents=True, exist_ok=True)
    for folder in new:
        _sync(folder.parent)
    if _is_bucket(path):
        data = path / f"step_{step}" / drafts.new_name()
        data.mkdir(parents=True, exist_ok=True)
        try:
            yield data
        except BaseException:
            with contextlib.suppress(OSError):
                if not (data.parent / MANIFEST).parent.exists():  # otherwise the step may have been committed
                    data.rmtree(missing_ok=True)
            raise
    else:
        with drafts.folder_in(pathlib.Path(path)) as draft:
            (data := epath.Path(draft) / drafts.new_name()).mkdir(parents=True)
            (data.parent / _COMMIT).touch()
            yield data


def commit(path: epath.Path, step: int, data: epath.Path, manifest: str) -> None:
    """Marks the step whose arrays are in `data` as finished, and syncs it so that it survives a power cut."""
    _check_is_next(path, step)
    draft, final = data.parent, path / f"step_{step}"
    (draft / MANIFEST).parent.mkdir(exist_ok=True)
    (draft / MANIFEST).write_text(manifest)
    if _is_local(path):
        for folder, _, files in [*os.walk(data), *os.walk((draft / MANIFEST).parent), (draft, [], [])]:
            for name in (*files, "."):
                drafts.sync(os.path.join(folder, name))
    if _is_bucket(path):
        (final / _COMMIT).write_text("")
        _sync(final / _COMMIT)
        _sync(final)
        # Before the commit, the writer of a later step may have removed part of this one as leftovers.
        if (last := max(finished_steps(path), default=step)) > step:
            _remove(final)
            raise _too_early(path, step, last)
    else:
        if not (
            draft / _COMMIT
        ).exists():  # this file was created first, so if it exists, the whole draft does
            raise OSError(f"Another process removed the draft of step {step} in {path}; save it again.")
        try:
            os.rename(draft, final)
        except OSError:
            _check_is_next(path, step)  # another writer may have come first
            raise
    _sync(path)


def prune(path: epath.Path, step: int, keep: int | None) -> None:
    """Keeps the last `keep` steps up to the finished `step`. Removes older ones and killed saves' files."""
    earlier = {number: x for number, x in _steps(path).items() if number < step and x.ours}
    finished = [number for number in reversed(earlier) if earlier[number].is_finished]
    kept = set(finished if keep is None else finished[: keep - 1])
    for number, old in earlier.items():
        if number not in kept:
            _remove(old.folder)
        elif len(attempts := list(filter(drafts.is_ours, old.ours))) > 1:
            used = _json(old.folder / MANIFEST).get("data")
            for name in attempts:
                if used in attempts and name != used:
                    _erase(old.folder / name)


def _check_is_next(path: epath.Path, step: int) -> None:
    if (last := max(finished_steps(path), default=-1)) >= step:
        raise _too_early(path, step, last)
    found = _step(folder := path / f"step_{step}")
    # In a bucket, a killed save of this step may have left files or an empty folder, which can be reused.
    is_free = _is_bucket(path) and folder.is_dir() and (found.ours or not found.others)
    if folder.exists() and not is_free:
        raise ValueError(
            f"{path} holds step_{step}, which is no jaxembed checkpoint; move it, or save elsewhere."
        )


def _too_early(path: epath.Path, step: int, last: int) -> ValueError:
    return ValueError(
        f"`step` is {step}, but {path} already has step {last}; save a later step, or elsewhere."
    )


def _steps(path: epath.Path) -> dict[int, _Step]:
    matches = filter(None, (re.fullmatch(r"step_(0|[1-9][0-9]*)", name) for name in _names(path)))
    return {number: _step(path / f"step_{number}") for number in sorted(int(x[1]) for x in matches)}


def _step(folder: epath.Path) -> _Step:
    names = _names(folder)
    marks = sorted(
        (name for name in names if drafts.is_ours(name.removesuffix(_DELETED))),
        key=lambda name: name.endswith(_DELETED),
    )
    items = _json(folder / _ORBAX).get("item_handlers") if _ORBAX in names else None
    if isinstance(items, dict) and "jaxembed" in items:
        marks = [*(name for name in ("arrays", "shards") if name in items), _ORBAX, *marks]
    is_ours = marks or ("jaxembed" in names and _json(folder / MANIFEST).keys() >= {"format", "arrays"})
    ours = [name for name in (_COMMIT, "jaxembed", *marks) if is_ours and name in names]
    return _Step(folder, ours, [name for name in names if name not in ours])


def _remove(folder: epath.Path) -> None:
    """Removes what we wrote of a step. Another process may be doing the same."""
    if os.path.islink(folder) or not (step := _step(folder)).ours:  # a symlink belongs to the user
        return
    with contextlib.suppress(FileNotFoundError):
        if not _is_bucket(folder) and not step.others:
            with drafts.folder_in(pathlib.Path(folder.parent)) as draft:
                os.rename(folder, draft)
                _sync(folder.parent)
            return
        if not step.is_deleted:
            (folder / f"{drafts.new_name()}{_DELETED}").write_text("")
            _sync(folder)
        for name in _step(folder).ours:
            if name.endswith(_DELETED):
                _sync(folder)
            _erase(folder / name)
    if _is_local(folder):
        with contextlib.suppress(OSError):  # the folder may still hold the user's files
            os.rmdir(folder)


def _erase(path: epath.Path) -> None:
    if path.is_dir() and not os.path.islink(path):
        path.rmtree(missing_ok=True)
        while _is_local(path) and path.exists():  # rmtree stopped at a file that another process removed
            path.rmtree(missing_ok=True)
    else:
        path.unlink(missing_ok=True)


def _names(folder: epath.Path) -> list[str]:
    try:  # etils would leave out names that end in a tilde
        return os.listdir(folder) if _is_local(folder) else [x.name for x in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _json(file: epath.Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if the file is missing or damaged."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _sync(path: epath.Path) -> None:
    if _is_local(path):
        drafts.sync(path)


def _is_local(path: epath.Path) -> bool:
    return "://" not in os.fspath(path)


def _is_bucket(path: epath.Path) -> bool:
    """Returns whether `path` cannot rename folders. Steps there are written in place, with a commit file."""
    protocol = ocp.path.atomicity_defaults.get_default_temporary_path_class(path)
    return protocol is ocp.path.atomicity.CommitFileTemporaryPath or not _is_local(path)
