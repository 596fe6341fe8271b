"""Times causal SiLU attention in bfloat16 on full rows, which are the shapes that NVIDIA has published."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxembed as je
from benchmarks.sequences.padded import relative_biases
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS, measure_jax, ms

HEADS = 4


class Shape(NamedTuple):
    rows: int
    length: int
    dim: int


SHAPES = Shape(128, 1024, 128), Shape(128, 4096, 64)


def event_times(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Returns seconds that rise along the last axis, in bursts. Half of the gaps are under a minute."""
    return rng.lognormal(np.log(60), 2, shape).cumsum(-1).astype(np.int32)


def draw(shape: Shape, is_biased: bool, seed: int) -> tuple[Any, ...]:
    """Returns what is differentiated, and then the offsets, the times and the cotangent."""
    rng, size = np.random.default_rng(seed), (shape.rows * shape.length, HEADS, shape.dim)
    q, k, v, given = (
        jax.random.normal(x, size, "bfloat16") for x in jax.random.split(jax.random.key(seed), 4)
    )
    biases = [jnp.asarray(rng.normal(size=x), "float32") for x in (2 * shape.length - 1, 129) if is_biased]
    offsets = jnp.arange(shape.rows + 1) * shape.length
    return (q, k, v, *biases), offsets, jnp.asarray(event_times(rng, shape[:2]).ravel()), given


def fused(length: int, offsets: jax.Array, times: jax.Array, *arrays: jax.Array) -> jax.Array:
    options: dict[str, Any] = {"causal": True, "activation": "silu"}
    if arrays[3:]:
        options |= {
            "position_bias": arrays[3],
            "time_bias": arrays[4],
            "timestamps": je.Jagged(times, offsets),
        }
    return je.ops.jagged_attention(*(je.Jagged(x, offsets) for x in arrays[:3]), length, **options).values


def dense(length: int, _: jax.Array, times: jax.Array, *arrays: jax.Array) -> jax.Array:
    """Attends within the first row alone, in float32."""
    q, k, v = (x[:length].astype("float32") for x in arrays[:3])
    scores, times = jnp.einsum("ihd,jhd->hij", q, k), times[None, :length]
    if arrays[3:]:
        scores += relative_biases(*arrays[3:], jnp.hstack([times[:, 1:], times[:, -1:]]), times)[0]
    return jnp.einsum("hij,jhd->ihd", jnp.tril(jax.nn.silu(scores / q.shape[2] ** 0.5)) / length, v)


@functools.partial(jax.jit, static_argnums=(0, 1))
def forward(attend: Any, length: int, arrays: Any, offsets: jax.Array, times: jax.Array, _: Any) -> jax.Array:
    return attend(length, offsets, times, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_ways(attend: Any, length: int, arrays: Any, offsets: jax.Array, times: jax.Array, given: Any) -> Any:
    output, pullback = jax.vjp(functools.partial(attend, length, offsets, times), *arrays)
    return output, *pullback(given[: len(output)].astype(output.dtype))


def check(length: int, arrays: Any, offsets: jax.Array, times: jax.Array, given: jax.Array) -> None:
    """Compares the first row's results, and with no cotangent for the other rows, the biases' gradients."""
    ours = both_ways(fused, length, arrays, offsets, times, given.at[length:].set(0))
    first = [x[:length] if x.ndim > 1 else x for x in arrays]
    for found, right in zip(ours, both_ways(dense, length, first, offsets, times, given), strict=True):
        found, right = np.asarray(found[: len(right)], np.float32), np.asarray(right, np.float32)
        if not (error := np.linalg.norm(found - right) / np.linalg.norm(right)) < 1e-2:
            raise SystemExit(f"A result of shape {right.shape} has a relative error of {error:.3g}.")


def measure(tiny: bool) -> list[dict[str, str]]:
    rows = []
    for shape in [Shape(2, 16, 8)] if tiny else SHAPES:
        for is_biased in (False, True):
            inputs = [draw(shape, is_biased, seed) for seed in range(INPUT_SETS)]
            check(shape.length, *inputs[0])
            row = {"Length x dim": f"{shape.length} x {shape.dim}", "Biases": "both" if is_biased else "none"}
            for name, run in {"Forward, ms": forward, "With backward, ms": both_ways}.items():
                calls = [functools.partial(run, fused, shape.length, *x) for x in inputs]
                row[name] = f"{ms(measure_jax(lambda at, calls=calls: calls[at % INPUT_SETS](), CALLS)):.3f}"
            rows.append(row)
    return rows
