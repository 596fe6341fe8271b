"""Reordering rows, features and ads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.packing import MAX_VALUES, Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.gather import choose_rows, sources
from jaxembed.ops.sparse.lengths import from_lengths

type Permuted = tuple[jax.Array, jax.Array, jax.Array | None]


def permute_1d_sparse_data(
    permute: Any,
    lengths: Any,
    values: Any,
    weights: Any = None,
    capacity: Capacity = None,
    *,
    implementation: str | None = None,
) -> Permuted:
    """Row `i` of the result is row `permute[i]`. Rows may be left out, or repeat; their gradients then add.

    Args:
      permute: row numbers, from 0 up.
      lengths: `[rows]`.
      values: the rows one after another, and then any padding. Each value may have any shape and dtype.
      weights: one for each value, of any shape, such as an embedding.
      capacity: of the new values and weights. Under `jit`, new lengths that add up to more report an
        overflow, and it is required unless `permute` is a constant with no repeats.
      implementation: as in `jagged_index_select`.

    Returns:
      The new lengths, values, and weights or None.

    >>> lengths, values, _ = permute_1d_sparse_data([2, 0, 2], [2, 0, 1], [7, 8, 9])
    >>> lengths.tolist(), values.tolist()
    ([1, 2, 1], [9, 7, 8, 9])
    """
    lengths, fault = checks.as_lengths("lengths", lengths)
    lengths, values, weights = _permute(
        "rows", permute, lengths[:, None], fault, values, weights, capacity, implementation
    )
    return lengths.ravel(), values, weights


def permute_2d_sparse_data(
    permute: Any,
    lengths: Any,
    values: Any,
    weights: Any = None,
    capacity: Capacity = None,
    *,
    batch_size: int | None = None,
    implementation: str | None = None,
) -> Permuted:
    """Feature `i` of the result is feature `permute[i]`, with all its rows.

    `lengths` is `[features, batch]`; or given `batch_size`, it may be flat, and the new lengths then are too.
    The rest is as in `permute_1d_sparse_data`.

    >>> lengths, values, _ = permute_2d_sparse_data([1, 0], [[1, 1], [0, 2]], [6, 7, 8, 9])
    >>> lengths.tolist(), values.tolist()
    ([[0, 2], [1, 1]], [8, 9, 6, 7])
    """
    given = packing.as_array("lengths", lengths)
    shape = given.shape
    if batch_size is not None:
        shape = (given.size // validation.whole_number("batch_size", batch_size, 1), batch_size)
    if len(shape) != 2 or given.shape not in (shape, (shape[0] * shape[1],)):
        raise ValueError(
            f"`lengths` has shape {given.shape} and `batch_size` is {batch_size}; pass [features, batch] "
            "lengths, or flat ones with a `batch_size` that divides their number."
        )
    lengths, fault = checks.as_lengths("lengths", layout.namespace(given).asarray(given).ravel())
    lengths, values, weights = _permute(
        "features", permute, lengths.reshape(shape), fault, values, weights, capacity, implementation
    )
    return lengths if given.ndim == 2 else lengths.ravel(), values, weights


def _permute(
    what: str,
    permute: Any,
    lengths: Any,
    fault: Fault,
    values: Any,
    weights: Any,
    capacity: Capacity,
    how: str | None,
) -> Permuted:
    """Permutes features. All the values of a feature are copied as one row, so bags need no offsets."""
    totals = lengths.sum(1, dtype=lengths.dtype)
    if validation.is_traced(totals):
        totals = jnp.where(lengths.sum(1, dtype=jnp.float32) > MAX_VALUES, MAX_VALUES + 1, totals)
    x, fault = from_lengths("values", values, totals, fault, how)
    rows, outside = checks.as_rows("permute", permute, len(lengths), what)
    chosen, fault = choose_rows(x, rows, capacity, how), fault | outside
    return (
        faults.spoil_lengths(layout.take(jnp.asarray(lengths, jnp.int32), rows), chosen.capacity, fault),
        chosen.result(x.values, how, fault),
        None if weights is None else chosen.result(checks.as_weights(weights, x.capacity), how, fault),
    )


def expand_into_jagged_permute(permute: Any, offsets: Any, capacity: Capacity = None) -> Jagged:
    """Turns a choice of rows into a choice of values: row `i` holds the positions of row `permute[i]`.

    Where features have different batch sizes, this turns an order of features into one of bags.

    Args:
      permute: as in `permute_1d_sparse_data`.
      offsets: of the rows before they are permuted.
      capacity: of the result. Required when either of those is traced.

    >>> expand_into_jagged_permute([1, 0], [0, 2, 5]).to_lists()
    [[2, 3, 4], [0, 1]]
    """
    offsets, fault = checks.as_offsets("offsets", offsets)
    rows, outside = checks.as_rows("permute", permute, len(offsets) - 1)
    xp, fault = layout.namespace(offsets, rows), fault | outside
    lengths = xp.pad(xp.maximum(xp.diff(xp.maximum(offsets, 0)), 0), (0, 1))[rows]
    new_offsets, size = layout.lay_out(lengths, capacity)
    positions, live = sources(layout.take(jnp.asarray(offsets), rows), new_offsets, size)
    return layout.packed(faults.spoil(layout.where(live, positions), fault), new_offsets, fault)


def invert_permute(permute: Any) -> jax.Array:
    """The permutation that undoes `permute`, in linear time.

    >>> invert_permute([2, 0, 1]).tolist()
    [1, 2, 0]
    """
    permute = packing.as_indices("permute", permute)
    count = len(permute)
    rows = checks.as_rows("permute", permute, count, "entries")[0]
    if not validation.is_traced(rows) and (times := np.bincount(rows)).max(initial=0) > 1:
        raise ValueError(
            f"`permute` holds {times.argmax()} {times.max()} times, so has no inverse; pass each once."
        )
    destinations = jnp.full(count, -1, jnp.int32).at[rows]
    inverse = destinations.max(jnp.arange(count, dtype=jnp.int32), mode="drop", wrap_negative_indices=False)
    return faults.spoil(
        inverse, faults.found(inverse < 0, "`permute` has no inverse; pass each number once.")
    )


def reorder_batched_ad_indices(
    x: Jagged,
    batch_offsets: Any,
    num_ads_in_batch: int,
    *,
    broadcast: bool = False,
    capacity: Capacity = None,
    implementation: str | None = None,
) -> Jagged:
    """Merges requests into one batch: rows ordered by request, feature, ad become ordered by feature, ad.

    Args:
      x: each request's rows in turn, `features * num_ads_in_batch` in all. Values may have any shape.
      batch_offsets: the first ad of each request, from 0, and a closing entry.
      num_ads_in_batch: the batch size of the result. If the requests have fewer ads, the last rows of `x`
        are padding, and each feature of the result ends in empty rows.
      broadcast: whether `x` has just one row for each request and feature, to be given to all its ads.
      capacity: of the result. Under `jit` it is by default that of `x`, but is required with `broadcast`.
      implementation: as in `jagged_index_select`.

    >>> x = Jagged.from_lists([[1], [2], [10], [20], [3], [30]])  # two features, for two ads and then one
    >>> reorder_batched_ad_indices(x, [0, 2, 3], 3).to_lists()
    [[1], [2], [3], [10], [20], [30]]
    """
    fault, broadcast = checks.check_jagged("x", x), validation.as_flag("broadcast", broadcast)
    offsets, wrong = checks.as_offsets("batch_offsets", batch_offsets)
    ads, count = validation.whole_number("num_ads_in_batch", num_ads_in_batch, 0), checks.row_count(x)
    if not validation.is_traced(offsets) and (offsets[0] != 0 or offsets[-1] > ads):
        raise ValueError(
            f"`batch_offsets` runs from {offsets[0]} to {offsets[-1]}; make it run from 0 to at most "
            f"`num_ads_in_batch`, which is {ads}."
        )
    problem = f"`batch_offsets` must run from 0 to at most `num_ads_in_batch`, which is {ads}."
    fault |= wrong | faults.found((offsets[0] != 0) | (offsets[-1] > ads), problem)
    each, what = (len(offsets) - 1, "requests") if broadcast else (ads, "ads")
    features = count // max(each, 1)
    if features * each != count:
        raise ValueError(
            f"`x` has {count} rows, which {each} {what} cannot share equally; pass one for each feature and "
            "ad, or with broadcast=True, for each feature and request."
        )
    packing.choose_capacity(features * ads, None)
    xp = layout.namespace(offsets)
    offsets, ad = xp.asarray(offsets), xp.arange(ads, dtype="int32")[None]
    feature = xp.arange(features, dtype="int32")[:, None]
    request = xp.searchsorted(offsets[1:-1], ad, side="right")
    if broadcast:
        rows = request * features + feature
    else:
        first, after = offsets[request], xp.take(offsets, request + 1, mode="clip")
        rows = first * features + feature * (after - first) + ad - first
    rows = xp.where(ad < offsets[-1], rows, -1).ravel()
    chosen = choose_rows(x, rows, capacity, implementation, distinct=not broadcast)
    return layout.packed(chosen.result(x.values, implementation, fault), chosen.offsets, fault)
