"""Fits a checkpoint's managed tables to a target, whose tables may have another policy or size."""

import dataclasses
import functools
import itertools
import operator
import os
import pathlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxembed.backends.buckets import BUCKET, SEEN
from jaxembed.checkpoint import key_maps, rehashing, streaming
from jaxembed.checkpoint.entries import Entry
from jaxembed.checkpoint.key_maps import FIELDS, VACATED_ENTRY
from jaxembed.checkpoint.resizing import Moved
from jaxembed.checkpoint.shards import Explaining
from jaxembed.data.specs import Managed, TableSpec
from jaxembed.tables.managed.key_map import EMPTY_ENTRY, Header

type Place = tuple[str, str]  # the path of a saved set of tables, and the name of one
type Opener = Callable[[Sequence[Entry], Sequence[Any]], dict[str, Any]]  # takes entries and their leaves

_PACKAGE = f"{pathlib.Path(__file__).parents[1]}{os.sep}"


@dataclasses.dataclass(frozen=True)
class _SavedMap:
    policy: Managed
    entries: Any
    header: np.ndarray
    candidates: Any = None  # a quantized table has none

    @property
    def step(self) -> int:
        return int(self.header[0, Header.STEP])


@dataclasses.dataclass(frozen=True)
class _Derived:
    """An array whose rows are computed from saved entries, as they are read."""

    saved: Any
    convert: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: streaming.Index) -> np.ndarray:
        rows, *others = index
        windows = streaming.windows(self.saved, rows.start, rows.stop)
        return np.concatenate([self.convert(self.saved[x, :]) for x in windows])[:, *others]


def fit(
    stored: Mapping[str, Any],
    wanted: Sequence[Entry],
    leaves: Sequence[Any],
    arrays: Mapping[str, Any],
    opener: Opener,
    explaining: Explaining,
) -> dict[str, Any]:
    """Returns, by key, the `wanted` arrays of key maps, and the rows and state of resized managed tables.

    Args:
      stored: the manifest's description of each array.
      wanted: the entries to restore, which are known to match.
      leaves: those of the target.
      arrays: the saved values of the entries that are no part of a key map.
      opener: opens more saved arrays.
      explaining: turns an error into one that reports damage.
    """
    parts = [x for x in wanted if x.managed and x.is_in_key_map]
    moved = [
        (x, _places(stored, x))
        for x in wanted
        if x.managed and x.rows and not x.is_in_key_map and stored[x.key]["shape"][0] != x.managed.rows
    ]
    places = [(x.path, str(x.table)) for x in parts] + [place for _, each in moved for place in each]
    with explaining():
        maps = _open_maps(stored, list(dict.fromkeys(places)), opener)

    @functools.cache
    def moves(place: Place, table: TableSpec) -> rehashing.Moves:
        return rehashing.plan(maps[place].entries, maps[place].step, maps[place].policy, table)

    fitted: dict[str, Any] = {}
    for entry, (first, *others) in moved:
        sources = moves(first, entry.managed).sources
        if odd := [x for x in others if not np.array_equal(moves(x, entry.managed).sources, sources)]:
            raise ValueError(
                f"Cannot resize {entry}: it could belong to the tables at {first[0]!r} or at {odd[0][0]!r}, "
                f"which have other keys. Save it with only its own tables, or pass "
                f"skip_state=[{entry.table!r}]."
            )
        fitted[entry.key] = Moved(arrays[entry.key], sources)
    widths = {(x.path, x.table): leaves[x.leaf].shape[1] for x in parts if x.field == FIELDS.entries}
    for entry in parts:
        assert entry.managed is not None
        saved, table = maps[place := (entry.path, str(entry.table))], entry.managed
        own = None if saved.entries.shape[0] == table.rows else moves(place, table)
        fitted[entry.key] = _part(str(entry.field), saved, table, widths[place], own)
    return fitted


def _places(stored: Mapping[str, Any], entry: Entry) -> list[Place]:
    """Returns the saved tables whose keys could be those of an entry's rows."""
    if entry.group is None:
        return [(entry.path, str(entry.table))]
    # State knows only the path of its tables within the parameters. Of those that fit, take the nearest.
    suffix, rows = f"/{entry.group.span.owner}".rstrip("/"), stored[entry.key]["shape"][0]
    nearness = {
        x["owner"]: _shared_depth(x["owner"], entry.path)
        for key, x in stored.items()
        if x.get("table") == entry.table
        and key == Entry(0, x["owner"], table=entry.table, field=FIELDS.entries).key
        and x["shape"] == [rows, len(EMPTY_ENTRY)]
        and f"/{x['owner']}".endswith(suffix)
    }
    if not nearness:
        raise ValueError(
            f"Cannot resize {entry}: its rows go with the table's keys, which the checkpoint lacks. Save "
            f"the tables and their state in one tree, or pass skip_state=[{entry.table!r}]."
        )
    return [(owner, str(entry.table)) for owner, x in nearness.items() if x == max(nearness.values())]


def _shared_depth(first: str, second: str) -> int:
    """Returns the number of leading components that two paths share."""
    return sum(itertools.takewhile(bool, map(operator.eq, first.split("/"), second.split("/"))))


def _open_maps(stored: Mapping[str, Any], places: list[Place], opener: Opener) -> dict[Place, _SavedMap]:
    """Opens and checks the key maps of these tables."""
    entries, likes = dict[Place, list[Entry]](), list[Any]()
    for owner, table in places:
        whole, own = Entry(0, owner, table=table), entries.setdefault((owner, table), [])
        rows, has_scores = (
            stored[whole.key]["shape"][0],
            whole._replace(field=FIELDS.candidates).key in stored,
        )
        types = {
            FIELDS.entries: ([rows, len(EMPTY_ENTRY) if has_scores else SEEN], "int32"),
            FIELDS.header: ([1, int(Header.WIDTH)], "int32"),
        } | ({FIELDS.candidates: ([key_maps.buckets_in(rows) * BUCKET], "uint32")} if has_scores else {})
        for field, (shape, dtype) in types.items():
            own.append(entry := whole._replace(leaf=len(likes), field=field))
            likes.append(jax.ShapeDtypeStruct(shape, dtype))
            if (stored[entry.key]["shape"], stored[entry.key]["dtype"]) != (shape, dtype):
                raise ValueError(f"its manifest has {stored[entry.key]} for {entry}")
    arrays, maps = opener([x for own in entries.values() for x in own], likes), {}
    for place, own in entries.items():
        keys, header, *candidates = (arrays[x.key] for x in own)
        maps[place] = _SavedMap(Managed(**stored[own[0].key]["managed"]), keys, header[:, :], *candidates)
        key_maps.check_header(place[1], keys.shape[0], maps[place].header[0])
    return maps


def _part(field: str, saved: _SavedMap, table: TableSpec, width: int, moves: rehashing.Moves | None) -> Any:
    """Returns one table's part of an array of the target's key map, whose entries have `width` columns."""
    if field == FIELDS.header:
        return saved.header if moves is None else _resized_header(saved, table, moves)
    if field == FIELDS.candidates:
        none = np.broadcast_to(np.uint32(0), (key_maps.buckets_in(table.rows) * BUCKET,))
        return none if moves is not None or saved.candidates is None else saved.candidates
    rows, convert = saved.entries.shape[0], functools.partial(_converted, saved, table, width)
    vacate: Callable[[np.ndarray], np.ndarray]
    if field == FIELDS.entries:
        part, vacate = _Derived(saved.entries, convert, (rows, width), np.dtype(np.int32)), _vacated
    else:
        part = _Derived(saved.entries, lambda x: key_maps.digests_in(convert(x)), (rows,), np.dtype(np.uint8))
        vacate = np.zeros_like if width == SEEN else np.sign  # as `digests_in` gives for `_vacated`
    return part if moves is None else Moved(part, moves.sources, vacate)


def _converted(saved: _SavedMap, table: TableSpec, width: int, entries: np.ndarray) -> np.ndarray:
    """Returns saved entries as `table` holds them. Float formats pass between quantized and other tables."""
    assert table.ids is not None
    if width == SEEN:
        return key_maps.without_expired(entries, saved.step, saved.policy)[:, :SEEN]
    if entries.shape[1] == SEEN:
        # The keys have no scores, so they get those of keys that have just been assigned.
        scores = np.array([saved.step, table.ids.evict == "lfu"], np.int32)
        return np.column_stack([entries, np.where(key_maps.keys_in(entries)[:, None] == -1, 0, scores)])
    if table.ids.ttl == saved.policy.ttl:
        return entries
    return np.where(key_maps.expired(entries, saved.step, saved.policy)[:, None], VACATED_ENTRY, entries)


def _vacated(entries: np.ndarray) -> np.ndarray:
    """Removes the keys from a target's own entries. The rows that it has used keep their optimizer state."""
    width = entries.shape[1]
    is_used = (entries != EMPTY_ENTRY[:width]).any(1, keepdims=True)
    return np.where(is_used, VACATED_ENTRY[:width], EMPTY_ENTRY[:width])


def _resized_header(saved: _SavedMap, table: TableSpec, moves: rehashing.Moves) -> np.ndarray:
    """Returns the header of a resized table, and warns if it has lost keys."""
    header = saved.header.copy()
    header[0, Header.REACH] = moves.reach
    header[0, Header.EVICTIONS : Header.EVICTIONS + 2].view(np.int64)[0] += moves.dropped
    if table.rows > saved.entries.shape[0]:  # or `warn_of_refusals` would go on calling the table too small
        header[0, Header.REFUSALS : Header.REFUSALS + 2] = 0
    if moves.dropped:
        total = moves.dropped + np.count_nonzero(moves.sources >= 0)
        warnings.warn(
            f"Table {table.name!r} has {table.rows:,} rows in `target`, so {moves.dropped:,} of its "
            f"{total:,} saved keys were evicted. To keep them all, give it at least {total:,} rows.",
            RuntimeWarning,
            skip_file_prefixes=(_PACKAGE,),
        )
    return header
