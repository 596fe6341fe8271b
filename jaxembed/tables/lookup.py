"""The public lookups. Their stages are in `pipeline`."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import keys, meshes, packing
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import Capacity
from jaxembed.data.validation import abridge, is_symbolic, names_of
from jaxembed.tables import pipeline
from jaxembed.tables.base import check_tables
from jaxembed.tables.decay import PendingDecay
from jaxembed.tables.inverse_indices import expanded_lookup
from jaxembed.tables.matching import Ids
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.request import Options
from jaxembed.tables.screening import Checks, Policy
from jaxembed.tables.storage import Tables


def lookup(
    tables: Tables | QuantizedTables,
    ids: Ids,
    weights: Any = None,
    *,
    features: Iterable[str] | None = None,
    inverse_indices: Any = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = None,
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Pools the rows of each bag, for all features at once.

    Sums are taken in float32, and an empty bag gives zeros. The id -1 is padding, and does not count in a
    mean. Differentiable in the tables and the weights. In a managed table, a key without a row reads zeros.

    An id outside its table is an error, as are ids that overflowed their capacity and weights with other row
    lengths. Under `jit` the bag is NaN instead, and the step's update is skipped.

    Args:
      tables: the tables, with their features. Quantized ones are decoded as they are read.
      ids: a `KeyedJagged`, in which each feature reads its key (other keys are ignored); one key of it,
        as `ids[key]`; or a `Jagged` of `features * batch` bags, all of the first feature's bags first, as
        in FBGEMM. For sharded tables, it may also come from `ShardingPlan.split`.
      weights: one factor per id: an array shaped like `ids.values`, or packed like `ids`.
      features: the names of the features to look up, in output order. By default all, or for
        `ids[key]`, those that read the key.
      inverse_indices: for a `KeyedJagged` that holds each distinct bag once, such as one user's bag for many
        candidates: the bag that each sample reads, or -1 for none. It is `[keys, batch]`, or a dict by key,
        which may leave out the keys that have a bag for each sample.
      output_dtype: float32, bfloat16 or float16.
      bad_ids: "error" raises under `jit` too, naming the cause, at the price of a call to the host. With
        "skip", an id outside its table adds nothing and trains nothing, but counts in its bag's divisor.
        "warn" does the same, and calls the host to name the feature and the count.
      decay: from `jaxembed.optim.pending_decay`, for tables trained with lazy weight decay.
      implementation: "xla", "triton", "pallas" or "numba"; None picks the fastest that can run.

    Returns:
      `[batch, sum of the features' dims]`, the features side by side.

    >>> tables = Tables.from_arrays({"item": jnp.array([[1.0], [5.0], [9.0]])})
    >>> lookup(tables, Jagged.from_lists([[0, 1], [], [2]])).ravel()
    Array([6., 0., 9.], dtype=float32)
    """
    options = Options("lookup", features, Checks(bad_ids, implementation))
    if inverse_indices is None:
        request = pipeline.prepare(tables, options, ids, weights)
        output = pipeline.read(tables, request, output_dtype, decay, implementation)
    else:
        output = expanded_lookup(tables, options, ids, weights, inverse_indices, output_dtype, decay)
    return meshes.sharded_by_sample(output)


def lookup_sequence[T: (Jagged, KeyedJagged, jax.Array)](
    tables: Tables | QuantizedTables,
    ids: T,
    weights: Any = None,
    *,
    features: Iterable[str] | None = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = None,
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> T:
    """Replaces each id by its row, without pooling.

    The arguments are those of `lookup`, except that for a `KeyedJagged`, `features` defaults to those
    that read its keys. Only one of them may read each key. `ids` may also be a plain array, such as
    `[batch, n]` negatives, for one feature. Any `weights` then have its shape. As everywhere, uint32 with a
    last axis of 2 means the keys that `split_keys` gives.

    Returns:
      `ids` with values `[capacity, dim]`. Where dims differ, `dim` is the largest, and narrower rows
      end in zeros. Padding, the id -1, skipped ids and keys left out of `features` give zeros. For a plain
      array, the result is an array with one more axis.

    >>> tables = Tables.from_arrays({"item": jnp.array([[1.0], [5.0], [9.0]])})
    >>> lookup_sequence(tables, Jagged.from_lists([[0, 1], [], [2]])).to_lists()
    [[[1.0], [5.0]], [], [[9.0]]]
    """
    if isinstance(ids, jax.Array | np.ndarray):
        features = None if features is None else names_of("features", features)
        given, weights, shape = _as_one_bag(tables, *meshes.gathered((ids, weights)), features)
        settings: Any = {"output_dtype": output_dtype, "bad_ids": bad_ids, "implementation": implementation}
        rows: Any = lookup_sequence(tables, given, weights, features=features, decay=decay, **settings).values
        rows = meshes.sharded_like(rows.reshape(*shape, rows.shape[1]), ids)
        return rows
    options = Options("lookup_sequence", features, Checks(bad_ids, implementation))
    rows = pipeline.read(
        tables, pipeline.prepare(tables, options, ids, weights), output_dtype, decay, implementation
    )
    if isinstance(ids, KeyedJagged):
        return KeyedJagged.tree_unflatten(ids.keys, (rows, ids.offsets))
    return Jagged.tree_unflatten(None, (rows, ids.offsets))


def as_id_array(name: str, ids: Any) -> Any:
    """Checks integers of any shape. It splits 64-bit ones on the host, which JAX would cut to 32 bits."""
    ids = packing.as_array(name, ids)
    packing.check_index_vector(name, ids.reshape(-1))
    if isinstance(ids, np.ndarray) and ids.dtype.itemsize == 8:
        return keys.split_keys(ids.ravel()).reshape(*ids.shape, 2)
    return ids


def _as_one_bag(tables: Any, ids: Any, weights: Any, features: Any) -> tuple[Jagged, Any, tuple[int, ...]]:
    """Returns an array of ids as a `Jagged`, its weights as a vector, and its shape."""
    check_tables(tables)
    if len(names := features or [x.name for x in tables.features]) > 1:
        raise ValueError(
            f"`ids` is a plain array, which is for one feature, but there are {abridge(names)}. Choose "
            f"one, as in features=[{names[0]!r}]."
        )
    shape, ids = ids.shape[:-1] if keys.ends_in_words(ids) else ids.shape, as_id_array("ids", ids)
    if weights is not None:
        if (weights := packing.as_array("weights", weights)).shape != shape:
            raise ValueError(f"`weights` has shape {weights.shape}; pass one for each id: {shape}.")
        weights = weights.reshape(-1)
    size = math.prod(shape)
    offsets = jnp.arange(2) * size if is_symbolic(size) else [0, size]
    return Jagged(ids.reshape(size, *ids.shape[len(shape) :]), offsets), weights, shape


def lookup_variable_batch(
    tables: Tables | QuantizedTables,
    ids: Ids,
    batch_sizes: Any = None,
    weights: Any = None,
    *,
    capacity: Capacity = None,
    features: Iterable[str] | None = None,
    output_dtype: Any = jnp.float32,
    bad_ids: Policy = None,
    decay: PendingDecay | None = None,
    implementation: str | None = None,
) -> Jagged:
    """`lookup` for features that each have their own number of bags, from each of several ranks.

    Args:
      tables: as in `lookup`, as are the arguments not listed here.
      ids: a `KeyedJagged` with `batch_sizes`; or a `Jagged` of the bags, ordered by feature, rank, sample.
        Bags after the last are padding.
      batch_sizes: for a `Jagged`: `[features, ranks]` integers, or `[features]` for one rank. They may be
        traced, so that one compiled step serves any sizes.
      capacity: the size of the output. If the sizes are traced, a `Jagged` needs it, and a `KeyedJagged`
        defaults to its bags times the largest dim. If it is then too small, or the sizes do not fit the
        bags, the values are NaN and `offsets[-1] > capacity`.

    Returns:
      A `Jagged` with a row for each rank and feature, in that order, holding its `[batch size, dim]`
      block flattened. So `values` is FBGEMM's output. For a batch from `ShardingPlan.split`, its arrays have
      a first axis of devices, and each device has the blocks of its own rank.

    >>> tables = Tables.from_arrays({"user": jnp.array([[1.0, 2.0]]), "item": jnp.array([[5.0], [9.0]])})
    >>> lookup_variable_batch(tables, Jagged.from_lists([[0], [0], [1], [0, 1]]), [1, 3]).to_lists()
    [[1.0, 2.0], [5.0, 9.0, 14.0]]
    """
    options = Options("lookup_variable_batch", features, Checks(bad_ids, implementation), capacity)
    request = pipeline.prepare(tables, options, ids, weights, batch_sizes)
    output = pipeline.read(tables, request, output_dtype, decay, implementation)
    values = output.reshape(*output.shape[:-2], -1)[..., : request.capacity]
    return Jagged.tree_unflatten(None, (values, request.block_offsets))
