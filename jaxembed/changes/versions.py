"""Names a state of a set of tables by its step and its contents, and checks that changes fit it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxembed.data.specs import TableSpec

DIGEST_BYTES = 16


class Version(NamedTuple):
    """A state of a set of tables. It does not depend on their order, their sharding or the served format."""

    step: int
    digest: str  # of every row's fingerprint and key, in hexadecimal

    @classmethod
    def from_leaves(cls, step: Any, digest: Any) -> Self:
        return cls(int(step), np.asarray(digest).tobytes().hex())

    def __str__(self) -> str:
        return f"step {self.step} ({self.digest[:8]})"


def digest_of(
    specs: Sequence[TableSpec], fingerprints: Mapping[str, np.ndarray], keys: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Returns the digest of a set of tables, as uint8, which a checkpoint can hold."""
    hasher = hashlib.sha256()
    for table in sorted(specs, key=lambda x: x.name):
        hasher.update(json.dumps([table.name, table.rows, table.dim, table.name in keys]).encode())
        hasher.update(fingerprints[table.name].data)
        if table.name in keys:
            hasher.update(keys[table.name].data)
    return np.frombuffer(hasher.digest()[:DIGEST_BYTES], np.uint8)


def check_follows(current: Version, since: Version, until: Version) -> None:
    """Raises unless the changes from `since` to `until` are the next for a replica at `current`."""
    if current == since:
        return
    anew = "replace the replica with a new one from Replica.of"
    if current == until:
        reason = "They have already been applied; go on with the next."
    elif current.step in (since.step, until.step):
        reason = (
            "The contents differ at that step, so they come from another training run, or from one that was "
            f"resumed from an older checkpoint. Export from the mark that the replica is at, or {anew}."
        )
    elif current.step < since.step:
        reason = f"The changes since step {current.step} are missing. Apply those first, or {anew}."
    else:
        reason = f"They start before the replica's step. Apply the changes since step {current.step} instead."
    raise ValueError(f"`changes` lead from {since} to {until}, but the replica is at {current}. {reason}")
