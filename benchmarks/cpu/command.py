"""Times the lookup and the training step on a CPU: jaxembed, fbgemm-gpu-cpu, and `nnx.Embed` with Optax.

The workloads are the five headline ones, with tables cut to 100,000 rows and a sixteenth of the batch. Each
contender runs alone, on the same cores, and is checked against NumPy first.
"""

import argparse
import functools
import os
import shutil
import statistics
import sys
from typing import Any

from benchmarks import report, turns
from benchmarks.command import add_contenders, add_output_options, finish, new_results, shrink
from benchmarks.cpu import with_fbgemm
from jaxembed.tools.bench import device
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.flags import whole
from jaxembed.tools.bench.report import figure
from jaxembed.tools.bench.tbe import with_jax
from jaxembed.tools.bench.tbe.problem import Problem
from jaxembed.tools.bench.timing import Run

CONTENDERS = ("jaxembed", "fbgemm", "nnx")
MAX_ROWS, BATCH_DIVISOR = 100_000, 16
_TITLES = {"forward": "Lookup", "step": "Step from a given output gradient"}


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=HEADLINE, default=list(HEADLINE))
    parser.add_argument(
        "--fbgemm-python", type=_interpreter, metavar="FILE", help="of an environment with fbgemm-gpu-cpu"
    )
    parser.add_argument(
        "--threads", type=whole(1, len(cores)), default=len(cores), help="default: %(default)s"
    )
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "cpu.json")
    args = parser.parse_args()
    os.sched_setaffinity(0, cores[: args.threads])  # which is what XLA sizes its pool of threads by
    os.environ["JAX_PLATFORMS"] = "cpu"

    workloads = {name: HEADLINE[name] for name in args.workloads}
    problems = {
        name: Problem(shrink(work) if args.tiny else work.resized(MAX_ROWS, work.batch // BATCH_DIVISOR))
        for name, work in workloads.items()
    }
    results = new_results([] if args.fbgemm_python else args.contenders)
    results["skipped"] = {name: f"{why}; pass --fbgemm-python" for name, why in results["skipped"].items()}
    results |= {"threads": args.threads, "least_bytes": dict.fromkeys(problems)}
    waves = [
        [turns.Share(x, problems)] for x in dict.fromkeys(args.contenders) if x not in results["skipped"]
    ]
    python = args.fbgemm_python or sys.executable
    prepare, describe = (functools.partial(function, python) for function in (_prepare, _describe))
    turns.take_turns(prepare, describe, waves, results, args.output)
    finish(results, render)


def _interpreter(text: str) -> str:
    if not (found := shutil.which(os.path.expanduser(text))):
        raise argparse.ArgumentTypeError(f"{text} is no program; pass a path such as ENVIRONMENT/bin/python")
    return found


def _prepare(python: str, contender: str, _: str, problem: Problem) -> Run:
    if contender == "fbgemm":
        return with_fbgemm.prepare(python, problem)
    if contender == "nnx":
        from benchmarks.cpu import with_nnx  # Flax takes a while to import

        return with_nnx.prepare(problem)
    return with_jax.prepare_jaxembed(problem, with_loss=False)


def _describe(python: str, contender: str) -> dict[str, Any]:
    return with_fbgemm.describe(python) if contender == "fbgemm" else device.describe()


def render(results: dict[str, Any]) -> str:
    lines = [*report.header(results), f"- Threads: {results['threads']}"]
    for measure, title in _TITLES.items():
        rows: list[dict[str, str]] = []
        speedups: dict[str, list[float]] = {}
        for workload in results["least_bytes"]:
            timings = report.timings_of(results, workload, measure)
            times = {name: timing["wall_ms"] for name, timing in timings.items()}
            row = {name: figure(time) for name, time in times.items()}
            for name in list(times)[1:] if "jaxembed" in times else []:
                speedups.setdefault(f"Over {name}", []).append(times[name] / times["jaxembed"])
                row[f"Over {name}"] = f"{times[name] / times['jaxembed']:.2f}x"
            rows += [{"Workload": workload} | row] if row else []
        means = {heading: f"{statistics.geometric_mean(x):.2f}x" for heading, x in speedups.items()}
        rows += [{"Workload": "geometric mean"} | means] if means else []
        lines += ["", f"{title}, wall ms:", "", *report.grid(rows)] if rows else []
    return "\n".join(lines)
