"""Counts the bytes that a sharded training step exchanges, in its compiled program.

The models are the tables of MLPerf's DLRM-DCNv2, and those of a sequence model. Each step is compiled for so
many CPU devices, and never run, so this needs no GPU and little memory.
"""

import argparse
import collections
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from jaxembed.data.display import text
from jaxembed.tools.bench.catalog import MLPERF_BAGS, MLPERF_ROWS

_COLLECTIVE = re.compile(
    r"= (.*?) (all-to-all|all-gather|all-reduce|reduce-scatter|collective-\w+)(?:-start)?\("
)
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


_RULE = je.optim.rowwise_adagrad(0.01)
_ITEMS, _HISTORY = 10_000_000, 200  # of the sequence model


class Collective(NamedTuple):
    kind: str
    size: int  # bytes of its result, on one device

    def sent(self, devices: int) -> float:
        """The bytes that leave each device, if a reduction takes the ring's way."""
        share = (devices - 1) / devices
        return self.size * share * {"all-reduce": 2, "reduce-scatter": devices}.get(self.kind, 1)


def collectives(compiled: Any) -> list[Collective]:
    def size(types: str) -> int:
        return sum(
            math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
            for _, bits, shape in _ARRAY.findall(types)
        )

    return [Collective(kind, size(types)) for types, kind in _COLLECTIVE.findall(compiled.as_text())]


def compile_step(
    specs: list[je.TableSpec], plan: je.ShardingPlan, ids: Any, look_up: Callable[..., Any] = je.lookup
) -> Any:
    """A step of row-wise Adagrad on `ids`, which `plan` has split."""
    tx = je.fused(_RULE)

    def create() -> tuple[Any, Any]:
        tables = je.Tables.create(specs, jax.random.key(0), sharding=plan)
        return tables, tx.init(tables)

    def step(tables: je.Tables, state: Any, ids: je.KeyedJagged) -> tuple[Any, Any]:
        _, grads = je.value_and_grad(lambda tables: jnp.square(look_up(tables, ids)).sum())(tables)
        updates, state = tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state

    held = jax.jit(create).lower().compile().out_info  # which has the shardings too
    return jax.jit(step, donate_argnums=(0, 1)).lower(*held, ids).compile()


@functools.cache
def _skewed(rows: int, samples: int, length: int) -> np.ndarray:
    """Ids whose popularity follows a power law with exponent 1.05, hashed over the table."""
    uniform = np.random.default_rng([rows, length]).random((samples, length))
    ranks = (1 + uniform * (rows**-0.05 - 1)) ** -20
    return np.asarray(je.hash_ids(ranks.astype(np.int64), rows))


def _sent(step: Any, devices: int) -> str:
    return f"{sum(x.sent(devices) for x in collectives(step)) / 2**20:.1f}"


def _dlrm(mesh: jax.sharding.Mesh, samples: int) -> Iterator[dict[str, str]]:
    specs = [je.TableSpec(f"table{at}", rows, 128) for at, rows in enumerate(MLPERF_ROWS)]
    lengths = {table.name: length for table, length in zip(specs, MLPERF_BAGS, strict=True)}
    batch = je.KeyedJagged.from_dict({x.name: _skewed(x.rows, samples, lengths[x.name]) for x in specs})
    fixed = batch.capacity // mesh.size
    settings: dict[str, tuple[Any, dict[str, Any]]] = {
        "default": ("bucket", {}),
        '`codec="int8"`': ("bucket", {"codec": "int8"}),  # on a CPU, XLA widens bfloat16 to send it
        "fixed `capacity`": (fixed, {}),
    }
    for name, (capacity, options) in settings.items():
        plan = je.plan_sharding(specs, mesh, batch_size=samples, bag_size=lengths, rule=_RULE, **options)
        counts = collections.Counter(plan.placements.values())
        yield {
            "Devices": str(mesh.size),
            "Settings": name,
            "Placements": ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())),
            "Held, GiB": f"{plan.bytes_per_device / 2**30:.1f}",
            "Sent, MiB": _sent(compile_step(specs, plan, plan.split(batch, capacity)), mesh.size),
        }


def _sequences(mesh: jax.sharding.Mesh, samples: int) -> Iterator[dict[str, str]]:
    specs, ids = [je.TableSpec("item", _ITEMS, 128)], _skewed(_ITEMS, samples, _HISTORY)
    plan, parts = je.plan_sharding(specs, mesh, placement="row"), np.split(ids, mesh.size)
    # Ids that never repeat on a device, with the same owners, show what would travel without deduplication.
    each = -(-_ITEMS // mesh.size)
    never_equal = np.concatenate(
        [x // each * each + np.arange(x.size).reshape(x.shape) % each for x in parts]
    )

    def sent(ids: np.ndarray) -> str:
        split = plan.split(je.Jagged.from_padded(ids))
        return _sent(compile_step(specs, plan, split, lambda *x: je.lookup_sequence(*x).values), mesh.size)

    yield {
        "Devices": str(mesh.size),
        "Distinct ids of a device": f"{np.mean([len(np.unique(x)) / x.size for x in parts]):.0%}",
        "Each id sent, MiB": sent(never_equal),
        "Each distinct id once, MiB": sent(ids),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64], help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=65536, help="of all devices; default: %(default)s")
    args = parser.parse_args()
    if any(count < 1 or args.batch % count for count in args.devices):
        parser.error(f"--devices must each divide --batch, {args.batch}, but are {args.devices}")
    jax.config.update("jax_num_cpu_devices", max(args.devices))
    meshes = [jax.sharding.Mesh(jax.devices("cpu")[:count], ("data",)) for count in args.devices]
    models = {
        "DLRM-DCNv2": (row for mesh in meshes for row in _dlrm(mesh, args.batch)),
        "a sequence model": (row for mesh in meshes for row in _sequences(mesh, 512 * mesh.size)),
    }
    for name, rows in models.items():
        print(f"For each device, in one step of {name}:\n\n{text.table(list(rows), 'github')}\n")


if __name__ == "__main__":
    main()
