"""Merges the lookups that make up a gradient into one sorted list."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.backends.descriptors import Entries
from jaxembed.ops.sort import sort_entries
from jaxembed.ops.update import RowGradient
from jaxembed.tables.placement import Placement
from jaxembed.tables.request import Request, check_addressable

type Shapes = tuple[tuple[int, int], ...]


class LookupGradient(NamedTuple):
    """One lookup's part of a gradient. `scan`, `vmap` and `shard_map` add leading axes, which are summed."""

    cotangent: jax.Array
    request: Request


def lookup_gradient(cotangent: jax.Array, request: Request) -> LookupGradient:
    """Returns a `LookupGradient`, without the fields of `request` that only the forward pass reads."""
    divisors = request.divisors if request.plan.divides else None
    return LookupGradient(
        cotangent, dataclasses.replace(request, decay=None, block_offsets=None, divisors=divisors)
    )


def sorted_gradients(
    lookups: Sequence[LookupGradient], shapes: Shapes, placement: Placement, implementation: str | None
) -> list[RowGradient]:
    """Merges the lookups of one sharding group with one sort, and gives each stack a view of the result."""
    if not lookups:
        return _sort(lookups, shapes, implementation)
    return placement.sort_gradients(
        _sort, _devices_first(lookups), shapes=shapes, implementation=implementation
    )


def _sort(lookups: Sequence[LookupGradient], shapes: Shapes, implementation: str | None) -> list[RowGradient]:
    nothing = jnp.zeros(0, jnp.int32)
    gradients = [RowGradient(Entries(nothing, nothing, None), jnp.zeros(0), 1, 0, shape) for shape in shapes]
    if not lookups:
        return gradients
    plan = lookups[0].request.plan
    entries, cotangent = _merge_in_order(lookups, implementation)
    read = {stack for lookup in lookups for stack in lookup.request.plan.stacks_read}
    for stack in read:
        gradients[stack] = RowGradient(
            entries, cotangent, plan.unit, plan.first_keys[stack], shapes[stack], len(read)
        )
    return gradients


def _merge_in_order(
    lookups: Sequence[LookupGradient], implementation: str | None
) -> tuple[Entries, jax.Array]:
    """Is `_merge` followed by a sort. A single lookup sorts faster, because its ids are grouped by table."""
    (cotangent, request), *others = lookups
    if others or math.prod(request.ids.shape[:-1]) != 1:
        entries, cotangent = _merge(lookups, implementation)
        return sort_entries(entries, no_key=request.plan.no_key, implementation=implementation), cotangent
    check_addressable(cotangent.size, request.plan.unit)
    return jax.tree.map(jnp.ravel, request).sorted_entries(implementation), cotangent.ravel()


def is_finite(
    lookups: Sequence[LookupGradient], placement: Placement, implementation: str | None
) -> jax.Array:
    """Returns whether every gradient that reaches a row of a sharding group is finite.

    Padding and skipped ids reach no row, so their gradients are ignored.
    """
    if not lookups:
        return jnp.array(True)
    return placement.map(_is_finite, (), _devices_first(lookups), implementation=implementation).all()


def _is_finite(_: object, lookups: Sequence[LookupGradient], implementation: str | None) -> jax.Array:
    plan = lookups[0].request.plan
    (keys, output_offsets, id_weights), cotangent = _merge(lookups, implementation)
    bad_units = ~jnp.isfinite(cotangent.reshape(-1, plan.unit)).all(1)
    bad_before = jnp.cumulative_sum(bad_units.astype(jnp.int32), include_initial=True)
    starts = jnp.array(plan.first_keys[:-1], jnp.int32)  # never empty: that can crash jax 0.11's shard_map
    stack = jnp.searchsorted(starts, keys, side="right", method="compare_all") - 1
    ends = output_offsets + jnp.array([dim // plan.unit for _, dim in plan.shapes], jnp.int32)[stack]
    bad = bad_before[ends] > bad_before[output_offsets]
    if id_weights is not None:
        bad |= ~jnp.isfinite(id_weights)
    return ~(bad & (keys != plan.no_key)).any()


def _devices_first(lookups: Sequence[LookupGradient]) -> Sequence[LookupGradient]:
    if not lookups[0].request.is_routed:
        return lookups
    return [
        jax.tree.map(lambda x, at=lookup.request.ids.ndim - 2: jnp.moveaxis(x, at, 0), lookup)
        for lookup in lookups
    ]


def _merge(lookups: Sequence[LookupGradient], implementation: str | None) -> tuple[Entries, jax.Array]:
    """Concatenates the entries of all lookups, and their flattened cotangents.

    The output offsets point into the concatenated cotangent. The entries of a faulty lookup read no row.
    """
    unit = lookups[0].request.plan.unit
    check_addressable(sum(lookup.cotangent.size for lookup in lookups), unit)
    located, base = [], 0
    for cotangent, request in lookups:
        leading = request.ids.shape[:-1]
        copies = math.prod(leading)
        requests = jax.tree.map(lambda x, n=copies: x.reshape(n, x.shape[-1]), request)
        if copies == 1:
            entries = jax.tree.map(lambda x: x[0], requests).entries(implementation, unless_faulty=True)
        else:
            entries = jax.vmap(lambda one: one.entries(implementation, unless_faulty=True))(requests)
            starts = jnp.arange(copies, dtype=jnp.int32)[:, None] * (cotangent.size // copies // unit)
            entries = jax.tree.map(
                jnp.ravel, entries._replace(output_offsets=entries.output_offsets + starts)
            )
        located.append(entries._replace(output_offsets=entries.output_offsets + base))
        base += cotangent.size // unit
    if any(entries.id_weights is not None for entries in located):
        located = [
            x._replace(id_weights=jnp.ones(len(x.keys), jnp.float32)) if x.id_weights is None else x
            for x in located
        ]
    merged = jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *located)
    return merged, jnp.concatenate([lookup.cotangent.ravel() for lookup in lookups])
