"""Times lookups and training steps of jaxembed, FBGEMM_GPU and plain JAX on the same inputs.

Every contender is checked against a NumPy reference first. The workloads need about 55 GB of GPU memory.
Plain JAX, the sharded path (on a mesh of one device) and the step with a loss are timed on the five headline
workloads only.
"""

import argparse
import functools

from benchmarks.comparison import compare, fbgemm_contender, parse, shrink
from jaxembed.tools.bench.catalog import HEADLINE, WORKLOADS
from jaxembed.tools.bench.runner import Benchmark, Contender, jaxembed_contender
from jaxembed.tools.bench.tbe import with_jax
from jaxembed.tools.bench.tbe.problem import TbeProblem


def _is_headline(name: str, _: TbeProblem) -> bool:
    return name in HEADLINE


CONTENDERS = {
    # Plain JAX goes first, because it may hold on to GPU memory from compiling.
    "plain-jax": Contender(with_jax.prepare_plain_jax, accepts=_is_headline),
    "jaxembed": jaxembed_contender(with_jax.prepare, processes=6),
    "fbgemm": fbgemm_contender("benchmarks.with_fbgemm"),
    "pallas": jaxembed_contender(with_jax.prepare, "pallas", processes=3),
    "sharded": jaxembed_contender(
        functools.partial(with_jax.prepare, placement="row"), accepts=_is_headline, processes=2
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parse(parser, CONTENDERS, "benchmark.json")
    workloads = {name: shrink(WORKLOADS[name]) if args.tiny else WORKLOADS[name] for name in args.workloads}
    problems = {name: TbeProblem(work, with_loss=name in HEADLINE) for name, work in workloads.items()}
    compare(Benchmark("tbe", CONTENDERS, problems), args)
