"""Merges the lookups that make up a gradient into one sorted list."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.descriptors import Entries
from jaxembed.ops import update
from jaxembed.ops.update import RowGradient
from jaxembed.sharding import update as spread_update
from jaxembed.sharding.placement import Spread, on_devices
from jaxembed.tables.request import Request, check_addressable

type Shapes = tuple[tuple[int, int], ...]


class LookupGradient(NamedTuple):
    """One lookup's share of a gradient. `scan`, `vmap` and `shard_map` add leading axes, which are summed."""

    cotangent: jax.Array
    request: Request


def lookup_gradient(cotangent: jax.Array, request: Request) -> LookupGradient:
    """Leaves out of the request what only the forward pass reads."""
    divisors = request.divisors if request.plan.divides else None
    return LookupGradient(cotangent, dataclasses.replace(request, decay=None, divisors=divisors))


def sorted_gradients(
    parts: Sequence[LookupGradient], shapes: Shapes, spread: Spread | None, implementation: str | None
) -> list[RowGradient]:
    """Merges the parts of one bank with one sort, and gives each of its stacks a view of the result."""
    if spread is None or not parts:
        gradients = _sort(parts, shapes, implementation)
    else:
        each = jax.P(spread.axes)
        options: dict[str, Any] = {"shapes": shapes, "spread": spread, "implementation": implementation}
        gradients = on_devices(spread.mesh, _sort_shard, (_devices_first(parts),), each, each, **options)
    return gradients


def _sort_shard(
    parts: Sequence[LookupGradient], shapes: Shapes, spread: Spread, implementation: str | None
) -> list[RowGradient]:
    if spread.kind != "replicated" or spread.devices == 1:
        return _sort(parts, shapes, implementation)
    # Every replica needs every device's gradient, which travels in the form that has fewer bytes.
    gathered = spread.devices * sum(x.size for x in jax.tree.leaves(parts))
    if 2 * sum(rows * (dim + 1) for rows, dim in shapes) > gathered:
        return _sort(lax.all_gather(parts, spread.axes, tiled=True), shapes, implementation)
    return [
        spread_update.summed_over(x, spread.axes, implementation) if len(x.entries.keys) else x
        for x in _sort(parts, shapes, implementation)
    ]


def _sort(parts: Sequence[LookupGradient], shapes: Shapes, implementation: str | None) -> list[RowGradient]:
    nothing = jnp.zeros(0, jnp.int32)
    gradients = [RowGradient(Entries(nothing, nothing, None), jnp.zeros(0), 1, 0, shape) for shape in shapes]
    if not parts:
        return gradients
    plan = parts[0].request.plan
    entries, cotangent = merge(parts, implementation)
    entries = update.sort_entries(entries)
    read = {stack for part in parts for stack in part.request.plan.stacks_read}
    for stack in read:
        gradients[stack] = RowGradient(
            entries, cotangent, plan.unit, plan.first_keys[stack], shapes[stack], len(read)
        )
    return gradients


def is_finite(
    parts: Sequence[LookupGradient], spread: Spread | None, implementation: str | None
) -> jax.Array:
    """Whether all that reaches a row of one bank is finite. Padding and skipped ids do not count."""
    if not parts:
        return jnp.array(True)
    if spread is None:
        return _is_finite((), parts, implementation)
    return spread.map(_is_finite, (), _devices_first(parts), implementation=implementation).all()


def _is_finite(_: object, parts: Sequence[LookupGradient], implementation: str | None) -> jax.Array:
    plan = parts[0].request.plan
    (keys, output_offsets, id_weights), cotangent = merge(parts, implementation)
    bad_units = ~jnp.isfinite(cotangent.reshape(-1, plan.unit)).all(1)
    bad_before = jnp.cumulative_sum(bad_units.astype(jnp.int32), include_initial=True)
    starts = jnp.array(plan.first_keys[:-1], jnp.int32)  # an empty one can crash jax 0.11's shard_map
    stack = jnp.searchsorted(starts, keys, side="right", method="compare_all") - 1
    ends = output_offsets + jnp.array([dim // plan.unit for _, dim in plan.shapes])[stack]
    bad = bad_before[ends] > bad_before[output_offsets]
    if id_weights is not None:
        bad |= ~jnp.isfinite(id_weights)
    return ~(bad & (keys != plan.no_key)).any()


def _devices_first(parts: Sequence[LookupGradient]) -> list[LookupGradient]:
    return [
        jax.tree.map(lambda x, at=part.request.ids.ndim - 2: jnp.moveaxis(x, at, 0), part) for part in parts
    ]


def merge(parts: Sequence[LookupGradient], implementation: str | None) -> tuple[Entries, jax.Array]:
    """The entries of all parts, with places that point into their cotangents laid end to end.

    Those of a faulty part read no row.
    """
    unit = parts[0].request.plan.unit
    check_addressable(sum(part.cotangent.size for part in parts), unit)
    located, base = [], 0
    for cotangent, request in parts:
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
    return merged, jnp.concatenate([part.cotangent.ravel() for part in parts])
