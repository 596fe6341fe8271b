"""Products of jagged rows with one dense matrix each, and with one another into dense matrices.

Each is the other's derivative, so both can be differentiated any number of times.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.backends import dtypes, registry
from jaxembed.backends.dispatch import op
from jaxembed.data import faults
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.tiles import Rows


def jagged_dense_bmm(
    x: Jagged,
    dense: Any,
    max_length: int | None = None,
    *,
    precision: Any = None,
    implementation: str | None = None,
) -> Jagged:
    """`x[i] @ dense[i]` for each row `i`. Products are summed in float32.

    Args:
      x: floats `[capacity, k]`.
      dense: `[rows, k, m]`.
      max_length: only so many values of a row count, and the rest give zeros.
      precision: as for `jax.numpy.dot`. On a GPU, float32 is multiplied as TF32 unless it is "highest".
      implementation: "xla", "triton" or "pallas"; None picks the fastest that can run.

    Returns:
      Values `[capacity, m]`, with the offsets of `x`.

    >>> jagged_dense_bmm(Jagged.from_lists([[[1.0], [2.0]], [[3.0]]]), [[[10.0]], [[100.0]]]).to_lists()
    [[[10.0], [20.0]], [[300.0]]]
    """
    fault = checks.check_jagged("x", x, "[capacity, k]")
    values, dense = checks.as_floats(x=x.values, dense=checks.as_dense("dense", dense))
    checks.check_shape("dense", dense, checks.row_count(x), values.shape[1], "m")
    how, offsets = Product.of(max_length, precision, implementation), faults.void(x.offsets, fault)
    if layout.is_empty(x.offsets, values.size, dense.size, how.limit):
        return layout.packed(faults.blank((x.capacity, dense.shape[2]), values.dtype, offsets), x.offsets)
    return layout.packed(_times_dense(how, False, *layout.operands(values, dense, offsets)), x.offsets)


def jagged_jagged_bmm(
    x: Jagged,
    y: Jagged,
    max_length: int | None = None,
    *,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x[i].T @ y[i]` for each row `i`. The keywords are those of `jagged_dense_bmm`.

    Args:
      x: floats `[capacity, k]`.
      y: floats `[capacity, m]`, with the same offsets.
      max_length: only so many values of a row count.

    Returns:
      `[rows, k, m]`, with zeros for an empty row.

    >>> x = Jagged.from_lists([[[1.0], [2.0]], []])
    >>> jagged_jagged_bmm(x, x).tolist()
    [[[5.0]], [[0.0]]]
    """
    fault = checks.check_jagged("x", x, "[capacity, k]")
    checks.check_jagged("y", y, "[capacity, m]")
    fault |= checks.check_packed_alike("x", x, "y", y)
    left, right = checks.as_floats(x=x.values, y=y.values)
    how, offsets = Product.of(max_length, precision, implementation), faults.void(x.offsets, fault)
    if layout.is_empty(x.offsets, left.size, right.size, how.limit):
        return faults.blank((checks.row_count(x), left.shape[1], right.shape[1]), left.dtype, offsets)
    return _outer_sums(how, *layout.operands(left, right, offsets))


class Product(NamedTuple):
    """The static arguments that all matrix product ops take."""

    limit: int
    precision: Any
    implementation: str | None

    @classmethod
    def of(cls, max_length: int | None, precision: Any, implementation: str | None) -> "Product":
        registry.check_name(implementation)
        return cls(checks.as_limit(max_length), checks.as_precision(precision), implementation)


def multiply(subscripts: str, a: jax.Array, b: jax.Array, precision: Any) -> jax.Array:
    """Runs an einsum on operands in the dtype of `b`, and accumulates in at least float32."""
    return jnp.einsum(
        subscripts, a.astype(b.dtype), b, precision=precision, preferred_element_type=dtypes.wide(b.dtype)
    )


@op("jagged.matmul")
def times_dense(
    x: jax.Array, dense: jax.Array, offsets: jax.Array, *, limit: int, transposed: bool, precision: Any
) -> jax.Array:
    tiles = Rows(offsets, len(x), limit).all_tiles()
    subscripts = "tik,tmk->tim" if transposed else "tik,tkm->tim"
    products = multiply(subscripts, tiles.read(x), layout.take(dense, tiles.row), precision)
    return tiles.write(faults.blank((len(x), products.shape[2]), x.dtype, offsets), products)


@op("jagged.matmul")
def outer_sums(x: jax.Array, y: jax.Array, offsets: jax.Array, *, limit: int, precision: Any) -> jax.Array:
    rows = Rows(offsets, len(x), limit)
    tiles = rows.all_tiles()
    sums = rows.sum_tiles(tiles, multiply("tik,tim->tkm", tiles.read(x), tiles.read(y), precision))
    return faults.spoil(sums, faults.is_void(offsets)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _times_dense(
    how: Product, transposed: bool, x: jax.Array, dense: jax.Array, offsets: jax.Array
) -> jax.Array:
    return times_dense(x, dense, offsets, transposed=transposed, **how._asdict())


def _times_dense_backward(how: Product, transposed: bool, saved: Any, given: jax.Array) -> Any:
    x, dense, offsets = saved
    for_dense = _outer_sums(how, given, x, offsets) if transposed else _outer_sums(how, x, given, offsets)
    return _times_dense(how, not transposed, given, dense, offsets), for_dense, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _outer_sums(how: Product, x: jax.Array, y: jax.Array, offsets: jax.Array) -> jax.Array:
    return outer_sums(x, y, offsets, **how._asdict())


def _outer_sums_backward(how: Product, saved: Any, given: jax.Array) -> Any:
    x, y, offsets = saved
    return _times_dense(how, True, y, given, offsets), _times_dense(how, False, x, given, offsets), None


_times_dense.defvjp(lambda *arguments: (_times_dense(*arguments), arguments[2:]), _times_dense_backward)
_outer_sums.defvjp(lambda *arguments: (_outer_sums(*arguments), arguments[1:]), _outer_sums_backward)
