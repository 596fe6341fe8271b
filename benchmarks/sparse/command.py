"""Times the sparse and pooled ops of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse
import importlib
import sys
from typing import Any

from benchmarks import report
from benchmarks.command import add_contenders, add_output_options, run_contenders, shrink
from jaxembed.bench.catalog import HEADLINE
from jaxembed.bench.sparse.problem import OPS, Routed

CONTENDERS = {
    "jaxembed": "jaxembed.bench.sparse.with_jax",
    "fbgemm": "benchmarks.sparse.with_fbgemm",
    "xla": "jaxembed.bench.sparse.with_jax",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--workloads", nargs="+", choices=HEADLINE, default=["zipf", "dlrm"])
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "sparse.json")
    args = parser.parse_args()
    problems = {
        f"{op}, {name}": Routed(shrink(HEADLINE[name]) if args.tiny else HEADLINE[name], op)
        for op in args.ops
        for name in args.workloads
    }
    print(
        render(run_contenders(args, _run, problems, {name: x.least_bytes() for name, x in problems.items()}))
    )


def _run(contender: str, problems: dict[str, Routed]) -> dict[str, Any]:
    module, timings = importlib.import_module(CONTENDERS[contender]), {}
    for name, problem in problems.items():
        print(f"{contender}: {name}", file=sys.stderr, flush=True)
        timings[name] = getattr(module, f"run_{contender}")(problem)
    return module.describe() | {"problems": timings}


def render(results: dict[str, Any]) -> str:
    rows = []
    for problem, least_bytes in results["least_bytes"].items():
        timings = {name: about["problems"][problem] for name, about in results["contenders"].items()}
        rows.append({"Problem": problem} | report.compare(timings, least_bytes, report.bandwidth(results)))
    return "\n".join(report.header(results) + report.table("Sparse and pooled ops", rows))
