"""The op that finds the faulty positions of a sequence lookup."""

import jax
import jax.numpy as jnp

from jaxembed.backends.descriptors import FaultBits, LookupPlan
from jaxembed.backends.dispatch import op
from jaxembed.ops.lookup import is_outside


@op("screen")
def mark_ids(
    ids: jax.Array,
    edges: jax.Array,
    of_inputs: jax.Array | None,
    faults: jax.Array,
    *,
    plan: LookupPlan,
    bits: FaultBits,
) -> tuple[jax.Array, jax.Array]:
    """Returns 1 for each position, or NaN if it is faulty, and `faults` with `bits.bad_id` if an id is bad.

    Input `i` spans `edges[i]:edges[i + 1]`. If it is read, all its ids are faulty when it ends past the
    buffer or when `of_inputs[i]` is not 0. `faults` is an int32 of shape `[1]`.
    """
    position = jnp.arange(ids.shape[0], dtype=jnp.int32)
    feature = (
        jnp.searchsorted(edges[1:-1], position, side="right", method="scan_unrolled") if len(edges) > 2 else 0
    )
    rows = jnp.array([each.rows for each in plan.features], jnp.int32)[feature]
    is_read = (position >= edges[0]) & (position < edges[-1]) & (rows > 0)
    is_spoiled = (edges[1:] > ids.shape[0]) | (False if of_inputs is None else of_inputs != 0)
    is_bad = is_read & is_outside(ids, rows) & bool(bits.bad_id)
    is_faulty = is_bad | is_read & is_spoiled[feature] | (faults & bits.spoils_all != 0)
    return jnp.where(is_faulty, jnp.nan, jnp.float32(1)), jnp.where(
        is_bad.any(), faults | bits.bad_id, faults
    )
