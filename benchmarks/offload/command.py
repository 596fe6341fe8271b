"""Times training steps on tables in host memory, through a warm cache, on batches that never repeat.

Each contender's first step is checked against NumPy. "zipf" needs 20 GB of host memory. "oversize" has
90 GB of tables, more than an H100 holds, and is run by jaxembed alone. "unpinned" is jaxembed with
pin_memory=False.
"""

import argparse
import dataclasses

from benchmarks.comparison import compare, fbgemm_contender, lazy, parse
from benchmarks.offload.problem import OffloadProblem
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import Benchmark, Contender


def _is_not_oversize(name: str, _: OffloadProblem) -> bool:
    return name != "oversize"


_PREPARE = "benchmarks.offload.with_jax:prepare"
CONTENDERS = {
    "jaxembed": Contender(lazy(_PREPARE), "auto"),
    "unpinned": Contender(lazy(_PREPARE, pin_memory=False), "auto", accepts=_is_not_oversize),
    "fbgemm": fbgemm_contender("benchmarks.offload.with_fbgemm", accepts=_is_not_oversize),
}
_ZIPF = HEADLINE["zipf"]
PROBLEMS = {
    "zipf": OffloadProblem(_ZIPF, 0.2, warm_up=20),
    "oversize": OffloadProblem(dataclasses.replace(_ZIPF, rows=(11_000_000,) * 16), 0.03, warm_up=12),
}
_COLUMNS = {
    "Hit rate": ("hit_rate", "{:.0%}".format),
    "MB in": ("bytes_in", lambda count: f"{count / 1e6:.1f}"),
    "MB out": ("bytes_out", lambda count: f"{count / 1e6:.1f}"),
    "Link GB/s": ("link_gb_per_s", "{:.0f}".format),
    "Of the link": ("link_utilization", "{:.0%}".format),
    "Host GB": ("host_bytes", lambda count: f"{count / 1e9:.1f}"),
    "Device GB": ("device_bytes", lambda count: f"{count / 1e9:.1f}"),
    "Made in s": ("made_in_s", "{:.1f}".format),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offload", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=PROBLEMS, default=["zipf"])
    args = parse(parser, CONTENDERS, "offload.json")
    problems = {name: _shrink(PROBLEMS[name]) if args.tiny else PROBLEMS[name] for name in args.workloads}
    compare(Benchmark("offload", CONTENDERS, problems, clock="wall_ms", columns=_COLUMNS), args)


def _shrink(problem: OffloadProblem) -> OffloadProblem:
    work = problem.workload
    rows = tuple(rows // 256 for rows in work.rows)
    small = dataclasses.replace(work, rows=rows, batch_size=work.batch_size // 256)
    return dataclasses.replace(problem, workload=small)
