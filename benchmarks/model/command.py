"""Times training of a whole model, MLPerf's DLRM-DCNv2, against PyTorch with FBGEMM, from data on the host.

"arrays" starts from an int64 NumPy array for each feature, and "parquet" from a file with ragged lists. Each
loop's first logits are checked against NumPy. It needs the `data` extra, and 50 GB of GPU memory.
"""

import argparse
import dataclasses
import functools
import pkgutil
from typing import Any

from benchmarks import report
from benchmarks.command import Contender, compare, parse
from benchmarks.model.problem import CHECKED_STEPS, Job
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.timing import Run

CONTENDERS = {  # a process for each source, since a profiler slows all later launches in its process
    "jaxembed": Contender("benchmarks.model.with_jax:run", 2),
    "fbgemm": Contender("benchmarks.model.with_fbgemm:run", 2),
}
_DLRM = HEADLINE["dlrm"].resized(None, 8192)
JOBS = {"arrays": Job(_DLRM), "parquet": Job(dataclasses.replace(_DLRM, ragged=True))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=JOBS, default=list(JOBS))
    args = parse(parser, CONTENDERS, "model.json")
    jobs = {name: JOBS[name] for name in args.sources}
    if args.tiny:
        jobs = {f"tiny {name}": _shrink(job) for name, job in jobs.items()}
    compare(args, CONTENDERS, _prepare, jobs, render)


def _shrink(job: Job) -> Job:
    return Job(dataclasses.replace(job.workload.resized(1000, 32), dims=(8,) * len(job.keys)), shrink=16)


def _prepare(contender: str, _: str, job: Job) -> Run:
    return functools.partial(pkgutil.resolve_name(CONTENDERS[contender].prepare), job)


def render(results: dict[str, Any]) -> str:
    rows = []
    for source in results["least_bytes"]:
        loops = {name: about["problems"].get(source, {}) for name, about in results["contenders"].items()}
        best = min((x["wall_ms"] for x in loops.get("fbgemm", {}).values()), default=None)
        for contender, timings in loops.items():
            for loop, timing in timings.items():
                row = {"Source": source, "Loop": f"{contender}, {loop}", "Step": report.times(timing)}
                row[f"Loss at step {CHECKED_STEPS}"] = f"{timing['loss']:.4f}"
                if best and contender == "jaxembed":
                    row["Over PyTorch's best, in wall time"] = f"{best / timing['wall_ms']:.2f}x"
                rows.append(row)
    return "\n".join([*report.header(results), *report.table("A training step", rows)])
