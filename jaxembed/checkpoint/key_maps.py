"""What the stored forms of a managed table's key map share. The names here are part of those formats.

No checkpoint or safetensors file holds digests or the entries past a table's last row. They are made on
loading, so they cannot be wrong.
"""

from typing import Any

import numpy as np

from jaxembed.backends.buckets import BUCKET, SEEN
from jaxembed.data.keys import from_words
from jaxembed.data.specs import Managed
from jaxembed.tables.managed import on_host
from jaxembed.tables.managed.key_map import EMPTY_ENTRY, Header, KeyMap

FIELDS = KeyMap("keys", "digests", "candidates", "header")

# A row that has no key but may hold some key's optimizer state. Training gives it out like an empty row,
# and resets the state. Its digest is not 0, so `on_host.insert`, which resets nothing, passes it over.
VACATED_ENTRY = np.array([-1, -1, 1, 0], np.int32)


def keys_in(entries: np.ndarray) -> np.ndarray:
    """Returns the int64 key of each entry, or -1."""
    return from_words(entries[:, :SEEN])


def digests_in(entries: np.ndarray) -> np.ndarray:
    return np.maximum(on_host.digests_of(keys_in(entries)), entries[:, SEEN:].any(1))


def expired(entries: np.ndarray, step: int, policy: Managed) -> np.ndarray:
    """Returns which entries hold a key that has expired, in a table that has had `step` updates."""
    if policy.ttl is None or entries.shape[1] == SEEN:
        return np.zeros(len(entries), bool)
    return (keys_in(entries) != -1) & (entries[:, SEEN] <= step - policy.ttl)


def without_expired(entries: np.ndarray, step: int, policy: Managed) -> np.ndarray:
    return np.where(expired(entries, step, policy)[:, None], EMPTY_ENTRY[: entries.shape[1]], entries)


def buckets_in(rows: int) -> int:
    return -(-rows // BUCKET)


def check_header(table: str, rows: int, line: Any) -> None:
    """Raises if a table's line of the header is impossible. The reach bounds a loop in every search."""
    step, reach = int(line[Header.STEP]), int(line[Header.REACH])
    if step < 0 or not 0 <= reach < buckets_in(rows):
        raise ValueError(f"table {table!r} of {rows} rows has the step {step} and the reach {reach}")
