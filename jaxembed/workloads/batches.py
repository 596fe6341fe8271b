"""A batch as a lookup takes it, and as it is kept on the host without padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import checked_batch_sizes
from jaxembed.data.specs import FeatureSpec
from jaxembed.data.validation import abridge
from jaxembed.tables.cache_slots import SlotIds
from jaxembed.tables.request import flat_weights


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
        rows = packing.join([self.ids], capacity, np.int32), packing.offsets_of(lengths)
        return Batch(
            KeyedJagged(keys, *rows, padded=True) if keys else Jagged(*rows, padded=True),
            None
            if self.weights is None
            else jax.device_put(packing.join([self.weights], capacity, np.float32)),
            None if self.batch_sizes is None else jnp.asarray(self.batch_sizes.astype(np.int32)),
        )


def check_readable(ids: Any, weights: Any, batch_sizes: Any) -> None:
    """The checks of a live batch that do not wait for the device."""
    if not isinstance(ids, Jagged | KeyedJagged):
        hint = "write record(*batch)" if isinstance(ids, Batch) else "pack it with KeyedJagged.from_dict"
        raise TypeError(f"`ids` must be a Jagged or a KeyedJagged, but got {type(ids).__name__}; {hint}.")
    if isinstance(ids, SlotIds):
        raise TypeError("`ids` holds a cache's slots. Record the batch before TableCache.load, not after it.")
    if validation.is_traced(*jax.tree.leaves((ids, weights, batch_sizes))):
        raise TypeError(
            "The batch is traced, or lies partly on other hosts, so it cannot be read. Record it in the "
            "input pipeline: outside jit, and before it is split over devices."
        )
    packing.check_index_vector("ids.values", ids.values)
    packing.check_index_vector("ids.offsets", ids.offsets)
    if isinstance(ids, KeyedJagged) and batch_sizes is not None:
        raise TypeError(
            "`ids` is a KeyedJagged, which has its own batch sizes. Leave out `batch_sizes`, or pass a "
            "Jagged of every feature's bags in turn."
        )


def to_host(
    features: Sequence[FeatureSpec], ids: Any, weights: Any = None, batch_sizes: Any = None
) -> HostBatch:
    """The bags of these features in this order, matched to them as a lookup does."""
    check_readable(ids, weights, batch_sizes)
    offsets = np.asarray(ids.offsets)
    packing.check_offsets(offsets, ids.capacity)
    keys = [feature.input_key for feature in features]
    if isinstance(ids, Jagged) and ids.key is not None and len(keys) > 1:
        ids, weights = (
            KeyedJagged([ids.key], ids.values, offsets, padded=True),
            getattr(weights, "values", weights),
        )
    if isinstance(ids, KeyedJagged):
        if missing := sorted(feature.name for feature in features if feature.input_key not in ids.keys):
            raise ValueError(
                f"`ids` has no key for the features {abridge(missing)}; its keys are {abridge(ids.keys)}. "
                "Add them, or name fewer in `features`."
            )
        order = validation.find_keys(keys, ids.keys)
        sizes = used_bags(len(offsets) - 1, len(ids.keys), ids.batch_sizes)[1]
        edges = packing.offsets_of(np.full(len(ids.keys), ids.batch_size) if sizes is None else sizes.sum(1))
        spans, batch_sizes = (
            [(edges[at], edges[at + 1]) for at in order],
            None if sizes is None else sizes[order],
        )
    else:
        bags, batch_sizes = used_bags(len(offsets) - 1, len(keys), batch_sizes)
        spans = [(0, bags)]

    def kept(values: Any) -> np.ndarray:
        values = np.asarray(values)
        return np.concatenate([values[offsets[start] : offsets[stop]] for start, stop in spans])

    lengths = np.concatenate([np.diff(offsets[start : stop + 1]) for start, stop in spans])
    weights = None if weights is None else kept(flat_weights(weights, ids))
    values = kept(ids.values)
    narrow = values.astype(np.int32)  # one that does not fit stays a bad id, as in a lookup
    names = tuple(feature.name for feature in features)
    return HostBatch(names, np.where(narrow == values, narrow, -(2**31)), lengths, weights, batch_sizes)


def used_bags(bags: int, features: int, batch_sizes: Any) -> tuple[int, np.ndarray | None]:
    """How many bags are not padding, and the checked batch sizes."""
    if batch_sizes is not None:
        batch_sizes = checked_batch_sizes(batch_sizes, features, bags).astype(np.int32)
        return int(batch_sizes.sum()), batch_sizes
    if bags % features:
        raise ValueError(
            f"There are {bags} bags, which is not a multiple of the {features} features. Give every "
            "feature's bags in turn, and `batch_sizes` if their numbers differ."
        )
    return bags, None
