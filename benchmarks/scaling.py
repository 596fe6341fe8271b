"""Times a training step on some tables and on ten times as many, each with its own dim or its own rule.

Every table gets equally many ids, and the mean dim stays the same, so the ideal ratio is 10. Each step is
checked against NumPy first. A step is a lookup and an update, with no model or loss between them.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
import optax

import jaxembed as je
from jaxembed.backends import registry
from jaxembed.data.display import text
from jaxembed.tools.bench import timing
from jaxembed.tools.bench.flags import whole
from jaxembed.tools.bench.tbe.problem import compare, initial_weights

KINDS = ("dim", "rule")
BAG_SIZE = 8
_ROWS, _GROWTH = 2000, 10


def dims_of(kind: str, tables: int, most: int) -> list[int]:
    """Spreads distinct dims over the range that `most` tables would fill, or gives all tables its middle."""
    return [
        16 + ((2 * at + 1) * most // (2 * tables) if kind == "dim" else most // 2) for at in range(tables)
    ]


def time_step(kind: str, dims: list[int], batch: int, implementation: str) -> dict[str, float]:
    """Checks a step of SGD, and returns its wall time and the time that it took to trace and to compile."""
    arrays = {
        f"t{at}": initial_weights(np.arange(_ROWS)[:, None] + at, np.arange(dim)).astype(np.float32)
        for at, dim in enumerate(dims)
    }
    rates = {name: 0.01 * (1 + at / len(dims) * (kind == "rule")) for at, name in enumerate(arrays)}
    rules = {name: je.optim.sgd(rate) for name, rate in rates.items()}
    rule = je.optim.per_table(rules) if kind == "rule" else rules["t0"]
    tables, tx = je.Tables.from_arrays(arrays), je.fused(rule, implementation=implementation)
    bags = np.random.default_rng(0).integers(0, _ROWS, (len(dims), batch, BAG_SIZE), np.int32)
    state, ids = tx.init(tables), je.Jagged(bags.ravel(), np.arange(0, bags.size + 1, BAG_SIZE))

    def step(tables: je.Tables, state: Any, ids: je.Jagged) -> tuple[Any, Any]:
        output = je.lookup(tables, ids, implementation=implementation)
        grads = je.SparseGrad.from_cotangent(tables, ids, output / batch, implementation=implementation)
        updates, state = tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state

    start = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(tables, state, ids)
    traced = time.perf_counter()
    compiled = lowered.compile()
    seconds = {"Tracing, s": traced - start, "Compiling, s": time.perf_counter() - traced}

    def call(_: int) -> je.Tables:
        nonlocal tables, state
        tables, state = compiled(tables, state, ids)
        return tables

    call(0)
    updated = jax.device_get(tables).to_arrays()
    for (name, array), own in zip(arrays.items(), bags, strict=True):
        expected = array.astype(float)
        np.subtract.at(expected, own, rates[name] / batch * array[own].sum(1, keepdims=True))
        compare(np.asarray(updated[name]), expected, 1e-6, "update")
    return {"Step, ms": timing.measure_jax(call, timing.INPUT_SETS)["wall_ms"], **seconds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=KINDS, help="what each table has its own of"
    )
    parser.add_argument("--tables", type=whole(), default=10, help="the smaller number; default: %(default)s")
    parser.add_argument("--batch-size", type=whole(), default=4096, help="default: %(default)s")
    parser.add_argument("--implementation", choices=["xla", *registry.KERNELS], default="xla")
    parser.add_argument("--tiny", action="store_true", help="take 1 and 10 tables, and 16 samples")
    args = parser.parse_args()
    few, batch = (1, 16) if args.tiny else (args.tables, args.batch_size)
    many, rows = few * _GROWTH, []
    for kind in args.kinds:
        small, large = (
            time_step(kind, dims_of(kind, n, many), batch, args.implementation) for n in (few, many)
        )
        ratios = {name: large[name] / small[name] for name in small}
        for label, figures in ((f"{few}", small), (f"{many}", large), ("Ratio", ratios)):
            rows.append({"Own": kind, "Tables": label} | {name: f"{x:.2f}" for name, x in figures.items()})
    print(f"{args.implementation} on {jax.devices()[0].device_kind}, with a batch of {batch}")
    print(text.table(rows, "github"))


if __name__ == "__main__":
    main()
