"""The ops that start a backward pass: they list entries in the order of their rows."""

import jax

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.backends.dispatch import op
from jaxembed.ops.lookup import locate
from jaxembed.ops.update import sort_entries


@op("sort")
def ordered_entries(entries: Entries, *, no_key: int) -> Entries:
    """Sorts any entries stably by their keys, which are from 0 to `no_key`."""
    return sort_entries(entries)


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
    return sort_entries(locate.xla(ids, offsets, weights, divisors, variable_batch, faults, plan=plan))
