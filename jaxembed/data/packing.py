"""Turning host data into the fixed-size buffers that a device takes, without losing a value."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.validation import is_symbolic, is_traced, whole_number

type Capacity = int | Literal["bucket"] | None

MAX_VALUES = 2**31 - 2**20  # positions are int32, and kernels count a little past the last one
_SMALLEST_BUCKET = 256


def bucket(needed: int) -> int:
    """Rounds `needed` up to a bucket size. There are four sizes per doubling, which wastes under 25%.

    Id counts tend to cluster around round numbers, such as 8,192 bags of 32 ids on average. So from 4,096 up,
    the sizes are 1/32 above the round numbers, and such batches all get the same size.
    """

    def round_up(count: int) -> int:
        step = 1 << max(count.bit_length() - 3, 0)
        return max(-(-count // step) * step, _SMALLEST_BUCKET)

    if (size := round_up(needed)) < 4096:
        return size
    return max(round_up(-(-needed * 32 // 33)), 4096) * 33 // 32


def choose_capacity(needed: int, capacity: Capacity, *, may_overflow: bool = False) -> int:
    """Returns the buffer size for `needed` values, given a `capacity` argument."""
    if capacity is None or (capacity == "bucket" and is_symbolic(needed)):
        size = needed
    elif isinstance(capacity, str):
        if capacity != "bucket":
            raise ValueError(f'`capacity` must be an int, "bucket" or None, but got {capacity!r}.')
        size = bucket(needed)
    else:
        size = capacity if is_symbolic(capacity) else whole_number("capacity", capacity, 0)
    if is_symbolic(size, needed):
        return size
    if size < needed and not may_overflow:
        raise ValueError(
            f"`capacity` is {size}, but there are {needed} values. "
            f'Pass capacity={needed} or more, or capacity="bucket".'
        )
    if size > MAX_VALUES:
        raise ValueError(f"A capacity of {size:,} is past the limit of {MAX_VALUES:,}; use smaller batches.")
    return size


def as_numbers(name: str, data: Any) -> np.ndarray:
    """Converts `data` to a numeric NumPy array. An empty list becomes int32, the dtype of ids."""
    nulls = getattr(data, "null_count", 0)  # a number in Arrow, and a method in Polars
    if (isinstance(data, np.ndarray) and np.ma.is_masked(data)) or np.any(
        nulls() if callable(nulls) else nulls
    ):
        raise ValueError(
            f"`{name}` has null or masked entries, which it cannot leave out. Fill them, or for ids, pack "
            "the column with a Packer or with KeyedJagged.from_dict."
        )
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"`{name}` has rows of different lengths; pack those with Jagged.from_lists."
        ) from error
    if array.dtype == object:  # as in a column taken from a data frame
        array = np.asarray(array.tolist())
    if array.dtype.kind in "OSUTMm":
        refuse_items(name, array)
    return array.astype(np.int32) if array.size == 0 and not hasattr(data, "dtype") else array


def refuse_items(name: str, array: np.ndarray) -> NoReturn:
    items = array.ravel().tolist()
    odd = next((x for x in items if not isinstance(x, int | float) or abs(x) >= 2**63), array.dtype)
    hint = "Pass an array or a list of numbers, with none missing"
    if isinstance(odd, str | bytes | int):
        hint = "Turn strings and very wide ids into rows with jaxembed.hash_ids"
    raise TypeError(f"`{name}` must hold numbers, but got {odd!r:.80} (dtype {array.dtype}). {hint}.")


def as_array(name: str, data: Any) -> Any:
    """Converts `data` to a NumPy array, or to a JAX array if it is one already or is a list of tracers."""
    if isinstance(data, jax.Array):
        return data
    try:
        return as_numbers(name, data)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(data)


def as_indices(name: str, data: Any) -> Any:
    """Converts `data` as `as_array` does, and checks that it is a vector of integers."""
    array = as_array(name, data)
    check_index_vector(name, array)
    return array


def check_index_vector(name: str, array: Any) -> None:
    """Raises unless `array` is a vector of integers. It reads no values, so it works under `jit`."""
    if not np.issubdtype(array.dtype, np.integer):
        raise TypeError(f"`{name}` must be integers, but has dtype {array.dtype}; cast it to int32.")
    if array.ndim != 1:
        raise ValueError(f"`{name}` must be one-dimensional, but has shape {array.shape}; flatten it.")


def checked_batch_sizes(batch_sizes: Any, features: int, bags: int) -> Any:
    """Checks batch sizes and returns them as `[features, ranks]`, in NumPy unless they are traced."""
    traced = is_traced(*jax.tree.leaves(batch_sizes))
    try:
        sizes = jnp.asarray(batch_sizes) if traced else np.asarray(batch_sizes)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`batch_sizes` is {batch_sizes!r:.80}; give each feature a size for every rank, even if 0."
        ) from error
    if sizes.ndim not in (1, 2) or len(sizes) != features or sizes.size == 0:
        raise ValueError(
            f"`batch_sizes` has shape {sizes.shape}, but there are {features} features. "
            f"Pass [{features}, ranks] sizes, or one size per feature."
        )
    if not np.issubdtype(sizes.dtype, np.integer):
        raise TypeError(f"`batch_sizes` must be integers, but has dtype {sizes.dtype}; cast it to int32.")
    sizes = sizes.reshape(features, -1)
    if not traced and (sizes.min() < 0 or sizes.max() > bags or sizes.sum() > bags):
        raise ValueError(
            f"`batch_sizes` is {sizes.tolist()!r:.120}, but there are {bags} bags. "
            "Sizes must be 0 or more, and add up to the number of bags, or less if the last ones are padding."
        )
    return sizes


def check_lengths(lengths: np.ndarray, longest: int | None = None, name: str = "lengths") -> None:
    """Checks that no length is negative or above `longest`."""
    bad = (lengths < 0) | (lengths > (MAX_VALUES if longest is None else longest))
    if bad.any():
        at = int(bad.argmax())
        bound = (
            "count the values of its row" if longest is None else f"lie between 0 and the width, {longest}"
        )
        raise ValueError(f"`{name}[{at}]` is {lengths[at]}; each length must {bound}.")


def check_offsets(offsets: np.ndarray, capacity: int, name: str = "offsets") -> None:
    """Checks that offsets never decrease and stay inside a buffer of `capacity` values."""
    if offsets[0] < 0:
        raise ValueError(f"`{name}[0]` is {offsets[0]}; offsets are positions in `values`, from 0 up.")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"`{name}` must not decrease, but {name}[{at}] is {offsets[at]} after {offsets[at - 1]}. "
            "If these are lengths, use Jagged.from_lengths."
        )
    if offsets[-1] > capacity:
        raise ValueError(
            f"`{name}[{len(offsets) - 1}]` is {offsets[-1]}, past the end of `values`, which holds "
            f"{capacity}. Pass all the values, or correct the offsets or lengths."
        )


def check_result_offsets(name: str, offsets: np.ndarray, capacity: int) -> None:
    """Raises if the offsets of an existing batch are invalid, as after a fault or an overflow under `jit`."""
    if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"`{name}` has offsets that are negative or decrease, {offsets[:8].tolist()} first. If it was "
            "made under jit, an input was invalid; run that code under jax.disable_jit() to see which."
        )
    if offsets[-1] > capacity:
        raise ValueError(
            f"`{name}` overflowed when it was made: its offsets end at {offsets[-1]}, past its capacity of "
            f"{capacity}. Make it with a larger `capacity`; jax.disable_jit() shows which op needs one."
        )


def check_covered(offsets: np.ndarray, capacity: int) -> None:
    """Raises unless every value is in a row. Offsets in another convention would silently drop values."""
    if offsets[0] != 0 or offsets[-1] != capacity:
        raise ValueError(
            f"`offsets` run from {offsets[0]} to {offsets[-1]}, which leaves some of the {capacity} values "
            f"in no row. Start them with 0 and end them with {capacity}, which torch.nn.EmbeddingBag's "
            "offsets leave out; or if those values are padding, pass padded=True."
        )


def first_lossy_cast(values: np.ndarray, dtype: np.dtype) -> tuple[int, ...] | None:
    """Returns the index of the first value that a cast to `dtype` would corrupt, or None.

    A value is corrupted if it wraps around or becomes infinite. In a cast to a float, it is also corrupted if
    it is in the range of 64-bit ids and timestamps and changes by 1 or more. Rounding a weight such as 0.1 is
    harmless.
    """
    if values.size == 0 or values.dtype.kind not in "iuf" or np.can_cast(values.dtype, dtype):
        return None
    if dtype.kind in "iu":
        least, most = _integer_range(dtype)
        # Ids are seldom negative, so one pass over their unsigned view usually shows that they all fit.
        if values.dtype.isnative and values.view(f"u{values.itemsize}").max() <= most:
            return None
        misfits = (values < least) | (values > most)
    else:
        if max(-float(values.min()), float(values.max())) <= 2**24:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            cast = values.astype(dtype).astype(np.float64)
            moved = (np.abs(cast - values) >= 1) & (np.abs(cast) <= 2.0**64)
        misfits = moved | (np.isinf(cast) & np.isfinite(values))
    return tuple(map(int, np.unravel_index(misfits.argmax(), values.shape))) if misfits.any() else None


@functools.cache
def _integer_range(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def refuse_misfit(subject: str, value: Any, dtype: np.dtype) -> NoReturn:
    if dtype.kind in "iu":
        raise ValueError(
            f"{subject} is {value}, which does not fit in 32 bits. Map wide ids to table rows with "
            "jaxembed.hash_ids, and count times from a recent start. For a managed table, use a Packer or "
            "split_keys."
        )
    raise ValueError(
        f"{subject} is {value}, which {dtype} cannot hold. Pack ids apart from floats, and count times "
        f"from a recent start; or if rounding does no harm, cast the values to {dtype} yourself."
    )


def check_fits(name: str, values: np.ndarray, start: int = 0, stop: int | None = None) -> None:
    """Refuses values in `values[start:stop]` that JAX's silent cast to 32 bits would destroy."""
    dtype, live = jax.dtypes.canonicalize_dtype(values.dtype), np.atleast_1d(values)[start:stop]
    if (at := first_lossy_cast(live, dtype)) is not None:
        refuse_misfit(f"`{name}[{start + at[0]}]`" if values.ndim else f"`{name}`", live[at], dtype)


def narrow_ids(ids: Any) -> jax.Array:
    """Casts integers to int32. One that does not fit becomes -2**31, which is invalid as an id or offset."""
    ids = jnp.asarray(ids)
    narrow = ids.astype(jnp.int32)
    if np.can_cast(ids.dtype, np.int32):
        return narrow
    fits = (narrow.astype(ids.dtype) == ids) & ((narrow >= 0) | (ids.dtype.kind == "i"))
    return jnp.where(fits, narrow, -(2**31))


def offsets_of(lengths: Any) -> np.ndarray:
    """Turns lengths `[B]` into offsets `[B + 1]`."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def join(pieces: Sequence[np.ndarray], size: int, dtype: Any) -> np.ndarray:
    """Concatenates arrays, casting them unchecked, and pads them with zeros up to `size`."""
    joined, count = np.empty((size, *pieces[0].shape[1:]), dtype), sum(map(len, pieces))
    np.concatenate(pieces, out=joined[:count], casting="unsafe")
    joined[count:] = 0
    return joined


def kept(padded: Any, lengths: Any, padding_value: Any, xp: Any) -> Any:
    """Returns the `[rows, width]` mask of values that `Jagged.from_padded` keeps. `xp` is `np` or `jnp`."""
    rows, width = padded.shape[:2]
    if lengths is not None and padding_value is not None:
        raise ValueError("Both `lengths` and `padding_value` were given; pass one of them.")
    if lengths is not None:
        if lengths.ndim != 1:
            raise ValueError(
                f"`lengths` must have one number per row, but has shape {lengths.shape}. Pass a padding id "
                "as `padding_value=`, and the mask of rows that are padded at the end as mask.sum(1)."
            )
        check_index_vector("lengths", lengths)
        if lengths.shape[0] != rows:
            raise ValueError(f"`lengths` has {len(lengths)} entries for {rows} rows; pass one per row.")
        if not is_traced(lengths):
            check_lengths(np.asarray(lengths), width)
        lengths = narrow_ids(lengths) if xp is jnp else np.asarray(lengths)
        return xp.arange(width, dtype=np.int32)[None] < lengths[:, None]
    if padding_value is None:
        return xp.ones((rows, width), bool)
    padded = xp.asarray(padded)
    is_padding = (padded == padding_value) | (xp.isnan(padded) & xp.isnan(padding_value))
    return ~is_padding.all(tuple(range(2, padded.ndim)))
