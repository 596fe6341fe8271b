"""Reads a column from a NumPy array, a Python list, or a pandas, Polars or Arrow column."""

import collections
import contextlib
import functools
import importlib.util
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import packing, validation
from jaxembed.data.column import Column

_NULLS = {"NoneType", "NAType", "MaskedConstant"}  # by name, so that pandas need not be imported
_INTEGERS, _FLOATS, _TEXT = (int, np.integer, np.bool_), (float, np.floating), (str, bytes)


def column_names(argument: str, frame: Any) -> dict[str, int]:
    """Counts the columns with each name, in a dict, an Arrow table or record batch, or a data frame."""
    if isinstance(frame, Mapping):
        return dict.fromkeys(frame, 1)
    for attribute in ("column_names", "columns"):
        if (names := getattr(frame, attribute, None)) is not None:
            return collections.Counter(names)
    raise TypeError(
        f"`{argument}` must be a dict of columns, an Arrow table or record batch, or a pandas or Polars "
        f"frame, but got {frame!r:.80}."
    )


def read(name: str, data: Any) -> Column:
    """Reads a column that has a value, a list of values or a null for each sample."""
    if type(data) is np.ndarray:
        return _from_array(name, data)
    if _is_columnar(data):
        if _suits_arrow(data) and (read_with_arrow := _arrow_reader()):
            return read_with_arrow(name, data)
        data = data.to_list()
    if hasattr(data, "__array__"):
        return _from_array(name, on_host(name, data))
    if not isinstance(data, Iterable) or isinstance(data, (*_TEXT, Set)) or hasattr(data, "keys"):
        hint = '; from pandas, pass the frame itself or its to_dict("list")' * isinstance(data, Mapping)
        raise TypeError(
            f"`{name}` must be a list or an array with one row per sample, but got the {type(data).__name__} "
            f"{data!r:.80}{hint}."
        )
    return _from_samples(name, list(data))


def on_host(name: str, array: Any) -> np.ndarray:
    if validation.is_traced(array):
        _refuse_traced(name)
    return array if isinstance(array, np.ma.MaskedArray) else np.asarray(array)


def _refuse_traced(name: str) -> NoReturn:
    raise TypeError(
        f"`{name}` holds traced values, but is packed on the host. Pack the batch before jit and pass that "
        "in, or pass a padded array and use Jagged.from_padded."
    ) from None


def read_padded(padded: Any) -> tuple[Any, Any]:
    """Returns the argument of `Jagged.from_padded` as an array, and a mask of its non-null values or True."""
    is_nested = isinstance(padded, list | tuple) and validation.is_traced(*jax.tree.leaves(padded))
    if is_nested or isinstance(padded, jax.Array):
        return jnp.asarray(padded), True
    column = read("padded", padded)
    if column.dictionary is not None:
        column.as_numbers()  # called only to raise an error for strings
    if column.is_scalar:
        return column.values, True
    widths = np.diff(column.edges())
    if (widths != widths[:1]).any():
        raise ValueError("`padded` has rows of different lengths; pack those with Jagged.from_lists.")
    shape = column.samples, int(widths.max(initial=0))
    present = True if column.present is None else column.present.reshape(shape)
    return column.values.reshape(*shape, *column.values.shape[1:]), present


def _is_columnar(data: Any) -> bool:
    """Returns whether `data` is an Arrow array, or a pandas or Polars column without a plain NumPy dtype."""
    if hasattr(data, "dtype"):
        return hasattr(data, "to_list") and not isinstance(data.dtype, np.dtype)
    return hasattr(data, "null_count") and hasattr(data, "type")


def _suits_arrow(column: Any) -> bool:
    """Returns False for pandas and Polars dtypes that Arrow lacks, such as objects and 128-bit integers."""
    if not hasattr(column, "dtype"):
        return True
    if hasattr(column, "to_arrow"):
        return not re.search("Object|Int128", str(column.dtype))
    if (categories := getattr(column.dtype, "categories", None)) is not None:
        return bool(categories.dtype != object)
    return hasattr(column.array, "__arrow_array__")


@functools.cache
def _arrow_reader() -> Callable[[str, Any], Column] | None:
    """Returns `arrow.read`, or None without pyarrow. Reading columns as lists then gives equal results."""
    if importlib.util.find_spec("pyarrow") is None:
        return None
    from jaxembed.data import arrow

    return arrow.read


def _from_array(name: str, array: np.ndarray) -> Column:
    if array.ndim == 0:
        raise ValueError(f"`{name}` is a scalar; give it one row per sample.")
    samples = len(array)
    entries = array.reshape(samples * array.shape[1], *array.shape[2:]) if array.ndim > 1 else array
    if type(array) is np.ndarray and array.dtype.kind in "iu" and array.dtype.isnative:  # the usual case
        return Column(name, entries, samples, is_scalar=array.ndim == 1)
    if array.dtype.kind in "OSUT":
        items = entries.tolist()
        # Otherwise a column of only NaN would be read as floats rather than nulls.
        items = [None] * len(items) if all(map(_is_null, items)) else items
        column = _from_samples(name, items) if array.ndim == 1 else _from_entries(name, items)
    else:
        column = _from_numbers(name, entries)
    return column.in_rows(samples) if array.ndim > 1 else column


def _from_numbers(name: str, array: np.ndarray) -> Column:
    present = None
    if isinstance(array, np.ma.MaskedArray):
        if np.ma.is_masked(array):
            mask = np.ma.getmaskarray(array).reshape(len(array), -1)
            present = ~mask.any(1)
            if not mask[~present].all():
                raise ValueError(f"`{name}` has a vector that is partly masked; mask all of it, or fill it.")
        array = array.filled(0)
    if array.dtype.kind in "Mm" or array.dtype.names:
        raise TypeError(f"`{name}` must hold numbers, but has dtype {array.dtype}; convert it first.")
    # `np.array([])` is float64 only because it has no values.
    if array.shape == (0,) and array.dtype == np.float64:
        array = array.astype(np.int32)
    array = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
    return Column(name, array, len(array), present=present, is_scalar=True)


def _is_row(kind: type) -> bool:
    if issubclass(kind, (*_TEXT, np.generic)) or kind.__name__ in _NULLS:
        return False
    return issubclass(kind, list | tuple | range) or (hasattr(kind, "__array__") and hasattr(kind, "__len__"))


def _kinds(name: str, items: list[Any]) -> set[type]:
    kinds = set(map(type, items))
    if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
        _refuse_traced(name)
    return kinds


def _is_null(item: Any) -> bool:
    """Returns whether `item` is a null or NaN, which pandas uses for an empty cell among strings or lists."""
    return type(item).__name__ in _NULLS or (isinstance(item, _FLOATS) and item != item)


def _from_samples(name: str, samples: list[Any]) -> Column:
    kinds = _kinds(name, samples)
    if not any(map(_is_row, kinds)):
        return _from_entries(name, samples, kinds)
    rows = samples
    if not kinds <= {list, tuple} and (kinds != {np.ndarray} or not all(map(np.ndarray.ndim.__get__, rows))):
        rows = [_as_row(name, at, sample) for at, sample in enumerate(samples)]
    offsets = packing.offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    packing.choose_capacity(int(offsets[-1]), None)
    filled = list(filter(len, rows)) or rows[:1]
    if set(map(type, filled)) == {np.ndarray} and len({(x.dtype, x.shape[1:]) for x in filled}) == 1:
        values = np.concatenate(filled)
        is_text = values.dtype.kind in "OSUT"
        column = _from_entries(name, values.tolist()) if is_text else _from_numbers(name, values)
    else:
        column = _from_entries(name, list(itertools.chain.from_iterable(filled)))
    return column.in_rows(len(rows), offsets)


def _as_row(name: str, at: int, sample: Any) -> Any:
    if isinstance(sample, list | tuple | range):
        return sample
    if _is_null(sample):
        return ()
    if _is_row(type(sample)) and (row := on_host(name, sample)).ndim:
        return row
    raise TypeError(
        f"`{name}[{at}]` must be a list or an array, but got {sample!r:.80}. Write a single value as [value]."
    )


def _from_entries(name: str, items: list[Any], kinds: set[type] | None = None) -> Column:
    """Converts a list to a `Column` with one sample for each item."""
    kinds = _kinds(name, items) if kinds is None else kinds
    has_text = any(issubclass(kind, _TEXT) for kind in kinds)
    if any(kind.__name__ in _NULLS or (has_text and issubclass(kind, _FLOATS)) for kind in kinds):
        # Among numbers NaN stays, since these may be weights. For ids, `Column.as_integers` drops it.
        is_null = _is_null if has_text else lambda item: type(item).__name__ in _NULLS
        present = ~np.fromiter(map(is_null, items), bool, len(items))
        if not present.all():
            column = _from_entries(name, list(itertools.compress(items, present)))
            values = np.zeros((len(items), *column.values.shape[1:]), column.values.dtype)
            values[present] = column.values
            return column._replace(values=values, samples=len(items), present=present)
    if not has_text:
        if not all(issubclass(kind, _INTEGERS) for kind in kinds):
            try:
                return _from_numbers(name, packing.as_numbers(name, items))
            except jax.errors.TracerArrayConversionError:
                _refuse_traced(name)
        # NumPy gives floats or objects for a mix of signed and unsigned 64-bit integers, or for wider ones.
        if (integers := np.array(items)).dtype.kind in "iub" or not items:
            return _from_numbers(name, integers)
        with contextlib.suppress(OverflowError):
            return _from_numbers(name, np.array(list(map(int, items)), np.int64))
    if odd := [kind for kind in kinds if not issubclass(kind, (*_INTEGERS, *_TEXT))]:
        item = next(x for x in items if type(x) in odd)
        raise TypeError(
            f"`{name}` has {item!r:.80} among strings. Read ids as integers or text; floats lose digits."
        )
    positions = dict(zip(dict.fromkeys(items), itertools.count()))
    values = np.fromiter(map(positions.__getitem__, items), np.int32, len(items))
    return Column(name, values, len(items), dictionary=list(positions), is_scalar=True)
