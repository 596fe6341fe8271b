"""Times the sparse and pooled ops of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse

from benchmarks.comparison import compare, fbgemm_contender, parse, shrink
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import Benchmark, jaxembed_contender
from jaxembed.tools.bench.sparse import with_jax
from jaxembed.tools.bench.sparse.problem import OPS, SparseProblem

CONTENDERS = {
    "jaxembed": jaxembed_contender(with_jax.prepare, processes=2),
    "fbgemm": fbgemm_contender("benchmarks.sparse.with_fbgemm", processes=2),
    "xla": jaxembed_contender(with_jax.prepare, "xla", processes=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--workloads", nargs="+", choices=HEADLINE, default=["zipf", "dlrm"])
    args = parse(parser, CONTENDERS, "sparse.json")
    workloads = {name: shrink(HEADLINE[name]) if args.tiny else HEADLINE[name] for name in args.workloads}
    problems = {f"{op}, {name}": SparseProblem(x, op) for op in args.ops for name, x in workloads.items()}
    compare(Benchmark("sparse", CONTENDERS, problems), args)
