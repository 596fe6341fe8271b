"""A stream of batches that never repeat, and the timing of steps on it."""

import concurrent.futures
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

from jaxembed.tools.bench.catalog import Batch
from jaxembed.tools.bench.tbe.problem import Problem

ROUNDS, CALLS = 3, 8


@dataclasses.dataclass(frozen=True)
class Stream(Problem):
    fraction: float  # of the rows, in the cache
    warm_up: int  # steps

    @functools.cached_property
    def batches(self) -> list[Batch]:
        # The first step is checked, and the last batch is only fetched ahead.
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return list(threads.map(self.workload.draw, range(1 + self.warm_up + ROUNDS * CALLS + 1)))


def wall_ms(step: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median of the rounds. Device time would leave out what the host does."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            result = step()
        wait(result)
        rounds.append((time.perf_counter() - start) / CALLS * 1e3)
    return statistics.median(rounds)
