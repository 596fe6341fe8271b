"""Times the sparse and pooled ops of jaxembed and FBGEMM_GPU on the same inputs.

Every result is checked against NumPy first.
"""

import argparse
import functools
import pkgutil

from benchmarks import report
from benchmarks.command import Contender, compare, parse, shrink
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.sparse.problem import OPS, Routed
from jaxembed.tools.bench.timing import Run

CONTENDERS = {
    "jaxembed": Contender("jaxembed.tools.bench.sparse.with_jax:prepare_jaxembed", 2),
    "fbgemm": Contender("benchmarks.sparse.with_fbgemm:prepare_fbgemm", 2),
    "xla": Contender("jaxembed.tools.bench.sparse.with_jax:prepare_xla", 2),
}
_TITLES = {"forward": "Sparse and pooled ops"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--workloads", nargs="+", choices=HEADLINE, default=["zipf", "dlrm"])
    args = parse(parser, CONTENDERS, "sparse.json")
    workloads = {name: shrink(HEADLINE[name]) if args.tiny else HEADLINE[name] for name in args.workloads}
    problems = {f"{op}, {name}": Routed(work, op) for op in args.ops for name, work in workloads.items()}
    compare(args, CONTENDERS, _prepare, problems, functools.partial(report.render_plainly, _TITLES))


def _prepare(contender: str, _: str, problem: Routed) -> Run:
    return pkgutil.resolve_name(CONTENDERS[contender].prepare)(problem)
