"""The 64-bit keys of managed tables. JAX has no 64-bit integers by default, so a key is two 32-bit words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data.column import Column
from jaxembed.data.hashing import words_of_items
from jaxembed.data.jagged import Jagged, KeyedJagged, read_column
from jaxembed.data.validation import is_traced

# What a key that is too wide for any plain table is narrowed to. No table has a row with this number.
_TOO_WIDE = 2**31 - 2


def split_keys(keys: Any) -> np.ndarray:
    """Returns raw keys as uint32 `[len(keys), 2]`, low word first: the form in which they enter `jit`.

    A `Packer` does this itself. Use it to build a `Jagged` by hand, or to pass keys to a jitted function.

    Args:
      keys: a vector of int64, uint64, strings or bytes. A null and -1 become padding.

    >>> split_keys([7, 2**32 + 1]).tolist()
    [[7, 0], [1, 1]]
    """
    return to_words(host_keys("keys", keys)).view(np.uint32)


def to_words(keys: np.ndarray) -> np.ndarray:
    """Views int64 keys on the host as int32 `[len(keys), 2]`."""
    return np.ascontiguousarray(keys).view(np.int32).reshape(-1, 2)


def from_words(words: Any) -> np.ndarray:
    """Views pairs of 32-bit words as a vector of int64, on the host."""
    return np.ascontiguousarray(words).view(np.int64)[:, 0]


def host_keys(name: str, data: Any) -> np.ndarray:
    """Returns a vector of keys, or the result of `split_keys`, as int64 with -1 for padding."""
    if is_traced(data):
        raise TypeError(f"`{name}` is traced, but is read on the host; make this call outside jit.")
    if are_split_keys(data):
        return from_words(data)
    column = read_column(name, data)
    if not column.is_scalar and len(column.values):
        raise ValueError(f"`{name}` must be a vector of keys, but holds lists or rows; flatten it.")
    column = key_column(column)
    return np.where(True if column.present is None else column.present, column.values, -1)


def key_column(column: Column) -> Column:
    """Converts a column of raw ids to int64 keys, and marks -1 as missing."""
    column = column.as_integers()
    values, items = column.values, column.dictionary
    if items is None:
        keys = values.view(np.int64) if values.dtype == np.uint64 else values.astype(np.int64, copy=False)
    elif items:
        keys = words_of_items(items).view(np.int64)[values]
    else:
        keys = np.zeros(len(values), np.int64)
    if not (is_padding := keys == -1).any():
        return column.with_values(keys)
    meant = values == -1 if items is None else np.array([x == -1 for x in items])[values]
    if (bad := is_padding & ~meant & (True if column.present is None else column.present)).any():
        raise ValueError(
            f"`{column.name}` has the key 2**64 - 1 in sample {column.sample_of(bad.argmax())}. It has the "
            "bits of -1, which is padding. Write a null if it means no id, and otherwise another key."
        )
    return column.with_values(keys).without(is_padding)


def device_words(name: str, data: Any) -> jax.Array:
    """Returns a vector of keys, which may be traced, as int32 `[len(keys), 2]`."""
    if not is_traced(data):
        return jnp.asarray(to_words(host_keys(name, data)))
    if not are_split_keys(data) and (data.ndim != 1 or data.dtype not in (np.int64, np.uint64)):
        raise TypeError(
            f"`{name}` is a traced {data.dtype}{list(data.shape)}, but must be a vector of 64-bit keys. JAX "
            "cuts int64 to 32 bits as it enters jit, so pass them in as jaxembed.split_keys(keys)."
        )
    return words_of(data, data.ndim == 2)


def holds_words(ids: Any) -> bool:
    """Returns whether the values of a `Jagged` or `KeyedJagged` are keys of two words each."""
    return ids.values.dtype == np.uint32 and ids.values.shape[ids.offsets.ndim :] == (2,)


def ends_in_words(ids: Any) -> bool:
    """Returns whether an array of ids, of any shape, holds keys of two words each."""
    return ids.dtype == np.uint32 and ids.ndim > 1 and ids.shape[-1] == 2


def words_of(values: Any, has_words: bool) -> jax.Array:
    """Returns integers, or keys that are already split, as int32 with a last axis of two words."""
    values = jnp.asarray(values)
    if has_words:
        return lax.bitcast_convert_type(values, jnp.int32)
    high = (values >> 32).astype(jnp.int32) if values.dtype.itemsize == 8 else -(values < 0).astype(jnp.int32)
    return jnp.stack([values.astype(jnp.int32), high], -1)


def narrowed(ids: Any, as_keys: bool = False) -> Any:
    """Returns a batch of split keys with one int32 for each: the key if it is a row or -1, else `_TOO_WIDE`.

    With `as_keys`, a batch of plain integers is treated alike. Anything else is returned as it is.
    """
    if not isinstance(ids, Jagged | KeyedJagged) or not (
        holds_words(ids) or (as_keys and ids.values.dtype.kind in "iu")
    ):
        return ids
    words = words_of(ids.values, holds_words(ids))
    low, high = words[..., 0], words[..., 1]
    fits = jnp.where(high == 0, (low >= 0) & (low < _TOO_WIDE), (high & low) == -1)
    (_, *others), tree = jax.tree.flatten(ids)
    return jax.tree.unflatten(tree, [jnp.where(fits, low, _TOO_WIDE), *others])


def are_split_keys(data: Any) -> bool:
    """Returns whether `data` has the form that `split_keys` gives."""
    return isinstance(data, np.ndarray | jax.Array) and data.dtype == np.uint32 and data.shape[1:] == (2,)
