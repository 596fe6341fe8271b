"""The `jaxembed` command."""

import argparse
import contextlib
import importlib.metadata
import json
import pathlib
import platform
from collections.abc import Sequence
from typing import Any

import jax

import jaxembed
from jaxembed.backends import registry
from jaxembed.tools.bench import command as bench
from jaxembed.tools.bench.flags import whole

_FRACTION = 0.2


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="jaxembed", description=jaxembed.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxembed {jaxembed.__version__}")
    commands = parser.add_subparsers(dest="command")
    demo = commands.add_parser("demo", help="train a small DLRM-style model on generated clicks")
    demo.add_argument("--steps", type=whole(), default=500, help="default: %(default)s")
    placements = ["table", "row", "column", "auto"]
    demo.add_argument("--shard", choices=placements, help="shard the tables over all visible devices")
    demo.add_argument("--managed", action="store_true", help="key the tables by raw 64-bit ids")
    demo.add_argument(
        "--cache-fraction",
        type=_fraction,
        metavar="F",
        help="keep the users' table in host memory, with this fraction of it cached on the device",
    )
    demo.add_argument(
        "--store",
        type=pathlib.Path,
        metavar="DIR",
        help=f"keep it on disk instead, in DIR/jaxembed-demo; F is then {_FRACTION} by default",
    )
    info = commands.add_parser("info", help="say which implementations can run here, and why others cannot")
    bench.add_parsers(commands.add_parser("bench", help="check and time a workload, or some ops"))
    for command, run in ((demo, _demo), (info, _info)):
        command.add_argument("--json", action="store_true", help="end the output with one line of JSON")
        command.set_defaults(run=run)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
    elif args.command == "bench":
        bench.run(args)
    else:
        result = args.run(args)
        if args.json:
            print(json.dumps(result))


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be above 0 and up to 1, such as {_FRACTION}, but got {text!r}")


def _setting() -> dict[str, str]:
    chosen = registry.choose(registry.default_platform())
    return {"device": jax.devices()[0].device_kind, "implementation": chosen}


def _demo(args: argparse.Namespace) -> dict[str, Any]:
    from jaxembed.tools import demo  # Flax takes a while to import

    offloads = args.cache_fraction or args.store
    if offloads and args.shard:
        raise SystemExit(
            "jaxembed demo: a cache is for one device; leave out --shard, or the cache's options"
        )
    if offloads and args.managed:
        raise SystemExit(
            "jaxembed demo: managed tables cannot be offloaded; leave out --managed, or the cache"
        )
    setting = _setting()
    print("Training on {device} with the {implementation} implementation.".format(**setting), flush=True)
    try:
        plan = args.shard and demo.plan(args.shard, args.managed)
    except ValueError as error:
        raise SystemExit(f"jaxembed demo: --shard {args.shard}: {error}") from None
    if plan:
        print(plan, flush=True)
    result = _train_offloaded(args) if offloads else demo.train(args.steps, plan, managed=args.managed)
    for name, counts in result.get("keys", {}).items():
        line = "{occupancy:,} keys in {rows:,} rows; {evictions:,} evicted and {refusals:,} refused."
        print(f"Table {name!r} has {line.format(**counts)}")
    result |= {"devices": plan.mesh.size, "placements": plan.placements} if plan else {}
    print("{steps} steps in {seconds:.1f} s. Held-out loss {loss:.3f}, AUC {auc:.3f}.".format(**result))
    return setting | result


def _train_offloaded(args: argparse.Namespace) -> dict[str, Any]:
    from jaxembed.tools import demo

    try:
        with demo.offload(args.cache_fraction or _FRACTION, args.store) as cache:
            print(cache, flush=True)
            result, stats = demo.train(args.steps, cache=cache), cache.stats()
    except (ValueError, OSError) as error:  # a batch does not fit, or the folder will not do
        raise SystemExit(f"jaxembed demo: {error}") from None
    print(f"{stats.hit_rate:.0%} of rows were in the cache, and {stats.evictions:,} were evicted.")
    return result | {"cache": stats._asdict() | {"hit_rate": stats.hit_rate}}


def _info(_: argparse.Namespace) -> dict[str, Any]:
    versions = {"jaxembed": jaxembed.__version__, "python": platform.python_version()}
    for package in ("jax", "flax", "optax", "numba", "triton", "jax-triton"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    setting, where = _setting(), registry.default_platform()
    obstacles = {name: registry.obstacle(name, where) for name in registry.NAMES}
    print(", ".join(f"{package} {version}" for package, version in versions.items()))
    print(f"Devices: {jax.device_count()} x {setting['device']}")
    for name, obstacle in obstacles.items():
        default = ", and is the default" if name == setting["implementation"] else ""
        print(f"{name}: cannot run: {obstacle}." if obstacle else f"{name}: can run{default}.")
    return setting | {"versions": versions, "obstacles": obstacles}
