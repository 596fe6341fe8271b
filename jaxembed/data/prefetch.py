"""Prepares batches on threads, and puts them on the device ahead of the step."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxembed.data import packing, validation

_IDLE_S = 0.1  # an idle thread exits after this long, so an abandoned loop leaves no threads
_PATIENCE_S = 2  # how long closing waits for a thread that is blocked reading `batches`


def prefetch(
    batches: Iterable[Any], prepare: Callable[[Any], Any] | None = None, *, threads: int = 8
) -> Generator[Any]:
    """Yields `prepare(batch)` for each batch, in order and on the device, working ahead on threads.

    An error in `batches` or in `prepare` is raised when the loop reaches that batch. Leaving the loop ends
    the threads, and drops the batches that were read ahead.

    Args:
      batches: any iterable. It is read on the threads, one at a time, so each batch must own its memory.
      prepare: turns a batch into a pytree, as with a `Packer`. Several calls run at once. Arrays of
        numbers in its result go to the default device, and values that 32 bits cannot hold are an error.
        Other leaves stay as they are, such as the arrays that `ShardingPlan.split` has placed.
      threads: how many batches are read and prepared ahead, side by side. Raise it if `prepare` is slow.

    >>> import jaxembed as je
    >>> pack = je.Packer([je.TableSpec("item", 100, 8)])
    >>> [ids["item"].to_lists() for ids in prefetch([{"item": [[3, 1]]}, {"item": [[4]]}], pack)]
    [[[3, 1]], [[4]]]
    """
    threads = validation.whole_number("threads", threads, 1)
    if prepare is not None and not callable(prepare):
        raise TypeError(f"`prepare` must be a function of one batch, but got {prepare!r:.80}.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"`batches` must be an iterable of batches, but got {batches!r:.80}.")
    workers = _Workers(iter(batches), prepare or (lambda batch: batch))
    ordered = _in_order(workers, threads)
    # This also runs at interpreter exit, which would otherwise abort a thread inside JAX or Arrow.
    weakref.finalize(ordered, workers.close)
    return ordered


class _Workers:
    """Threads that each read the next batch and prepare it. They start when there is work for them."""

    def __init__(self, batches: Iterator[Any], prepare: Callable[[Any], Any]) -> None:
        self._batches, self._prepare = batches, prepare
        # JAX's context managers are thread-local, so the workers must re-enter the caller's.
        self._device, self._x64 = jax.default_device.value, jax.enable_x64.value
        self._reading, self._changed = threading.Lock(), threading.Condition()
        self._unread: collections.deque[Future[list[Any]]] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._unclaimed = self._idle = 0  # the numbers of unclaimed requests and of idle threads
        self._is_over = False  # the batches have ended or failed, or the loop was left

    def request(self) -> Future[list[Any]]:
        """Returns a future of a list that holds the next prepared batch, or is empty after the last batch."""
        self._unread.append(future := Future[list[Any]]())
        with self._changed:
            self._unclaimed += 1
            self._changed.notify()
            if self._unclaimed > self._idle:
                thread = threading.Thread(target=self._work, name="jaxembed-prefetch", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def close(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        # The garbage collector may close an abandoned loop on any thread, even on one of these.
        if threading.current_thread() not in self._threads and self._reading.acquire(timeout=_PATIENCE_S):
            self._reading.release()
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        with jax.default_device(self._device), jax.enable_x64(self._x64):
            while self._claim():
                self._fetch()

    def _claim(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._unclaimed or self._is_over, _IDLE_S)
            self._idle -= 1
            claimed = self._unclaimed > 0
            self._unclaimed -= claimed
            return claimed

    def _fetch(self) -> None:
        try:
            with self._reading:
                future = self._unread.popleft()
                found = self._read()
            future.set_result([_to_device(self._prepare(batch)) for batch in found])
        except BaseException as error:
            future.set_exception(error)

    def _read(self) -> list[Any]:
        try:
            return [] if self._is_over else [next(self._batches)]
        except StopIteration:
            self._is_over = True
            return []
        except BaseException:
            self._is_over = True
            raise


def _in_order(workers: _Workers, threads: int) -> Generator[Any]:
    with contextlib.closing(workers):
        # The first batch is prepared alone, so that it decides a Packer's capacity on every run.
        pending = collections.deque([workers.request()])
        while found := pending.popleft().result():
            pending.extend([workers.request() for _ in range(threads - len(pending))])
            yield found.pop()


def _to_device(batch: Any) -> Any:
    pairs, structure = jax.tree.flatten_with_path(batch)
    leaves, arrays = [leaf for _, leaf in pairs], {}
    for at, (path, leaf) in enumerate(pairs):
        if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__") or hasattr(leaf, "columns"):
            continue
        if (array := np.asarray(leaf)).dtype.kind not in "OSUTMm":
            arrays[at] = array
            if array is not leaf or array.itemsize > 4:  # it may have nulls, or need a cast
                name = f"batch{jax.tree_util.keystr(path)}"
                packing.check_fits(name, packing.as_numbers(name, leaf))
    for at, array in jax.device_put(arrays).items():
        leaves[at] = array
    return jax.tree.unflatten(structure, leaves)
