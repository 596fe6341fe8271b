"""Tells the user what is wrong with a batch."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.validation import is_traced
from jaxembed.ops.lookup import is_outside
from jaxembed.ops.segments import row_of_each
from jaxembed.tables.layout import Layout
from jaxembed.tables.request import Request
from jaxembed.tables.screening import Fault, Policy

_MESSAGES = {
    Fault.OVERFLOW: (
        "The offsets of `ids` run past its capacity, so ids were cut off. Give the call that made it a "
        "larger `capacity`, or find the fault in that call's inputs by running it outside jit."
    ),
    Fault.DISORDER: (
        "The offsets of `ids` are negative or decrease. If they are lengths, use Jagged.from_lengths."
    ),
    Fault.WEIGHT_LENGTHS: "`weights` has other row lengths than `ids`; pack both the same way.",
    Fault.BATCH_SIZES: (
        "`batch_sizes` does not fit. Sizes must be 0 or more and add up to at most the bags, and "
        "`capacity` must hold the sum of batch size times dim."
    ),
    Fault.INVERSE_INDICES: (
        "`inverse_indices` names a bag that its key does not have, or leaves out a key that does not have "
        "a bag for each sample. Count each key's bags from 0, and pad with -1."
    ),
    Fault.STALE_SLOTS: (
        "`ids` and `tables` come from different calls of TableCache.load, so the slots hold other rows. "
        "Look up a batch in the tables that were returned with it."
    ),
}


def report_faults(request: Request, policy: Policy, layout: Layout) -> Request:
    """Raises if a batch that is not traced is faulty, and warns of bad ids if the policy asks for it.

    Under `jit`, the policies "warn" and "error" report through a host callback when the returned request
    runs. On a mesh, every device reports the whole batch, so that none is left waiting for one that raised.
    """
    if request.faults is None:
        return request
    if policy not in ("warn", "error") and (
        is_traced(request.faults) or not np.asarray(request.faults).any()
    ):
        return request
    offsets = layout.router.report(request.bare(), _count, _check, policy=policy)
    return dataclasses.replace(request, offsets=offsets)


def _check(request: Request, counts: jax.Array, policy: Policy) -> jax.Array:
    """Reports the faults in `counts`, and returns the request's offsets.

    Under `jit` with the policy "error", the offsets depend on the callback, so XLA cannot remove it.
    """
    names = [None if feature is None else feature.name for feature in request.inputs]
    report = functools.partial(_report, policy, names, tuple(x.rows for x in request.plan.features))
    if not is_traced(counts):
        report(counts, raises=True)
    elif policy == "warn":
        jax.debug.callback(functools.partial(report, raises=False), counts)
    elif policy == "error":
        # The error of a callback with effects would be raised again by every later `effects_barrier`.
        zero = jax.pure_callback(
            lambda counts: report(counts, raises=True) or np.int32(0),
            np.int32(0),
            counts,
            vmap_method="sequential",
        )
        return request.offsets + zero
    return request.offsets


@jax.jit
def _count(request: Request) -> jax.Array:
    """Returns a flag for each fault in `_MESSAGES`, followed by the number of bad ids of each feature."""
    assert request.faults is not None
    ids = request.ids
    edges = jnp.clip(request.feature_offsets(), 0, len(ids))
    row_counts = jnp.array([feature.rows for feature in request.plan.features], jnp.int32).at[
        row_of_each(edges, len(ids))
    ]
    bad = is_outside(ids, row_counts.get(mode="clip")).astype(jnp.int32)
    found = jnp.minimum(jnp.array([*map(int, _MESSAGES)], jnp.int32) & request.faults, 1)
    return jnp.concatenate(
        [found, jnp.diff(jnp.cumulative_sum(bad, dtype=jnp.int32, include_initial=True)[edges])]
    )


def _report(
    policy: Policy, names: list[str | None], row_counts: tuple[int, ...], counts: jax.Array, *, raises: bool
) -> None:
    found, bad_ids = np.split(np.asarray(counts), [len(_MESSAGES)])
    if found.any():
        message = " ".join(text for text, count in zip(_MESSAGES.values(), found, strict=True) if count)
    elif features := [
        f"feature {name!r} has {count} outside [0, {num_rows})"
        for name, num_rows, count in zip(names, row_counts, bad_ids, strict=True)
        if name is not None and count > 0
    ]:
        raises &= policy != "warn"
        message = (
            f"Bad ids: {'; '.join(features)}. Enlarge the table, map ids into it with jaxembed.hash_ids, "
            'pad with -1, or pass bad_ids="skip" to ignore them.'
        )
    else:
        return
    if raises:
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=5)
