"""Chooses the row of each saved key in a managed table of another size."""

from typing import Any, NamedTuple

import numpy as np

from jaxembed.backends.buckets import BUCKET, HIGH, LOW, SEEN, USES, home_of, key_hash
from jaxembed.checkpoint import key_maps, streaming
from jaxembed.data.specs import Managed, TableSpec
from jaxembed.tables.managed import on_host


class Moves(NamedTuple):
    sources: np.ndarray  # for each row of the new table, the saved row that goes there, or -1
    reach: int
    dropped: int  # the number of keys that got no row


def plan(saved: Any, step: int, policy: Managed, table: TableSpec) -> Moves:
    """Places the unexpired keys of the `saved` entries, whose table had `policy` and `step` updates.

    The result depends on nothing else, so a later call that restores only optimizer state gets the same.
    """
    assert table.ids is not None
    rows, entries = _live(saved, step, (policy, table.ids))
    sources = np.full(table.rows, -1, np.int32)
    if len(rows) <= table.rows:
        keys = key_maps.keys_in(entries)
        del entries
        placed, reach = on_host.place(keys, np.ones(table.rows, bool))
        sources[placed] = rows
        return Moves(sources, reach, 0)
    if entries.shape[1] == SEEN:
        raise ValueError(
            f"Table {table.name!r} has {table.rows:,} rows in `target`, but was saved with {len(rows):,} "
            "keys, and quantized tables have no scores to choose among them. Give it more rows, or resize "
            "the table that it was made from, and quantize that again."
        )
    # Each bucket keeps its own best keys. Filling every row would move keys far from home, and slow misses.
    homes = home_of(key_hash(entries[:, LOW], entries[:, HIGH]), np.array([table.rows]))
    scores = (SEEN, USES) if table.ids.evict == "lfu" else (SEEN,)
    order = np.lexsort([*(~entries[:, column] for column in scores), homes])
    homes = homes[order]
    ranks = np.arange(len(homes)) - np.searchsorted(homes, homes)
    stays = ranks < np.minimum(BUCKET, table.rows - homes)
    sources[homes[stays] + ranks[stays]] = rows[order[stays]]
    return Moves(sources, 0, len(rows) - int(stays.sum()))


def _live(saved: Any, step: int, policies: tuple[Managed, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the entries of the keys that have expired under none of the policies."""
    rows, entries = [], []
    for window in streaming.windows(saved, 0, saved.shape[0]):
        values = saved[window, :]
        is_live = key_maps.keys_in(values) != -1
        for policy in policies:
            is_live &= ~key_maps.expired(values, step, policy)
        rows.append(np.flatnonzero(is_live).astype(np.int32) + window.start)
        entries.append(values[is_live])
    return np.concatenate(rows), np.concatenate(entries)
