"""The JAX contenders: jaxembed through its public API, and attention over padded arrays with cuDNN."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxembed as je
from jaxembed import ops
from jaxembed.tools.bench import device
from jaxembed.tools.bench.jagged.problem import CALLS, CUT, Problem, Timed, place_in_pool, pool
from jaxembed.tools.bench.timing import INPUT_SETS, measure_jax


class _Layout(NamedTuple):
    rows: jax.Array  # offsets
    blocks: jax.Array
    indices: jax.Array


def _call(problem: Problem, layout: _Layout, inputs: list[Any], **options: Any) -> Any:
    shape, (name, _, form) = problem.shape, problem.name.partition(":")
    function, longest, size = getattr(ops, name), shape.longest, shape.of(problem.op.output)[0]
    if options.get("implementation") and "implementation" not in inspect.signature(function).parameters:
        raise NotImplementedError(f"{name} takes no `implementation`.")
    match name:
        case "dense_to_jagged":
            return function(inputs[0], layout.rows, size, **options)
        case "jagged_jagged_bmm_jagged_out" | "jagged_self_substraction_jagged_out":
            return function(*inputs, longest, size, **options)
        case "jagged_attention":
            activation = "silu" if form == "silu" else "softmax"
            return function(*inputs, longest, causal=bool(form), scale=1, activation=activation, **options)
        case "jagged_flash_attention_basic":
            return function(*inputs, longest, use_mask=True, **options)
        case "jagged2_softmax":
            return function(*inputs, longest, transpose=bool(form), **options)
        case "jagged_dense_elementwise_mul_jagged_out":
            return function(*inputs, np.tri(longest, dtype=inputs[0].values.dtype), longest, **options)
        case "jagged_index_select":
            return function(*inputs, layout.indices, size, **options)
        case "jagged_1d_to_truncated_values":
            return function(*inputs, CUT, size)
        case "dense_jagged_cat_jagged_out":
            return function(*inputs)
        case _ if "elementwise" in name or name in (
            "batched_dense_vec_jagged_2d_mul",
            "jagged_sum",
            "jagged_max",
        ):
            return function(*inputs, **options)
    return function(*inputs, longest, **options)


@jax.jit(static_argnums=(1, 2))
def _draw(numbers: jax.Array, size: tuple[int, ...], dtype: str, number: int, argument: int) -> jax.Array:
    return numbers[place_in_pool(jnp.arange(math.prod(size)), number, argument)].astype(dtype).reshape(size)


def input_sets(problem: Problem) -> list[tuple[_Layout, list[jax.Array], jax.Array]]:
    shape, numbers, sets = problem.shape, jnp.asarray(pool()), []
    for number in range(INPUT_SETS):
        *inputs, cotangent = (
            _draw(numbers, shape.of(spec), shape.dtype, number, at) for at, spec in enumerate(problem.specs)
        )
        layout = shape.offsets(number), shape.offsets(number, "blocks"), shape.indices(number)
        sets.append((_Layout(*(jnp.asarray(x, jnp.int32) for x in layout)), inputs, cotangent))
    return sets


def functions(problem: Problem, forward: Callable[..., jax.Array]) -> dict[str, Callable[..., Any]]:
    """By measure. Each returns the gradients, if any, and then the output."""

    def both(layout: Any, inputs: list[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        output, pullback = jax.vjp(functools.partial(forward, layout), inputs)
        return [*pullback(cotangent)[0], output]

    only_forward = {"forward": jax.jit(lambda layout, inputs, _: [forward(layout, inputs)])}
    return only_forward | ({"both": jax.jit(both)} if problem.op.backward else {})


def through_jaxembed(problem: Problem, **options: Any) -> Callable[..., jax.Array]:
    def forward(layout: _Layout, inputs: list[jax.Array]) -> jax.Array:
        kinds = [spec.split(":")[0] for spec in problem.specs]
        packed = [
            x if kind == "each" else je.Jagged(x, getattr(layout, kind))
            for x, kind in zip(inputs, kinds, strict=False)
        ]
        result = _call(problem, layout, packed, **options)
        return result.values if isinstance(result, je.Jagged) else result

    return forward


def _timed(
    problem: Problem,
    way: str,
    forward: Callable[..., jax.Array],
    make_sets: Callable[[Problem], list[Any]] = input_sets,
    unpad: Callable[[jax.Array], jax.Array] = jnp.asarray,
) -> list[Timed]:
    def check(function: Any) -> None:
        inputs = make_sets(problem)[0]
        device.require_program(function.lower(*inputs).compile(), problem.footprint)
        results = [np.asarray(unpad(x)) for x in function(*inputs)]
        problem.check(lambda at, span: results[at][span].astype(np.float64), len(results) > 1)

    def run(function: Callable[..., Any]) -> dict[str, Any]:
        sets = make_sets(problem)  # anew, as the card cannot hold those of every op at once
        return measure_jax(lambda number: function(*sets[number % INPUT_SETS]), 3 if way == "xla" else CALLS)

    compiled = functions(problem, forward)
    for function in compiled.values():
        check(function)
    return [Timed(way, measure, functools.partial(run, function)) for measure, function in compiled.items()]


def prepare_jaxembed(problem: Problem, implementation: str | None = None) -> list[Timed]:
    return _timed(
        problem, implementation or "default", through_jaxembed(problem, implementation=implementation)
    )


def prepare_pallas(problem: Problem) -> list[Timed]:
    if problem.name not in ("jagged_dense_bmm", "jagged_jagged_bmm") or problem.shape.dtype == "float32":
        return []
    return prepare_jaxembed(problem, "pallas")


def prepare_xla(problem: Problem) -> list[Timed]:
    if not problem.op.everywhere or problem.shape.dtype == "float32":
        return []
    return prepare_jaxembed(problem, "xla")


def prepare_cudnn(problem: Problem) -> list[Timed | str]:
    """The inputs are padded beforehand, and cuDNN is told the lengths, so that it can skip the padding."""
    if problem.name not in ("jagged_attention", "jagged_attention:causal"):
        return []
    if jax.default_backend() != "gpu" or problem.shape.dtype == "float32":
        return ["cuDNN attention needs a GPU and a 16-bit type"]

    def forward(lengths: jax.Array, inputs: list[jax.Array]) -> jax.Array:
        options: Any = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "scale": 1.0}
        return jax.nn.dot_product_attention(
            *inputs, is_causal=":" in problem.name, implementation="cudnn", **options
        )

    def pad(offsets: jax.Array, x: jax.Array) -> jax.Array:
        return ops.jagged_to_padded_dense(je.Jagged(x, offsets), problem.shape.longest)[:, :, None]

    def unpad(x: jax.Array) -> jax.Array:
        return ops.dense_to_jagged(x[:, :, 0], problem.shape.offsets(0)).values

    def make_sets(problem: Problem) -> list[Any]:
        return [
            (jnp.diff(layout.rows), *jax.tree.map(functools.partial(pad, layout.rows), (inputs, cotangent)))
            for layout, inputs, cotangent in input_sets(problem)
        ]

    return [*_timed(problem, "cudnn", forward, make_sets, unpad)]
