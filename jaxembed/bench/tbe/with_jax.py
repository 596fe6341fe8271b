"""The JAX contenders: jaxembed through its public API, and plain JAX with a dense gradient."""

import functools
import importlib.metadata
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from jaxembed.bench.catalog import Workload
from jaxembed.bench.tbe.problem import EPS, LR, Problem
from jaxembed.bench.timing import measure_jax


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


class _Inputs(NamedTuple):
    ids: je.Jagged
    weights: jax.Array | None
    sizes: jax.Array | None


def table_specs(work: Workload) -> list[je.TableSpec]:
    return [
        je.TableSpec(f"table{at}", *shape) for at, shape in enumerate(zip(work.rows, work.dims, strict=True))
    ]


def run_jaxembed(
    problem: Problem, calls: int, with_loss: bool, placement: str | None = None, **options: Any
) -> dict[str, Any]:
    """With a `placement`, the tables are sharded over a mesh of one device."""
    work = problem.workload
    specs, mesh = table_specs(work), jax.sharding.Mesh(jax.devices()[:1], ("data",))
    plan = je.plan_sharding(specs, mesh, placement=placement) if placement else None
    shapes = jax.eval_shape(
        lambda: je.Tables.create(specs, jax.random.key(0), dtype=work.dtype, sharding=plan)
    )

    def lookup(tables: je.Tables, x: _Inputs) -> jax.Array:
        if work.ranks:
            capacity = len(problem.cotangent)
            return je.lookup_variable_batch(
                tables, x.ids, x.sizes, x.weights, capacity=capacity, **options
            ).values
        if work.pooled:
            return je.lookup(tables, x.ids, x.weights, **options)
        return je.lookup_sequence(tables, x.ids, x.weights, **options).values

    def gradient(tables: je.Tables, x: _Inputs, cotangent: jax.Array) -> tuple[list[jax.Array], Any]:
        output, pullback = jax.vjp(lambda weights: lookup(tables, x._replace(weights=weights)), x.weights)
        results = [output, *pullback(cotangent)] if work.learns_weights else [output]
        # A real output gradient depends on the output. Unordered, XLA may update first and read a copy.
        results, cotangent = jax.lax.optimization_barrier((results, cotangent))
        given = cotangent if work.pooled else je.Jagged(cotangent, x.ids.offsets)
        grads = je.SparseGrad.from_cotangent(tables, x.ids, given, x.weights, batch_sizes=x.sizes)
        return results, grads

    tx = je.fused(getattr(je.optim, work.rule)(LR, eps=EPS), **options)
    return _run(problem, calls, shapes, lookup, gradient, je.value_and_grad if with_loss else None, tx)


run_pallas = functools.partial(run_jaxembed, implementation="pallas")
run_sharded = functools.partial(run_jaxembed, placement="row")


def run_plain_jax(problem: Problem, calls: int, with_loss: bool) -> dict[str, Any]:
    """For the headline workloads."""
    work = problem.workload
    tables, dim, first_rows = len(work.rows), work.dims[0], np.cumsum([0, *work.rows[:-1]])

    def lookup(stack: jax.Array, x: _Inputs) -> jax.Array:
        bag = jnp.cumsum(jnp.zeros(x.ids.capacity, jnp.int32).at[x.ids.offsets[1:]].add(1, mode="drop"))
        rows = stack[x.ids.values + jnp.asarray(first_rows)[bag // work.batch]].astype(jnp.float32)
        sums = jax.ops.segment_sum(rows, bag, tables * work.batch, indices_are_sorted=True)
        return sums.reshape(tables, work.batch, dim).swapaxes(0, 1).reshape(work.batch, -1)

    def gradient(stack: jax.Array, x: _Inputs, cotangent: jax.Array) -> tuple[list[jax.Array], Any]:
        output, pullback = jax.vjp(lambda stack: lookup(stack, x), stack)
        return [output], pullback(cotangent)[0]

    shape, tx = jax.ShapeDtypeStruct((sum(work.rows), dim), work.dtype), je.optim.rowwise_adagrad(LR, EPS)
    return _run(problem, calls, shape, lookup, gradient, jax.value_and_grad if with_loss else None, tx)


def filled(problem: Problem, shapes: Any) -> Any:
    """A pytree of stacks with the problem's values."""

    @jax.jit(static_argnums=0)
    def stack(like: jax.ShapeDtypeStruct) -> jax.Array:
        rows, columns = map(jnp.arange, like.shape)
        return problem.values(rows[:, None], columns).astype(like.dtype)

    return jax.tree.map(stack, shapes)


def padded_inputs(problem: Problem) -> list[_Inputs]:
    """The batches, padded to the same shapes."""
    capacity, bags = max(len(x.ids) for x in problem.batches), max(len(x.offsets) for x in problem.batches)
    return [
        _Inputs(
            je.Jagged(
                np.pad(ids, (0, capacity - len(ids))), np.pad(offsets, (0, bags - len(offsets)), "edge")
            ),
            None if weights is None else jnp.asarray(np.pad(weights, (0, capacity - len(ids)))),
            jnp.asarray(sizes) if problem.workload.ranks else None,
        )
        for ids, offsets, weights, sizes in problem.batches
    ]


def _run(
    problem: Problem,
    calls: int,
    shapes: Any,
    lookup: Callable[..., jax.Array],
    gradient: Callable[..., tuple[Any, Any]],
    value_and_grad: Callable[..., Any] | None,
    tx: optax.GradientTransformation,
) -> dict[str, Any]:
    batches, params = padded_inputs(problem), filled(problem, shapes)
    cotangent = jnp.asarray(problem.cotangent.reshape(jax.eval_shape(lookup, params, batches[0]).shape))
    state = tx.init(params)

    def read_rows(table: int, rows: np.ndarray) -> np.ndarray:
        (stack,) = (x for x in jax.tree.leaves(params) if x.shape[1] == problem.workload.dims[table])
        return np.asarray(jnp.take(stack, problem.first_row(table) + rows, axis=0), np.float32)

    def compile_step(
        differentiate: Callable[..., tuple[Any, Any]],
    ) -> tuple[Callable[[int], Any], dict[str, Any]]:
        def step(params: Any, state: Any, x: _Inputs, cotangent: jax.Array) -> tuple[Any, Any, Any]:
            result, grads = differentiate(params, x, cotangent)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, result

        start = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0], cotangent).compile()

        def call(number: int) -> Any:
            nonlocal params, state
            params, state, result = compiled(params, state, batches[number % len(batches)], cotangent)
            return result

        result = jax.block_until_ready(call(0))
        costs = {"first_call_s": time.perf_counter() - start}
        if isinstance(result, list):  # and not a loss
            problem.check_output(np.asarray(result[0]))
            if problem.workload.learns_weights:
                problem.check_weight_gradient(np.asarray(result[1]))
            problem.check_update(read_rows)
        memory: Any = compiled.memory_analysis()
        return call, costs | {"scratch_mib": memory.temp_size_in_bytes / 2**20}

    steps = {"step": gradient}
    if value_and_grad is not None:
        steps["loss_step"] = value_and_grad(
            lambda params, x, target: jnp.square(lookup(params, x) - target).mean()
        )
    results = {}
    for name, differentiate in steps.items():
        call, costs = compile_step(differentiate)
        results[name] = measure_jax(call, calls) | costs
    forward = jax.jit(lookup)
    results["forward"] = measure_jax(lambda number: forward(params, batches[number % len(batches)]), calls)
    return results
