"""Reports ids that lie outside their table."""

import dataclasses
import functools
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.ops.segments import row_of_each
from jaxembed.packing import is_traced
from jaxembed.spread import drop_axis, on_devices
from jaxembed.tables.cached import offloaded
from jaxembed.tables.request import Request
from jaxembed.tables.specs import Layout

type Policy = Literal["skip", "warn", "error"]


def report_bad_ids(
    request: Request, policy: Policy, layout: Layout, mesh: jax.sharding.Mesh | None = None
) -> Request:
    """Warns or raises if the policy asks for it: at once, or under `jit` when the returned request runs.

    On a `mesh`, every device reports the whole batch, so that none is left waiting for one that raised.
    """
    if policy not in ("skip", "warn", "error"):
        raise ValueError(f'`bad_ids` must be "skip", "warn" or "error", but got {policy!r}.')
    if policy == "skip" or request.is_empty:
        return request
    heights = tuple(
        0 if f is None else (offloaded(layout, f.table) or layout.positions[f.table][0]).rows
        for f in request.inputs
    )
    if mesh is None:
        offsets = _check(request, _count(request), policy, heights)
    else:
        spec = jax.P(mesh.axis_names) if request.ids.ndim > 1 else jax.P()
        bare = dataclasses.replace(request, weights=None)
        counts = on_devices(mesh, _count_shard, (bare,), spec, jax.P(), axes=mesh.axis_names)
        if is_traced(counts):
            offsets = on_devices(
                mesh, _check, (bare, counts), (spec, jax.P()), spec, policy=policy, heights=heights
            )
        else:
            offsets = _check(request, counts, policy, heights)
    return dataclasses.replace(request, offsets=offsets)


def _check(request: Request, counts: jax.Array, policy: Policy, heights: tuple[int, ...]) -> jax.Array:
    """The request's offsets, once the counts have been reported."""
    names = [None if feature is None else feature.name for feature in request.inputs]
    report = functools.partial(_report, policy, names, heights)
    if not is_traced(counts):
        report(counts)
    elif policy == "warn":
        jax.debug.callback(report, counts)
    else:
        # The error of a callback with effects would be raised again by every later `effects_barrier`.
        zero = jax.pure_callback(
            lambda counts: report(counts) or np.int32(0), np.int32(0), counts, vmap_method="sequential"
        )
        return request.offsets + zero
    return request.offsets


def _count_shard(request: Request, axes: tuple[Any, ...]) -> jax.Array:
    return lax.psum(_count(drop_axis(request)), axes) if request.ids.ndim > 1 else _count(request)


def _count(request: Request) -> jax.Array:
    """The number of bad ids of each feature."""
    ids = request.ids
    edges = jnp.clip(request.feature_offsets(), 0, len(ids))
    heights = jnp.array([slot.rows for slot in request.plan.slots]).at[row_of_each(edges, len(ids))]
    bad = (ids < 0) | (ids >= heights.get(mode="clip"))
    return jnp.diff(jnp.cumulative_sum(bad.astype(jnp.int32), include_initial=True)[edges])


def _report(policy: Policy, names: list[str | None], heights: tuple[int, ...], counts: jax.Array) -> None:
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
    warnings.warn(message, RuntimeWarning, stacklevel=5)
