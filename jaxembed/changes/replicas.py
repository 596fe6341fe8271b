"""A served copy of a set of tables, with the version that it is at."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxembed.changes import applying
from jaxembed.changes.marks import Mark
from jaxembed.changes.records import Changes
from jaxembed.changes.versions import DIGEST_BYTES, Version, check_follows
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import Tables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Replica:
    """A served copy of the tables, which follows training by applying its exports. Look ids up in `tables`.

    Make one with `of`. It is a pytree, which a checkpoint can hold. `Replica(tables)` has no version, and is
    only a target for `checkpoint.restore`; its quantized tables may come from `jax.eval_shape`.
    """

    tables: QuantizedTables
    step: int = -1
    digest: Any = dataclasses.field(default_factory=lambda: np.zeros(DIGEST_BYTES, np.uint8))

    @classmethod
    def of(
        cls,
        tables: Tables,
        step: int,
        formats: Any = None,
        *,
        keep: Mapping[str, Any] | None = None,
        implementation: str | None = None,
    ) -> Self:
        """Copies the tables as they are at `step`. It then takes the changes since a mark of that step.

        The other arguments are those of `Tables.quantize`. Without `formats`, each table keeps its dtype. In
        every format the copy is a `QuantizedTables`, whose keys never expire on their own.
        """
        mark = Mark.of(tables, step)
        served = tables.quantize({} if formats is None else formats, keep=keep, implementation=implementation)
        return cls(served, mark.step, mark.digest)

    @property
    def version(self) -> Version:
        """The `step`, and a `digest` of the trained tables' contents at that step."""
        return Version.from_leaves(self.step, self.digest)

    def apply(self, changes: Changes, *, implementation: str | None = None) -> Self:
        """Returns the replica with `changes` written in place. This one's arrays are donated.

        Rows get the bytes that `Tables.quantize` would give them, and pruned ids stay pruned. Changes that do
        not start at this replica's version are a `ValueError`, and so is a value that the format cannot hold.
        Both are raised before anything is written, so this replica can go on serving.

        Args:
          changes: from `export` or `Changes.load`.
          implementation: as in `Tables.quantize`.
        """
        if not isinstance(changes, Changes):
            raise TypeError(
                f"`changes` must be a Changes, but got {changes!r:.80}; pass the first result of export, or "
                "Changes.load(path)."
            )
        self._check_usable()
        check_follows(self.version, changes.since, changes.until)
        tables = applying.apply(self.tables, changes.tables, implementation)
        digest = np.frombuffer(bytes.fromhex(changes.until.digest), np.uint8)
        return type(self)(tables, changes.until.step, digest)

    def _check_usable(self) -> None:
        leaves = jax.tree.leaves(self)
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise TypeError(
                "The replica is traced, but its version is checked on the host; apply outside jit."
            )
        if not isinstance(self.tables, QuantizedTables) or self.step < 0:
            raise ValueError(
                "The replica was built directly, so its contents are unknown. Make it with "
                "Replica.of(tables, step), or restore a saved one into Replica(quantized_tables)."
            )
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves):
            raise ValueError(
                "The replica has been donated, which deleted its arrays. Go on with what was returned, as in "
                "`replica = replica.apply(changes)`."
            )

    def __repr__(self) -> str:
        return f"Replica(step={self.step}, tables={self.tables!r})"
