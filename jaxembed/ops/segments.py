"""Moving between the values of a jagged buffer and its rows, with the same bits on every run."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def row_of_each(offsets: jax.Array, capacity: int) -> jax.Array:
    """The row that each position belongs to. Padding gets the number of rows."""
    rows = len(offsets) - 1
    marks = jnp.zeros(capacity, jnp.int32).at[jnp.clip(offsets, 0, capacity)].add(1, mode="drop")
    passed = jnp.cumsum(marks)
    return jnp.where(passed == 0, rows, passed - 1)


def run_ends(keys: jax.Array) -> jax.Array:
    """Marks the last position of each run of equal keys."""
    return jnp.ones(len(keys), bool).at[:-1].set(keys[1:] != keys[:-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def segment_sum(values: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Sums `values` into `count` segments. Each segment's values are adjacent; later segments are dropped."""

    def in_order() -> jax.Array:
        return jax.ops.segment_sum(values, segments, count)

    def as_tree() -> jax.Array:
        # A GPU scatters with atomic additions, whose order changes from run to run.
        def add(
            a: tuple[jax.Array, jax.Array], b: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            return jnp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1]

        ends = run_ends(segments)
        starts = jnp.roll(ends, 1).reshape(-1, *(1,) * (values.ndim - 1))
        sums, _ = lax.associative_scan(add, (values, starts))
        empty = jnp.zeros((count, *values.shape[1:]), values.dtype)
        return empty.at[jnp.where(ends, segments, count)].set(sums, mode="drop")

    if len(values) == 0 or count == 0 or jax.default_backend() != "gpu":
        return in_order()
    return lax.platform_dependent(cuda=as_tree, rocm=as_tree, default=in_order)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def spread(totals: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """Gives each position its segment's total, or zero: the transpose of `segment_sum`."""
    if count == 0:
        return jnp.zeros((len(segments), *totals.shape[1:]), totals.dtype)
    return totals.at[segments].get(mode="fill", fill_value=0)


segment_sum.defvjp(
    lambda values, segments, count: (segment_sum(values, segments, count), segments),
    lambda count, segments, cotangent: (spread(cotangent, segments, count), None),
)
spread.defvjp(
    lambda totals, segments, count: (spread(totals, segments, count), segments),
    lambda count, segments, cotangent: (segment_sum(cotangent, segments, count), None),
)
