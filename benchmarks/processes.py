"""Runs contenders in fresh processes, which draw and compile at once, and then take turns on the GPU."""

import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxembed.tools.bench import runner
from jaxembed.tools.bench.runner import Benchmark, Failed, Finding, Outcome
from jaxembed.tools.bench.timing import Run


class _Assignment(NamedTuple):
    """The work of one process."""

    contender: str
    problems: dict[str, Any]


_prepared: dict[str, Callable[[], list[Finding]]] = {}  # each worker process holds its problems here


def in_processes(benchmark: Benchmark, serial: bool) -> Iterator[Outcome]:
    """A `runner.Schedule`. With `serial`, each contender has one process, which starts only in its turn."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the GPU
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name of the next variable
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # memory that grows on demand is fragmented
    assignments = _divide(benchmark, 1 if serial else max((os.cpu_count() or 1) // 2, 1))
    waves = [[x] for x in assignments] if serial else [assignments]  # a wave's processes are alive together
    described: set[str] = set()
    while waves:
        wave = waves.pop(0)
        for contender, name, findings in _run_wave(benchmark, wave, described):
            failure = next((x for x in findings if isinstance(x, Failed)), None)
            if name and failure and failure.out_of_memory and len(wave) > 1:
                _say(f"{contender}: {name} ran out of memory, and will run again with the GPU to itself")
                waves.append([_Assignment(contender, {name: benchmark.problems[name]})])
                continue
            if failure:
                _say(f"FAILED: {name or 'describing the device'}, {contender}: {failure.reason}")
            yield contender, name, findings


def _divide(benchmark: Benchmark, most_processes: int) -> list[_Assignment]:
    """Deals each contender's problems out to its processes."""
    assignments = []
    for name, contender in benchmark.contenders.items():
        problems = list(benchmark.problems_of(name).items())
        count = min(contender.processes, most_processes, len(problems))
        assignments += [_Assignment(name, dict(problems[first::count])) for first in range(count)]
    return assignments


def _run_wave(benchmark: Benchmark, wave: list[_Assignment], described: set[str]) -> Iterator[Outcome]:
    start = time.perf_counter()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(_start_worker(x.contender)) for x in wave]
        ready = [
            worker.submit(_prepare, benchmark.contenders[x.contender].prepare, x)
            for worker, x in zip(workers, wave, strict=True)
        ]
        concurrent.futures.wait(ready)  # nothing is timed while another process still compiles
        for (contender, problems), worker, prepared in zip(wave, workers, ready, strict=True):
            error = prepared.exception()
            died: list[Finding] = [runner.finding_for(error)] if isinstance(error, Exception) else []
            for name in problems:
                _say(f"{contender}: timing {name}, at {time.perf_counter() - start:.0f} s")
                yield contender, name, died or _ask(worker, _check_and_time, name)
            if not died and contender not in described:
                described.add(contender)
                yield contender, None, _ask(worker, runner.describe, benchmark.contenders[contender].describe)
            worker.shutdown()  # frees its GPU memory for the next process


def _start_worker(contender: str) -> concurrent.futures.Executor:
    """Starts a fresh process, whose caches are cold. The one for Pallas cannot import Triton."""
    hide = _hide_triton if contender == "pallas" else None
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide)


def _ask(worker: concurrent.futures.Executor, function: Callable[[Any], Any], argument: Any) -> list[Finding]:
    try:
        return worker.submit(function, argument).result()
    except Exception as error:  # the process died
        return [runner.finding_for(error)]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


# The functions below run in the worker processes.


def _hide_triton() -> None:
    sys.modules.update(dict.fromkeys(["triton", "jax_triton"]))  # type: ignore[arg-type]


def _prepare(prepare: Callable[[Any], Run], assignment: _Assignment) -> None:
    for name, problem in assignment.problems.items():
        _say(f"{assignment.contender}: preparing {name}")
        _prepared[name] = runner.prepare(prepare, problem)


def _check_and_time(name: str) -> list[Finding]:
    gc.collect()  # frees the previous problem's tables
    return _prepared.pop(name)()
