"""The JAX contenders: jaxembed through its public API, and plain JAX with a dense gradient."""

import importlib.metadata
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from benchmarks.problem import EPS, LR, Problem, initial_weights
from jaxembed.workloads.catalog import Workload
from jaxembed.workloads.timing import measure_jax


def describe() -> dict[str, Any]:
    """The device, the versions, and the copy bandwidth, counting bytes read and written."""
    array = jax.random.normal(jax.random.key(0), (2**28 if jax.default_backend() == "gpu" else 2**22,))
    copy = jax.jit(jnp.negative)
    timing = measure_jax(lambda _: copy(array), 6)
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in ("jax", "triton")}
    return {
        "device": jax.devices()[0].device_kind,
        "versions": {"jaxembed": je.__version__, **versions},
        "copy_gb_per_s": 2 * array.nbytes / (timing["device_ms"] or timing["wall_ms"]) / 1e6,
    }


def run_jaxembed(problem: Problem, calls: int) -> dict[str, Any]:
    work = problem.workload
    specs = [je.TableSpec(f"table{at}", rows, work.dim) for at, rows in enumerate(work.rows)]
    shapes = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), dtype=work.dtype))

    def gradient(tables: je.Tables, ids: je.Jagged, cotangent: jax.Array) -> tuple[jax.Array, Any]:
        return je.lookup(tables, ids), je.SparseGrad.from_cotangent(tables, ids, cotangent)

    tx = je.fused(je.optim.rowwise_adagrad(LR, EPS))
    return _run(problem, calls, shapes, je.lookup, gradient, je.value_and_grad, tx)


def run_plain_jax(problem: Problem, calls: int) -> dict[str, Any]:
    work = problem.workload
    tables, first_rows = len(work.rows), np.cumsum([0, *work.rows[:-1]])

    def lookup(stack: jax.Array, ids: je.Jagged) -> jax.Array:
        bag = jnp.cumsum(jnp.zeros(ids.capacity, jnp.int32).at[ids.offsets[1:]].add(1, mode="drop"))
        rows = stack[ids.values + jnp.asarray(first_rows)[bag // work.batch]].astype(jnp.float32)
        sums = jax.ops.segment_sum(rows, bag, tables * work.batch, indices_are_sorted=True)
        return sums.reshape(tables, work.batch, work.dim).swapaxes(0, 1).reshape(work.batch, -1)

    def gradient(stack: jax.Array, ids: je.Jagged, cotangent: jax.Array) -> tuple[jax.Array, Any]:
        output, pullback = jax.vjp(lambda stack: lookup(stack, ids), stack)
        return output, pullback(cotangent)[0]

    shape = jax.ShapeDtypeStruct((sum(work.rows), work.dim), work.dtype)
    return _run(
        problem, calls, shape, lookup, gradient, jax.value_and_grad, je.optim.rowwise_adagrad(LR, EPS)
    )


def _stack(work: Workload) -> jax.Array:
    return initial_weights(jnp.arange(sum(work.rows))[:, None], jnp.arange(work.dim)).astype(work.dtype)


def _run(
    problem: Problem,
    calls: int,
    shapes: Any,
    lookup: Callable[..., jax.Array],
    gradient: Callable[..., tuple[jax.Array, Any]],
    value_and_grad: Callable[..., Any],
    tx: optax.GradientTransformation,
) -> dict[str, Any]:
    capacity = max(len(batch.ids) for batch in problem.batches)
    batches = [je.Jagged.from_lengths(ids, np.diff(offsets), capacity) for ids, offsets in problem.batches]
    cotangent = jnp.asarray(problem.cotangent)
    params = jax.tree.map(lambda _: jax.jit(_stack, static_argnums=0)(problem.workload), shapes)
    state = tx.init(params)

    def loss_gradient(params: Any, ids: je.Jagged, target: jax.Array) -> tuple[jax.Array, Any]:
        return value_and_grad(lambda params: jnp.square(lookup(params, ids) - target).mean())(params)

    def compile_step(
        differentiate: Callable[..., tuple[jax.Array, Any]],
    ) -> tuple[Callable[[int], Any], dict[str, Any]]:
        def step(params: Any, state: Any, ids: je.Jagged, cotangent: jax.Array) -> tuple[Any, Any, jax.Array]:
            result, grads = differentiate(params, ids, cotangent)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, result

        start = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0], cotangent).compile()

        def call(number: int) -> jax.Array:
            nonlocal params, state
            params, state, result = compiled(params, state, batches[number % len(batches)], cotangent)
            return result

        result = jax.block_until_ready(call(0))
        costs = {"first_call_s": time.perf_counter() - start}
        if result.ndim:
            problem.check_output(np.asarray(result))
            problem.check_update(lambda rows: np.asarray(jax.tree.leaves(params)[0][rows], np.float32))
        return call, costs | {"scratch_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20}

    results = {}
    for name, differentiate in (("step", gradient), ("loss_step", loss_gradient)):
        call, costs = compile_step(differentiate)
        results[name] = measure_jax(call, calls) | costs
    forward = jax.jit(lookup)
    results["forward"] = measure_jax(lambda number: forward(params, batches[number % len(batches)]), calls)
    return results
