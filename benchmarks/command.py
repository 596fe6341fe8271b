"""Times lookups and training steps of jaxembed, FBGEMM_GPU and plain JAX on the same inputs.

Every contender is checked against a NumPy reference first. The workloads need about 55 GB of GPU memory.
Plain JAX, the sharded path (on a mesh of one device) and the step with a loss are timed on the five headline
workloads only.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib
import importlib.util
import json
import multiprocessing
import pathlib
import sys
from collections.abc import Callable, Collection
from typing import Any

from benchmarks import report
from jaxembed.bench.catalog import HEADLINE, WORKLOADS, Workload
from jaxembed.bench.tbe.problem import Problem

CONTENDERS = {
    "jaxembed": ("jaxembed.bench.tbe.with_jax", "run_jaxembed"),
    "pallas": ("jaxembed.bench.tbe.with_jax", "run_pallas"),
    "sharded": ("jaxembed.bench.tbe.with_jax", "run_sharded"),
    "fbgemm": ("benchmarks.with_fbgemm", "run_fbgemm"),
    "plain-jax": ("jaxembed.bench.tbe.with_jax", "run_plain_jax"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add_contenders(parser, CONTENDERS)
    add_output_options(parser, "benchmark.json")
    args = parser.parse_args()
    workloads = {name: WORKLOADS[name] for name in args.workloads}
    if args.tiny:
        workloads = {f"tiny {name}": shrink(workload) for name, workload in workloads.items()}

    least_bytes = {name: work.least_bytes(work.draw(0)) for name, work in workloads.items()}
    print(report.render(run_contenders(args, _run, workloads, least_bytes)))


def new_results(contenders: list[str]) -> dict[str, Any]:
    """The start of a benchmark's JSON, which names the contenders that cannot run here."""
    skipped = {}
    if "fbgemm" in contenders and importlib.util.find_spec("fbgemm_gpu") is None:
        skipped["fbgemm"] = "fbgemm-gpu is not installed"
    return {"format": 1, "contenders": {}, "skipped": skipped}


def run_contenders(
    args: argparse.Namespace, run: Callable[[str, Any], Any], problems: Any, least_bytes: dict[str, Any]
) -> dict[str, Any]:
    """Collects `run(contender, problems)` for each contender, and writes the results as they come."""
    results = new_results(args.contenders) | {"least_bytes": least_bytes}
    for contender in (name for name in args.contenders if name not in results["skipped"]):
        with process_for(contender) as pool:
            results["contenders"][contender] = pool.submit(run, contender, problems).result()
        args.output.write_text(json.dumps(results, indent=1))
    return results


def process_for(contender: str) -> concurrent.futures.Executor:
    """A fresh process, so that a contender starts with cold caches. That for Pallas cannot import Triton."""
    hide = _hide_triton if contender == "pallas" else None
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hide)


def _hide_triton() -> None:
    sys.modules.update(dict.fromkeys(["triton", "jax_triton"]))  # type: ignore[arg-type]


def add_contenders(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    usual = [name for name in names if name not in ("pallas", "sharded")]
    parser.add_argument(
        "--contenders", nargs="+", choices=list(names), default=usual, help="default: %(default)s"
    )


def add_output_options(parser: argparse.ArgumentParser, default: str) -> None:
    def output(text: str) -> pathlib.Path:
        if not (path := pathlib.Path(text)).parent.is_dir():
            raise argparse.ArgumentTypeError(f"{path.parent} does not exist; create it first")
        return path

    parser.add_argument("--output", type=output, default=default, help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="shrink the inputs, to try the command on a CPU")


def shrink(work: Workload) -> Workload:
    return dataclasses.replace(work, rows=tuple(min(rows, 1000) for rows in work.rows), batch=16)


def _run(contender: str, workloads: dict[str, Workload]) -> dict[str, Any]:
    module_name, function = CONTENDERS[contender]
    module = importlib.import_module(module_name)
    timings = {}
    for name, workload in workloads.items():
        is_headline = name.removeprefix("tiny ") in HEADLINE
        if is_headline or contender not in ("plain-jax", "sharded"):
            print(f"{contender}: {name}", file=sys.stderr, flush=True)
            calls = 6 if contender == "plain-jax" else 30
            timings[name] = getattr(module, function)(Problem(workload), calls, with_loss=is_headline)
    return module.describe() | {"workloads": timings}
