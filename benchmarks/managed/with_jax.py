"""The jaxembed contenders: managed tables, and plain ones on the same workload."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from benchmarks.managed.problem import ManagedProblem
from jaxembed.tools.bench.tbe import with_jax
from jaxembed.tools.bench.tbe.problem import EPS, LR, TbeProblem
from jaxembed.tools.bench.timing import Measurement, Run, measure_jax


def prepare_plain(problem: ManagedProblem) -> Run:
    return with_jax.prepare(TbeProblem(problem.workload))


def prepare(problem: ManagedProblem) -> Run:
    specs = [
        dataclasses.replace(x, rows=x.rows * problem.growth, ids=je.Managed())
        for x in with_jax.table_specs(problem.workload)
    ]
    tx, shape = je.fused(je.optim.rowwise_adagrad(LR, eps=EPS)), (problem.workload.batch_size, -1)

    def create() -> tuple[je.Tables, Any]:
        tables = je.Tables.create(specs, jax.random.key(0))
        return tables, tx.init(tables)

    def train(tables: je.Tables, state: Any, ids: je.Jagged, cotangent: jax.Array) -> tuple[Any, ...]:
        output, cotangent = jax.lax.optimization_barrier((je.lookup(tables, ids), cotangent))
        updates, state = tx.update(je.SparseGrad.from_cotangent(tables, ids, cotangent), state, tables)
        return optax.apply_updates(tables, updates), state, output

    def on_device(keys: np.ndarray, offsets: np.ndarray) -> je.Jagged:
        return je.Jagged(je.split_keys(keys), offsets, padded=True)

    made, first = jax.jit(create).lower().compile(), problem.key_batches[0]
    inputs = jax.eval_shape(lambda: (on_device(*first[:2]), problem.cotangent.reshape(shape)))
    step = jax.jit(train, donate_argnums=(0, 1)).lower(*made.out_info, *inputs).compile()
    lookup = jax.jit(je.lookup).lower(made.out_info[0], inputs[0]).compile()
    problem.draw()

    def run() -> list[Measurement]:
        (tables, state), cotangent = made(), jnp.asarray(problem.cotangent.reshape(shape))

        def take(ids: je.Jagged, cotangent: jax.Array) -> jax.Array:
            nonlocal tables, state
            tables, state, output = step(tables, state, ids, cotangent)
            return output

        def read(table: int, keys: np.ndarray) -> np.ndarray:
            return np.asarray(tables.read(specs[table].name, keys))

        known = [
            (on_device(keys, offsets), jnp.asarray(is_new)) for keys, offsets, is_new in problem.key_batches
        ]
        for keys in problem.fillers():
            take(on_device(keys, first.offsets), 0 * cotangent)
        for ids, _ in known:
            take(ids, 0 * cotangent)
        problem.check_step(read, lambda: np.asarray(take(known[0][0], cotangent)))
        batches = [
            _renewed(*known[at % len(known)], x) for at, x in enumerate(je.split_keys(problem.salts()))
        ]
        found, before = measure_jax(lambda at: lookup(tables, batches[at]), problem.calls), _totals(tables)
        left = batches[::-1]  # each is trained on just once
        timing = measure_jax(lambda _: take(left.pop(), cotangent), problem.calls)
        calls = len(batches) - len(left)
        costs = dict(zip(("admissions", "evictions"), (_totals(tables) - before) / calls, strict=True))
        costs["scratch_mib"] = step.memory_analysis().temp_size_in_bytes / 2**20
        return [Measurement("step", timing | costs), Measurement("lookup", found)]

    return run


@jax.jit
def _renewed(ids: je.Jagged, is_new: jax.Array, salt: jax.Array) -> je.Jagged:
    return je.Jagged(jnp.where(is_new[:, None], ids.values ^ salt[None], ids.values), ids.offsets)


def _totals(tables: je.Tables) -> np.ndarray:
    return np.sum([(x.admissions, x.evictions) for x in tables.key_counts().values()], 0)
