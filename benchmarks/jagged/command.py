"""Times the jagged ops of jaxembed and FBGEMM_GPU on the same inputs, forward and with their gradients.

Every result is checked against NumPy first.
"""

import argparse
import dataclasses
import pkgutil
from typing import Any

from benchmarks import report
from benchmarks.command import Contender, compare, parse
from jaxembed.tools.bench.jagged.problem import OPS, SHAPES, Problem
from jaxembed.tools.bench.timing import Run, ms

CONTENDERS = {
    "jaxembed": Contender("jaxembed.tools.bench.jagged.with_jax:prepare_jaxembed", 4),
    "fbgemm": Contender("benchmarks.jagged.with_fbgemm:prepare_fbgemm", 4),
    "pallas": Contender("jaxembed.tools.bench.jagged.with_jax:prepare_pallas", 2),
    "xla": Contender("jaxembed.tools.bench.jagged.with_jax:prepare_xla", 4),
    "cudnn": Contender("jaxembed.tools.bench.jagged.with_jax:prepare_cudnn"),  # its padded arrays are large
}
_MEASURES = {"forward": "forward", "both": "forward and backward"}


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
        f"{op}, {shape}": Problem(op, shapes[shape])
        for shape in shapes
        for op in args.ops
        if OPS[op].everywhere or shape == "even"
    }
    compare(args, CONTENDERS, _prepare, problems, render)


def _prepare(contender: str, _: str, problem: Problem) -> Run | None:
    """Each measure is that of the contender's fastest way. Ways that it lacks are listed with the reason."""
    ways = pkgutil.resolve_name(CONTENDERS[contender].prepare)(problem)

    def run() -> dict[str, Any]:
        timed = [(x.measure, {"way": x.way} | x.run()) for x in ways if not isinstance(x, str)]
        fastest = dict(sorted(timed, key=lambda pair: ms(pair[1]), reverse=True))
        return fastest | {"all_ways": timed, "not_timed": [x for x in ways if isinstance(x, str)]}

    return run if ways else None


def render(results: dict[str, Any]) -> str:
    lines, problems = report.header(results), [name.split(", ") for name in results["least_bytes"]]
    for shape in dict.fromkeys(shape for _, shape in problems):
        for measure, title in _MEASURES.items():
            rows = []
            for op in (op for op, its_shape in problems if its_shape == shape):
                row = report.compare(timings := report.timings_of(results, f"{op}, {shape}", measure))
                if report.speedup(timings):
                    row["Its kernel"] = timings["fbgemm"]["way"]
                rows += [{"Op": op} | row] if row else []
            lines += report.table(f"{shape}, {title}", rows)
    lacking = [
        f"- Not timed: {contender}, {problem}: {reason}"
        for contender, about in results["contenders"].items()
        for problem, found in about["problems"].items()
        for reason in found["not_timed"]
    ]
    return "\n".join([*lines, "", *lacking])
