"""Prepares batches on threads, and puts them on the device ahead of the step."""

import collections
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxembed import packing

_PATIENCE_S = 2  # how long leaving the loop waits for a source that is blocked


def prefetch(
    batches: Iterable[Any], prepare: Callable[[Any], Any] | None = None, *, threads: int = 4
) -> Generator[Any]:
    """Yields `prepare(batch)` for each batch, in order and on the device, working ahead on threads.

    An error in `batches` or in `prepare` is raised when the loop reaches that batch. Leaving the loop ends
    the threads, and drops the batches that were read ahead.

    Args:
      batches: any iterable. It is read on the threads, one at a time, so each batch must own its memory.
      prepare: turns a batch into a pytree, as with a `Packer`. Several calls run at once. Numeric NumPy
        arrays in its result go to the default device, and values that 32 bits cannot hold are an error.
        Other leaves stay as they are, such as the arrays that `ShardingPlan.split` has placed.
      threads: how many batches are read and prepared ahead, each on its own thread.

    >>> import jaxembed as je
    >>> pack = je.Packer([je.TableSpec("item", 100, 8)])
    >>> [ids["item"].to_lists() for ids in prefetch([{"item": [[3, 1]]}, {"item": [[4]]}], pack)]
    [[[3, 1]], [[4]]]
    """
    threads = packing.whole_number("threads", threads, 1)
    if prepare is not None and not callable(prepare):
        raise TypeError(f"`prepare` must be a function of one batch, but got {prepare!r:.80}.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"`batches` must be an iterable of batches, but got {batches!r:.80}.")
    return _in_order(_Source(iter(batches), prepare or (lambda batch: batch)), threads)


class _Source:
    """What the threads of one `prefetch` share."""

    def __init__(self, batches: Iterator[Any], prepare: Callable[[Any], Any]) -> None:
        self.batches, self.prepare = batches, prepare
        self.is_over = False  # it has ended or failed, or the loop was left
        # JAX's context managers hold for one thread only.
        self.device, self.x64 = jax.default_device.value, jax.enable_x64.value


class _Fetch(threading.Thread):
    """Reads and prepares one batch, and then ends. So no thread is left waiting for a loop that has ended."""

    def __init__(self, source: _Source, turn: threading.Event) -> None:
        super().__init__(name="jaxembed-prefetch", daemon=True)
        self._source, self._turn = source, turn
        self.has_read = threading.Event()
        self.results: list[Any] = []  # stays empty after the last batch
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        source = self._source
        try:
            with jax.default_device(source.device), jax.enable_x64(source.x64):
                self.results = [_to_device(source.prepare(batch)) for batch in self._read()]
        except BaseException as error:
            self.error = error

    def _read(self) -> list[Any]:
        source = self._source
        try:
            self._turn.wait()
            return [] if source.is_over else [next(source.batches)]
        except BaseException as error:
            source.is_over = True
            if not isinstance(error, StopIteration):
                raise
            return []
        finally:
            self.has_read.set()


def _in_order(source: _Source, threads: int) -> Generator[Any]:
    turn = threading.Event()
    turn.set()
    # The first batch is prepared alone, so that it decides a Packer's capacity on every run.
    pending = collections.deque([_Fetch(source, turn)])
    try:
        while True:
            (fetch := pending[0]).join()
            if fetch.error is not None:
                raise fetch.error
            if not fetch.results:
                return
            while len(pending) <= threads:
                pending.append(_Fetch(source, pending[-1].has_read))
            yield pending.popleft().results.pop()
    finally:
        source.is_over = True
        for fetch in pending:
            if not fetch.has_read.wait(_PATIENCE_S):
                break
            fetch.join()


def _to_device(batch: Any) -> Any:
    pairs, structure = jax.tree.flatten_with_path(batch)
    leaves, arrays = [leaf for _, leaf in pairs], {}
    for at, (path, leaf) in enumerate(pairs):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUTMm":
            name = f"batch{jax.tree_util.keystr(path)}"
            arrays[at] = packing.as_numbers(name, leaf)
            packing.check_fits(name, arrays[at])
    for at, array in jax.device_put(arrays).items():
        leaves[at] = array
    return jax.tree.unflatten(structure, leaves)
