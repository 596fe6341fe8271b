"""Reinitializes rows and their optimizer state, as when an id is retired and its row is reused."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxembed.data.keys import device_words
from jaxembed.data.validation import abridge, check_key
from jaxembed.optim.state import per_row_state
from jaxembed.tables.initializers import Initializer, RowInitializer, scaled_normal
from jaxembed.tables.managed.finding import find_in_table
from jaxembed.tables.rows import checked_ids, read_rows, write_rows
from jaxembed.tables.search import find_key_maps, find_stacks
from jaxembed.tables.support import check_not_offloaded


def reset_rows(
    tx: optax.GradientTransformation,
    params: Any,
    state: Any,
    ids: Mapping[str, Any],
    key: jax.Array | None = None,
    *,
    init: Initializer = scaled_normal,
) -> tuple[Any, Any]:
    """Resets chosen rows and their optimizer state. Under `jit` with donation, it works in place.

    Args:
      tx: the optimizer. The rows' state becomes what its `init` gives; step counts are kept.
      params: a pytree that holds the tables.
      state: the state of `tx`.
      ids: a dict from table names to the rows to reset. Entries of -1 are padding. For a managed table
        they are raw keys, as in `Tables.find`, which keep their rows.
      key: the rows become what `Tables.create` gives with this key and `init`; without one, zeros.
      init: as in `Tables.create`. A spec's own `init` is not used unless it is passed here too.

    Returns:
      The new `params` and `state`.
    """
    if not isinstance(ids, Mapping):
        raise TypeError(f"`ids` must be a dict from table names to row numbers, but got {ids!r:.80}.")
    leaves, tree = jax.tree.flatten(params)
    places = [(leaf, table, span) for leaf, span in find_stacks(params) for table in span.tables]
    names, chosen = [table.name for _, table, _ in places], {}
    for name in ids:
        if names.count(name) != 1:
            raise ValueError(f"`ids` names {name!r}, which must be just one of the tables: {abridge(names)}.")
        leaf, table, span = places[names.index(name)]
        check_not_offloaded(span.layout, [name], "use TableCache.reset_rows")
        if table.ids:
            (key_map,) = (x.of(leaves) for x in find_key_maps(params) if x.owner == span.owner)
            chosen[name] = find_in_table(
                span.layout, key_map, name, device_words(f"ids[{name!r}]", ids[name])
            )
        else:
            chosen[name] = checked_ids(f"ids[{name!r}]", ids[name], table)
        values = jnp.zeros((len(chosen[name]), table.dim), jnp.float32)
        if key is not None:
            fresh = RowInitializer.of(check_key(key), [table], init)
            values = fresh.make(jnp.zeros(len(values), int), chosen[name])
        leaves[leaf] = write_rows(leaves[leaf], span, name, chosen[name], values)
    params = jax.tree.unflatten(tree, leaves)
    return params, _reset_state(tx, params, state, chosen)


def _reset_state(tx: optax.GradientTransformation, params: Any, state: Any, ids: dict[str, jax.Array]) -> Any:
    targets = [
        (leaf, (span, table.name, ids[table.name]))
        for leaf, span in per_row_state(state)
        for table in span.tables
        if table.name in ids
    ]
    leaves, tree = jax.tree.flatten(state)

    @jax.jit  # so that only these rows of the fresh state are made
    def fresh_rows(params: Any) -> list[jax.Array]:
        fresh = jax.tree.leaves(tx.init(params))
        if [jnp.shape(x) for x in fresh] != [jnp.shape(x) for x in leaves]:
            raise ValueError("`state` is not that of `tx` for these `params`; make it with tx.init(params).")
        return [read_rows(fresh[leaf], *rows) for leaf, rows in targets]

    for (leaf, rows), values in zip(targets, fresh_rows(params), strict=True):
        leaves[leaf] = write_rows(leaves[leaf], *rows, values)
    return jax.tree.unflatten(tree, leaves)
