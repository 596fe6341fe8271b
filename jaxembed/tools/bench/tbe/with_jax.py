"""The JAX contenders: jaxembed through its public API, and plain JAX with a dense gradient."""

import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je
from jaxembed.tools.bench import device
from jaxembed.tools.bench.catalog import Workload
from jaxembed.tools.bench.tbe.problem import EPS, LR, TbeProblem, compare
from jaxembed.tools.bench.timing import CALLS, Measurement, Run, measure_jax


class _Inputs(NamedTuple):
    ids: je.Jagged
    weights: jax.Array | None
    sizes: jax.Array | None


def table_specs(work: Workload) -> list[je.TableSpec]:
    return [
        je.TableSpec(f"table{at}", *shape) for at, shape in enumerate(zip(work.rows, work.dims, strict=True))
    ]


def table_shapes(work: Workload, dtype: Any, plan: je.ShardingPlan | None = None) -> je.Tables:
    specs = table_specs(work)
    features = [
        je.FeatureSpec(f"table{at}", specs[table].name, pooling)  # a sharding plan's default names
        for at, (table, pooling) in enumerate(work.features)
    ]
    return jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), features, dtype, sharding=plan))


def _lookup_options(problem: TbeProblem, implementation: str | None) -> dict[str, Any]:
    """Skips ids outside their tables if the batches have any, as recorded ones may. The report says so."""
    has_bad_ids = any(map(problem.workload.bad_ids, problem.batches))
    return {"bad_ids": "skip" if has_bad_ids else None, "implementation": implementation}


def make_lookup(problem: TbeProblem, dtype: Any, implementation: str | None) -> Callable[..., jax.Array]:
    """Returns the workload's kind of lookup, as a function of the tables and one of `padded_inputs`."""
    work, options = problem.workload, {"output_dtype": dtype, **_lookup_options(problem, implementation)}

    def lookup(tables: je.Tables, x: _Inputs) -> jax.Array:
        if work.ranks:
            capacity = max(map(work.output_size, problem.batches))
            return je.lookup_variable_batch(
                tables, x.ids, x.sizes, x.weights, capacity=capacity, **options
            ).values
        if work.pooled:
            return je.lookup(tables, x.ids, x.weights, **options)
        return je.lookup_sequence(tables, x.ids, x.weights, **options).values

    return lookup


def prepare(problem: TbeProblem, placement: str | None = None, implementation: str | None = None) -> Run:
    """Prepares jaxembed. With a `placement`, the tables are sharded over a mesh of one device."""
    work = problem.workload
    specs, mesh = table_specs(work), jax.sharding.Mesh(jax.devices()[:1], ("data",))
    plan = je.plan_sharding(specs, mesh, placement=placement) if placement else None
    shapes = table_shapes(work, work.dtype, plan)
    lookup, options = (
        make_lookup(problem, jnp.float32, implementation),
        _lookup_options(problem, implementation),
    )

    def gradient(tables: je.Tables, x: _Inputs, cotangent: jax.Array) -> tuple[list[jax.Array], Any]:
        output, pullback = jax.vjp(lambda weights: lookup(tables, x._replace(weights=weights)), x.weights)
        results = [output, *pullback(cotangent)] if work.learns_weights else [output]
        # A real output gradient depends on the output. Without the barrier, XLA may run the update first,
        # and copy the tables so that the lookup can still read them.
        results, cotangent = jax.lax.optimization_barrier((results, cotangent))
        given = cotangent if work.pooled else je.Jagged(cotangent, x.ids.offsets)
        grads = je.SparseGrad.from_cotangent(tables, x.ids, given, x.weights, batch_sizes=x.sizes, **options)
        return results, grads

    optimizer = (
        je.optim.sgd(LR) if work.optimizer == "sgd" else getattr(je.optim, work.optimizer)(LR, eps=EPS)
    )
    tx = je.fused(optimizer, implementation=implementation)
    return prepare_steps(problem, shapes, lookup, gradient, je.value_and_grad, tx)


def prepare_plain_jax(problem: TbeProblem) -> Run:
    work = problem.workload
    shape = jax.ShapeDtypeStruct((sum(work.rows), work.dims[0]), work.dtype)
    return prepare_dense(problem, shape, operator.getitem)


def prepare_dense(problem: TbeProblem, shapes: Any, read: Callable[..., jax.Array]) -> Run:
    """Prepares a baseline with a dense gradient, for a headline workload. `read(stack, rows)` gathers."""
    work = problem.workload
    tables, dim, first_rows = len(work.rows), work.dims[0], np.cumsum([0, *work.rows[:-1]])

    def lookup(stack: Any, x: _Inputs) -> jax.Array:
        bag = jnp.cumsum(jnp.zeros(x.ids.capacity, jnp.int32).at[x.ids.offsets[1:]].add(1, mode="drop"))
        rows = read(stack, x.ids.values + jnp.asarray(first_rows)[bag // work.batch_size]).astype(jnp.float32)
        sums = jax.ops.segment_sum(rows, bag, tables * work.batch_size, indices_are_sorted=True)
        return sums.reshape(tables, work.batch_size, dim).swapaxes(0, 1).reshape(work.batch_size, -1)

    def gradient(stack: Any, x: _Inputs, cotangent: jax.Array) -> tuple[list[jax.Array], Any]:
        output, pullback = jax.vjp(lambda stack: lookup(stack, x), stack)
        return [output], pullback(cotangent)[0]

    tx = je.optim.rowwise_adagrad(LR, EPS)
    return prepare_steps(problem, shapes, lookup, gradient, jax.value_and_grad, tx, 6)


def compile_fill(problem: TbeProblem, shapes: Any) -> Callable[[], Any]:
    """Compiles a function that creates a pytree of stacks, filled with the problem's values."""

    def stack(like: jax.ShapeDtypeStruct) -> jax.Array:
        rows, columns = map(jnp.arange, like.shape)
        return problem.values(rows[:, None], columns[None]).astype(like.dtype)

    leaves, tree = jax.tree.flatten(shapes)
    programs = [jax.jit(functools.partial(stack, like)).lower().compile() for like in leaves]
    return lambda: jax.tree.unflatten(tree, [program() for program in programs])


def padded_inputs(problem: TbeProblem) -> list[_Inputs]:
    """Returns the batches, padded to the same shapes so that one compiled step takes them all."""
    capacity, bags = max(len(x.ids) for x in problem.batches), max(len(x.offsets) for x in problem.batches)
    return [
        _Inputs(
            je.Jagged(
                np.pad(ids, (0, capacity - len(ids))),
                np.pad(offsets, (0, bags - len(offsets)), "edge"),
                padded=True,
            ),
            None if weights is None else jnp.asarray(np.pad(weights, (0, capacity - len(ids)))),
            jnp.asarray(sizes) if problem.workload.ranks else None,
        )
        for ids, offsets, weights, sizes in problem.batches
    ]


def _loss(output: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.square(output.astype(target.dtype) - target).mean()


def prepare_steps(
    problem: TbeProblem,
    shapes: Any,
    lookup: Callable[..., jax.Array],
    gradient: Callable[..., tuple[list[jax.Array], Any]],
    value_and_grad: Callable[..., Any],
    tx: optax.GradientTransformation,
    calls: int = CALLS,
) -> Run:
    """Compiles from shapes alone, so that the tables are allocated only by the function that is returned.

    Args:
      problem: gives the inputs, and checks the results.
      shapes: the shapes of the parameters, whose leaves are the stacks.
      lookup: takes the parameters and the inputs, and returns the output.
      gradient: also takes the output's cotangent. It returns the results to check, and the gradients.
      value_and_grad: differentiates the step with a loss.
      tx: the optimizer.
      calls: the number of calls in each round.
    """
    inputs = jax.eval_shape(lambda x: x, padded_inputs(problem)[0])
    output, fill = jax.eval_shape(lookup, shapes, inputs), compile_fill(problem, shapes)
    arguments = shapes, jax.eval_shape(tx.init, shapes), inputs, jax.ShapeDtypeStruct(output.shape, "float32")

    def compile_step(differentiate: Callable[..., tuple[Any, Any]]) -> tuple[Any, float]:
        def step(params: Any, state: Any, x: _Inputs, cotangent: jax.Array) -> tuple[Any, Any, Any]:
            result, grads = differentiate(params, x, cotangent)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, result

        start = time.perf_counter()
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
        device.require_program(compiled, problem.footprint)
        return compiled, time.perf_counter() - start

    steps = {"step": compile_step(gradient)}
    if problem.with_loss:
        loss = value_and_grad(lambda params, x, target: _loss(lookup(params, x), target))
        steps["step_with_loss"] = compile_step(loss)
        loss_of = jax.jit(_loss).lower(output, output).compile()
    forward = jax.jit(lookup).lower(shapes, inputs).compile()
    problem.draw()

    def run() -> list[Measurement]:
        batches, cotangent = padded_inputs(problem), jnp.asarray(problem.cotangent.reshape(output.shape))
        params = fill()
        state = jax.block_until_ready((tx.init(params), params, cotangent))[0]

        def read_rows(table: int, rows: np.ndarray) -> np.ndarray:
            (stack,) = (x for x in jax.tree.leaves(params) if x.shape[1] == problem.workload.dims[table])
            return np.asarray(jnp.take(stack, problem.first_row(table) + rows, axis=0), np.float32)

        def step(compiled: Any, number: int) -> Any:
            nonlocal params, state
            params, state, result = compiled(params, state, batches[number % len(batches)], cotangent)
            return result

        def look_up(number: int) -> jax.Array:
            return forward(params, batches[number % len(batches)])

        problem.check_output(np.asarray(look_up(0)))
        measurements = []
        for name, (compiled, compile_s) in steps.items():
            expected_loss = float(loss_of(look_up(0), cotangent)) if name == "step_with_loss" else 0.0
            start = time.perf_counter()
            result = jax.block_until_ready(step(compiled, 0))
            costs = {
                "first_call_s": compile_s + time.perf_counter() - start,
                "scratch_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,
            }
            if name == "step":
                problem.check_output(np.asarray(result[0]))
                if problem.workload.learns_weights:
                    problem.check_weight_gradient(np.asarray(result[1]))
                problem.check_update(read_rows)
            else:
                compare(np.asarray(result), np.array(expected_loss), 0.01 * expected_loss, "loss")
            del result
            measurements.append(
                Measurement(name, measure_jax(functools.partial(step, compiled), calls) | costs)
            )
        return [*measurements, Measurement("lookup", measure_jax(look_up, calls))]

    return run
