"""Counts the bytes that a training step of MLPerf's DLRM-DCNv2 tables exchanges, in its compiled program.

The step is compiled for so many CPU devices, and never run, so this needs no GPU and little memory.
"""

import argparse
import collections
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxembed as je
from jaxembed.data.display import text
from jaxembed.tools.bench.catalog import MLPERF_BAGS, MLPERF_ROWS

_COLLECTIVE = re.compile(r"= (.*?) (all-to-all|all-gather|all-reduce|reduce-scatter|collective-\w+)\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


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
    specs: list[je.TableSpec], plan: je.ShardingPlan, rule: Any, samples: int, capacity: int
) -> Any:
    """A step on a split batch, with `samples` and `capacity` for each device."""
    tx, devices = je.fused(rule), plan.mesh.size

    def create() -> tuple[Any, Any]:
        tables = je.Tables.create(specs, jax.random.key(0), sharding=plan)
        return tables, tx.init(tables)

    def step(tables: je.Tables, state: Any, ids: je.KeyedJagged) -> tuple[Any, Any]:
        _, grads = je.value_and_grad(lambda tables: jnp.square(je.lookup(tables, ids)).sum())(tables)
        updates, state = tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state

    ids = plan.split(je.KeyedJagged.from_dict({x.name: [[]] * (samples * devices) for x in specs}), capacity)
    held = jax.jit(create).lower().compile().out_info  # which has the shardings too
    return jax.jit(step, donate_argnums=(0, 1)).lower(*held, ids).compile()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64], help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=65536, help="of all devices; default: %(default)s")
    args = parser.parse_args()
    if any(count < 1 or args.batch % count for count in args.devices):
        parser.error(f"--devices must each divide --batch, {args.batch}, but are {args.devices}")
    jax.config.update("jax_num_cpu_devices", max(args.devices))

    specs = [je.TableSpec(f"table{at}", rows, 128) for at, rows in enumerate(MLPERF_ROWS)]
    lengths = {table.name: length for table, length in zip(specs, MLPERF_BAGS, strict=True)}
    rule, rows = je.optim.rowwise_adagrad(0.01), []
    settings: dict[str, dict[str, Any]] = {
        "default": {},
        "`headroom=1.25`": {"headroom": 1.25},
        'and `codec="int8"`': {"headroom": 1.25, "codec": "int8"},  # on a CPU, XLA widens bfloat16 to send it
    }
    for devices in args.devices:
        mesh, samples = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("data",)), args.batch // devices
        for name, options in settings.items():
            plan = je.plan_sharding(
                specs, mesh, batch_size=args.batch, bag_size=lengths, rule=rule, **options
            )
            found = collectives(compile_step(specs, plan, rule, samples, samples * sum(MLPERF_BAGS)))
            counts = collections.Counter(plan.placements.values())
            rows.append(
                {
                    "Devices": str(devices),
                    "Plan": name,
                    "Placements": ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())),
                    "Held, GiB": f"{plan.bytes_per_device / 2**30:.1f}",
                    "Sent, MiB": f"{sum(x.sent(devices) for x in found) / 2**20:.0f}",
                }
            )
    print("\n".join(["For each device, and one step:", "", text.table(rows, "github")]))


if __name__ == "__main__":
    main()
