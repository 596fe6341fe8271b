"""Reads a column through Arrow, without a copy where it can. Needs the `data` extra."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxembed import packing
from jaxembed.data.column import Column

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def read(name: str, data: Any) -> Column:
    """`data` is an Arrow array, which may be chunked, or a pandas or Polars column."""
    array = _one_array(data)
    if not isinstance(array.type, _LISTS):
        return _entries(name, array)
    if array.null_count or not isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        offsets = packing.offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())
    elif isinstance(array, pa.FixedSizeListArray):
        offsets = None
    else:
        offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32)
        offsets = offsets - offsets[0] if offsets[0] else offsets
    return _entries(name, _one_array(array.flatten())).in_rows(len(array), offsets)


def _one_array(data: Any) -> pa.Array:
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        data = data.to_arrow() if hasattr(data, "to_arrow") else pa.array(data)
    if isinstance(data, pa.ChunkedArray):
        data = data.chunk(0) if data.num_chunks == 1 else pa.concat_arrays(_decoded_chunks(data))
    return data.storage if isinstance(data, pa.ExtensionArray) else data


def _decoded_chunks(data: pa.ChunkedArray) -> list[pa.Array]:
    """Each chunk may have its own dictionary, and together those may overflow the type of the indices."""
    kind = data.type
    if isinstance(kind, pa.DictionaryType):
        data = data.cast(kind.value_type)
    elif isinstance(kind, _LISTS) and isinstance(kind.value_type, pa.DictionaryType):
        data = data.cast(pa.large_list(kind.value_type.value_type))
    return data.chunks or [pa.nulls(0, data.type)]


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_fixed_size_binary(kind) or kind in _STRINGS or kind in _BYTES


def _entries(name: str, array: pa.Array) -> Column:
    """A column with a sample for each element."""
    kind, count = array.type, len(array)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        if not array.null_count:
            return Column(name, array.to_numpy(zero_copy_only=False), count, is_scalar=True)
        values = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(zero_copy_only=False)
        present = array.is_valid().to_numpy(zero_copy_only=False)
        return Column(name, values, count, present=present, is_scalar=True)
    if pa.types.is_null(kind):
        return Column(name, np.zeros(count, np.int32), count, present=np.zeros(count, bool), is_scalar=True)
    if _is_text(kind):
        plain = array.cast(pa.large_string() if kind in _STRINGS else pa.large_binary())
        return _entries(name, plain.dictionary_encode())
    if isinstance(kind, pa.DictionaryType):
        words = array.dictionary
        # A batch that was cut from a large file may use a small part of the file's dictionary.
        if not _is_text(words.type) or len(words) > count or words.null_count:
            return _entries(name, array.dictionary_decode())
        dictionary = words.to_numpy(zero_copy_only=False).tolist()
        return dataclasses.replace(_entries(name, array.indices), dictionary=dictionary)
    if isinstance(kind, pa.FixedSizeListType) and not array.null_count:  # rows of vectors
        inner = _entries(name, array.flatten())
        if inner.present is None and inner.dictionary is None:
            values = inner.values.reshape(count, kind.list_size, *inner.values.shape[1:])
            return Column(name, values, count)
    raise TypeError(
        f"`{name}` holds the Arrow type {kind}; cast it to numbers or strings, or to lists of those."
    )
