"""What the commands that compare jaxembed with other libraries share: their flags, and how they start."""

import argparse
import dataclasses
import functools
import importlib.util
import pkgutil
from collections.abc import Callable, Collection
from typing import Any

from benchmarks import processes
from jaxembed.tools.bench import runner
from jaxembed.tools.bench.catalog import Workload
from jaxembed.tools.bench.runner import Benchmark, Contender


def parse(parser: argparse.ArgumentParser, contenders: Collection[str], output: str) -> argparse.Namespace:
    """Adds the flags of every comparison, and parses the command line. `output` is the default JSON file."""
    usual = [name for name in contenders if name not in ("pallas", "sharded")]
    parser.add_argument(
        "--contenders", nargs="+", choices=list(contenders), default=usual, help="default: %(default)s"
    )
    parser.add_argument("--tiny", action="store_true", help="shrink the inputs, to try the command on a CPU")
    parser.add_argument(
        "--serial", action="store_true", help="start one process for each contender, and only in its turn"
    )
    runner.add_arguments(parser, output)
    return parser.parse_args()


def compare(benchmark: Benchmark, args: argparse.Namespace) -> None:
    """Runs the contenders that the command line chose, each in processes of its own."""
    chosen = {name: contender for name, contender in benchmark.contenders.items() if name in args.contenders}
    inputs = {**benchmark.inputs, "scale": "tiny"} if args.tiny else benchmark.inputs
    schedule = functools.partial(processes.in_processes, serial=args.serial)
    runner.run(dataclasses.replace(benchmark, contenders=chosen, inputs=inputs), schedule, args)


def lazy(function: str, **options: Any) -> Callable[..., Any]:
    """Refers to "module:function" without importing it, so that only the worker process loads its library."""
    return functools.partial(_import_and_call, function, **options)


def _import_and_call(function: str, *arguments: Any, **options: Any) -> Any:
    return pkgutil.resolve_name(function)(*arguments, **options)


def fbgemm_contender(module: str, **options: Any) -> Contender:
    """Returns FBGEMM_GPU as a contender, given the module that has its `prepare`."""
    missing = None if importlib.util.find_spec("fbgemm_gpu") else "fbgemm-gpu is not installed"
    describe = lazy("benchmarks.with_fbgemm:describe")
    return Contender(lazy(f"{module}:prepare"), describe=describe, unavailable=missing, **options)


def shrink(workload: Workload) -> Workload:
    """Returns a workload at the scale of --tiny."""
    return workload.resized(1000, 16)
