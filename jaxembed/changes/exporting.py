"""Finds the rows that differ between two marks, and copies them to the host."""

import numpy as np

from jaxembed.changes import transfers
from jaxembed.changes.marks import Mark
from jaxembed.changes.records import Changes, TableChanges
from jaxembed.data.keys import from_words
from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.sharding.mesh import to_host
from jaxembed.tables.storage import Tables


def export(tables: Tables, step: int, *, since: Mark) -> tuple[Changes, Mark]:
    """Returns the rows that have changed since a mark, and the mark to pass next time.

    It finds every change, whether training, eviction, expiry, `assign` or a restore made it. It reads the
    whole tables on their devices, a block at a time. Only the changed rows and what a `Mark` holds go to
    the host. A changed row that is not finite is an error, since no replica would take it.

    Args:
      tables: the tables that are trained. For NNX, pass `bags.tables`.
      step: the step that they are at, which must be later than the mark's.
      since: from `Mark.of`, or from an earlier export. It is not changed, and can be used again.

    >>> import jaxembed as je
    >>> tables = je.Tables.from_arrays({"item": np.zeros((100, 2))})
    >>> mark, replica = je.changes.Mark.of(tables, 0), je.changes.Replica.of(tables, 0, "float16")
    >>> changes, mark = export(tables.assign("item", [7], [[1, 2]]), 1, since=mark)
    >>> changes.tables["item"].rows.tolist(), replica.apply(changes).tables.read("item", [7]).tolist()
    ([7], [[1.0, 2.0]])
    """
    if not isinstance(since, Mark):
        raise TypeError(
            f"`since` must be a Mark, but got {since!r:.80}. Call Mark.of(tables, step) at the step that the "
            "changes should start from, and afterwards pass the mark that the last export returned."
        )
    mark = Mark.of(tables, step)
    if mark.step <= since.step:
        raise ValueError(
            f"`step` is {mark.step}, but must be later than that of `since`, which is {since.step}. After "
            "resuming from an older checkpoint, train past that step before exporting."
        )
    if (now := _outline(mark)) != (then := _outline(since)):
        raise ValueError(
            f"`tables` has {abridge(sorted(now - then))} where `since` has {abridge(sorted(then - now))}. "
            "After adding, removing or resizing a table, start again with Mark.of and Replica.of."
        )
    by_table = {table.name: _table_changes(tables, table, since, mark) for table in tables.specs}
    return Changes(since.version, mark.version, by_table), mark


def _outline(mark: Mark) -> set[str]:
    return {
        f"{name}: {len(x)}{' managed' * (name in mark.keys)} rows" for name, x in mark.fingerprints.items()
    }


def _table_changes(tables: Tables, table: TableSpec, since: Mark, mark: Mark) -> TableChanges:
    name = table.name
    differs = from_words(since.fingerprints[name]) != from_words(mark.fingerprints[name])
    if not table.ids:
        rows = np.flatnonzero(differs).astype(np.int32)
        return TableChanges(table.rows, rows, _finite_values(tables, name, rows))
    old, new = from_words(since.keys[name]), from_words(mark.keys[name])
    changed = np.flatnonzero(differs | (old != new)).astype(np.int32)
    rows, freed = changed[new[changed] != -1], changed[new[changed] == -1]
    # A key may have expired and come back in another row, and then it is not removed.
    removed = np.setdiff1d(old[changed], new[rows])
    header = to_host(tables.key_map.header)[tables.layout.managed.index(table)].copy()
    values = _finite_values(tables, name, rows)
    return TableChanges(table.rows, rows, values, new[rows], removed[removed != -1], freed, header)


def _finite_values(tables: Tables, name: str, rows: np.ndarray) -> np.ndarray:
    _, stack, _ = tables.layout.positions[name]
    values = transfers.read(tables.stacks[stack], tables.layout.span(stack), name, rows)
    if (is_bad := ~np.isfinite(values).all(1)).any():
        raise ValueError(
            f"Row {rows[is_bad.argmax()]} of table {name!r} in `tables` is not finite, so it cannot be "
            "served. Check the training that made it. Once it is fixed, export again from the same mark."
        )
    return values
