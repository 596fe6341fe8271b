"""The gradient of keys that have no row yet. The update applies it, so norms and checks must count it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.ops import update
from jaxembed.ops.segments import lexical_order, run_starts
from jaxembed.tables import lookup_gradients as merging
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.placement import ONE_DEVICE
from jaxembed.tables.request import Request


def number_new_keys(requests: Sequence[Request]) -> list[jax.Array]:
    """Numbers the distinct keys without a row, across all requests. Other positions get -1."""
    keyed = [(x.ids, x.keys) for x in requests if x.keys]
    if not keyed:
        return [jnp.full_like(x.ids, -1) for x in requests]
    rows, keys = jax.tree.map(lambda *x: jnp.concatenate([y.ravel() for y in x]), *keyed)
    columns = jnp.where(rows < 0, keys.tables, 0), keys.words[::2], keys.words[1::2]
    order = lexical_order(*columns)
    runs = jnp.cumsum(jnp.stack([run_starts(x[order]) for x in columns]).any(0), dtype=jnp.int32) - 1
    numbers = jnp.where(columns[0] > 0, jnp.zeros_like(runs).at[order].set(runs, unique_indices=True), -1)
    parts = iter(lax.split(numbers, [ids.size for ids, _ in keyed]))
    return [next(parts).reshape(x.ids.shape) if x.keys else jnp.full_like(x.ids, -1) for x in requests]


def squared_norm(
    lookups: Sequence[LookupGradient], layout: Layout, stacks: tuple[int, ...], implementation: str | None
) -> jax.Array:
    """Returns the squared norm of the new keys' gradient in `stacks`, given the senders' lookups."""
    count = sum(x.request.ids.size for x in lookups)
    shapes, numbered = tuple((count, dim) for _, dim in layout.shapes), []
    for (cotangent, request), ids in zip(lookups, number_new_keys([x.request for x in lookups]), strict=True):
        features = tuple(x._replace(first_row=0, rows=count * (x.rows > 0)) for x in request.plan.features)
        plan = dataclasses.replace(request.plan, features=features, shapes=shapes)
        numbered.append(LookupGradient(cotangent, dataclasses.replace(request, ids=ids, plan=plan)))
    gradients = merging.sorted_gradients(numbered, shapes, ONE_DEVICE, implementation)
    return update.squared_norm([gradients[at] for at in stacks], implementation)


def is_finite(lookups: Sequence[LookupGradient], implementation: str | None) -> jax.Array:
    """Returns whether the new keys' gradient is finite, given the senders' lookups."""
    at_row_0 = [
        LookupGradient(x, dataclasses.replace(y, ids=jnp.where((y.keys.tables > 0) & (y.ids < 0), 0, -1)))
        for x, y in lookups
        if y.keys
    ]
    return merging.is_finite(at_row_0, ONE_DEVICE, implementation)
