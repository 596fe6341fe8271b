"""Finds the rows of a table that score highest for each query, one block of rows at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.data import faults, keys, meshes, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.ops import selection, varying
from jaxembed.ops.jagged import checks
from jaxembed.ops.quantize.stacks import decode
from jaxembed.ops.segments import row_of_each
from jaxembed.ops.similarity import inverse_length, unit_length
from jaxembed.tables.base import TableSet, check_tables
from jaxembed.tables.gradient_log import unwrapped
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.finding import find_in_table
from jaxembed.tables.managed.key_map import map_span
from jaxembed.tables.managed.on_host import live_words
from jaxembed.tables.rows import read_rows
from jaxembed.tables.support import check_not_offloaded

_BLOCK = 2**24  # the most scores, or decoded numbers, that are held at a time
_SYMBOLIC_BATCH = 1024  # the number of queries that blocks are sized for, in an export for any number


class _Search(NamedTuple):
    """The static part of a search."""

    layout: Layout
    table: str
    k: int
    normalize: bool
    precision: Any


def top_k(
    tables: TableSet,
    table: str,
    queries: Any,
    k: int,
    *,
    exclude: Jagged | None = None,
    normalize: bool = False,
    precision: Any = "highest",
) -> tuple[jax.Array, jax.Array]:
    """Finds the `k` rows of a table that have the largest dot product with each query.

    The search is exact, and never copies the table. Of equal scores the earlier row wins, and NaN comes
    first. The results are constants for differentiation; look the ids up to train on them.

    Args:
      tables: a `Tables` or `QuantizedTables`, which may be sharded. Pruned ids are never returned.
      table: the name of the table to search.
      queries: floats `[batch, dim]`.
      k: how many rows to return for each query.
      exclude: for each query, ids that it must not get, such as its user's history. For a managed table
        they are raw keys, as in a lookup.
      normalize: whether to scale the queries and the rows to unit length, so that the scores are cosines.
      precision: as for `jax.numpy.dot`. On a GPU, "default" is faster, and multiplies as TF32.

    Returns:
      Float32 scores `[batch, k]`, the highest first, and their int32 ids. If fewer than `k` rows are left,
      the rest have the score -inf and the id -1. A managed table gives its keys as `split_keys` does, in
      uint32 `[batch, k, 2]`; `np.asarray(ids).view(np.int64)[..., 0]` joins them.

    >>> import jaxembed as je
    >>> tables = je.Tables.from_arrays({"item": jnp.array([[1.0], [9.0], [5.0]])})
    >>> scores, ids = top_k(tables, "item", [[1.0], [-1.0]], 2, exclude=Jagged.from_lists([[], [0]]))
    >>> scores.tolist(), ids.tolist()
    ([[9.0, 5.0], [-5.0, -9.0]], [[1, 2], [2, 1]])
    """
    check_tables(tables)
    layout = tables.layout
    spec, stack, _ = layout.position("table", table)
    check_not_offloaded(layout, [table], "search a resident copy, made from TableCache.to_arrays")
    if isinstance(queries, Jagged):
        raise TypeError(
            "`queries` must be an array [batch, dim], but got a Jagged; pass one value of each row."
        )
    (queries,) = checks.as_floats(queries=packing.as_array("queries", queries))
    checks.check_shape("queries", queries, "batch", spec.dim)
    if (k := validation.whole_number("k", k, 1)) > (rows := layout.whole[table].rows):
        raise ValueError(f"`k` is {k}, but table {table!r} has only {rows} rows; ask for fewer.")
    excluded, fault = _excluded(tables, table, meshes.gathered(exclude), queries.shape[0])
    search = _Search(
        layout, table, k, validation.as_flag("normalize", normalize), checks.as_precision(precision)
    )
    remapped = (
        tables.find(table, lax.iota(jnp.int32, rows)) if layout.whole[table] in layout.id_map.pruned else None
    )
    arrays = lax.stop_gradient((unwrapped(tables.stacks)[stack], queries))
    run = functools.partial(_search, search=search)
    if meshes.is_sharded(queries) and layout.placements[stack].kind is None:
        # Every device has the whole table, so XLA can give each its own queries.
        run = jax.sharding.auto_axes(run, out_sharding=meshes.sharding_of_samples(queries))
    return run(*arrays, excluded, remapped, tables.key_map if spec.ids else None, fault)


def _excluded(tables: TableSet, table: str, exclude: Any, batch: int) -> tuple[Any, Fault]:
    """Returns the query and the id of each exclusion. For a managed table, the id is the key's row."""
    if exclude is None:
        return None, False
    spec = tables.layout.whole[table]
    fault = checks.check_jagged("exclude", exclude)
    checks.check_row_counts(queries=batch, exclude=checks.row_count(exclude))
    if not exclude.capacity:
        return None, fault
    if not (has_words := keys.holds_words(exclude)):
        packing.check_index_vector("exclude.values", exclude.values)
    query = row_of_each(exclude.offsets, exclude.capacity)
    if spec.ids:
        ids = find_in_table(tables.layout, tables.key_map, table, keys.words_of(exclude.values, has_words))
    else:
        ids = packing.narrow_ids(keys.narrowed(exclude).values)
        problem = f"`exclude` has an id outside the {spec.rows} rows of table {table!r}; pad with -1 instead."
        fault |= faults.found((query < batch) & ((ids < -1) | (ids >= spec.rows)), problem)
    return (query, ids), fault


@functools.partial(jax.jit, static_argnames="search")
def _search(
    stack: Any, queries: jax.Array, excluded: Any, remapped: Any, key_map: Any, fault: Any, search: _Search
) -> tuple[jax.Array, jax.Array]:
    layout, table = search.layout, search.table
    spec, at, _ = layout.positions[table]
    placement, is_live = layout.placements[at], None
    if key_map is not None:
        words, span = live_words(layout, key_map), map_span(layout)
        is_live = read_rows(
            span.placement.map_rows(_has_key, words), span, table, lax.iota(jnp.int32, spec.rows)
        )
    queries = placement.constrain(queries, False).astype(jnp.float32)
    given = placement.per_device(
        (unit_length(queries) if search.normalize else queries, excluded, remapped, is_live)
    )
    found = placement.map(_search_shard, [stack], *given, search=search)
    scores, ids = (placement.constrain(x, False) for x in found)
    if scores.ndim > 2:  # each device has found its own best
        scores, ids = selection.best_of(jnp.hstack(scores), jnp.hstack(ids), search.k)
    ids = jnp.where((scores == -jnp.inf) | fault, -1, ids)
    if key_map is not None:
        found = read_rows(words, span, table, ids.ravel()).reshape(*ids.shape, 2)
        ids = jnp.where(ids[..., None] < 0, -1, found).astype(jnp.uint32)
    return jnp.where(fault, jnp.nan, scores), ids


def _has_key(words: jax.Array) -> jax.Array:
    return (words != -1).any(1)


def _search_shard(
    stored: Sequence[Any], queries: jax.Array, excluded: Any, remapped: Any, is_live: Any, search: _Search
) -> tuple[jax.Array, jax.Array]:
    """Searches one device's rows. In a pruned table, it goes through all ids to find those of its rows."""
    layout, k = search.layout, search.k
    spec, _, first_row = layout.positions[search.table]
    placement, first_device, each = layout.router.shards(spec)
    is_by_column, device = placement.column_shards > 1, placement.device_index()
    # The table's first row on this device. One that holds none of its rows gets a number outside the table.
    first = 0 if is_by_column else jnp.clip(device - first_device, -1, -(-spec.rows // each)) * each
    start, count = (first, each) if remapped is None else (0, len(remapped))
    batch = _SYMBOLIC_BATCH if validation.is_symbolic(queries.shape[0]) else len(queries)
    length = min(max(_BLOCK // max(batch, spec.dim), k), count)
    length += -length % selection.RUN
    if is_by_column:
        width = spec.dim // placement.column_shards
        queries = lax.dynamic_slice_in_dim(queries, device * width, width, 1)
    summed = placement.total if is_by_column else lambda x: x

    def add_block(number: jax.Array, best: Any) -> tuple[jax.Array, jax.Array]:
        lowest = start + number * length
        ids = rows = lowest + jnp.arange(length, dtype=jnp.int32)
        if remapped is not None:
            rows = remapped.at[ids].get(mode="fill", fill_value=-1)
        is_own = (rows >= jnp.maximum(first, 0)) & (rows < spec.rows) & (rows - first < each)
        if is_live is not None:
            is_own &= is_live.at[rows].get(mode="clip")
        values = decode(jax.tree.map(lambda x: x.at[rows - first + first_row].get(mode="clip"), stored[0]))
        scores = summed(jnp.matmul(queries, values.T, precision=search.precision))
        if search.normalize:
            scores *= inverse_length(summed(jnp.square(values).sum(1)))[None]
        is_own &= not is_by_column or device == 0  # by column, only the first device reports
        scores = jnp.where(is_own[None], scores, -jnp.inf)
        if excluded is not None:
            scores = scores.at[excluded[0], excluded[1] - lowest].set(
                -jnp.inf, mode="drop", wrap_negative_indices=False
            )
        return selection.add_scores(best, scores, lowest)

    nothing = (
        jnp.full((queries.shape[0], k), -jnp.inf, jnp.float32),
        jnp.full((queries.shape[0], k), -1, jnp.int32),
    )
    nothing = varying.vary_alike((nothing, stored, queries, excluded))[0]
    return lax.fori_loop(np.int32(0), np.int32(-(-count // length)), add_block, nothing)
