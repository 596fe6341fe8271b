"""A stable hash from raw ids to table rows."""

import hashlib
from typing import Any

import numpy as np

from jaxembed.packing import is_traced, whole_number


def hash_ids(ids: Any, rows: int) -> Any:
    """Maps integers of any width, strings or bytes to rows in `[0, rows)`, on the host.

    The mapping is the same in every process and every release, so trained tables stay valid.
    Integers that fit in 64 bits go through SplitMix64; text (as UTF-8), bytes and the decimal
    digits of wider integers go through BLAKE2b first. The number 7 and the string "7" differ.

    Args:
      ids: one id, an array of ids, or a list of ids or of lists of ids.
      rows: the height of the table.

    Returns:
      An int32 NumPy array shaped like `ids`; for a list of lists, a list of such arrays.

    >>> hash_ids(["tea", "coffee", 2**40], rows=1000)
    array([732, 203, 641], dtype=int32)
    """
    rows = whole_number("rows", rows, 1)
    if rows >= 2**31:
        raise ValueError(f"`rows` must be below 2**31, as every table's height is, but got {rows}.")
    if is_traced(ids):
        raise TypeError("`ids` is a traced array, but hash_ids runs on the host; call it before `jit`.")
    array = np.asarray(ids) if hasattr(ids, "dtype") else None
    if array is not None and array.dtype.kind in "iu":
        words = array.astype(np.uint64)
    elif (array is None or array.ndim == 1) and _is_row(ids) and any(map(_is_row, ids)):
        return [hash_ids(row, rows) for row in ids]
    else:
        items = np.asarray(ids, dtype=object)
        words = np.fromiter(map(_word, items.flat), np.uint64, items.size).reshape(items.shape)
    return (_split_mix(words.ravel()) % np.uint64(rows)).astype(np.int32).reshape(words.shape)


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _word(item: Any) -> int:
    if isinstance(item, int | np.integer):
        if -(2**63) <= int(item) < 2**64:
            return int(item) % 2**64
        item = str(item)
    if isinstance(item, str):
        item = item.encode("utf-8", "surrogatepass")
    if not isinstance(item, bytes):
        raise TypeError(
            f"`ids` must hold integers, strings or bytes, but got {item!r}. "
            "Drop missing values, and read id columns as integers or text, since floats lose digits."
        )
    return int.from_bytes(hashlib.blake2b(item, digest_size=8).digest(), "little")


def _split_mix(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
