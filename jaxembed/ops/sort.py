"""The ops that start a backward pass: they list entries in the order of their rows."""

import jax
from jax import lax

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.backends.dispatch import op
from jaxembed.ops.lookup import locate
from jaxembed.ops.segments import sort_with_order


@op("sort")
def sort_entries(entries: Entries, *, no_key: int) -> Entries:
    """Sorts keys of 0 to `no_key`. The sort is stable, which fixes the order of every later sum."""
    if entries.id_weights is None:
        return Entries(*lax.sort_key_val(entries.keys, entries.output_offsets), None)
    # XLA has its fast radix sort for pairs only.
    keys, order = sort_with_order(entries.keys)
    output_offsets, id_weights = (
        x.at[order].get(mode="promise_in_bounds") for x in (entries.output_offsets, entries.id_weights)
    )
    return Entries(keys, output_offsets, id_weights)


@op("sort")
def sorted_entries(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    faults: jax.Array | None,
    *,
    plan: LookupPlan,
) -> Entries:
    """Returns the entries of `locate`, sorted stably by key."""
    entries = locate.xla(ids, offsets, weights, divisors, variable_batch, faults, plan=plan)
    return sort_entries.xla(entries, no_key=plan.no_key)
