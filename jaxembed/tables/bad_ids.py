"""Reports ids that lie outside their table."""

import dataclasses
import functools
import warnings
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.ops.segments import row_of_each
from jaxembed.packing import is_traced
from jaxembed.tables.request import Request

type Policy = Literal["skip", "warn", "error"]


def report_bad_ids(request: Request, policy: Policy) -> Request:
    """Warns or raises if the policy asks for it: at once, or under `jit` when the returned request runs."""
    if policy not in ("skip", "warn", "error"):
        raise ValueError(f'`bad_ids` must be "skip", "warn" or "error", but got {policy!r}.')
    if policy == "skip" or request.is_empty:
        return request
    counts = _count(request)
    names = [None if feature is None else feature.name for feature in request.inputs]
    report = functools.partial(_report, policy, names, [slot.rows for slot in request.plan.slots])
    if not is_traced(counts):
        report(counts)
    elif policy == "warn":
        jax.debug.callback(report, counts)
    else:
        # The error of a callback with effects would be raised again by every later `effects_barrier`.
        zero = jax.pure_callback(
            lambda counts: report(counts) or np.int32(0), np.int32(0), counts, vmap_method="sequential"
        )
        return dataclasses.replace(request, offsets=request.offsets + zero)
    return request


def _count(request: Request) -> jax.Array:
    """The number of bad ids of each feature."""
    ids = request.ids
    edges = jnp.clip(request.feature_offsets(), 0, len(ids))
    heights = jnp.array([slot.rows for slot in request.plan.slots]).at[row_of_each(edges, len(ids))]
    bad = (ids < 0) | (ids >= heights.get(mode="clip"))
    return jnp.diff(jnp.cumulative_sum(bad.astype(jnp.int32), include_initial=True)[edges])


def _report(policy: Policy, names: list[str | None], heights: list[int], counts: jax.Array) -> None:
    found = [
        f"feature {name!r} has {count} outside [0, {height})"
        for name, height, count in zip(names, heights, np.asarray(counts), strict=True)
        if name is not None and count > 0
    ]
    if not found:
        return
    message = (
        f"Bad ids: {'; '.join(found)}. Enlarge the table, map ids into it with jaxembed.hash_ids, "
        'or pass bad_ids="skip" to ignore them.'
    )
    if policy == "error":
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=4)
