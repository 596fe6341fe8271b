"""Repairing and joining raw ids and offsets, before they become a `Jagged`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data import buffers, faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.segments import row_of_each

_MOST = 2**31 - 1


class Repaired(NamedTuple):
    indices: jax.Array
    offsets: jax.Array
    bad_indices: jax.Array  # how many were replaced
    bad_offsets: jax.Array  # how many bags were repaired; a moved last offset counts too


def bounds_check_indices(
    rows_per_table: Any,
    indices: Any,
    offsets: Any,
    *,
    replacement: int = -1,
    padded: bool = True,
    batch_sizes: Any = None,
) -> Repaired:
    """Repairs the inputs of a lookup, and counts the faults. The arguments are not changed.

    Offsets are clamped to `[0, len(indices)]` and made never to decrease. Then each id in a bag that is
    past its table, or below -1 (which means "pruned"), is replaced. FBGEMM's results are those of
    `replacement=0, padded=False`.

    Args:
      rows_per_table: the number of rows of each feature's table.
      indices: the ids, of any integer dtype.
      offsets: of every feature's bags in turn, with a closing one.
      replacement: -1, which lookups skip, or 0, which reads and trains the first row.
      padded: whether ids after the last offset are padding. If not, they join the last bag.
      batch_sizes: as in `lookup_variable_batch`. By default the features have equally many bags.

    Returns:
      int32 `indices` and `offsets`, and the counts `bad_indices` and `bad_offsets`.

    >>> repaired = bounds_check_indices([5], [1, 7, -1, 2], [0, 3, 1, 9])
    >>> repaired.indices.tolist(), repaired.offsets.tolist(), int(repaired.bad_offsets)
    ([1, -1, -1, 2], [0, 3, 3, 4], 2)
    """
    if replacement not in (-1, 0):
        raise ValueError(f"`replacement` must be -1 or 0, but got {replacement!r}.")
    row_counts, indices = _saturated("rows_per_table", rows_per_table), _saturated("indices", indices)
    offsets = _saturated("offsets", offsets)
    features, bags = len(row_counts), len(offsets) - 1
    if features == 0 or bags < 0 or (batch_sizes is None and bags % features):
        raise ValueError(
            f"`offsets` has {bags + 1} entries for the {features} features of `rows_per_table`. "
            "Pass at least one feature, and features * batch + 1 offsets, or else `batch_sizes`."
        )
    (edges, fault), count = feature_edges(features, bags, batch_sizes), len(indices)
    closed = offsets if padded else offsets.at[-1].set(count)
    repaired = lax.cummax(jnp.clip(closed, 0, count))
    moved = repaired != closed
    bad_bags = moved[1:].sum() + jnp.stack([moved[0] & ~moved[1:2].any(), closed[-1] != offsets[-1]]).sum()
    feature = row_of_each(repaired[edges], count)
    bad = (feature < features) & ((indices < -1) | (indices >= row_counts.at[feature].get(mode="clip")))
    indices = faults.spoil(jnp.where(bad, replacement, indices), fault)
    return Repaired(indices, faults.spoil_offsets(repaired, count, fault), bad.sum(), bad_bags)


def tbe_input_combine(
    indices: Sequence[Any],
    offsets: Sequence[Any],
    weights: Sequence[Any] | None = None,
    include_last_offsets: bool | Sequence[bool] = True,
    *,
    batch_size: int | None = None,
    capacity: Capacity = None,
    padded: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Joins the inputs of several features into those of one lookup.

    Args:
      indices: each feature's ids. Host ids that do not fit in 32 bits are an error.
      offsets: each feature's offsets.
      weights: each feature's per-id weights, or None or an empty array for ones.
      include_last_offsets: whether offsets have a closing entry: one flag for all, or one per feature.
      batch_size: pads each feature with empty bags up to this many, as FBGEMM's `padding_fused_` ops do.
      capacity: the size of the joined ids. By default, the sum of the inputs' sizes. Under `jit`, a last
        offset past it reports an overflow or a mistake.
      padded: as in `Jagged`, allows offsets that are given on the host to leave ids in no bag.

    Returns:
      The ids, their offsets with a closing entry, and float32 weights, or None if no feature has any.

    >>> [x.tolist() for x in tbe_input_combine([[4, 5], [6]], [[0, 2], [0]], [None, [0.5]], [True, False])]
    [[4, 5, 6], [0, 2, 3], [1.0, 1.0, 0.5]]
    """
    _check_lists(indices, offsets=offsets)
    closed = include_last_offsets
    flags = np.asarray([closed] * len(indices) if np.ndim(closed) == 0 else closed, bool).tolist()
    _check_lists(indices, include_last_offsets=flags)

    def pack(at: int, ids: Any) -> Jagged:
        starts = packing.as_indices(f"offsets[{at}]", offsets[at])
        xp = jnp if isinstance(starts, jax.Array) else np
        return Jagged(ids, starts if flags[at] else xp.append(starts.astype(int), len(ids)), padded=padded)

    return _combine(indices, pack, weights, batch_size, capacity)


def tbe_input_combine_with_length(
    indices: Sequence[Any],
    lengths: Sequence[Any],
    weights: Sequence[Any] | None = None,
    *,
    batch_size: int | None = None,
    capacity: Capacity = None,
    padded: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """`tbe_input_combine` with the lengths of bags in the place of offsets, both given and returned."""
    _check_lists(indices, lengths=lengths)

    def pack(at: int, ids: Any) -> Jagged:
        return Jagged.from_lengths(ids, lengths[at], len(ids) if padded else None)

    ids, offsets, joined_weights = _combine(indices, pack, weights, batch_size, capacity)
    return ids, jnp.diff(offsets), joined_weights


def _combine(
    indices: Sequence[Any],
    pack: Callable[[int, Any], Jagged],
    weights: Sequence[Any] | None,
    batch_size: int | None,
    capacity: Capacity,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    weights = [None] * len(indices) if weights is None else weights
    _check_lists(indices, weights=weights)
    parts, factors = [], []
    for at, (ids, given) in enumerate(zip(indices, weights, strict=True)):
        ids = packing.as_indices(f"indices[{at}]", ids)
        try:
            part = pack(at, ids)
        except ValueError as error:
            raise ValueError(f"In input {at}: {error}") from error
        parts.append(_with_bags(part, at, batch_size))
        given = None if given is None else jnp.asarray(given, jnp.float32)
        if given is not None and given.size and given.shape != ids.shape:
            raise ValueError(
                f"`weights[{at}]` has shape {given.shape} but `indices[{at}]` has {ids.shape}; "
                "pass one weight per id, or None."
            )
        factors.append(given if given is not None and given.size else None)
    if capacity is not None and not validation.is_traced(*(part.offsets for part in parts)):
        capacity = packing.choose_capacity(
            sum(int(np.ptp(np.asarray(part.offsets))) for part in parts), capacity
        )

    def join(values: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows = [Jagged.tree_unflatten(None, (x, part.offsets)) for x, part in zip(values, parts, strict=True)]
        return buffers.concatenate(rows, capacity)

    wide = any(part.values.dtype.itemsize == 8 for part in parts)
    ids, offsets = join([p.values.astype(jnp.int64) if wide else packing.narrow_ids(p.values) for p in parts])
    if all(x is None for x in factors):
        return ids, offsets, None
    filled = [
        jnp.ones(p.capacity, jnp.float32) if x is None else x for x, p in zip(factors, parts, strict=True)
    ]
    return ids, offsets, join(filled)[0]


def _with_bags(part: Jagged, at: int, batch_size: int | None) -> Jagged:
    if batch_size is None:
        return part
    bags = len(part.offsets) - 1
    if validation.whole_number("batch_size", batch_size, 0) < bags:
        raise ValueError(f"`batch_size` is {batch_size}, but input {at} has {bags} bags; pass at least that.")
    return Jagged.tree_unflatten(None, (part.values, jnp.pad(part.offsets, (0, batch_size - bags), "edge")))


def _check_lists(indices: Any, **others: Any) -> None:
    for name, value in {"indices": indices, **others}.items():
        if not isinstance(value, list | tuple) or not value:
            raise TypeError(f"`{name}` must be a list with an entry for each feature, but got {value!r:.80}.")
        if len(value) != len(indices):
            raise ValueError(
                f"`{name}` has {len(value)} entries, but `indices` {len(indices)}; pass one per feature."
            )


def _saturated(name: str, data: Any) -> jax.Array:
    """As int32, with a number that does not fit replaced by one that is as bad."""
    array = packing.as_indices(name, data)
    info = np.iinfo(array.dtype)
    return jnp.asarray(array.clip(max(info.min, -_MOST), min(info.max, _MOST)).astype(np.int32))


def feature_edges(features: int, bags: int, batch_sizes: Any) -> tuple[jax.Array, Fault]:
    """The first bag of each feature, and the one after the last's."""
    if batch_sizes is None:
        return jnp.arange(features + 1, dtype=jnp.int32) * (bags // features), False
    sizes = packing.narrow_ids(packing.checked_batch_sizes(batch_sizes, features, bags))
    edges = jnp.cumulative_sum(sizes.sum(1), include_initial=True)
    fault = faults.found(
        (sizes < 0) | (sizes > bags) | (edges[-1] > bags),
        f"`batch_sizes` must start at 0, and add up to at most the {bags} bags.",
    )
    return jnp.clip(edges, 0, bags), fault
