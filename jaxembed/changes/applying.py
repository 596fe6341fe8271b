"""Writes changes into served tables. Every row is checked and encoded before the first is written."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import registry
from jaxembed.backends.buckets import SEEN
from jaxembed.backends.formats import Stack, format_of
from jaxembed.changes import transfers
from jaxembed.changes.padding import blocks, padded
from jaxembed.changes.records import TableChanges
from jaxembed.data.keys import to_words
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.sharding.mesh import to_host
from jaxembed.tables import ranges
from jaxembed.tables.base import check_tables
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.key_map import KeyMap, map_span
from jaxembed.tables.managed.on_host import digests_of
from jaxembed.tables.placement import Placement
from jaxembed.tables.quantized import QuantizedTables

_SAMPLE = 1024  # the most rows that are read to estimate how many of a table's rows are small


def apply(
    tables: QuantizedTables, changes: Mapping[str, TableChanges], implementation: str | None
) -> QuantizedTables:
    """Returns `tables` with the changes of each table. It donates the arrays that it writes to."""
    registry.check_name(implementation)
    check_tables(tables)
    _check_same_tables(tables, changes)
    encoded = {name: _encode(tables, name, x, implementation) for name, x in changes.items()}
    layout, stacks = tables.layout, list(tables.stacks)
    for name, parts in jax.block_until_ready(encoded).items():
        _, at, _ = layout.positions[name]
        for rows, values in parts:
            stacks[at] = transfers.write(stacks[at], layout.span(at), name, rows, values)
    key_map = tables.key_map and _write_keys(layout, tables.key_map, changes)
    return dataclasses.replace(tables, stacks=tuple(stacks), key_map=key_map)


def _check_same_tables(tables: QuantizedTables, changes: Mapping[str, TableChanges]) -> None:
    def outline(name: str, rows: int, dim: int, keys: Any) -> str:
        return f"{name}: {rows}{' managed' * (keys is not None)} rows of {dim}"

    ours = {outline(x.name, x.rows, x.dim, x.ids) for x in tables.specs}
    theirs = {outline(name, x.table_rows, x.values.shape[1], x.keys) for name, x in changes.items()}
    if ours != theirs:
        raise ValueError(
            f"`changes` has {abridge(sorted(theirs - ours))} where the replica has "
            f"{abridge(sorted(ours - theirs))}. Restore the replica with the tables that it was saved with, "
            "or make a new one with Replica.of."
        )


def _encode(
    tables: QuantizedTables, name: str, changes: TableChanges, implementation: str | None
) -> list[tuple[np.ndarray, Stack]]:
    """Checks the range of a table's new rows. Returns padded blocks of stored rows and encoded values."""
    spec, at, _ = tables.layout.positions[name]
    placement, format = tables.layout.placements[at], format_of(tables.stacks[at])
    parts, stored, kinds = [], np.empty_like(changes.rows), np.empty(len(changes.rows), np.int8)
    for block, size in blocks(len(changes.rows), spec.dim):
        rows, count = padded(changes.rows[block], size, -1), block.stop - block.start
        rows = rows if spec.ids else to_host(tables.find(name, rows))  # a pruned id has no stored row
        values, sizes = _encode_block(
            padded(changes.values[block], size, 0), placement, format, implementation
        )
        stored[block], kinds[block] = rows[:count], to_host(sizes)[:count]
        parts.append((rows, values))

    def describe(at: int) -> tuple[str, Any]:
        which = f"row {changes.rows[at]}" if changes.keys is None else f"key {changes.keys[at]}"
        return f"In `changes`, {which} of table {name!r}", changes.values[at]

    kinds[stored < 0] = ranges.ZERO
    others = _excess_of_small_rows(tables, name, stored) if (kinds == ranges.SMALL).any() else 0
    ranges.check(name, kinds, format, describe, others)
    return parts


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _encode_block(
    values: jax.Array, placement: Placement, format: str, implementation: str | None
) -> tuple[Stack, jax.Array]:
    encoded = placement.map_replicated(stacking.encode, values, format=format, implementation=implementation)
    return encoded, placement.map_replicated(ranges.sizes, values, format=format)


def _excess_of_small_rows(tables: QuantizedTables, name: str, replaced: np.ndarray) -> int:
    """Estimates the small rows minus the fitting ones, among a table's stored rows that are not replaced."""
    spec, at, _ = tables.layout.positions[name]
    stack, span, step = tables.stacks[at], tables.layout.span(at), -(-spec.rows // _SAMPLE)
    rows = np.arange(0, spec.rows, step, dtype=np.int32)
    sample = stacking.decode(jax.tree.map(lambda x: transfers.read(x, span, name, rows), stack))
    kinds = np.asarray(ranges.sizes(sample, format_of(stack)))[~np.isin(rows, replaced)]
    return int((kinds == ranges.SMALL).sum() - (kinds == ranges.FITTING).sum()) * step


def _write_keys(layout: Layout, key_map: KeyMap, changes: Mapping[str, TableChanges]) -> KeyMap:
    arrays, headers = (key_map.entries, key_map.digests), []
    for table in layout.managed:
        _, rows, _, keys, _, freed, header = changes[table.name]
        assert keys is not None and freed is not None and header is not None
        rows, keys = np.concatenate([rows, freed]), padded(keys, len(rows) + len(freed), -1)
        for block, size in blocks(len(rows), SEEN):
            some = padded(keys[block], size, -1)
            values = to_words(some), digests_of(some)
            arrays = transfers.write(
                arrays, map_span(layout), table.name, padded(rows[block], size, -1), values
            )
        headers.append(header)
    sharding = key_map.header.sharding if getattr(key_map.header, "committed", False) else None
    return KeyMap(*arrays, None, jnp.array(np.stack(headers), device=sharding))
