"""Runs contenders in fresh processes, which draw and compile at once, and then take turns on the GPU."""

import concurrent.futures
import contextlib
import copy
import gc
import json
import multiprocessing
import os
import pathlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxembed.tools.bench.report import reason
from jaxembed.tools.bench.timing import Run

# Of a contender, a name and a problem. None leaves the problem out.
type Prepare = Callable[[str, str, Any], Run | None]
type Describe = Callable[[str], dict[str, Any]]  # a contender's device and versions


class Share(NamedTuple):
    """The work of one process."""

    contender: str
    problems: dict[str, Any]


class _Failure(NamedTuple):
    reason: str

    @property
    def is_for_memory(self) -> bool:
        return "RESOURCE_EXHAUSTED" in self.reason or "out of memory" in self.reason.lower()


_prepared: dict[str, Run | _Failure | None] = {}  # in each process


def process_for(contender: str) -> concurrent.futures.Executor:
    """A fresh process, so that a contender starts with cold caches. That for Pallas cannot import Triton."""
    hide = _hide_triton if contender == "pallas" else None
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide)


def _hide_triton() -> None:
    sys.modules.update(dict.fromkeys(["triton", "jax_triton"]))  # type: ignore[arg-type]


def divide(processes: Mapping[str, int], problems: dict[str, Any]) -> list[Share]:
    """Deals the problems out, among at most so many processes for each contender."""
    items, most, shares = list(problems.items()), max((os.cpu_count() or 1) // 4, 1), []
    for contender, wanted in processes.items():
        count = min(wanted, most, len(items))
        shares += [Share(contender, dict(items[first::count])) for first in range(count)]
    return shares


def take_turns(
    prepare: Prepare,
    describe: Describe,
    waves: list[list[Share]],
    results: dict[str, Any],
    output: pathlib.Path,
) -> None:
    """Adds timings and failures to `results`, and writes them as they come. One wave is alive at a time."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the card
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name of this one
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # a pool that grows leaves gaps
    waves = list(waves)
    while waves:
        wave = waves.pop(0)
        for contender, name, outcome in _run_wave(prepare, describe, wave, results):
            if isinstance(outcome, _Failure) and outcome.is_for_memory and len(wave) > 1 and name:
                _say(f"{contender}: {name} ran out of memory, and will run again with the card to itself")
                problem = next(x.problems[name] for x in wave if name in x.problems)
                waves.append([Share(contender, {name: problem})])
            else:
                _record(results, contender, name, outcome)
            output.write_text(json.dumps(results, indent=1))


def _run_wave(
    prepare: Prepare, describe: Describe, wave: list[Share], results: dict[str, Any]
) -> Iterator[tuple[str, str | None, Any]]:
    """The outcome of each contender's problems; and without a name, its description."""
    start = time.perf_counter()
    # Copies, since problems keep the inputs that they draw, and would then be slow to send.
    copies = copy.deepcopy({name: problem for share in wave for name, problem in share.problems.items()})
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(process_for(share.contender)) for share in wave]
        ready = [pool.submit(_prepare, prepare, share) for pool, share in zip(pools, wave, strict=True)]
        for name, problem in copies.items():
            if results["least_bytes"][name] is None:
                results["least_bytes"][name] = problem.least_bytes()
        concurrent.futures.wait(ready)
        for (contender, problems), pool, started in zip(wave, pools, ready, strict=True):
            died = _outcome(started.result)
            for name in problems:
                _say(f"{contender}: timing {name}, at {time.perf_counter() - start:.0f} s")
                yield contender, name, died or _outcome(_ask, pool, _measure, name)
            if contender in results["contenders"] and "device" not in results["contenders"][contender]:
                yield contender, None, died or _outcome(_ask, pool, describe, contender)
            pool.shutdown()  # which gives its memory back


def _record(results: dict[str, Any], contender: str, name: str | None, outcome: Any) -> None:
    if isinstance(outcome, _Failure):
        name = name or "describing the device"
        _say(f"FAILED: {contender}, {name}: {outcome.reason}")
        results["failed"].append({"contender": contender, "problem": name, "reason": outcome.reason})
    elif outcome:
        about = results["contenders"].setdefault(contender, {"problems": {}})
        about |= {"problems": about["problems"] | {name: outcome}} if name else outcome


def _outcome(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # a process that dies raises here too
        traceback.print_exc()
        return _Failure(reason(error))


def _ask(pool: concurrent.futures.Executor, function: Callable[[str], Any], argument: str) -> Any:
    return pool.submit(_outcome, function, argument).result()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _prepare(prepare: Prepare, share: Share) -> None:
    for name, problem in share.problems.items():
        _say(f"{share.contender}: preparing {name}")
        _prepared[name] = _outcome(prepare, share.contender, name, problem)


def _measure(name: str) -> Any:
    gc.collect()  # the tables of the problem before
    run = _prepared.pop(name)
    return run() if callable(run) else run
