"""Times lookups and training steps of jaxembed, FBGEMM_GPU and plain JAX on the same inputs.

Every contender is checked against a NumPy reference first. The workloads need about 55 GB of GPU memory.
Plain JAX, the sharded path (on a mesh of one device) and the step with a loss are timed on the five headline
workloads only.
"""

import argparse
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from benchmarks import report, turns
from jaxembed.tools.bench.catalog import HEADLINE, WORKLOADS, Workload
from jaxembed.tools.bench.flags import output_file
from jaxembed.tools.bench.tbe.problem import Problem
from jaxembed.tools.bench.timing import Run

FORMAT = 2  # of the JSON


class Contender(NamedTuple):
    prepare: str  # "module:function"
    processes: int = 1  # that share its compiling, if there are cores for them


CONTENDERS = {  # in the order of their turns
    "plain-jax": Contender(
        "jaxembed.tools.bench.tbe.with_jax:prepare_plain_jax"
    ),  # may keep memory from compiling
    "jaxembed": Contender("jaxembed.tools.bench.tbe.with_jax:prepare_jaxembed", 3),
    "fbgemm": Contender("benchmarks.with_fbgemm:prepare_fbgemm"),
    "pallas": Contender("jaxembed.tools.bench.tbe.with_jax:prepare_pallas", 3),
    "sharded": Contender("jaxembed.tools.bench.tbe.with_jax:prepare_sharded", 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parse(parser, CONTENDERS, "benchmark.json")
    workloads = {name: WORKLOADS[name] for name in args.workloads}
    if args.tiny:
        workloads = {f"tiny {name}": shrink(workload) for name, workload in workloads.items()}
    problems = {name: Problem(workload) for name, workload in workloads.items()}
    compare(args, CONTENDERS, _prepare, problems, report.render)


def _prepare(contender: str, name: str, problem: Problem) -> Run | None:
    is_headline = name.removeprefix("tiny ") in HEADLINE
    if is_headline or contender not in ("plain-jax", "sharded"):
        return pkgutil.resolve_name(CONTENDERS[contender].prepare)(problem, with_loss=is_headline)
    return None


def parse(parser: argparse.ArgumentParser, contenders: Collection[str], output: str) -> argparse.Namespace:
    add_contenders(parser, contenders)
    add_output_options(parser, output)
    parser.add_argument(
        "--serial", action="store_true", help="start one process for each contender, and only in its turn"
    )
    return parser.parse_args()


def compare(
    args: argparse.Namespace,
    contenders: Mapping[str, Contender],
    prepare: turns.Prepare,
    problems: dict[str, Any],
    render: Callable[[dict[str, Any]], str],
) -> None:
    """Times each contender on each problem, and prints the tables. Exits with an error if any failed."""
    results = new_results(args.contenders) | {"least_bytes": dict.fromkeys(problems)}
    names = [name for name in contenders if name in args.contenders and name not in results["skipped"]]
    if args.serial:
        waves = [[turns.Share(name, problems)] for name in names]
    else:
        waves = [turns.divide({name: contenders[name].processes for name in names}, problems)]
    turns.take_turns(prepare, _describe, waves, results, args.output)
    finish(results, render)


def _describe(contender: str) -> dict[str, Any]:
    module = "benchmarks.with_fbgemm" if contender == "fbgemm" else "jaxembed.tools.bench.device"
    return importlib.import_module(module).describe()


def finish(results: dict[str, Any], render: Callable[[dict[str, Any]], str]) -> None:
    print(render(results), flush=True)
    if failures := ["- FAILED: {contender}, {problem}: {reason}".format(**x) for x in results["failed"]]:
        print("", *failures, sep="\n")
        sys.exit(f"Failures, which are listed above: {len(failures)}.")


def new_results(contenders: list[str]) -> dict[str, Any]:
    """The start of a benchmark's JSON, which names the contenders that cannot run here."""
    skipped = {}
    if "fbgemm" in contenders and importlib.util.find_spec("fbgemm_gpu") is None:
        skipped["fbgemm"] = "fbgemm-gpu is not installed"
    return {"format": FORMAT, "contenders": {}, "skipped": skipped, "failed": []}


def add_contenders(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    usual = [name for name in names if name not in ("pallas", "sharded")]
    parser.add_argument(
        "--contenders", nargs="+", choices=list(names), default=usual, help="default: %(default)s"
    )


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--output", type=output_file, default=default, help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="shrink the inputs, to try the command on a CPU")


def shrink(work: Workload) -> Workload:
    return work.resized(1000, 16)
