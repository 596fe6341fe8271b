"""Conversions between jagged and padded arrays, and arithmetic that mixes the two."""

import collections
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import dtypes, registry
from jaxembed.backends.dispatch import op
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged, KeyedJagged, rows_of_key
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.tiles import Rows

# The default for arithmetic. XLA fuses it with the copy, which is faster than a kernel and a second pass.
_FUSED = "xla"


def jagged_to_padded_dense(
    x: Jagged | KeyedJagged,
    max_length: int | Sequence[int] | Mapping[str, int],
    padding_value: Any = 0,
    *,
    outer_offsets: Sequence[Any] = (),
    implementation: str | None = None,
) -> Any:
    """Cuts or pads each row to `max_length`. Values that are cut get a zero gradient.

    Args:
      x: values of any shape and dtype.
      max_length: an int; with `outer_offsets`, one per level, outermost first. For a `KeyedJagged` it may
        be a dict by key, which also chooses the keys.
      padding_value: a scalar that the dtype of `x` can hold.
      outer_offsets: for nested rows, the offsets of each level above `x`, outermost first. The last of
        them groups the rows of `x`.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    Returns:
      `[rows, max_length, ...]`, with an axis more for each outer level; for a `KeyedJagged`, a dict of those.

    >>> x = Jagged.from_lists([[1, 2, 3], [], [4]])
    >>> jagged_to_padded_dense(x, 2, padding_value=-1).tolist()
    [[1, 2], [-1, -1], [4, -1]]
    >>> jagged_to_padded_dense(x, (2, 2), outer_offsets=[[0, 1, 3]]).tolist()
    [[[1, 2], [0, 0]], [[0, 0], [4, 0]]]
    """
    if isinstance(x, KeyedJagged):
        by_key: Any = max_length if isinstance(max_length, Mapping) else dict.fromkeys(x.keys, max_length)
        options: Any = {"outer_offsets": outer_offsets, "implementation": implementation}
        return collections.OrderedDict(
            (key, jagged_to_padded_dense(rows_of_key(x, key), length, padding_value, **options))
            for key, length in by_key.items()
        )
    fault = checks.check_jagged("x", x)
    levels, fault = _levels(outer_offsets, x.offsets, fault)
    lengths: Any = max_length if isinstance(max_length, list | tuple) else [max_length]
    if len(lengths) != len(levels):
        raise ValueError(
            f"`max_length` is {max_length!r}, but there are {len(levels)} levels of offsets, counting "
            "`outer_offsets`; pass one length per level."
        )
    values, fill = x.values, as_fill(padding_value, x.values.dtype)
    for offsets, length in zip(levels[::-1], lengths[::-1], strict=True):
        length = validation.whole_number("max_length", length, 0)
        values = pad(values, faults.void(offsets, fault), length, fill, implementation)
    return values


def dense_to_jagged(
    dense: Any,
    offsets: Any,
    capacity: Capacity = None,
    *,
    outer_offsets: Sequence[Any] = (),
    truncate: bool = False,
    implementation: str | None = None,
) -> Jagged:
    """Takes the start of each row of a padded array.

    Args:
      dense: `[rows, width, ...]`, with an axis more for each of `outer_offsets`.
      offsets: of the result.
      capacity: of the result. Required when `offsets` is traced; `offsets[-1] > capacity` then reports an
        overflow.
      outer_offsets: as in `jagged_to_padded_dense`.
      truncate: allows rows that are longer than the array is wide, which then end in zeros.
      implementation: "xla" or "triton"; None picks the fastest that can run.

    >>> dense_to_jagged([[1, 2], [3, 4]], [0, 1, 3]).to_lists()
    [[1], [3, 4]]
    """
    offsets, fault = checks.as_offsets("offsets", offsets)
    traced = validation.is_traced(offsets)
    size = layout.required(capacity) if traced else packing.choose_capacity(int(offsets[-1]), capacity)
    (levels, fault), dense = _levels(outer_offsets, offsets, fault), checks.as_dense("dense", dense)
    fault |= _check_padded("offsets", dense, levels, dense.shape[len(levels) + 1 :], truncate)
    lost = fault | faults.in_result(offsets, size, dense.dtype)
    values = _unpad_levels(dense, [faults.void(x, lost) for x in levels], size, implementation)
    return layout.packed(values, offsets, fault)


def jagged_dense_elementwise_add(
    x: Jagged,
    dense: Any,
    *,
    outer_offsets: Sequence[Any] = (),
    truncate: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """Adds each row of `x` to the start of a row of `dense`, `[rows, width, ...]`. The result is dense.

    `truncate` allows rows that are longer than `width`, and cuts them.

    >>> jagged_dense_elementwise_add(Jagged.from_lists([[1], [2, 3]]), [[10, 20], [30, 40]]).tolist()
    [[11, 20], [32, 43]]
    """
    (dense,), levels, fault = _paired(x, [dense], outer_offsets, truncate)

    def add(values: jax.Array, dense: jax.Array) -> jax.Array:
        for offsets, length in zip(levels[::-1], dense.shape[len(levels) : 0 : -1], strict=True):
            values = pad(values, offsets, length, np.zeros((), values.dtype), implementation or _FUSED)
        return operator.add(*dtypes.promoted(dense, values))

    return faults.through(fault, add, x.values, dense)


def jagged_dense_elementwise_add_jagged_output(
    x: Jagged,
    *dense: Any,
    outer_offsets: Sequence[Any] = (),
    truncate: bool = False,
    implementation: str | None = None,
) -> Jagged:
    """Adds one or more `[rows, width, ...]` arrays to `x`.

    `truncate` allows rows that are longer than `width`, past which an array counts as zero.

    >>> x = Jagged.from_lists([[1], [2, 3, 4]])
    >>> jagged_dense_elementwise_add_jagged_output(x, [[10, 20], [30, 40]], truncate=True).to_lists()
    [[11], [32, 43, 4]]
    """
    if not dense:
        raise TypeError("`dense` is missing; pass one or more [rows, width, ...] arrays after `x`.")
    return _combine(operator.add, x, dense, outer_offsets, truncate, implementation)


def jagged_dense_elementwise_mul(
    x: Jagged,
    dense: Any,
    *,
    outer_offsets: Sequence[Any] = (),
    truncate: bool = False,
    implementation: str | None = None,
) -> Jagged:
    """Multiplies `x` by `dense`, `[rows, width, ...]`.

    `truncate` allows rows that are longer than `width`, past which `dense` counts as zero.

    >>> jagged_dense_elementwise_mul(Jagged.from_lists([[1], [2, 3]]), [[10, 20], [30, 40]]).to_lists()
    [[10], [60, 120]]
    """
    return _combine(operator.mul, x, [dense], outer_offsets, truncate, implementation)


def _combine(
    operation: Any,
    x: Jagged,
    dense: Sequence[Any],
    outer_offsets: Any,
    truncate: bool,
    implementation: str | None,
) -> Jagged:
    arrays, levels, fault = _paired(x, dense, outer_offsets, truncate)

    def combine(values: jax.Array, *arrays: jax.Array) -> jax.Array:
        terms = (_unpad_levels(array, levels, x.capacity, implementation or _FUSED) for array in arrays)
        first = layout.without_padding(layout.packed(values, x.offsets))
        return functools.reduce(lambda a, b: operation(*dtypes.promoted(a, b)), terms, first)

    return layout.packed(faults.through(fault, combine, x.values, *arrays), x.offsets, fault)


def as_fill(padding_value: Any, dtype: Any) -> Any:
    """Converts `padding_value` to a scalar of `dtype`, which is a NumPy scalar unless it is traced."""
    value = packing.as_array("padding_value", padding_value)
    if value.ndim:
        raise ValueError(f"`padding_value` has shape {value.shape}; pass one number.")
    if validation.is_traced(value):
        fill = value.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            return fill
        changed = (fill.astype(value.dtype) != value) | (_is_negative(fill) != _is_negative(value))
        return faults.spoil(fill, faults.found(changed, f"`padding_value` does not fit in {dtype}."))
    with np.errstate(all="ignore"):
        fill = np.asarray(value).astype(dtype)
    if not (
        np.isfinite(fill) == np.isfinite(value)
        if jnp.issubdtype(dtype, jnp.inexact)
        else fill == np.asarray(value)
    ):
        raise ValueError(
            f"`padding_value` is {padding_value!r}, which {dtype} cannot hold; "
            "choose another, or cast the values."
        )
    return fill


def _is_negative(x: jax.Array) -> jax.Array:
    return x < np.zeros((), x.dtype)


def _levels(outer_offsets: Sequence[Any], offsets: Any, fault: Fault) -> tuple[list[Any], Fault]:
    """Returns the offsets of every level, outermost first, and `fault` extended by their checks."""
    if not isinstance(outer_offsets, list | tuple) or not all(map(_is_vector, outer_offsets)):
        raise TypeError(
            f"`outer_offsets` must be a list of arrays, but got {outer_offsets!r:.80}; write [offsets]."
        )
    levels = [checks.as_offsets(f"outer_offsets[{at}]", x)[0] for at, x in enumerate(outer_offsets)] + [
        offsets
    ]
    for at, outer in enumerate(levels[:-1]):
        fault |= faults.in_offsets(f"outer_offsets[{at}]", outer, len(levels[at + 1]) - 1)
        if not validation.is_traced(outer) and outer[-1] >= len(levels[at + 1]):
            raise ValueError(
                f"`outer_offsets[{at}]` ends at {outer[-1]}, but the next level has "
                f"{len(levels[at + 1]) - 1} rows. Each level counts the rows of the next; list them "
                "outermost first."
            )
    return levels, fault


def _is_vector(x: Any) -> bool:
    return isinstance(x, list | tuple) or np.ndim(x) > 0


def check_width(name: str, offsets: Any, dense_name: str, width: int, truncate: bool) -> Fault:
    """Checks that a padded array has room for every row, unless the caller chose to `truncate` them."""
    if validation.as_flag("truncate", truncate):
        return False
    hint = "Widen it, or pass truncate=True if what lies past the width should count as zero"
    return checks.check_fits(name, offsets, width, f"the width of `{dense_name}`", hint)


def _check_padded(
    name: str, dense: jax.Array, levels: list[Any], trailing: tuple[int, ...], truncate: bool
) -> Fault:
    checks.check_shape("dense", dense, len(levels[0]) - 1, *["width"] * len(levels), *trailing)
    names = [*(f"outer_offsets[{at}]" for at in range(len(levels) - 1)), name]
    fault: Fault = False
    for level, offsets, width in zip(names, levels, dense.shape[1:], strict=False):
        fault |= check_width(level, offsets, "dense", width, truncate)
    return fault


def _paired(
    x: Jagged, dense: Sequence[Any], outer_offsets: Sequence[Any], truncate: bool
) -> tuple[list[jax.Array], list[Any], Fault]:
    fault = checks.check_jagged("x", x)
    arrays = [checks.as_dense("dense", array) for array in dense]
    levels, fault = _levels(outer_offsets, x.offsets, fault)
    for array in arrays:
        fault |= _check_padded("x", array, levels, x.values.shape[1:], truncate)
    return arrays, levels, fault


def _unpad_levels(
    dense: jax.Array, levels: list[Any], capacity: int, implementation: str | None
) -> jax.Array:
    for offsets, size in zip(levels, [*(len(inner) - 1 for inner in levels[1:]), capacity], strict=True):
        dense = unpad(dense, offsets, size, implementation)
    return dense


def pad(values: jax.Array, offsets: Any, length: int, fill: Any, implementation: str | None) -> jax.Array:
    """Pads `[capacity, ...]` values to `[rows, length, ...]`. `fill` must come from `as_fill`."""
    registry.check_name(implementation)
    shape = (len(offsets) - 1, length, *values.shape[1:])
    if layout.is_empty(offsets, values.size, length):
        return faults.spoil(jnp.full(shape, fill), faults.is_void(offsets))
    if values.dtype == bool:
        return pad(values.astype(jnp.uint8), offsets, length, fill.astype(np.uint8), implementation) != 0
    arrays = layout.operands(layout.as_matrix(values), offsets, fill)
    return _pad(length, len(values), implementation, *arrays).reshape(shape)


def unpad(dense: jax.Array, offsets: Any, capacity: int, implementation: str | None) -> jax.Array:
    """Packs a padded `[rows, length, ...]` array into `[capacity, ...]` values."""
    registry.check_name(implementation)
    shape = (capacity, *dense.shape[2:])
    if layout.is_empty(offsets, dense.size, capacity):
        return faults.blank(shape, dense.dtype, offsets)
    if dense.dtype == bool:
        return unpad(dense.astype(jnp.uint8), offsets, capacity, implementation) != 0
    arrays = layout.operands(dense.reshape(*dense.shape[:2], math.prod(shape[1:])), offsets)
    return _unpad(dense.shape[1], capacity, implementation, *arrays).reshape(shape)


@op("jagged.dense")
def to_padded(values: jax.Array, offsets: jax.Array, fill: jax.Array, *, length: int) -> jax.Array:
    start, count = Rows(offsets, len(values), length).bounds(jnp.arange(len(offsets) - 1))
    along = jnp.arange(length, dtype=jnp.int32)[None]
    live, fill = along < count[:, None], faults.spoil(fill, faults.is_void(offsets))
    return layout.where(live, layout.take(values, start[:, None] + along, live), fill)


@op("jagged.dense")
def from_padded(dense: jax.Array, offsets: jax.Array, *, capacity: int) -> jax.Array:
    row, along, inside = layout.locate(offsets, capacity)
    along = jnp.where(inside, along, dense.shape[1])
    values = dense.at[row, along].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return faults.spoil(values, faults.is_void(offsets))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _pad(
    length: int,
    capacity: int,
    implementation: str | None,
    values: jax.Array,
    offsets: jax.Array,
    fill: jax.Array,
) -> jax.Array:
    return to_padded(values, offsets, fill, length=length, implementation=implementation)


def _pad_backward(
    length: int, capacity: int, implementation: str | None, offsets: jax.Array, given: jax.Array
) -> Any:
    count = Rows(offsets, capacity, length).bounds(jnp.arange(len(given)))[1]
    is_fill = jnp.arange(length, dtype=jnp.int32)[None] >= count[:, None]
    for_fill = faults.spoil(layout.where(is_fill, given).sum(), faults.is_void(offsets))
    return _unpad(length, capacity, implementation, given, offsets), None, for_fill


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _unpad(
    length: int, capacity: int, implementation: str | None, dense: jax.Array, offsets: jax.Array
) -> jax.Array:
    return from_padded(dense, offsets, capacity=capacity, implementation=implementation)


def _unpad_backward(
    length: int, capacity: int, implementation: str | None, offsets: jax.Array, given: jax.Array
) -> Any:
    return pad(given, offsets, length, np.zeros((), given.dtype), implementation), None


_pad.defvjp(lambda *arguments: (_pad(*arguments), arguments[-2]), _pad_backward)
_unpad.defvjp(lambda *arguments: (_unpad(*arguments), arguments[-1]), _unpad_backward)
