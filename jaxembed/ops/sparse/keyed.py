"""Implements the methods of `KeyedJagged` that reorder its keys. A key's values are copied as one row."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxembed.backends import dtypes
from jaxembed.data import packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import KEYED_OPS, Jagged, KeyedJagged
from jaxembed.data.packing import Capacity
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.gather import Selection
from jaxembed.ops.jagged.select import keyed_jagged_index_select_dim1


def select(
    x: KeyedJagged, keys: Iterable[str], capacity: Capacity, implementation: str | None
) -> KeyedJagged:
    names = validation.as_keys("keys", keys)
    return _join(names, [(x, names)], 0, capacity, implementation)


def split(
    x: KeyedJagged, sizes: Sequence[int], capacity: Any, implementation: str | None
) -> list[KeyedJagged]:
    sizes = validation.as_sizes("sizes", sizes, 1)
    if sum(sizes) != len(x.keys):
        raise ValueError(
            f"`sizes` add up to {sum(sizes)}, but there are {len(x.keys)} keys; to omit some, use select."
        )
    capacities = capacity if isinstance(capacity, list | tuple) else [capacity] * len(sizes)
    checks.check_entry_counts(sizes=len(sizes), capacity=len(capacities))
    spans = itertools.pairwise(packing.offsets_of(sizes))
    return [
        select(x, x.keys[a:b], size, implementation) for (a, b), size in zip(spans, capacities, strict=True)
    ]


def concatenate(
    parts: Sequence[KeyedJagged], axis: int, capacity: Capacity, implementation: str | None
) -> KeyedJagged:
    checks.check_list("parts", parts, "KeyedJagged")
    if axis not in (0, 1):
        raise ValueError(f"`axis` must be 0 to join keys or 1 to join samples, but got {axis!r}.")
    for at, part in enumerate(parts):
        if not isinstance(part, KeyedJagged):
            raise TypeError(f"`parts[{at}]` must be a KeyedJagged, but got {type(part).__name__}.")
        if axis == 1 and (odd := set(part.keys) ^ set(parts[0].keys)):
            raise ValueError(
                f"`parts[{at}]` and `parts[0]` differ in the keys {sorted(odd)}; select the same keys from "
                "each, or join keys with axis=0."
            )
    checks.check_joinable([part.values for part in parts])
    if axis == 1:
        return _join(parts[0].keys, [(part, parts[0].keys) for part in parts], 1, capacity, implementation)
    checks.check_row_counts(**{f"parts[{at}]": part.batch_size for at, part in enumerate(parts)})
    keys = validation.as_keys("parts", [key for part in parts for key in part.keys])
    return _join(keys, [(part, part.keys) for part in parts], 0, capacity, implementation)


def _join(
    keys: tuple[str, ...],
    chosen: Sequence[tuple[KeyedJagged, Sequence[str]]],
    axis: int,
    capacity: Capacity,
    implementation: str | None,
) -> KeyedJagged:
    """Joins the chosen keys of some parts, along an axis of their `[keys, batch]` lengths."""
    xp = layout.namespace(*(part.offsets for part, _ in chosen))
    parts, lengths, starts, row_counts, before = [], [], [], [], 0
    fault: Fault = False
    for part, names in chosen:
        parts.append(rows := Jagged.tree_unflatten(None, (part.values, part.offsets)))
        fault |= checks.check_jagged("x" if len(chosen) == 1 else f"parts[{len(parts) - 1}]", rows)
        at, batch = np.array(validation.find_keys(names, part.keys)), part.batch_size
        lengths.append(layout.lengths_of(rows).reshape(len(part.keys), batch)[at])
        starts.append(xp.asarray(part.offsets)[at * batch] + before)
        row_counts.append(np.full(len(at), batch))
        before = packing.choose_capacity(before + part.capacity, None)
    flat = xp.concatenate(layout.as_counts(*lengths), axis).ravel()
    offsets, size = layout.lay_out(flat, capacity, before, implementation)
    if axis == 1:
        starts, row_counts = [xp.stack(starts, 1).ravel()], [np.stack(row_counts, 1).ravel()]
    runs = Selection(jnp.concatenate(starts), offsets[packing.offsets_of(np.concatenate(row_counts))], size)
    joined = jnp.concatenate(dtypes.promoted(*(part.values for part in parts)))
    values = runs.result(joined, implementation, fault)
    return layout.keyed(keys, layout.packed(values, offsets, fault))


KEYED_OPS.update(select=select, split=split, concatenate=concatenate, take=keyed_jagged_index_select_dim1)
