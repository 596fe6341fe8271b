"""The FBGEMM contender, which runs in another interpreter and is checked and timed from this one.

A call includes a round trip through a pipe, of some tens of microseconds.
"""

import functools
import multiprocessing
import os
import pathlib
import subprocess
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxembed.tools.bench.quantize.problem import ServingProblem
from jaxembed.tools.bench.tbe.problem import EPS, LR, PERIOD, TbeProblem
from jaxembed.tools.bench.timing import CALLS, Measurement, Run, measure_on_host


@functools.cache
def _connect(python: str) -> Callable[..., Any]:
    """Starts FBGEMM's process, and returns a function that calls its `FbgemmTables` by method name."""
    ours, theirs = multiprocessing.Pipe()
    script, threads = pathlib.Path(__file__).with_name("fbgemm_process.py"), len(os.sched_getaffinity(0))
    with theirs:
        command = [python, "-I", str(script), str(theirs.fileno()), str(threads)]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=2)

    def call(*request: Any) -> Any:
        try:
            ours.send(request)
            return ours.recv()
        except (EOFError, ConnectionError):
            _connect.cache_clear()
            raise RuntimeError(
                f"{python} ended with status {process.wait()}; see above. It needs torch and fbgemm-gpu-cpu."
            ) from None

    return call


def describe(python: str) -> dict[str, Any]:
    return {"device": "cpu", "versions": _connect(python)("versions")}


def prepare(python: str, problem: TbeProblem) -> Run:
    if isinstance(problem, ServingProblem):
        return functools.partial(_serve, python, problem)

    def run() -> list[Measurement]:
        work, call = problem.workload, _connect(python)
        periods = [
            problem.values(np.arange(PERIOD)[:, None] + problem.first_row(at), np.arange(dim)).astype("f")
            for at, dim in enumerate(work.dims)
        ]
        batches = [(batch.ids, batch.offsets) for batch in problem.batches]
        call("create", work.rows, periods, work.dtype, LR, EPS, batches, problem.cotangent)
        problem.check_output(call("first_step"))
        problem.check_update(functools.partial(call, "read"))
        return [
            Measurement(x, measure_on_host(functools.partial(call, x), CALLS)) for x in ("step", "lookup")
        ]

    return run


def _serve(python: str, problem: ServingProblem) -> list[Measurement]:
    work, call = problem.workload, _connect(python)
    periods = [
        problem.codes(np.arange(PERIOD)[:, None] + problem.first_row(at), np.arange(dim)).astype(np.uint8)
        for at, dim in enumerate(work.dims)
    ]
    batches = [(batch.ids, batch.offsets) for batch in problem.batches]
    problem.check(call("create_served", work.rows, periods, problem.format, problem.scale_and_bias, batches))
    return [Measurement("lookup", measure_on_host(functools.partial(call, "lookup"), CALLS))]
