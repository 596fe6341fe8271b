"""A stream of batches that never repeat, and the timing of steps on it."""

import concurrent.futures
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

from jaxembed.tools.bench.catalog import NumpyBatch
from jaxembed.tools.bench.tbe.problem import TbeProblem

ROUNDS, CALLS = 3, 8


@dataclasses.dataclass(frozen=True)
class OffloadProblem(TbeProblem):
    fraction: float  # the fraction of rows that the cache holds
    warm_up: int  # the number of steps before timing starts

    @functools.cached_property
    def batches(self) -> list[NumpyBatch]:
        # The first step is checked, and the last batch is only fetched ahead.
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return list(threads.map(self.workload.draw, range(1 + self.warm_up + ROUNDS * CALLS + 1)))

    def least_bytes(self) -> dict[str, int]:
        """Counts no bytes, because the link to the host limits these steps, and not the device's memory."""
        return {}


def wall_ms(step: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Returns the median wall time of a step. Device time would leave out the host's work."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            result = step()
        wait(result)
        rounds.append((time.perf_counter() - start) / CALLS * 1e3)
    return statistics.median(rounds)
