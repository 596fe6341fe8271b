"""Wall time and device time of a call, as medians."""

import collections
import itertools
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

INPUT_SETS = 3  # calls rotate through this many different inputs
CALLS = 30  # in each round
_HOST_ROUND_S = 0.15  # on a CPU, a round has as many calls as fit in this time


class Measurement(NamedTuple):
    measure: str
    timing: dict[str, Any]  # what `measure` returns, and perhaps more figures
    variant: str | None = None  # tells apart a contender's kernels or training loops, if it has several


class Skipped(NamedTuple):
    reason: str


type Call = Callable[[int], Any]  # takes the number of the call, by which it chooses its inputs
type Run = Callable[[], Sequence[Measurement | Skipped]]  # checks and times a problem that has been prepared


class Kernel(NamedTuple):
    """One kernel, copy or fill that a profiler saw on the device."""

    start: float
    name: str
    ms: float


def measure(
    call: Call, wait: Callable[[Any], Any], profile: Callable[[Callable[[], None]], list[Kernel]], calls: int
) -> dict[str, Any]:
    """Times `call` back to back, after warming up.

    Args:
      call: starts the work.
      wait: given a result of `call`, returns when the device has finished.
      profile: runs a function, and returns what ran on the device meanwhile.
      calls: the number of calls in each round.

    Returns:
      Milliseconds per call: "wall_ms", the median of the three "rounds_ms"; "device_ms", the median over
      calls of the summed kernel times, or None without a GPU; and "kernels", the mean by name.
    """

    numbers = itertools.count()

    def run() -> None:
        for _ in range(calls):
            result = call(next(numbers))
        wait(result)

    run()
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        run()
        rounds.append((time.perf_counter() - start) / calls * 1e3)
    kernels = sorted(profile(run))
    by_name: dict[str, float] = collections.defaultdict(float)
    for kernel in kernels:
        by_name[kernel.name[:80]] += kernel.ms / calls
    return {
        "wall_ms": statistics.median(rounds),
        "rounds_ms": rounds,
        "device_ms": per_call(kernels, calls),
        "kernels": dict(by_name),
    }


def per_call(kernels: Sequence[Kernel], calls: int) -> float | None:
    """Returns the median device time of a call, or the mean if calls launch different numbers of kernels."""
    if not kernels:
        return None
    each, uneven = divmod(len(kernels), calls)
    if uneven:
        return sum(kernel.ms for kernel in kernels) / calls
    return statistics.median(
        sum(k.ms for k in kernels[at : at + each]) for at in range(0, len(kernels), each)
    )


def profile_jax(run: Callable[[], None]) -> list[Kernel]:
    """Returns the kernels that JAX launches on the GPU during `run`."""
    if jax.default_backend() != "gpu":
        return []
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        return [
            Kernel(event.start_ns, event.name, event.duration_ns / 1e6)
            for plane in planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")
            for event in line.events
        ]


def measure_jax(call: Call, calls: int) -> dict[str, Any]:
    if jax.default_backend() == "cpu":
        return measure_on_host(lambda number: jax.block_until_ready(call(number)), calls)
    return measure(call, jax.block_until_ready, profile_jax, calls)


def measure_on_host(call: Call, most_calls: int) -> dict[str, Any]:
    """Like `measure`, for a call that blocks until it is done. A slow call is repeated fewer times."""
    call(0)
    start = time.perf_counter()
    call(1)
    calls = max(int(_HOST_ROUND_S / (time.perf_counter() - start)), INPUT_SETS)
    return measure(call, lambda _: None, lambda _: [], min(calls, most_calls))


def ms(timing: dict[str, Any], clock: str = "device_ms") -> float:
    """Returns the time on `clock`, or the wall time if there is none, as without a GPU."""
    return timing.get(clock) or timing["wall_ms"]
