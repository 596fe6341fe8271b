"""Choosing rows, choosing parts of rows, and joining them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import dtypes
from jaxembed.data import faults, packing
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.gather import choose_rows, sources, with_firsts


def jagged_index_select(
    x: Jagged, indices: Any, capacity: Capacity = None, *, implementation: str | None = None
) -> Jagged:
    """The rows at `indices`. They may repeat, and their gradients then add.

    Args:
      x: values of any shape and dtype.
      indices: row numbers, from 0 up.
      capacity: of the result. Under `jit`, `offsets[-1] > capacity` reports an overflow, and it is required
        unless `indices` is a constant with no repeats.
      implementation: "xla" or "triton"; None picks the fastest that can run. It is that of the gradient,
        and of the copy where each value is one integer or one float of up to 32 bits.

    >>> jagged_index_select(Jagged.from_lists([[1, 2], [], [3]]), [2, 0, 2]).to_lists()
    [[3], [1, 2], [3]]
    """
    fault = checks.check_jagged("x", x)
    rows, outside = checks.as_rows("indices", indices, checks.row_count(x))
    chosen, fault = choose_rows(x, rows, capacity, implementation), fault | outside
    return layout.selected(chosen.result(x.values, implementation, fault), chosen.offsets, fault, x)


def keyed_jagged_index_select_dim1(
    x: KeyedJagged,
    indices: Any,
    weights: Any = None,
    capacity: Capacity = None,
    *,
    implementation: str | None = None,
) -> Any:
    """The samples at `indices`, from every key. The other arguments are those of `jagged_index_select`.

    Returns:
      A `KeyedJagged`; or given `weights`, packed like `x` or as an array, a pair of that and an array.

    >>> x = KeyedJagged.from_dict({"user": [7, 8], "clicks": [[1, 2], [3]]})
    >>> keyed_jagged_index_select_dim1(x, [1, 1, 0])["clicks"].to_lists()
    [[3], [3], [1, 2]]
    """
    if not isinstance(x, KeyedJagged):
        raise TypeError(f"`x` must be a KeyedJagged, but got {type(x).__name__}; see jagged_index_select.")
    ids = layout.packed(x.values, x.offsets)
    samples, fault = checks.as_rows("indices", indices, x.batch_size, "samples")
    fault |= checks.check_jagged("x", ids)
    rows = np.arange(len(x.keys), dtype=np.int32)[:, None] * x.batch_size + samples[None]
    rows = layout.namespace(samples).where(samples[None] < 0, -1, rows).ravel()
    chosen = choose_rows(ids, rows, capacity, implementation)
    if isinstance(weights, KeyedJagged) and weights.keys != x.keys:
        raise ValueError(
            f"`weights` has the keys {weights.keys}, but `x` has {x.keys}; pack both in one order."
        )
    if isinstance(weights, Jagged | KeyedJagged):
        fault |= checks.check_packed_alike(
            "x", ids, "weights", Jagged.tree_unflatten(None, (weights.values, weights.offsets))
        )
        weights = weights.values
    values = chosen.result(x.values, implementation, fault)
    result = layout.keyed(x.keys, layout.packed(values, chosen.offsets, fault))
    if weights is None:
        return result
    return result, chosen.result(checks.as_weights(weights, x.capacity), implementation, fault)


def jagged_slice(x: Jagged, start: Any, slice_length: int | None, capacity: Capacity = None) -> Jagged:
    """Up to `slice_length` values of each row, from `start` on.

    Args:
      x: values of any shape and dtype.
      start: an int, or one for each row. A negative one counts from the row's end, as in Python.
      slice_length: None takes the rest of the row.
      capacity: of the result. By default it fits exactly, and under `jit` it is enough for any lengths.

    >>> x = Jagged.from_lists([[1, 2, 3], [4]])
    >>> jagged_slice(x, [1, 0], 1).to_lists(), jagged_slice(x, -2, None).to_lists()
    ([[2], [4]], [[2, 3], [4]])
    """
    fault = checks.check_jagged("x", x)
    limit, start = checks.as_limit(slice_length, "slice_length"), packing.as_array("start", start)
    packing.check_index_vector("start", start if start.ndim else start[None])
    if start.ndim:
        checks.check_row_counts(x=checks.row_count(x), start=len(start))
    # Clipping first keeps a start that int32 cannot hold from wrapping to the other end of its row.
    start, limits = layout.namespace(start).asarray(start), np.iinfo(start.dtype)
    start = start.clip(max(limits.min, -packing.MAX_VALUES), min(limits.max, packing.MAX_VALUES))
    start, lengths = start.astype(np.int32), layout.lengths_of(x).astype(np.int32)
    xp = layout.namespace(start, lengths)
    start = xp.clip(xp.where(start < 0, start + lengths, start), 0, lengths)
    enough = min(x.capacity, limit * len(lengths))
    offsets, size = layout.lay_out(xp.minimum(lengths - start, limit), capacity, enough)
    positions, live = sources(x.offsets[:-1] + start, offsets, size)
    values = layout.gathered(x.values, positions, live, offsets, fault)
    return layout.selected(values, offsets, fault, x)


def jagged_1d_to_truncated_values(x: Jagged, max_length: int, capacity: Capacity = None) -> Jagged:
    """The first `max_length` values of each row, of any shape. `capacity` is as in `jagged_slice`.

    >>> jagged_1d_to_truncated_values(Jagged.from_lists([[1, 2, 3], [4]]), 2).to_lists()
    [[1, 2], [4]]
    """
    return jagged_slice(x, 0, checks.as_limit(max_length), capacity)


def masked_select_jagged_1d(x: Jagged, mask: Any, capacity: Capacity = None) -> Jagged:
    """The values where `mask` is true. They may have any shape, and `capacity` is as in `jagged_slice`.

    Args:
      x: the rows.
      mask: booleans, as an array `[x.capacity]` or packed like `x`.
      capacity: of the result.

    >>> x = Jagged.from_lists([[1, 2, 3], [4]])
    >>> masked_select_jagged_1d(x, x.values % 2 == 1).to_lists()
    [[1, 3], []]
    """
    fault = checks.check_jagged("x", x)
    if isinstance(mask, Jagged):
        fault |= checks.check_packed_alike("x", x, "mask", mask)
        mask = mask.values
    mask = packing.as_array("mask", mask)
    if mask.dtype != bool and mask.size:
        raise TypeError(
            f"`mask` must hold booleans, but has dtype {mask.dtype}; pass a comparison such as mask != 0."
        )
    checks.check_shape("mask", mask, x.capacity)
    xp = layout.namespace(mask, x.offsets)
    edges, position = xp.clip(xp.asarray(x.offsets), 0, x.capacity), xp.arange(x.capacity, dtype="int32")
    mask = xp.asarray(mask, bool) & (position >= edges[0]) & (position < edges[-1])
    before = xp.concatenate([xp.zeros(1, "int32"), xp.cumsum(mask, dtype="int32")])
    offsets, size = layout.lay_out(xp.diff(before[edges]), capacity, x.capacity)
    kept = jnp.zeros((size, *x.values.shape[1:]), x.values.dtype)
    destinations, lost = xp.where(mask, before[:-1], size), faults.in_result(offsets, size, kept.dtype)
    values = faults.through(
        fault | lost, lambda values: kept.at[destinations].set(values, mode="drop"), x.values
    )
    return layout.selected(values, offsets, fault, x)


def jagged_concatenate(parts: Sequence[Jagged], axis: int, capacity: Capacity = None) -> Jagged:
    """Joins batches one after another (`axis=0`), or each row to the same row of the next part (`axis=1`).

    By default the capacity fits exactly, and under `jit` it is the sum of the parts' capacities.

    >>> a, b = Jagged.from_lists([[1, 2], []]), Jagged.from_lists([[3], [4]])
    >>> jagged_concatenate([a, b], axis=1).to_lists()
    [[1, 2, 3], [4]]
    """
    checks.check_list("parts", parts, "Jagged")
    if axis not in (0, 1):
        raise ValueError(f"`axis` must be 0 to join batches or 1 to join rows, but got {axis!r}.")
    fault: Fault = False
    for at, part in enumerate(parts):
        fault |= checks.check_jagged(f"parts[{at}]", part)
    checks.check_joinable([part.values for part in parts])
    if axis == 1:
        checks.check_row_counts(**{f"parts[{at}]": checks.row_count(part) for at, part in enumerate(parts)})
    xp = layout.namespace(*(part.offsets for part in parts))
    # Offsets add up to those of the result, so no running sum is needed.
    edges = [xp.clip(xp.asarray(part.offsets), 0, part.capacity) for part in parts]
    enough = sum(
        part.capacity if xp is jnp else int(x[-1] - x[0]) for part, x in zip(parts, edges, strict=True)
    )
    size = packing.choose_capacity(enough, capacity, may_overflow=xp is jnp)
    source, inside, offsets = _joined(tuple(part.capacity for part in parts), edges, axis, size)
    joined = jnp.concatenate(dtypes.promoted(*(part.values for part in parts)))
    values = layout.gathered(joined, source, inside, offsets, fault)
    return layout.selected(values, offsets, fault, *parts, same_rows=axis == 1)


@jax.jit(static_argnums=(0, 2, 3))
def _joined(
    capacities: tuple[int, ...], edges: list[jax.Array], axis: int, size: int
) -> tuple[jax.Array, ...]:
    """Returns each value's position in the concatenated buffers, a mask of the values, and the offsets."""
    firsts = packing.offsets_of(capacities)[:-1].tolist()
    packing.choose_capacity(sum(capacities), None)
    edges = [x.astype(jnp.int32) for x in edges]
    if axis == 0:
        part_offsets = jnp.cumulative_sum(
            jnp.stack([x[-1] - x[0] for x in edges]), dtype=jnp.int32, include_initial=True
        )
        offsets = jnp.concatenate(
            [part_offsets[:1], *(x[1:] - x[0] + part_offsets[at] for at, x in enumerate(edges))]
        )
        source, inside = sources(
            jnp.stack([x[0] + first for x, first in zip(edges, firsts, strict=True)]), part_offsets, size
        )
    else:
        offsets = functools.reduce(jnp.add, (x - x[0] for x in edges))
        row, along, inside = layout.locate(offsets, size)
        source = along
        for x, first in zip(edges, firsts, strict=True):
            start, stop = (x.at[at].get(mode="clip") for at in (row, row + 1))
            source, along = jnp.where(along >= 0, first + start + along, source), along - (stop - start)
    return source, inside, offsets


def dense_jagged_cat_jagged_out(
    dense: Any, x: Jagged, capacity: Capacity = None, *, implementation: str | None = None
) -> Jagged:
    """Puts `dense[i]`, one value, in front of row `i`.

    Args:
      dense: one value for each row.
      x: values of any shape and dtype.
      capacity: as in `jagged_concatenate`.
      implementation: "xla" or "triton"; None picks the fastest that can run. It matters where each value
        is one integer or one float of up to 32 bits.

    >>> dense_jagged_cat_jagged_out([8, 9], Jagged.from_lists([[1, 2], []])).to_lists()
    [[8, 1, 2], [9]]
    """
    fault = checks.check_jagged("x", x)
    dense, rows = checks.as_dense("dense", dense), checks.row_count(x)
    checks.check_shape("dense", dense, rows, *x.values.shape[1:])
    checks.check_joinable([dense, x.values])
    xp, most = layout.namespace(x.offsets), packing.choose_capacity(rows + x.capacity, None)
    edges = xp.asarray(x.offsets)
    offsets = edges - edges[0] + xp.arange(rows + 1, dtype="int32")
    size = packing.choose_capacity(most if xp is jnp else int(offsets[-1]), capacity, may_overflow=xp is jnp)
    lost = size < most and faults.in_result(offsets, size, dtypes.joint_dtype(dense, x.values))
    values = with_firsts(dense, x, offsets, size, fault | lost, implementation)
    return layout.selected(values, offsets, fault, x)
