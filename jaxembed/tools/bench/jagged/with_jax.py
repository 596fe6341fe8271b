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
from jaxembed.tools.bench.jagged.problem import CALLS, CUT, JaggedProblem, index_in_noise, noise
from jaxembed.tools.bench.timing import INPUT_SETS, Measurement, Run, measure_jax


class _Structure(NamedTuple):
    rows: jax.Array  # the offsets of the rows
    blocks: jax.Array  # the offsets of a square block for each row
    indices: jax.Array  # the rows to select


def _call(problem: JaggedProblem, structure: _Structure, inputs: list[Any], **options: Any) -> Any:
    shape, (name, _, form) = problem.shape, problem.name.partition(":")
    function, longest, size = getattr(ops, name), shape.longest, shape.of(problem.op.output)[0]
    if options.get("implementation") and "implementation" not in inspect.signature(function).parameters:
        raise NotImplementedError(f"{name} takes no `implementation`.")
    match name:
        case "dense_to_jagged":
            return function(inputs[0], structure.rows, size, **options)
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
            return function(*inputs, structure.indices, size, **options)
        case "jagged_1d_to_truncated_values":
            return function(*inputs, CUT, size)
        case _ if "elementwise" in name or name in (
            "batched_dense_vec_jagged_2d_mul",
            "dense_jagged_cat_jagged_out",
            "jagged_sum",
            "jagged_max",
        ):
            return function(*inputs, **options)
    return function(*inputs, longest, **options)


@jax.jit(static_argnums=(1, 2))
def _draw(numbers: jax.Array, size: tuple[int, ...], dtype: str, number: int, argument: int) -> jax.Array:
    return numbers[index_in_noise(jnp.arange(math.prod(size)), number, argument)].astype(dtype).reshape(size)


def input_sets(problem: JaggedProblem) -> list[tuple[_Structure, list[jax.Array], jax.Array]]:
    shape, numbers, sets = problem.shape, jnp.asarray(noise()), []
    for number in range(INPUT_SETS):
        *inputs, cotangent = (
            _draw(numbers, shape.of(spec), shape.dtype, number, at) for at, spec in enumerate(problem.specs)
        )
        structure = shape.offsets(number), shape.offsets(number, "blocks"), shape.indices(number)
        sets.append((_Structure(*(jnp.asarray(x, jnp.int32) for x in structure)), inputs, cotangent))
    return sets


def functions(problem: JaggedProblem, forward: Callable[..., jax.Array]) -> dict[str, Callable[..., Any]]:
    """Returns a jitted function for each measure, which gives the gradients, if any, and then the output."""

    def both(structure: Any, inputs: list[jax.Array], cotangent: jax.Array) -> list[jax.Array]:
        output, pullback = jax.vjp(functools.partial(forward, structure), inputs)
        return [*pullback(cotangent)[0], output]

    only_forward = {"forward": jax.jit(lambda structure, inputs, _: [forward(structure, inputs)])}
    return only_forward | ({"forward_backward": jax.jit(both)} if problem.op.backward else {})


def through_jaxembed(problem: JaggedProblem, **options: Any) -> Callable[..., jax.Array]:
    def forward(structure: _Structure, inputs: list[jax.Array]) -> jax.Array:
        kinds = [spec.split(":")[0] for spec in problem.specs]
        packed = [
            x if kind == "each" else je.Jagged(x, getattr(structure, kind))
            for x, kind in zip(inputs, kinds, strict=False)
        ]
        result = _call(problem, structure, packed, **options)
        return result.values if isinstance(result, je.Jagged) else result

    return forward


def _prepare(
    problem: JaggedProblem,
    forward: Callable[..., jax.Array],
    calls: int = CALLS,
    make_sets: Callable[[JaggedProblem], list[Any]] = input_sets,
    unpad: Callable[[jax.Array], jax.Array] = jnp.asarray,
) -> Run:
    def check(function: Any) -> None:
        inputs = make_sets(problem)[0]
        device.require_program(function.lower(*inputs).compile(), problem.footprint)
        results = [np.asarray(unpad(x)) for x in function(*inputs)]
        problem.check(lambda at, span: results[at][span].astype(np.float64), len(results) > 1)

    def time(function: Callable[..., Any]) -> dict[str, Any]:
        sets = make_sets(problem)  # made again, because the GPU cannot hold the inputs of every op at once
        return measure_jax(lambda number: function(*sets[number % INPUT_SETS]), calls)

    compiled = functions(problem, forward)
    for function in compiled.values():
        check(function)
    return lambda: [Measurement(measure, time(function)) for measure, function in compiled.items()]


def prepare(problem: JaggedProblem, implementation: str | None = None) -> Run:
    calls = 3 if implementation == "xla" else CALLS  # some XLA versions are very slow
    return _prepare(problem, through_jaxembed(problem, implementation=implementation), calls)


def prepare_cudnn(problem: JaggedProblem) -> Run:
    """Prepares attention on inputs that are padded in advance. Given the lengths, cuDNN skips padding."""
    if jax.default_backend() != "gpu" or problem.shape.dtype == "float32":
        raise NotImplementedError("cuDNN attention needs a GPU and a 16-bit type.")

    def forward(lengths: jax.Array, inputs: list[jax.Array]) -> jax.Array:
        options: Any = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "scale": 1.0}
        return jax.nn.dot_product_attention(
            *inputs, is_causal=":" in problem.name, implementation="cudnn", **options
        )

    def pad(offsets: jax.Array, x: jax.Array) -> jax.Array:
        return ops.jagged_to_padded_dense(je.Jagged(x, offsets), problem.shape.longest)[:, :, None]

    def unpad(x: jax.Array) -> jax.Array:
        return ops.dense_to_jagged(x[:, :, 0], problem.shape.offsets(0)).values

    def make_sets(problem: JaggedProblem) -> list[Any]:
        return [
            (
                jnp.diff(structure.rows),
                *jax.tree.map(functools.partial(pad, structure.rows), (inputs, cotangent)),
            )
            for structure, inputs, cotangent in input_sets(problem)
        ]

    return _prepare(problem, forward, CALLS, make_sets, unpad)
