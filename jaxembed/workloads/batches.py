"""A batch as a lookup takes it, and as it is kept on the host without padding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed import packing
from jaxembed.jagged import Jagged, KeyedJagged


class Batch(NamedTuple):
    """The inputs of one lookup. It is a pytree, so it can be passed whole through `jit`.

    Attributes:
      ids: a `KeyedJagged`; or, if batch sizes vary or the features have no names, a `Jagged` of every
        feature's bags in turn.
      weights: float32, shaped like `ids.values`; or None.
      batch_sizes: `[features, ranks]`, for `lookup_variable_batch`; or None, for `lookup`.

    >>> import jaxembed as je
    >>> batch = Batch(KeyedJagged.from_dict({"item": [[0, 1], [1]]}))
    >>> tables = je.Tables.from_arrays({"item": jnp.array([[1.0], [5.0]])})
    >>> je.lookup(tables, batch.ids, batch.weights).ravel()
    Array([6., 5.], dtype=float32)
    """

    ids: KeyedJagged | Jagged
    weights: jax.Array | None = None
    batch_sizes: jax.Array | None = None


class HostBatch(NamedTuple):
    """Bags are ordered by feature, rank, sample."""

    keys: tuple[str, ...] | None
    ids: np.ndarray
    lengths: np.ndarray
    weights: np.ndarray | None
    batch_sizes: np.ndarray | None

    def padded(self, bags: int, capacity: int) -> Batch:
        """On the device, with this many bags and this room for ids."""
        # With one batch size, each key is filled up with empty samples. Otherwise the padding comes last.
        keys = self.keys if self.batch_sizes is None else None
        lengths = self.lengths.reshape(len(keys) if keys else 1, -1)
        lengths = np.pad(lengths, ((0, 0), (0, bags // len(lengths) - lengths.shape[1])))
        rows = packing.join([self.ids], capacity), packing.offsets_of(lengths)
        return Batch(
            KeyedJagged(keys, *rows) if keys else Jagged(*rows),
            None if self.weights is None else jnp.asarray(packing.join([self.weights], capacity)),
            None if self.batch_sizes is None else jnp.asarray(self.batch_sizes.astype(np.int32)),
        )
