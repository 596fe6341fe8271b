"""Times training of a whole model, MLPerf's DLRM-DCNv2, against PyTorch with FBGEMM, from data on the host.

"arrays" starts from an int64 NumPy array for each feature, and "parquet" from a file with ragged lists. Each
loop's first logits are checked against NumPy. Speed-ups are in wall time, over PyTorch's fastest loop.
It needs the `data` extra, and 50 GB of GPU memory.
"""

import argparse
import dataclasses

from benchmarks.comparison import compare, fbgemm_contender, lazy, parse
from benchmarks.model.problem import CHECKED_STEPS, ModelProblem
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import Benchmark, Contender

# Each source gets its own process, because a profiler slows all later launches in its process.
CONTENDERS = {
    "jaxembed": Contender(lazy("benchmarks.model.with_jax:prepare"), "auto", processes=2),
    "fbgemm": fbgemm_contender("benchmarks.model.with_fbgemm", processes=2),
}
_DLRM = HEADLINE["dlrm"].resized(None, 8192)
PROBLEMS = {"arrays": ModelProblem(_DLRM), "parquet": ModelProblem(dataclasses.replace(_DLRM, ragged=True))}
_COLUMNS = {f"Loss at step {CHECKED_STEPS}": ("loss", "{:.4f}".format)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    args = parse(parser, CONTENDERS, "model.json")
    problems = {name: _shrink(PROBLEMS[name]) if args.tiny else PROBLEMS[name] for name in args.sources}
    compare(Benchmark("model", CONTENDERS, problems, clock="wall_ms", columns=_COLUMNS), args)


def _shrink(problem: ModelProblem) -> ModelProblem:
    workload = dataclasses.replace(problem.workload.resized(1000, 32), dims=(8,) * len(problem.keys))
    return ModelProblem(workload, shrink=16)
