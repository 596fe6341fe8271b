"""Finishes a save on a thread while training goes on."""

import concurrent.futures.thread  # noqa: F401 (its exit hook must be registered before ours)
import dataclasses
import logging
import os
import threading
from collections.abc import Callable

import humanize

from jaxembed.host import memory

_MARGIN = 2**29  # bytes, for the chunks in flight and for training


@dataclasses.dataclass
class _Save:
    name: str
    done: threading.Event = dataclasses.field(default_factory=threading.Event)
    error: BaseException | None = None


_saves: list[_Save] = []  # the saves that nobody has waited for yet


def wait() -> None:
    """Waits for a save with `background=True` to finish, and raises its error if it failed.

    `save`, `restore` and `latest_step` do this first. Python also waits before it exits, but can then only
    log an error, so call this at the end of training.
    """
    for save in list(_saves):
        save.done.wait()
        if save in _saves:
            _saves.remove(save)
            if save.error is not None:
                raise save.error


def check_room(needed: int) -> None:
    if needed + _MARGIN > (spare := memory.spare_bytes()):
        need, have = (humanize.naturalsize(x, binary=True) for x in (needed + _MARGIN, spare))
        raise MemoryError(
            f"`background=True` needs {need} of host memory for a copy of `tree`, but {have} is free. "
            "Save without it, which needs no copy."
        )


def start(name: str, work: Callable[[], None]) -> None:
    save = _Save(name)

    def run() -> None:
        try:
            work()
        except BaseException as error:
            error.add_note(f"This happened while saving {name} in the background.")
            logging.getLogger("jaxembed").error("Saving %s failed.", name, exc_info=error)
            save.error = error
        finally:
            save.done.set()

    threading.Thread(target=run, name="jaxembed-save", daemon=False).start()
    _saves.append(save)


def _finish() -> None:
    for save in list(_saves):
        save.done.wait()


# A bucket's client needs thread pools, and Python closes those before it joins threads or runs `atexit`.
threading._register_atexit(_finish)  # type: ignore[attr-defined]  # noqa: SLF001
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_saves.clear)
