"""What the training side remembers of its tables between two exports."""

import dataclasses
from typing import Any, Self

import jax

from jaxembed.changes import scanning
from jaxembed.changes.versions import Version, digest_of
from jaxembed.data.validation import whole_number
from jaxembed.tables.base import check_tables
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import COPY_FROM_CACHE, check_not_offloaded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """A record of the tables at one step, from which `export` finds the rows that have changed since.

    Make the first with `of`. It is a pytree of NumPy arrays, which a checkpoint can hold. It takes 8 bytes
    of host memory for each row, or 16 for a managed row, and does not depend on how the tables are sharded.
    """

    step: int
    digest: Any
    fingerprints: dict[str, Any]  # uint32 `[rows, 2]`; zeros for a managed row that has no key
    keys: dict[str, Any]  # int32 `[rows, 2]` for each managed table; -1 for a row that has no key

    @classmethod
    def of(cls, tables: Tables, step: int) -> Self:
        """Marks the tables as they are at `step`. It reads every row, and waits for the device."""
        _check_trained(tables)
        step = whole_number("step", step, 0)
        fingerprints, keys = scanning.fingerprints(tables), scanning.live_keys(tables)
        for name, words in keys.items():
            fingerprints[name][(words[:, 0] & words[:, 1]) == -1] = 0
        return cls(step, digest_of(tables.specs, fingerprints, keys), fingerprints, keys)

    @property
    def version(self) -> Version:
        """The `step`, and a `digest` of the tables' contents."""
        return Version.from_leaves(self.step, self.digest)

    def __repr__(self) -> str:
        return f"Mark(step={self.step}, tables={list(self.fingerprints)})"


def _check_trained(tables: Any) -> None:
    check_tables(tables)
    if not isinstance(tables, Tables):
        raise TypeError(
            f"`tables` must be the Tables that are trained, but got a {type(tables).__name__}. To serve them "
            "quantized, pass `formats` to Replica.of."
        )
    check_not_offloaded(tables.layout, tables.layout.positions, COPY_FROM_CACHE)
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tables)):
        raise TypeError(
            "`tables` are traced or abstract, but their rows are compared on the host; make this call with "
            "real tables, outside jit and eval_shape."
        )
