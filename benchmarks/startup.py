"""Times the wait from creating the tables to the result of the first training step, and then the step.

Each case runs in a fresh process with an empty compilation cache, and again in a second process that finds
the cache as the first left it. Both must compute the same loss. Starting JAX and making the batch come before
the wait, and importing Triton is part of it.
"""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jaxembed as je
from jaxembed.data.display import text
from jaxembed.tools.bench.catalog import MLPERF_BAGS, MLPERF_ROWS
from jaxembed.tools.bench.timing import CALLS, measure_jax, ms

BATCH_SIZE = 8192


class Case(NamedTuple):
    rows: tuple[int, ...]
    dims: tuple[int, ...]
    bag_sizes: tuple[int, ...]
    has_own_rates: bool = False  # whether each table has its own learning rate
    batch_size: int = BATCH_SIZE

    def tiny(self) -> "Case":
        return Case((100, 50), self.dims[:2], self.bag_sizes[:2], self.has_own_rates, 4)


_ROWS = tuple(min(rows, 1_000_000) for rows in MLPERF_ROWS)
_ALIKE = Case((100_000,) * 40, (64,) * 40, (8,) * 40)
CASES = {
    "dims": Case(_ROWS, tuple(4 * round(1.5 * rows**0.25) for rows in _ROWS), MLPERF_BAGS),
    "rates": _ALIKE._replace(has_own_rates=True),
    "one_rate": _ALIKE,
}


def start(case: Case, cache: str) -> tuple[dict[str, float], Callable[[int], Any]]:
    """Returns the seconds of each stage of the wait, and a function that takes a further step."""
    jax.config.update("jax_compilation_cache_dir", cache)
    specs = [
        je.TableSpec(f"t{at}", *shape) for at, shape in enumerate(zip(case.rows, case.dims, strict=True))
    ]
    rng, key, seconds = np.random.default_rng(0), jax.random.key(0), {}
    columns = {
        spec.name: rng.integers(spec.rows, size=(case.batch_size, size))
        for spec, size in zip(specs, case.bag_sizes, strict=True)
    }
    ids = jax.block_until_ready(je.KeyedJagged.from_dict(columns))
    rates = {spec.name: je.optim.rowwise_adagrad(0.01 * (1 + at / 40)) for at, spec in enumerate(specs)}
    tx = je.optimizer(je.optim.per_table(rates) if case.has_own_rates else rates["t0"])

    def step(tables: je.Tables, state: Any, ids: je.KeyedJagged) -> tuple[Any, ...]:
        loss, grads = je.value_and_grad(lambda x: (je.lookup(x, ids) ** 2).mean())(tables)
        updates, state = tx.update(grads, state, tables)
        return optax.apply_updates(tables, updates), state, loss

    def timed(stage: str, call: Callable[..., Any], *arguments: Any) -> Any:
        before = time.perf_counter()
        result = jax.block_until_ready(call(*arguments))
        seconds[stage] = time.perf_counter() - before
        return result

    tables = timed("Create", je.Tables.create, specs, key)
    state = timed("Init", tx.init, tables)
    traced = timed("Trace", jax.jit(step, donate_argnums=(0, 1)).trace, tables, state, ids)
    compiled = timed("Compile", timed("Lower", traced.lower).compile)
    tables, state, _ = timed("First run", compiled, tables, state, ids)

    def take_step(_: int) -> jax.Array:
        nonlocal tables, state
        tables, state, loss = compiled(tables, state, ids)
        return loss

    return seconds, take_step


def measure(case: Case, cache: str) -> dict[str, str]:
    seconds, take_step = start(case, cache)
    loss, timing = float(take_step(0)), measure_jax(take_step, CALLS)
    row = {stage: f"{x:.1f}" for stage, x in (seconds | {"Wait, s": sum(seconds.values())}).items()}
    row |= {"Step, ms": f"{ms(timing):.3f}", "Wall, ms": f"{timing['wall_ms']:.3f}"}
    return row | {"Second loss": f"{loss:.9g}"}


def in_new_process(case: Case, cache: str) -> dict[str, str]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, case, cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tiny", action="store_true", help="two small tables, to try the command on a CPU")
    options, rows = parser.parse_args(), []
    for name in options.cases:
        case = CASES[name].tiny() if options.tiny else CASES[name]
        with tempfile.TemporaryDirectory() as cache:
            rows += [{"Case": name, "Process": x} | in_new_process(case, cache) for x in ("first", "second")]
        if rows[-1]["Second loss"] != rows[-2]["Second loss"]:
            raise SystemExit(f"The two processes computed different losses: {rows[-2:]}")
    print(text.table(rows, "github"))


if __name__ == "__main__":
    main()
