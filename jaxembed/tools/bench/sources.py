"""The workload that a command line asks for: by flags, by a config, by recorded batches, or by name."""

import argparse
import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxembed import Tables, TableSpec, workloads
from jaxembed.data import packing
from jaxembed.tools.bench import device
from jaxembed.tools.bench.catalog import WORKLOADS, Feature, NumpyBatch, Workload
from jaxembed.tools.bench.flags import whole
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS
from jaxembed.workloads import checks
from jaxembed.workloads.batches import to_host
from jaxembed.workloads.popularity import check_exponent

MEMORY_HINT = "Lower --max-rows or --batch-size."
_ON_CPU: dict[str, Any] = {"tables": 8, "rows": [100_000], "dim": [64], "batch_size": 512, "bag_size": [16]}
_ELSEWHERE: dict[str, Any] = {
    "tables": 8,
    "rows": [1_000_000],
    "dim": [128],
    "batch_size": 8192,
    "bag_size": [32],
}
_LISTS = ("rows", "dim", "bag_size")
_OPTIONS = ("bag_spread", "reuse", "weighted", "ranks", "batch_spread")  # as `Config` names them


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigWorkload(Workload):
    """A config's tables and features, with batches generated from it, or recorded ones."""

    config: workloads.Config
    recorded: list[NumpyBatch] | None = None

    @functools.cached_property
    def features(self) -> tuple[Feature, ...]:
        numbers = {spec.name: at for at, spec in enumerate(self.config.specs)}
        return tuple(Feature(numbers[x.table], x.pooling) for x in self.config.features)

    @functools.cached_property
    def batches(self) -> list[NumpyBatch]:
        """The batches, starting with the one that has the most ids, because only the first is checked."""
        batches = self.recorded or _on_host(self.config, workloads.generate(self.config, INPUT_SETS))
        first = int(np.argmax([len(batch.ids) for batch in batches]))
        return batches[first:] + batches[:first]

    def mean_sizes(self) -> tuple[float, float, float]:
        sizes = np.array(self.config.batch_size, float)
        ids = float(sizes @ self.config.bag_size)
        if self.recorded:
            sizes = np.mean([batch.sizes.sum(1) for batch in self.recorded], 0)
            ids = sum(len(batch.ids) for batch in self.recorded) / len(self.recorded)
        return sizes.sum(), ids, sizes @ self.feature_dims

    def input_bytes(self) -> float:
        return super().input_bytes() * (len(self.recorded) / INPUT_SETS if self.recorded else 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the workload, from files or by name")
    either = group.add_mutually_exclusive_group()
    either.add_argument("--config", type=pathlib.Path, metavar="FILE", help="a TBEDataConfig, as JSON")
    either.add_argument("--workload", choices=WORKLOADS, metavar="NAME", help="one of %(choices)s")
    group.add_argument(
        "--replay",
        type=pathlib.Path,
        nargs="+",
        metavar="PATH",
        help=f".npz files or folders, whose first {CALLS} batches take the place of the config's",
    )
    group = parser.add_argument_group("its size, wherever it comes from")
    group.add_argument("--batch-size", type=whole(), metavar="N", help=_defaults("batch_size"))
    group.add_argument("--max-rows", type=whole(), metavar="N", help="cut larger tables to this many rows")
    group = parser.add_argument_group(
        "the workload, by flags", "--rows, --dim and --bag-size take one value, or one for each table."
    )
    group.add_argument("--tables", type=whole(1, checks.MAX_FEATURES), metavar="N", help="default: 8")
    for name, kind in zip(_LISTS, (whole(), whole(), float), strict=True):
        group.add_argument(_flag(name), type=kind, nargs="+", metavar="N", help=_defaults(name))
    group.add_argument("--bag-spread", type=float, metavar="N", help="the standard deviation of bag sizes")
    group.add_argument("--zipf", type=float, metavar="S", help="the ids' exponent; default: 0, for uniform")
    group.add_argument("--reuse", type=float, metavar="F", help="the fraction of ids from the batch before")
    group.add_argument("--weighted", action="store_true", default=None, help="give each id a weight")
    group.add_argument("--ranks", type=whole(), metavar="N", help="for variable batch sizes")
    group.add_argument("--batch-spread", type=float, metavar="N", help="the deviation of a rank's batch size")


def workload(args: argparse.Namespace) -> Workload:
    """Returns the workload that the command line asks for, without drawing any batch."""
    source = "--config" if args.config else "--workload" if args.workload else None
    if args.replay and not args.config:
        raise ValueError(
            "--replay gives ids but no tables. Add --config FILE, such as one that the Recorder wrote."
        )
    if source:
        _refuse(args, ("tables", "zipf", *_LISTS, *_OPTIONS), source)
    if args.workload:
        return WORKLOADS[args.workload].resized(args.max_rows, args.batch_size)
    config = workloads.Config.load(args.config) if args.config else _from_flags(args)
    if args.replay:
        _refuse(args, ("batch_size", "max_rows"), "--replay")
        return from_config(config, _on_host(config, itertools.islice(workloads.replay(args.replay), CALLS)))
    specs = [dataclasses.replace(x, rows=min(x.rows, args.max_rows or x.rows)) for x in config.specs]
    changes: dict[str, Any] = {"specs": specs, "batch_size": args.batch_size or config.batch_size}
    return from_config(dataclasses.replace(config, **changes))


def name(args: argparse.Namespace) -> str:
    return args.workload or (args.config.name if args.config else "by flags")


def summary(work: Workload) -> dict[str, Any]:
    """Returns the sizes of the tables and of the first batch, for the report."""
    if not len((batch := work.batches[0]).ids):
        raise ValueError("The batches hold no ids, so there is nothing to time. Use larger batches or bags.")
    return {
        "tables": len(work.rows),
        "features": len(work.features),
        "rows": sum(work.rows),
        "dims": sorted(set(work.dims)),
        "bags": int(batch.sizes.sum()),
        "ids": len(batch.ids),
        "distinct_rows": int(work.distinct_rows(batch).sum()),
        "bad_ids": work.bad_ids(batch),
    }


def check_rows(work: Workload) -> None:
    """Raises if the tables have more rows than one `Tables` can hold."""
    specs = [TableSpec(str(at), rows, 1) for at, rows in enumerate(work.rows)]
    jax.eval_shape(lambda: Tables.create(specs, jax.random.key(0)))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _defaults(name: str) -> str:
    return f"by flags, {np.max(_ELSEWHERE[name]):,} by default, or {np.max(_ON_CPU[name]):,} on a CPU"


def _refuse(args: argparse.Namespace, names: Iterable[str], source: str) -> None:
    if given := [_flag(name) for name in names if getattr(args, name) is not None]:
        raise ValueError(f"{source} already settles {', '.join(given)}. Leave out one or the other.")


def _from_flags(args: argparse.Namespace) -> workloads.Config:
    defaults = _ON_CPU if jax.default_backend() == "cpu" else _ELSEWHERE
    lists = {name: getattr(args, name) or defaults[name] for name in _LISTS}
    longest = max(map(len, lists.values()))
    tables = args.tables or (longest if longest > 1 else defaults["tables"])
    for name, values in lists.items():
        if len(values) not in (1, tables):
            raise ValueError(
                f"{_flag(name)} has {len(values)} values for {tables} tables. Give 1 or {tables}."
            )
    rows, dims, bag_sizes = (values * (tables // len(values)) for values in lists.values())
    return workloads.Config(
        [TableSpec(f"table_{at}", *shape) for at, shape in enumerate(zip(rows, dims, strict=True))],
        batch_size=args.batch_size or defaults["batch_size"],
        bag_size=bag_sizes,
        ids=workloads.Zipf(check_exponent("--zipf", args.zipf or 0)),
        **{name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None},
    )


def from_config(config: workloads.Config, recorded: list[NumpyBatch] | None = None) -> ConfigWorkload:
    batch, weighted, ranks = int(max(config.batch_size)), config.weighted, config.ranks or 0
    if recorded:
        batch, weighted = int(recorded[0].sizes.sum(1).max()), recorded[0].weights is not None
        varies = recorded[0].sizes.shape[1] > 1 or any((x.sizes != batch).any() for x in recorded)
        ranks = recorded[0].sizes.shape[1] * varies
    return ConfigWorkload(
        rows=tuple(spec.rows for spec in config.specs),
        dims=tuple(spec.dim for spec in config.specs),
        dtype="float32",
        batch_size=batch,
        bag_sizes=(),
        weighted=weighted,
        ranks=ranks,
        config=config,
        recorded=recorded,
    )


def _on_host(config: workloads.Config, batches: Iterable[workloads.Batch]) -> list[NumpyBatch]:
    features, found, held = config.features, [], 0
    for batch in batches:
        _, ids, lengths, weights, sizes = to_host(features, *batch)
        if sizes is None:
            sizes = np.full((len(features), 1), len(lengths) // len(features))
        found.append(
            NumpyBatch(ids, packing.offsets_of(lengths).astype(np.int32), weights, sizes.astype(int))
        )
        held += sum(x.nbytes for x in found[-1] if x is not None)
        device.require(device.Footprint(held, 2 * held))
    return found
