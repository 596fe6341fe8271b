"""Ops on ids and lengths: positions, masks, and removing duplicates."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data import faults, packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.segments import run_starts, segment_sum, sort_with_order


def repeat_arange(lengths: Any, capacity: Capacity = None) -> Jagged:
    """Rows that count from 0, such as the positions of a sequence. Under `jit`, `capacity` is required.

    >>> repeat_arange([3, 0, 2]).to_lists()
    [[0, 1, 2], [], [0, 1]]
    """
    lengths, fault = checks.as_lengths("lengths", lengths)
    offsets, size = layout.lay_out(lengths, capacity)
    _, along, inside = layout.locate(offsets, size)
    return layout.packed(faults.spoil(layout.where(inside, along), fault), offsets, fault)


def get_source_mask(num_sources: Any, num_targets: Any, capacity: Capacity = None) -> Jagged:
    """Rows of `num_sources` trues and then `num_targets` falses. Under `jit`, `capacity` is required.

    >>> get_source_mask([2, 0], [1, 1]).to_lists()
    [[True, True, False], [False]]
    """
    sources, fault = checks.as_lengths("num_sources", num_sources)
    targets, other = checks.as_lengths("num_targets", num_targets)
    checks.check_row_counts(num_sources=len(sources), num_targets=len(targets))
    sources, targets = layout.as_counts(sources, targets)
    lengths = sources + targets  # negative if traced ones wrap
    offsets, size = layout.lay_out(layout.namespace(lengths).where(lengths < 0, 2**31 - 1, lengths), capacity)
    row, along, inside = layout.locate(offsets, size)
    is_source = inside & (along < layout.take(jnp.asarray(sources, jnp.int32), row))
    return layout.packed(is_source, offsets, fault | other)


class UniqueIndices(NamedTuple):
    unique: Jagged  # a row for each group, with its distinct ids in rising order
    inverse: jax.Array  # for each of the given ids, its position in `unique.values`; 0 for padding


def jagged_unique_indices(
    ids: Jagged | KeyedJagged, groups: Sequence[Hashable] | None = None, capacity: Capacity = None
) -> UniqueIndices:
    """The distinct ids of each key of a `KeyedJagged`, or of each row of a `Jagged`.

    Args:
      ids: integers.
      groups: a label for each key or row, such as the name of its table. Those with equal labels are taken
        together, and groups come in order of first appearance.
      capacity: of `unique`. By default it fits exactly, and under `jit` it is that of `ids`.

    Returns:
      `unique` and `inverse`. Outside the padding, `unique.values[inverse]` is `ids.values`.

    >>> ids = KeyedJagged.from_dict({"seen": [[5, 3], [5]], "user": [3, 3], "bought": [[], [4]]})
    >>> unique, inverse = jagged_unique_indices(ids, groups=["items", "users", "items"])
    >>> unique.to_lists(), inverse.tolist()
    ([[3, 4, 5], [3]], [2, 0, 2, 3, 3, 1])
    """
    whole = layout.packed(ids.values, ids.offsets) if isinstance(ids, KeyedJagged) else ids
    fault = checks.check_jagged("ids", whole)
    if isinstance(ids, KeyedJagged):
        ids = layout.packed(ids.values, ids.offsets[np.arange(len(ids.keys) + 1) * ids.batch_size])
    packing.check_index_vector("ids.values", ids.values)
    numbers = _numbered(groups, checks.row_count(ids))
    count = int(numbers.max(initial=-1)) + 1
    distinct, lengths, inverse = _deduplicate(ids.values, ids.offsets, numbers, count)
    offsets, size = layout.lay_out(lengths, capacity, ids.capacity)
    # Indexing clamps, so after an overflow `inverse` would find other ids, were any left.
    lost = fault | faults.found(
        offsets[-1] > size, f"`ids` has more distinct ids than the `capacity` of {size}."
    )
    unique = layout.packed(faults.spoil(layout.take(distinct, jnp.arange(size)), lost), offsets, fault)
    return UniqueIndices(unique, faults.spoil(inverse, lost))


def _numbered(groups: Any, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count, dtype=np.int32)
    if (
        validation.is_traced(*jax.tree.leaves(groups))
        or isinstance(groups, str | dict)
        or not hasattr(groups, "__len__")
    ):
        raise TypeError(
            f"`groups` must be a list of labels that is known while tracing, but got {groups!r:.80}."
        )
    if len(groups) != count:
        raise ValueError(
            f"`groups` has {len(groups)} labels, but `ids` has {count} keys or rows; pass one for each."
        )
    seen: dict[Hashable, int] = {}
    labels = groups.tolist() if hasattr(groups, "tolist") else groups
    return np.array([seen.setdefault(label, len(seen)) for label in labels], np.int32)


@jax.jit(static_argnums=3)
def _deduplicate(ids: jax.Array, offsets: jax.Array, numbers: jax.Array, count: int) -> tuple[jax.Array, ...]:
    if layout.is_empty(offsets, len(ids)):
        return jnp.zeros_like(ids), jnp.zeros(count, jnp.int32), jnp.zeros(len(ids), jnp.int32)
    row, _, inside = layout.locate(offsets, len(ids))
    # Two stable sorts of pairs, for which XLA has a radix sort.
    order = sort_with_order(ids)[1]
    group, order = lax.sort_key_val(jnp.where(inside, numbers[row], count)[order], order)
    ids = ids[order]
    is_first = (run_starts(ids) | run_starts(group)) & (group < count)
    before = jnp.cumulative_sum(is_first, dtype=jnp.int32, include_initial=True)
    distinct = jnp.zeros_like(ids).at[jnp.where(is_first, before[:-1], len(ids))].set(ids, mode="drop")
    firsts = jnp.searchsorted(group, jnp.arange(count + 1, dtype=jnp.int32), method="scan_unrolled")
    lengths = jnp.diff(before[firsts])
    return distinct, lengths, jnp.zeros_like(order).at[order].set(jnp.where(group < count, before[1:] - 1, 0))


def jagged_acc_weights_and_counts(
    weights: Jagged | KeyedJagged, inverse: Any, num_unique_indices: int
) -> jax.Array:
    """For each distinct id, the sum of its weights and how often it occurs.

    Args:
      weights: one for each id, packed like the ids.
      inverse: from `jagged_unique_indices`.
      num_unique_indices: the capacity of its `unique`.

    Returns:
      `[num_unique_indices, 2]` in float32.

    >>> jagged_acc_weights_and_counts(Jagged.from_lists([[1.0, 2.0, 4.0]]), [1, 0, 1], 2).tolist()
    [[2.0, 1.0], [5.0, 2.0]]
    """
    if isinstance(weights, KeyedJagged):
        weights = layout.packed(weights.values, weights.offsets)
    fault = checks.check_jagged("weights", weights, "[capacity]")
    inverse, count = (
        packing.as_indices("inverse", inverse),
        validation.whole_number("num_unique_indices", num_unique_indices, 0),
    )
    checks.check_shape("inverse", inverse, weights.capacity)
    inverse = packing.narrow_ids(checks.as_dense("inverse", inverse))
    live = layout.without_padding(layout.packed(jnp.ones(len(inverse), bool), weights.offsets))
    fault |= faults.found(
        live & ((inverse < 0) | (inverse >= count)),
        f"`inverse` points outside `num_unique_indices`, which is {count}; pass the capacity of `unique`.",
    )
    keys, order = sort_with_order(jnp.where(live & (inverse >= 0), inverse, count))
    values = faults.guard(weights.values, fault)[order].astype(jnp.float32)
    totals = segment_sum(*layout.operands(jnp.stack([values, jnp.ones_like(values)], axis=1), keys), count)
    return faults.spoil(totals, fault)
