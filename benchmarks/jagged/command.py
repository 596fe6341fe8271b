"""Times the jagged ops of jaxembed and FBGEMM_GPU on the same inputs, forward and with their gradients.

Every result is checked against NumPy first. Where FBGEMM has several kernels for an op, all are timed, and
the speed-up is over the fastest.
"""

import argparse
import dataclasses

from benchmarks.comparison import compare, fbgemm_contender, parse
from jaxembed.tools.bench.jagged import with_jax
from jaxembed.tools.bench.jagged.problem import OPS, SHAPES, JaggedProblem
from jaxembed.tools.bench.runner import Benchmark, Contender, jaxembed_contender


def _pallas_accepts(_: str, problem: JaggedProblem) -> bool:
    return problem.name in ("jagged_dense_bmm", "jagged_jagged_bmm") and problem.shape.dtype != "float32"


def _xla_accepts(_: str, problem: JaggedProblem) -> bool:
    return problem.op.is_main and problem.shape.dtype != "float32"


def _cudnn_accepts(_: str, problem: JaggedProblem) -> bool:
    return problem.name in ("jagged_attention", "jagged_attention:causal")


CONTENDERS = {
    "jaxembed": jaxembed_contender(with_jax.prepare, processes=4),
    "fbgemm": fbgemm_contender("benchmarks.jagged.with_fbgemm", processes=4),
    "pallas": jaxembed_contender(with_jax.prepare, "pallas", accepts=_pallas_accepts, processes=2),
    "xla": jaxembed_contender(with_jax.prepare, "xla", accepts=_xla_accepts, processes=4),
    "cudnn": Contender(
        with_jax.prepare_cudnn, accepts=_cudnn_accepts
    ),  # one process, as its arrays are large
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jagged", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS), metavar="OP")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parse(parser, CONTENDERS, "jagged.json")
    shapes = {name: SHAPES[name] for name in args.shapes}
    if args.tiny:
        shapes = {
            name: dataclasses.replace(x, rows=16, longest=16, median=x.median and 4, dim=8)
            for name, x in shapes.items()
        }
    problems = {
        f"{op}, {shape}": JaggedProblem(op, shapes[shape])
        for shape in shapes
        for op in args.ops
        if OPS[op].is_main or shape == "even"
    }
    compare(Benchmark("jagged", CONTENDERS, problems), args)
