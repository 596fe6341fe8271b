"""The four benchmarks: the flags of each, and the problems that those ask for."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.tools.bench import sources
from jaxembed.tools.bench.catalog import OPTIMIZERS, Workload
from jaxembed.tools.bench.flags import whole
from jaxembed.tools.bench.jagged import problem as jagged
from jaxembed.tools.bench.jagged import with_jax as jagged_side
from jaxembed.tools.bench.quantize import problem as quantize
from jaxembed.tools.bench.quantize import with_jax as quantize_side
from jaxembed.tools.bench.sparse import problem as sparse
from jaxembed.tools.bench.sparse import with_jax as sparse_side
from jaxembed.tools.bench.tbe import problem as tbe
from jaxembed.tools.bench.tbe import with_jax as tbe_side
from jaxembed.tools.bench.timing import Run

_DTYPES = ("float32", "bfloat16", "float16")
_JAGGED_ON_CPU = jagged.Shape("float32", rows=64, longest=64, dim=32)
_MOST_VALUES = 2**31 - 2**20  # the values of a jagged input are indexed in int32


class Setup(NamedTuple):
    problems: dict[str, Any]
    summarize: Callable[[], dict[str, Any]]  # describes the inputs, and may have to draw them first


class Suite(NamedTuple):
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    set_up: Callable[[argparse.Namespace], Setup]  # must not allocate anything large
    prepare: Callable[..., Run]  # takes a problem and an `implementation`
    memory_hint: str  # what to do about a problem that does not fit


def _tbe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--optimizer", choices=OPTIMIZERS, help="default: rowwise_adagrad, or the named workload's"
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="default: float32, or the named workload's")
    sources.add_arguments(parser)


def _tbe(args: argparse.Namespace) -> Setup:
    work = sources.workload(args)
    work = dataclasses.replace(
        work, optimizer=args.optimizer or work.optimizer, dtype=args.dtype or work.dtype
    )
    sources.check_rows(work)
    _check_pooling(work)
    summary = _summary(args, work, dtype=work.dtype, optimizer=work.optimizer)
    return Setup({"tables": tbe.TbeProblem(work, with_loss=True)}, summary)


def _check_pooling(work: Workload) -> None:
    if any(feature.pooling == "max" for feature in work.features):
        raise ValueError(
            'The config has a feature with pooling="max", but this benchmark checks and times only the '
            "poolings that sum rows. Give the feature another pooling, or leave it out."
        )


def _summary(args: argparse.Namespace, work: Workload, **more: Any) -> Callable[[], dict[str, Any]]:
    return lambda: {"workload": sources.name(args)} | sources.summary(work) | more


def _jagged_arguments(parser: argparse.ArgumentParser) -> None:
    def size(flag: str, field: str, least: int, most: int) -> None:
        usual, on_cpu = (getattr(shape, field) for shape in (jagged.Shape(), _JAGGED_ON_CPU))
        defaults = f"default: {usual}, or {on_cpu} on a CPU"
        parser.add_argument(flag, dest=field, type=whole(least, most), metavar="N", help=defaults)

    usual = [name for name, op in jagged.OPS.items() if op.is_main]
    ops = f"of %(choices)s; default: the first {len(usual)}"
    parser.add_argument("--ops", nargs="+", choices=jagged.OPS, default=usual, metavar="OP", help=ops)
    size("--batch-size", "rows", 4, 2**24)
    size("--max-length", "longest", 2, 2**19)
    parser.add_argument(
        "--median-length", dest="median", type=whole(), metavar="N", help="for a long tail; default: uniform"
    )
    size("--dim", "dim", 2, 2**16)
    parser.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16, or float32 on a CPU")


def _jagged(args: argparse.Namespace) -> Setup:
    shape = _JAGGED_ON_CPU if jax.default_backend() == "cpu" else jagged.Shape()
    shape = jagged.Shape(**{name: getattr(args, name) or usual for name, usual in vars(shape).items()})
    if shape.median and shape.median > shape.longest:
        raise ValueError(f"--median-length is {shape.median}, above --max-length, {shape.longest}. Lower it.")
    problems = {name: jagged.JaggedProblem(name, shape) for name in args.ops}
    for spec in dict.fromkeys(spec for problem in problems.values() for spec in problem.specs):
        if (values := math.prod(shape.of(spec))) > _MOST_VALUES:
            raise MemoryError(f"An array would have {values:,} values, past the limit of {_MOST_VALUES:,}.")
    lengths = shape.lengths(0)
    summary = {
        "batch_size": shape.rows,
        "max_length": shape.longest,
        "median_length": int(np.median(lengths)),
        "total_length": int(lengths.sum()),
        "dim": shape.dim,
        "dtype": shape.dtype,
    }
    return Setup(problems, summary.copy)


def _quantize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", nargs="+", choices=quantize.FORMATS, default=quantize.FORMATS)
    sources.add_arguments(parser)


def _quantize(args: argparse.Namespace) -> Setup:
    work = sources.workload(args)
    sources.check_rows(work)
    _check_pooling(work)
    largest = max(zip(work.rows, work.dims, strict=True), key=math.prod)
    problems: dict[str, Any] = {x: quantize.RoundTripProblem(x, *largest) for x in args.formats}
    problems |= {f"{x} tables": quantize.ServingProblem(work, x) for x in args.formats if x in quantize.BITS}
    return Setup(problems, _summary(args, work, largest_table=list(largest)))


def _sparse_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ops", nargs="+", choices=sparse.OPS, default=sparse.OPS)
    sources.add_arguments(parser)


def _sparse(args: argparse.Namespace) -> Setup:
    work = sources.workload(args)
    if work.ranks or not work.pooled:
        raise ValueError("The sparse ops need pooled features with one batch size. Choose another workload.")
    return Setup({op: sparse.SparseProblem(work, op) for op in args.ops}, _summary(args, work))


SUITES = {
    "tbe": Suite(
        "time a lookup and a training step on table-batched embeddings",
        _tbe_arguments,
        _tbe,
        tbe_side.prepare,
        sources.MEMORY_HINT,
    ),
    "jagged": Suite(
        "time jagged ops, forward and with their gradients",
        _jagged_arguments,
        _jagged,
        jagged_side.prepare,
        "Lower --batch-size, --max-length or --dim.",
    ),
    "quantize": Suite(
        "time quantizing a workload's largest table, and lookups in its quantized tables",
        _quantize_arguments,
        _quantize,
        quantize_side.prepare,
        sources.MEMORY_HINT,
    ),
    "sparse": Suite(
        "time permuting, bucketizing and selecting a workload's ids, and regrouping its embeddings",
        _sparse_arguments,
        _sparse,
        sparse_side.prepare,
        "Lower --batch-size.",
    ),
}
