"""Splits a pytree into the named arrays that a checkpoint holds. The names are part of the stored format."""

import collections
import dataclasses
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.checkpoint.key_maps import FIELDS
from jaxembed.data.specs import TableSpec
from jaxembed.optim.state import Group, fused_states, groups_in
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.managed.key_map import check_map, map_span
from jaxembed.tables.search import (
    KeyMapLeaves,
    find_all,
    find_key_maps,
    find_quantized,
    find_stacks,
    path_name,
)


class Entry(NamedTuple):
    """One stored array: a whole leaf, or one table's rows of a leaf."""

    leaf: int
    path: str  # the path of the leaf, of its `Tables`, or of its `FusedState`
    rows: slice | None = None
    table: str | None = None
    group: Group | None = None  # set for the state of a fused rule
    # The field of that state; a quantized table's "scales" or "remapping"; or one of `key_maps.FIELDS`.
    field: str | None = None
    quantized: tuple[str, int] | None = None  # the format and the dim, for a quantized table's rows
    # For a sharded or offloaded leaf, `rows` gives only the table's number of rows, and one of these is set:
    sharded: Span | None = None  # the span that a sharded leaf covers
    cached: Layout | None = None  # the layout of the cache whose slots the leaf holds
    managed: TableSpec | None = None  # the table's spec, if it is managed

    @property
    def is_table(self) -> bool:
        return self.table is not None and self.group is None

    @property
    def is_in_key_map(self) -> bool:
        return self.is_table and self.field in FIELDS

    @property
    def is_saved(self) -> bool:
        return not (self.is_table and self.field == FIELDS.digests)

    @property
    def key(self) -> str:
        """The stored name, escaped so that it cannot collide with another or be special to the storage."""
        if self.table is None:
            parts = ["array", self.path]
        elif self.group is None:
            parts = ["table", self.path, self.table, *filter(None, [self.field])]
        else:
            parts = ["state", self.path, self.group.span.owner, self.table, str(self.field)]
        return ":".join(urllib.parse.quote(part, safe="").replace(".", "%2E") for part in parts)

    def is_under(self, part: str) -> bool:
        """Returns whether `part` matches one or more whole components of the entry's path."""
        owner = "" if self.group is None else f"/{self.group.span.owner}"
        return f"/{part}/" in f"/{self.path}{owner}/"

    def __str__(self) -> str:
        if self.table is None:
            return f"the array {self.path!r}"
        table = f"table {self.table!r}" + (f" in {self.path!r}" if self.path and not self.group else "")
        if self.group is not None:
            return f"the optimizer state {self.field!r} of {table}"
        return f"the {self.field} of {table}" if self.field else table


def entries_of(argument: str, tree: Any) -> list[Entry]:
    """Returns the entries of `tree`. The entries of one leaf are in the order of their rows."""
    entries = [
        Entry(leaf, span.owner, rows, table.name, managed=_if_managed(table), **_storage_fields(span))
        for leaf, span in find_stacks(tree)
        for table, rows in _slices(span)
    ]
    for leaf, span, part, tables in find_quantized(tree):
        formats, pruned = tables.formats, {table.name for table in tables.layout.id_map.pruned}
        for table, rows in _slices(span):
            quantized = (
                None if part else ("pruned " * (table.name in pruned) + formats[table.name], table.dim)
            )
            entries.append(
                Entry(
                    leaf,
                    span.owner,
                    rows,
                    table.name,
                    field=part,
                    quantized=quantized,
                    managed=_if_managed(table),
                    **_storage_fields(span),
                )
            )
    entries += [entry for found in key_maps_of(tree) for entry in _key_map_entries(found)]
    # State that a group's tables share, such as Adam's step, is stored with each, so any one can restore it.
    entries += [
        Entry(
            leaf,
            path,
            rows,
            table.name,
            group,
            field,
            managed=_if_managed(table),
            **_storage_fields(group.span),
        )
        if at in group.by_row
        else Entry(leaf, path, None, table.name, group, field)
        for path, group, leaves in groups_in(tree)
        for at, (leaf, field) in enumerate(zip(leaves, group.names, strict=True))
        for table, rows in _slices(group.span)
    ]
    named = {entry.leaf for entry in entries}
    seeds = {leaf + 1 for _, leaf, _ in fused_states(tree)}
    for leaf, (path, value) in enumerate(jax.tree.leaves_with_path(tree)):
        name = path_name(path)
        if not _can_be_stored(value):
            raise TypeError(
                f"`{argument}` holds {value!r:.60} at {name!r}; keep only plain arrays, and numbers of "
                "at most 64 bits, in it."
            )
        if "rounding_seed" in name.split("/") and leaf not in seeds:
            raise TypeError(
                f"`{argument}` holds optimizer state that has lost its tables' names, at {name!r}. "
                "Pass the optimizer itself, and not its nnx.state or state dict."
            )
        if leaf not in named:
            entries.append(Entry(leaf, name))
    counts = collections.Counter(entry.key for entry in entries)
    if twice := [entry for entry in entries if counts[entry.key] > 1]:
        raise ValueError(f"`{argument}` has two places that are both named {twice[0].path!r}; rename one.")
    return entries


def key_maps_of(tree: Any) -> list[KeyMapLeaves]:
    """Returns the checked key map of each set of tables whose managed rows `tree` holds."""
    layouts = {x.owner: x.layout for _, x in find_all(tree) if any(table.ids for table in x.tables)}
    found, leaves = {x.owner: x for x in find_key_maps(tree)}, jax.tree.leaves(tree)
    for owner, layout in layouts.items():
        check_map(layout, found[owner].of(leaves) if owner in found else None)
    return [found[owner] for owner in layouts]


def _key_map_entries(found: KeyMapLeaves) -> Iterator[Entry]:
    span = map_span(found.layout, found.owner)
    for line, (table, (_, padded)) in enumerate(zip(found.layout.managed, _slices(span), strict=True)):
        whole, own = (
            Entry(0, found.owner, table=table.name, managed=table),
            slice(padded.start, padded.start + table.rows),
        )
        # Candidates use all of the last bucket, however few rows it has.
        for leaf, field, rows in zip(found.leaves, FIELDS, (own, own, padded), strict=False):
            if leaf is not None:
                yield whole._replace(leaf=leaf, rows=rows, field=field, **_storage_fields(span))
        yield whole._replace(leaf=found.leaves.header, rows=slice(line, line + 1), field=FIELDS.header)


def _if_managed(table: TableSpec) -> TableSpec | None:
    return table if table.ids else None


def _can_be_stored(value: Any) -> bool:
    if is_number(value) or isinstance(value, np.ndarray | np.generic):
        dtype = np.asarray(value).dtype
        return dtype.kind not in "OSUTMm" and not dtype.fields and not isinstance(value, np.ma.MaskedArray)
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _storage_fields(span: Span) -> dict[str, Any]:
    if span.is_offloaded:
        return {"cached": span.layout}
    return {"sharded": span} if span.placement.kind else {}


def _slices(span: Span) -> list[tuple[TableSpec, slice]]:
    if _storage_fields(span):
        return [
            (x, slice(0, (span.layout.whole[x.name] if span.is_offloaded else x).rows)) for x in span.tables
        ]
    return [(table, slice(at, at + rows)) for table, _, rows, at in span.blocks]


def pieces(parts: Sequence[Entry], window: slice) -> Iterator[tuple[str | None, slice, slice]]:
    """Yields each table in a window of a leaf's rows: its name, its rows, and their slice of the window."""
    if parts[0].sharded is not None:
        ends = {part.table: part.rows.stop for part in parts if part.rows}  # a key map's span has more rows
        for table, rows, there in parts[0].sharded.blocks_within(window.start, window.stop):
            if (count := min(rows.stop, ends[table.name]) - rows.start) > 0:
                yield (
                    table.name,
                    slice(rows.start, rows.start + count),
                    slice(there.start, there.start + count),
                )
        return
    for part in parts:
        own = part.rows or slice(0, window.stop)
        low, high = max(own.start, window.start), min(own.stop, window.stop)
        if low < high:
            rows, there = (slice(low - x.start, high - x.start) for x in (own, window))
            yield part.table, rows, there


def features_of(tree: Any) -> dict[str, list[list[Any]]]:
    """Returns, for each `Tables`, the name, table and pooling of its features, in the order of its output."""
    return {
        span.owner: [[f.name, f.table, f.pooling] for f in span.layout.features] for _, span in find_all(tree)
    }


def keys_of(tree: Any) -> dict[str, dict[str, str]]:
    """Returns, for each `Tables` that has features with an explicit `key`, those keys by feature name."""
    keys = {
        x.owner: {f.name: f.key for f in x.layout.features if f.key is not None} for _, x in find_all(tree)
    }
    return {owner: by_name for owner, by_name in keys.items() if by_name}


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, bool | int | float) and not isinstance(leaf, np.generic)


def is_key(leaf: Any) -> bool:
    return not is_number(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def shape_of(entry: Entry, leaf: Any) -> tuple[int, ...]:
    shape = () if is_number(leaf) else tuple(leaf.shape)
    return shape if entry.rows is None else (entry.rows.stop - entry.rows.start, *shape[1:])


def describe(entry: Entry, leaf: Any) -> dict[str, Any]:
    """Returns the manifest's description of an entry. A Python number has no dtype."""
    shape = list(shape_of(entry, leaf))
    about: dict[str, Any] = {"shape": shape, "dtype": None if is_number(leaf) else str(leaf.dtype)}
    if entry.quantized:
        about = {"shape": [shape[0], entry.quantized[1]], "dtype": entry.quantized[0]}
    if entry.managed and entry.managed.ids:
        about["managed"] = dataclasses.asdict(entry.managed.ids)
    return about | ({"owner": entry.path, "table": entry.table} if entry.is_table else {})
