"""Times the jagged ops of jaxembed and FBGEMM_GPU on the same inputs, forward and with their gradients.

Every result is checked against NumPy first. Several processes compile at once, then take turns on the GPU.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import sys
from typing import Any

from benchmarks import report
from benchmarks.command import add_contenders, add_output_options, new_results, process_for
from jaxembed.bench.jagged.problem import OPS, SHAPES, Problem, Timed

CONTENDERS = {
    "jaxembed": ("jaxembed.bench.jagged.with_jax", "prepare_jaxembed"),
    "pallas": ("jaxembed.bench.jagged.with_jax", "prepare_pallas"),
    "fbgemm": ("benchmarks.jagged.with_fbgemm", "prepare_fbgemm"),
    "xla": ("jaxembed.bench.jagged.with_jax", "prepare_xla"),
    "cudnn": ("jaxembed.bench.jagged.with_jax", "prepare_cudnn"),
}
_MEASURES = {"forward": "forward", "both": "forward and backward"}
_prepared: list[tuple[dict[str, str], Timed | str]] = []  # in each worker


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jagged", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS), metavar="OP")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "jagged.json")
    args = parser.parse_args()
    shapes = {name: SHAPES[name] for name in args.shapes}
    if args.tiny:
        shapes = {
            name: dataclasses.replace(x, rows=16, longest=16, median=x.median and 4, dim=8)
            for name, x in shapes.items()
        }
    problems = [
        (shape, Problem(op, shapes[shape]))
        for shape in shapes
        for op in args.ops
        if OPS[op].everywhere or shape == "even"
    ]

    results = new_results(args.contenders) | {"timings": []}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the card
    with contextlib.ExitStack() as stack:
        workers = []
        for contender in (name for name in args.contenders if name not in results["skipped"]):
            # The padded arrays of cuDNN are too large for several processes to hold.
            shares = 1 if contender == "cudnn" else min(max((os.cpu_count() or 1) // 4, 1), 4, len(problems))
            for share in range(shares):
                pool = stack.enter_context(process_for(contender))
                workers.append((contender, pool, pool.submit(_prepare, contender, problems[share::shares])))
        for *_, ready in workers:
            ready.result()
        for contender, pool, _ in workers:
            print(f"timing {contender}", file=sys.stderr, flush=True)
            if contender not in results["contenders"]:
                results["contenders"][contender] = pool.submit(_describe, contender).result()
            results["timings"] += pool.submit(_measure).result()
            pool.shutdown()
            args.output.write_text(json.dumps(results, indent=1))
    print(render(results, [(shape, problem.name) for shape, problem in problems]))
    if any("failed" in x and x["contender"] in ("jaxembed", "pallas", "xla") for x in results["timings"]):
        sys.exit("jaxembed failed on the ops listed above.")


def _prepare(contender: str, problems: list[tuple[str, Problem]]) -> None:
    module, function = CONTENDERS[contender]
    for shape, problem in problems:
        label = {"contender": contender, "shape": shape, "op": problem.name}
        print(f"{contender}: {problem.name}, {shape}", file=sys.stderr, flush=True)
        try:
            _prepared.extend((label, x) for x in getattr(importlib.import_module(module), function)(problem))
        except Exception as error:
            _prepared.append((label, report.reason(error)))


def _describe(contender: str) -> dict[str, Any]:
    return importlib.import_module(CONTENDERS[contender][0]).describe()


def _measure() -> list[dict[str, Any]]:
    return [
        label | ({"failed": x} if isinstance(x, str) else {"way": x.way, "measure": x.measure} | x.run())
        for label, x in _prepared
    ]


def render(results: dict[str, Any], problems: list[tuple[str, str]]) -> str:
    lines, fastest = report.header(results), {}
    for timing in sorted((x for x in results["timings"] if "failed" not in x), key=report.ms, reverse=True):
        fastest[timing["shape"], timing["op"], timing["measure"], timing["contender"]] = timing
    for shape in dict.fromkeys(shape for shape, _ in problems):
        for measure, title in _MEASURES.items():
            rows = []
            for op in (op for its_shape, op in problems if its_shape == shape):
                timings = {
                    name: fastest[key]
                    for name in CONTENDERS
                    if (key := (shape, op, measure, name)) in fastest
                }
                row = report.compare(timings)
                if report.speedup(timings):
                    row["Its kernel"] = timings["fbgemm"]["way"]
                rows += [{"Op": op} | row] if row else []
            lines += report.table(f"{shape}, {title}", rows)
    failures = [x for x in results["timings"] if "failed" in x]
    return "\n".join(
        [*lines, "", *("- Not timed: {contender}, {op}, {shape}: {failed}".format(**x) for x in failures)]
    )
