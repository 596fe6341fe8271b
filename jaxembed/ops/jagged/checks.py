"""Argument checks that the jagged ops share. A check of traced values cannot raise, so it returns a fault."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import dtypes
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.ops.varying import check_not_split


def check_jagged(name: str, x: Any, *layouts: str) -> Fault:
    """Checks that `x` is a `Jagged`, with as many axes as one of `layouts`, such as "[capacity, dim]"."""
    if isinstance(x, KeyedJagged):
        raise TypeError(
            f"`{name}` must be a Jagged, but got a KeyedJagged. Pass one key's rows as {name}[key], "
            f"or all of them as Jagged({name}.values, {name}.offsets)."
        )
    if not isinstance(x, Jagged):
        raise TypeError(
            f"`{name}` must be a Jagged, but got {type(x).__name__}; pass Jagged(values, offsets)."
        )
    validation.check_one_batch(name, x)
    check_not_split(f"{name}.values", x.values)
    if not validation.is_traced(x.offsets):
        packing.check_result_offsets(name, np.asarray(x.offsets), x.capacity)
    if layouts and x.values.ndim not in [each.count(",") + 1 for each in layouts]:
        raise ValueError(f"`{name}.values` has shape {x.values.shape}; reshape it to {' or '.join(layouts)}.")
    return faults.in_offsets(name, x.offsets, x.capacity)


def check_fits(name: str, offsets: Any, most: int, bound: str, hint: str) -> Fault:
    """Checks that no row is longer than `most`. In the error message, `bound` says what `most` is."""
    if validation.is_traced(offsets):
        longer = jnp.diff(offsets, prepend=offsets[:1]) > min(most, packing.MAX_VALUES)
        return faults.found(longer, f"A row of `{name}` is longer than {bound}, which is {most}. {hint}.")
    lengths = np.diff(np.asarray(offsets, np.int64))
    if lengths.max(initial=0) > most:
        raise ValueError(
            f"Row {lengths.argmax()} of `{name}` has a length of {lengths.max()}, but {bound} is {most}. "
            f"{hint}."
        )
    return False


def check_list(name: str, items: Any, of: str) -> None:
    if not isinstance(items, list | tuple) or not items:
        raise TypeError(f"`{name}` must be a list of one or more {of}, but got {items!r:.80}.")


def check_entry_counts(**counts: int) -> None:
    """Checks that the named lists are equally long."""
    _check_counts("entries", counts)


def check_row_counts(**counts: int) -> None:
    _check_counts("rows", counts)


def _check_counts(what: str, counts: dict[str, int]) -> None:
    (first, expected), *others = counts.items()
    for name, count in others:
        if count != expected:
            raise ValueError(f"`{name}` has {count} {what}, but `{first}` has {expected}; pass equally many.")


def check_packed_alike(name: str, x: Jagged, other_name: str, other: Jagged) -> Fault:
    check_row_counts(**{name: row_count(x), other_name: row_count(other)})
    hint = f"pack both alike, as in Jagged({other_name}_values, {name}.offsets)"
    if x.capacity != other.capacity:
        raise ValueError(
            f"`{other_name}` has capacity {other.capacity}, but `{name}` has {x.capacity}; {hint}."
        )
    if x.offsets is other.offsets:
        return False
    if validation.is_traced(x.offsets, other.offsets):
        return faults.found(
            x.offsets != other.offsets, f"`{other_name}` has other offsets than `{name}`; {hint}."
        )
    ours, theirs = np.asarray(x.offsets), np.asarray(other.offsets)
    if (ours != theirs).any():
        at = (ours != theirs).argmax()
        raise ValueError(
            f"`{other_name}.offsets[{at}]` is {theirs[at]}, but that of `{name}` is {ours[at]}; {hint}."
        )
    return False


def check_shape(name: str, array: Any, *expected: int | str) -> None:
    """Checks the shape of `array`. An axis that is given as a string may have any size."""
    if array.ndim != len(expected) or any(
        not isinstance(want, str) and size != want for size, want in zip(array.shape, expected, strict=True)
    ):
        raise ValueError(
            f"`{name}` has shape {array.shape}, which does not match the other arguments; "
            f"make it [{', '.join(map(str, expected))}]."
        )


def row_count(x: Jagged) -> int:
    return x.offsets.shape[0] - 1


def as_dense(name: str, data: Any) -> jax.Array:
    if isinstance(data, Jagged | KeyedJagged):
        raise TypeError(
            f"`{name}` must be an array, but got a {type(data).__name__}; see jagged_to_padded_dense."
        )
    array = packing.as_array(name, data)
    if isinstance(array, np.ndarray):
        packing.check_fits(name, array)
    check_not_split(name, array)
    return jnp.asarray(array)


def as_values(name: str, data: Any) -> jax.Array:
    """Converts `data` to a buffer of values: an array with at least one axis, which int32 can index."""
    if isinstance(data, Jagged | KeyedJagged):
        raise TypeError(f"`{name}` must be an array, but got a {type(data).__name__}; pass its .values.")
    values = as_dense(name, data)
    if values.ndim == 0:
        raise ValueError(f"`{name}` is a scalar; pass an array with at least one axis.")
    packing.choose_capacity(len(values), None)
    return values


def as_weights(data: Any, capacity: int) -> jax.Array:
    """Converts `data` to an array with one weight, of any shape, for each of `capacity` values."""
    weights = as_values("weights", data)
    check_shape("weights", weights, capacity, *weights.shape[1:])
    return weights


def check_joinable(values: Sequence[jax.Array]) -> None:
    """Checks the values of the `parts` of a concatenation."""
    for at, part in enumerate(values):
        check_shape(f"parts[{at}].values", part, "capacity", *values[0].shape[1:])
    given = [part.dtype for part in values]
    joint = dtypes.joint_dtype(*given)
    if joint.kind in "iu" and not all(np.can_cast(dtype, joint) for dtype in given):
        raise TypeError(
            f"Joining {' with '.join(map(str, given))} would wrap some values; cast the parts to one dtype."
        )


def as_floats(**arrays: Any) -> list[jax.Array]:
    """Checks that the arrays hold floats, and promotes them to one dtype."""
    for name, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(
                f"`{name}` must hold floats, but has dtype {array.dtype}; cast it to float32 or bfloat16."
            )
    return dtypes.promoted(*arrays.values())


def as_limit(max_length: int | None, name: str = "max_length") -> int:
    """Converts `max_length` to the number of values to use from each row. None means all of them."""
    if max_length is None:
        return packing.MAX_VALUES
    return min(validation.whole_number(name, max_length, 0), packing.MAX_VALUES)


def as_lengths(name: str, data: Any) -> tuple[Any, Fault]:
    """Checks lengths, and returns them in NumPy if they are concrete. A traced negative length becomes 0."""
    lengths = packing.as_indices(name, data)
    if validation.is_traced(lengths):
        lengths = packing.narrow_ids(lengths)
        problem = f"`{name}` has a negative entry; each length must count the values of its row."
        return jnp.maximum(lengths, 0), faults.found(lengths < 0, problem)
    packing.check_lengths(np.asarray(lengths), name=name)
    return np.asarray(lengths, np.int64), False


def as_rows(name: str, data: Any, count: int, what: str = "rows") -> tuple[Any, Fault]:
    """Checks indices below `count`, and returns them in NumPy if concrete. A traced bad index becomes -1."""
    indices = packing.as_indices(name, data)
    if validation.is_traced(indices):
        indices = packing.narrow_ids(indices)
        wrong = (indices < 0) | (indices >= count)
        problem = f"`{name}` has an entry outside the {count} {what}; pass numbers from 0 up, below that."
        return jnp.where(wrong, -1, indices), faults.found(wrong, problem)
    indices = np.asarray(indices)
    if (outside := (indices < 0) | (indices >= count)).any():
        at = outside.argmax()
        raise ValueError(
            f"`{name}[{at}]` is {indices[at]}, but there are {count} {what}; "
            "pass numbers from 0 up, below that."
        )
    return indices.astype(np.int32), False


def as_offsets(name: str, data: Any) -> tuple[Any, Fault]:
    """Checks offsets, and returns them in NumPy if they are concrete."""
    if isinstance(data, Jagged | KeyedJagged):
        raise TypeError(f"`{name}` must be an array, but got a {type(data).__name__}; pass its .offsets.")
    if isinstance(data, list | tuple) and any(map(np.ndim, data[:1])):
        raise ValueError(
            f"`{name}` must be one array, but got several; pass the outer levels as `outer_offsets`."
        )
    offsets = packing.as_indices(name, data)
    if len(offsets) == 0:
        raise ValueError(f"`{name}` is empty, but has one entry more than there are rows; pass [0].")
    if validation.is_traced(offsets):
        offsets = packing.narrow_ids(offsets)
        return offsets, faults.in_offsets(name, offsets)
    packing.check_offsets(np.asarray(offsets), packing.MAX_VALUES, name)
    return np.asarray(offsets, np.int32), False


def as_precision(precision: Any) -> Any:
    """Returns one `Precision` or algorithm. JAX's default is read now, as it may change before lowering."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[precision]
    try:
        each = precision if isinstance(precision, tuple | list) else [precision]
        return max(map(lax.Precision, each), key=lambda x: x.value)
    except (TypeError, ValueError):
        raise ValueError(
            f'`precision` must be as for jax.numpy.dot, such as None or "highest", but got {precision!r}.'
        ) from None
