"""Times the lookup and the training step on a CPU: jaxembed, fbgemm-gpu-cpu, and `nnx.Embed` with Optax.

The workloads are the five headline ones, with tables cut to 100,000 rows and a sixteenth of the batch. Each
contender runs alone, on the same cores, and is checked against NumPy first.
"""

import argparse
import functools
import importlib.util
import os
import shutil
import sys

from benchmarks.comparison import compare, lazy, parse, shrink
from benchmarks.cpu import with_fbgemm
from jaxembed.tools.bench.catalog import HEADLINE, Workload
from jaxembed.tools.bench.flags import whole
from jaxembed.tools.bench.runner import Benchmark, Contender, jaxembed_contender
from jaxembed.tools.bench.tbe import with_jax
from jaxembed.tools.bench.tbe.problem import TbeProblem

MAX_ROWS, BATCH_DIVISOR = 100_000, 16


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=HEADLINE, default=list(HEADLINE))
    parser.add_argument(
        "--fbgemm-python", type=_interpreter, metavar="FILE", help="a Python that has fbgemm-gpu-cpu"
    )
    parser.add_argument(
        "--threads", type=whole(1, len(cores)), default=len(cores), help="default: %(default)s"
    )
    args = parse(parser, _contenders(None), "cpu.json")
    args.serial = True  # the contenders share the cores, so each must run alone
    os.sched_setaffinity(0, cores[: args.threads])  # XLA starts a thread for each core that it may use
    os.environ["JAX_PLATFORMS"] = "cpu"
    problems = {x: TbeProblem((shrink if args.tiny else _fit_to_cpu)(HEADLINE[x])) for x in args.workloads}
    compare(Benchmark("cpu", _contenders(args.fbgemm_python), problems, {"threads": args.threads}), args)


def _contenders(fbgemm_python: str | None) -> dict[str, Contender]:
    python, found = fbgemm_python or sys.executable, fbgemm_python or importlib.util.find_spec("fbgemm_gpu")
    return {
        "jaxembed": jaxembed_contender(with_jax.prepare),
        "fbgemm": Contender(
            functools.partial(with_fbgemm.prepare, python),
            describe=functools.partial(with_fbgemm.describe, python),
            unavailable=None if found else "fbgemm-gpu-cpu is not installed; pass --fbgemm-python",
        ),
        "nnx": Contender(lazy("benchmarks.cpu.with_nnx:prepare")),
    }


def _fit_to_cpu(workload: Workload) -> Workload:
    return workload.resized(MAX_ROWS, workload.batch_size // BATCH_DIVISOR)


def _interpreter(text: str) -> str:
    if not (found := shutil.which(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"{text} is no program; pass a path such as ENVIRONMENT/bin/python")
    return found
