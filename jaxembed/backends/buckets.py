"""The hash table that maps the keys of managed tables to rows. Its hash is part of the stored formats.

A table's rows form buckets of `BUCKET`, and a key's hash chooses its *home* bucket. Each row has an *entry*,
which holds its key and scores, and a *digest*, which is one byte of the key's hash. A search reads a bucket's
digests, and then only the entries whose digest matches. An empty row has the key -1, and if it has never been
used, the digest 0.
"""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.backends.arithmetic.rounding import scramble

BUCKET = 128
SALT = 0x9E3779B9
MOST_USES = 2**30  # where an entry's count of uses stops

# The columns of an entry: the key's two words, the last step that trained it, and for LFU, its uses.
# Quantized tables keep only the key.
LOW, HIGH, SEEN, USES = range(4)


class Eviction(enum.IntEnum):
    NONE = 0
    LRU = 1
    LFU = 2


class Facts(NamedTuple):
    """What the ops need to know of a managed table on one device.

    They take it as an int32 matrix, `facts`, with a row for each table and a column for each field.
    """

    rows: jax.Array
    # The device has the entries of `held` rows from row `first` on, at position `start` of its arrays.
    first: jax.Array
    held: jax.Array
    start: jax.Array
    reach: jax.Array  # how many buckets after its home a key may lie; only the host puts a key there
    oldest: jax.Array  # a key that was last trained before this step has expired
    step: jax.Array  # the step that an update stamps on its keys, or 0 if it does not train the table
    eviction: jax.Array


class Keys(NamedTuple):
    """The keys at the positions of an id buffer."""

    words: jax.Array  # int32 `[2 * positions]`: the low and the high word of each
    tables: jax.Array  # int16 `[positions]`: the managed table that each is for, from 1; or 0 for none


def key_hash(low: Any, high: Any) -> Any:
    """Returns a uint32 hash of keys, given their words as NumPy or JAX arrays."""
    return scramble(low.astype(np.uint32) ^ scramble(high.astype(np.uint32) + np.uint32(SALT)))


def digest_of(hashes: Any) -> Any:
    byte = hashes & 255
    return (byte + (byte == 0).astype(byte.dtype)).astype(np.uint8)


def home_of(hashes: Any, rows: Any) -> Any:
    """Returns the first row of each hash's home bucket, which holds row `hash * rows // 2**32`."""
    rows = rows.astype(np.uint32)
    a, b, c, d = hashes >> 16, hashes & 0xFFFF, rows >> 16, rows & 0xFFFF
    middle = a * d + (b * d >> 16)
    row = a * c + (middle >> 16) + (((middle & 0xFFFF) + b * c) >> 16)
    return (row // BUCKET * BUCKET).astype(np.int32)
