"""The threads that run the kernels, one for each core that the process may use.

XLA's threads flush subnormal numbers to zero, and a thread inherits that from the one that starts it. So
these threads are started while JAX lowers, and do all the work. No result then depends on who had a job.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numba
import numpy as np

COUNT = numba.config.NUMBA_NUM_THREADS  # follows the process's affinity, and the variable of that name
_ABSENT = np.zeros(0, np.int32)  # a kernel takes it for floats too, since it checks only an item's size


class Launch(NamedTuple):
    """A call `kernel(counter, *arguments)`, in which a thread takes jobs with `claim` until none is left."""

    kernel: Callable[..., None]
    jobs: int
    arguments: tuple[Any, ...]  # the kernel gets an empty array in the place of None


def run(launches: Sequence[Launch]) -> None:
    """Runs all jobs of all launches, in any order, and waits for them."""
    # Each row has the next job and the number of jobs, and fills a cache line.
    counters = np.zeros((len(launches), 16), np.int64)
    counters[:, 1] = [x.jobs for x in launches]
    calls = [
        (launch.kernel, (counter, *(_ABSENT if x is None else x for x in launch.arguments)))
        for launch, counter in zip(launches, counters, strict=True)
        if launch.jobs
    ]
    requests = start()
    futures = [Future[None]() for _ in range(min(COUNT, sum(x.jobs for x in launches)))]
    try:
        for future in futures:
            requests.put((calls, future))
        for future in futures:
            future.result()
    finally:  # even after Ctrl-C, XLA must not get its buffers back while a kernel uses them
        for future in futures:
            if not future.cancel():
                future.exception()


@functools.cache
def start() -> queue.SimpleQueue[Any]:
    """Starts the threads, and returns their queue."""
    requests = queue.SimpleQueue[Any]()
    for _ in range(COUNT):
        threading.Thread(target=_serve, args=(requests,), name="jaxembed-kernels", daemon=True).start()
    return requests


def _serve(requests: queue.SimpleQueue[Any]) -> None:
    while True:
        _call(*requests.get())


def _call(calls: Sequence[Any], future: Future[None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            for kernel, arguments in calls:
                kernel(*arguments)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=start.cache_clear)  # a forked process has none of the threads
