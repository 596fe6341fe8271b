"""Finds the first occurrence of each row among the lookups of a gradient."""

import dataclasses
import functools
import math
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.autodiff.new_keys import number_new_keys
from jaxembed.ops.segments import run_starts
from jaxembed.tables import pipeline
from jaxembed.tables.id_maps import first_rows
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.request import Request

_NO_ROW = 2**31 - 1


def keep_first(
    lookups: Sequence[LookupGradient],
    layout: Layout,
    features: Container[str] | None,
    implementation: str | None,
) -> list[LookupGradient]:
    """Keeps only the first occurrence of each row among the ids of `features`. All other ids become padding.

    Only a sender's request has the ids in their original order. So for sharded tables, the owners' logs are
    discarded, and the filtered ids are routed to the owners again.
    """
    if not (senders := [x for x in lookups if not x.request.is_routed]):
        return []
    requests = [dataclasses.replace(x.request.bare(), faults=None) for x in senders]
    firsts = layout.placements[0].map_replicated(_firsts, requests, layout=layout, features=features)
    kept = []
    for (cotangent, request), is_first in zip(senders, firsts, strict=True):
        keys = request.keys and request.keys._replace(tables=jnp.where(is_first, request.keys.tables, 0))
        request = dataclasses.replace(request, ids=jnp.where(is_first, request.ids, -1), keys=keys)
        kept += pipeline.gradients(layout, request, cotangent, implementation)
    return kept


def _firsts(requests: Sequence[Request], layout: Layout, features: Container[str] | None) -> list[jax.Array]:
    """Marks the ids of each request that are the first occurrence of their row, or of their new key."""
    keys, turns, before = [], [], 0
    for request, numbers in zip(requests, number_new_keys(requests), strict=True):
        flat = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (request, numbers))
        key, feature = jax.vmap(functools.partial(_keys, layout, features))(*flat)
        copies = math.prod(request.ids.shape[: -1 - request.is_split])
        copy = jnp.arange(len(key), dtype=jnp.int32)[:, None] // (len(key) // copies)
        keys.append(key.ravel())
        turns.append((before + copy * len(request.inputs) + feature).ravel())
        before += copies * len(request.inputs)
    # A split batch is ordered by device first. Sorting by `turns` too restores its order by feature.
    operands = [jnp.concatenate(x) for x in (keys, turns)[: 1 + any(x.is_split for x in requests)]]
    ordered, *_, order = lax.sort([*operands, lax.iota(jnp.int32, len(operands[0]))], num_keys=len(operands))
    is_first = (
        jnp.zeros(len(order), bool)
        .at[order]
        .set(run_starts(ordered) & (ordered != _NO_ROW), unique_indices=True)
    )
    masks = jnp.split(is_first, np.cumsum([len(x) for x in keys[:-1]], dtype=int))
    return [mask.reshape(x.ids.shape) for x, mask in zip(requests, masks, strict=True)]


def _keys(
    layout: Layout, features: Container[str] | None, request: Request, new_keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each id's row, numbered across all tables (or `_NO_ROW`), and the index of its feature.

    The keys that have no row yet, whose numbers are in `new_keys`, get negative rows.
    """
    starts, feature = first_rows(layout.tables), request.feature_of_each_id().astype(jnp.int32)
    facts = [
        (starts[spec.table], x.rows) if spec and (features is None or spec.name in features) else (0, 0)
        for spec, x in zip(request.inputs, request.plan.features, strict=True)
    ]
    (start, rows), position = jnp.array(facts, jnp.int32)[feature].T, lax.iota(jnp.int32, len(request.ids))
    inside = (position >= request.offsets[0]) & (position < request.offsets[-1])
    found = jnp.where(inside & (request.ids >= 0) & (request.ids < rows), start + request.ids, _NO_ROW)
    return jnp.where((new_keys >= 0) & (rows > 0), -1 - new_keys, found), feature
