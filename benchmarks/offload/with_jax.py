"""jaxembed's `TableCache`, prefetching one batch."""

import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from benchmarks.offload.problem import CALLS, ROUNDS, OffloadProblem, wall_ms
from jaxembed.tools.bench.tbe import with_jax
from jaxembed.tools.bench.tbe.problem import EPS, LR, PERIOD
from jaxembed.tools.bench.timing import Measurement, Run


def _link_gb_per_s() -> float | None:
    """Measures the bandwidth of a copy from pinned host memory to the GPU."""
    if jax.default_backend() != "gpu":
        return None
    device = jnp.zeros(1).sharding
    pinned, seconds = jax.device_put(np.ones(2**28, np.uint8), device.with_memory_kind("pinned_host")), []
    for _ in range(7):
        start = time.perf_counter()
        jax.device_put(pinned, device).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return pinned.nbytes / statistics.median(seconds) / 1e9


def prepare(problem: OffloadProblem, pin_memory: bool | None = None) -> Run:
    problem.draw()
    return functools.partial(_run, problem, pin_memory)


def _run(problem: OffloadProblem, pin_memory: bool | None) -> list[Measurement]:
    work, rule = problem.workload, je.optim.rowwise_adagrad(LR, EPS)
    specs, tx = with_jax.table_specs(work), je.fused(rule)
    names = [spec.name for spec in specs]
    batches = [je.KeyedJagged(names, x.ids.values, x.ids.offsets) for x in with_jax.padded_inputs(problem)]
    cotangent = jnp.asarray(problem.cotangent.reshape(work.batch_size, -1))

    @jax.jit(donate_argnums=0)
    def update(tree: Any, ids: je.KeyedJagged, cotangent: jax.Array) -> tuple[Any, jax.Array]:
        tables, state = tree
        output, cotangent = jax.lax.optimization_barrier((je.lookup(tables, ids), cotangent))
        updates, state = tx.update(je.SparseGrad.from_cotangent(tables, ids, cotangent), state, tables)
        return (optax.apply_updates(tables, updates), state), output

    link, start = _link_gb_per_s(), time.perf_counter()
    with je.TableCache(
        specs,
        jax.random.key(0),
        dtype=work.dtype,
        rule=rule,
        fraction=problem.fraction,
        pin_memory=pin_memory,
    ) as cache:
        made_in, tables = time.perf_counter() - start, cache.create_tables()
        tree, source = (tables, tx.init(tables)), cache.prefetch(batches)
        report = je.memory_report(*tree)
        for at, spec in enumerate(specs):
            # An unpinned store does not read rows that were never written, so write all of them.
            rows = np.arange(spec.rows) if pin_memory is False else np.unique(problem.feature_ids(at).ids)
            period = problem.values(np.arange(PERIOD)[:, None], np.arange(spec.dim)).astype(work.dtype)
            cache.assign(tree, spec.name, rows, period[(problem.first_row(at) + rows) % PERIOD])

        def step() -> jax.Array:
            nonlocal tree
            tree, output = update(*cache.load(tree, next(source)), cotangent)
            return output

        def read_rows(table: int, rows: np.ndarray) -> np.ndarray:
            nonlocal tree
            bags = {name: rows if name == names[table] else [[]] * len(rows) for name in names}
            tree, ids = cache.load(tree, je.KeyedJagged.from_dict(bags))
            return np.asarray(tables.by_feature(je.lookup(tree[0], ids))[names[table]])

        problem.check_output(np.asarray(step()))
        problem.check_update(read_rows)
        for _ in range(problem.warm_up):
            step().block_until_ready()
        before, ms = cache.stats(), wall_ms(step, jax.block_until_ready)
        timed = type(before)(*np.subtract(cache.stats(), before).tolist())
    row_bytes = (report.cache.weights + report.cache.optimizer_state) / sum(x.rows for x in tables.specs)
    bytes_in = timed.misses * row_bytes / (ROUNDS * CALLS)
    timing = {
        "wall_ms": ms,
        "link_gb_per_s": link,
        "link_utilization": link and bytes_in / ms / 1e6 / link,
        "made_in_s": made_in,
        "hit_rate": timed.hit_rate,
        "bytes_in": bytes_in,
        "bytes_out": timed.evictions * row_bytes / (ROUNDS * CALLS),
        "host_bytes": report.host,
        "device_bytes": report.total,
    }
    return [Measurement("step", timing)]
