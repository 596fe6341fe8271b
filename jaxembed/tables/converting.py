"""Builds the fields of a `QuantizedTables`, from trained tables or from FBGEMM's bytes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import registry
from jaxembed.backends.formats import Stack
from jaxembed.data import packing, validation
from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.ops.quantize.checks import format_name
from jaxembed.tables import ranges
from jaxembed.tables.base import TableSet
from jaxembed.tables.layout import Layout

_BLOCK = 2**24  # numbers quantized at a time


class Fields(NamedTuple):
    stacks: tuple[Any, ...]
    remapping: jax.Array | None
    layout: Layout
    stored: Layout
    pruned: tuple[TableSpec, ...]


def from_tables(tables: TableSet, formats: Any, keep: Any, implementation: str | None) -> Fields:
    registry.check_name(implementation)
    layout = tables.layout
    present = {name: str(tables.stacks[stack].dtype) for name, (_, stack, _) in layout.positions.items()}
    formats = present | _formats(layout, formats)
    masks = {name: _mask(layout, name, mask) for name, mask in _by_table("keep", layout, keep).items()}
    stored = _stored(layout, formats, {name: max(int(mask.sum()), 1) for name, mask in masks.items()})

    def kept_rows(name: str) -> np.ndarray:
        rows = np.flatnonzero(masks[name]) if name in masks else np.arange(layout.positions[name][0].rows)
        return rows.astype(np.int32)

    stacks = []
    for members, shape in zip(stored.members, stored.shapes, strict=True):
        format = formats[members[0].name]
        stack, sizes = _zeros(shape, format)
        for source in dict.fromkeys(layout.positions[table.name][1] for table in members):
            kept = {t.name: kept_rows(t.name) for t in members if layout.positions[t.name][1] == source}
            rows = np.concatenate([layout.positions[name][2] + x for name, x in kept.items()])
            places = np.concatenate(
                [stored.positions[name][2] + np.arange(len(x), dtype=np.int32) for name, x in kept.items()]
            )
            stack, sizes = _copy(stack, sizes, tables.stacks[source], rows, places, format, implementation)
        lost = []
        for table in members:
            (_, source, start), first = layout.positions[table.name], stored.positions[table.name][2]

            def describe(at: int, name: str = table.name, source: int = source, start: int = start) -> Any:
                row = int(kept_rows(name)[at])
                return f"Row {row} of table {name!r}", tables.stacks[source][start + row]

            lost.append(ranges.check(table.name, sizes[first : first + table.rows], format, describe))
        if validation.is_traced(sizes):
            stack = stacking.spoil(stack, jnp.concatenate(lost))
        stacks.append(stack)
    remappings = {name: np.where(x, np.cumsum(x, dtype=np.int32) - 1, -1) for name, x in masks.items()}
    return _fields(stacks, remappings, layout, stored)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _zeros(shape: tuple[int, int], format: str) -> tuple[Stack, jax.Array]:
    types = jax.eval_shape(lambda: stacking.encode(jnp.zeros(shape), format, None))
    return jax.tree.map(jnp.zeros_like, types), jnp.zeros(shape[0], jnp.int8)


def _copy(
    stack: Stack,
    sizes: jax.Array,
    source: Any,
    rows: np.ndarray,
    places: np.ndarray,
    format: str,
    implementation: str | None,
) -> tuple[Stack, jax.Array]:
    """Encodes `source[rows]` into `stack[places]`, and notes their `ranges.sizes` in `sizes[places]`."""
    size = max(min(_BLOCK // source.shape[1], len(rows)), 1)
    for first in range(0, len(rows), size):
        first = min(first, len(rows) - size)  # the last block overlaps the one before
        block = slice(first, first + size)
        # Of tables on the host, only a block at a time goes to the device.
        values = source[rows[block]] if isinstance(source, np.ndarray) else _take(source, rows[block])
        stack, sizes = _put(stack, sizes, values, places[block], format, implementation)
        if not validation.is_traced(sizes):
            sizes.block_until_ready()  # or the blocks of many calls would be alive at once
    return stack, sizes


@jax.jit
def _take(source: jax.Array, rows: jax.Array) -> jax.Array:
    return source[rows]


@functools.partial(jax.jit, static_argnums=(4, 5), donate_argnums=(0, 1))
def _put(
    stack: Stack,
    sizes: jax.Array,
    values: jax.Array,
    places: jax.Array,
    format: str,
    implementation: str | None,
) -> tuple[Stack, jax.Array]:
    new = stacking.encode(values, format, implementation), ranges.sizes(values, format)
    return jax.tree.map(lambda old, new: old.at[places].set(new, unique_indices=True), (stack, sizes), new)


def from_fbgemm(layout: Layout, rows: Any, formats: Any, remappings: Any, alignment: int) -> Fields:
    rows, formats = _by_table("rows", layout, rows), _formats(layout, formats)
    for argument, given in (("rows", rows), ("formats", formats)):
        if missing := [name for name in layout.positions if name not in given]:
            raise ValueError(f"`{argument}` has nothing for the tables {abridge(missing)}; add them.")
    remappings = _by_table("remappings", layout, remappings)
    for table in layout.tables:
        name, format = table.name, formats[table.name]
        array = rows[name] = packing.as_numbers(f"rows[{name!r}]", rows[name])
        width = stacking.row_bytes(format, table.dim, alignment)
        num_rows = len(np.atleast_1d(array)) if name in remappings else table.rows
        if (array.dtype, array.shape) != (np.uint8, (num_rows, width)):
            raise ValueError(
                f"`rows[{name!r}]` is {array.dtype}{list(array.shape)}, but {num_rows} rows of {table.dim} "
                f"in {format} are uint8{[num_rows, width]} with row_alignment={alignment}. Check the spec, "
                "the format and the alignment, which is 16 on a GPU, and pass `remappings` if it is pruned."
            )
        if name in remappings:
            remappings[name] = _remapping(table, remappings[name], num_rows)
            rows[name] = array if num_rows else np.zeros((1, width), np.uint8)  # no stack is empty
    stored, stacks = _stored(layout, formats, {name: len(rows[name]) for name in remappings}), []
    for members in stored.members:
        parts = [stacking.from_bytes(rows[t.name], formats[t.name], t.dim) for t in members]
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        stacks.append(jax.device_put(joined, may_alias=False))
    return _fields(stacks, remappings, layout, stored)


def _remapping(table: TableSpec, data: Any, num_rows: int) -> np.ndarray:
    argument = f"remappings[{table.name!r}]"
    remapping = np.asarray(packing.as_indices(argument, data))
    if len(remapping) != table.rows:
        raise ValueError(
            f"`{argument}` has {len(remapping)} entries, but the table's spec has {table.rows} rows. "
            "Give the spec its height before pruning, and leave out tables that are not pruned."
        )
    if (bad := (remapping < -1) | (remapping >= num_rows)).any():
        raise ValueError(
            f"`{argument}[{bad.argmax()}]` is {remapping[bad.argmax()]}, but {num_rows} rows are stored. "
            "Each entry must be one of those, or -1."
        )
    return remapping


def _mask(layout: Layout, name: str, data: Any) -> np.ndarray:
    if validation.is_traced(data):
        raise TypeError(f"`keep[{name!r}]` is traced, but decides the table's size; prune outside jit.")
    mask, num_rows = packing.as_numbers(f"keep[{name!r}]", data), layout.positions[name][0].rows
    if (mask.dtype, mask.shape) != (bool, (num_rows,)):
        raise ValueError(
            f"`keep[{name!r}]` is {mask.dtype}{list(mask.shape)}, but must be bool[{num_rows}], with a flag "
            "for each row, as in `counts > 5`."
        )
    return mask


def _by_table(argument: str, layout: Layout, given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"`{argument}` must be a dict by table name, but got {given!r:.80}.")
    return {layout.position(argument, name)[0].name: value for name, value in (given or {}).items()}


def _formats(layout: Layout, formats: Any) -> dict[str, str]:
    if not isinstance(formats, Mapping):
        return dict.fromkeys(layout.positions, format_name("formats", formats, stacking.LARGEST))
    given = _by_table("formats", layout, formats)
    return {name: format_name(f"formats[{name!r}]", x, stacking.LARGEST) for name, x in given.items()}


def _stored(layout: Layout, formats: Mapping[str, str], row_counts: Mapping[str, int]) -> Layout:
    specs = [
        dataclasses.replace(table, rows=row_counts.get(table.name, table.rows)) for table in layout.tables
    ]
    return Layout.build(specs, layout.features, [formats[table.name] for table in specs])


def _fields(stacks: list[Stack], remappings: Mapping[str, Any], layout: Layout, stored: Layout) -> Fields:
    pruned = tuple(table for table in layout.tables if table.name in remappings)
    parts = [remappings[table.name].astype(np.int32) for table in pruned]
    first = jax.tree.leaves(stacks)[0]
    device = first.device if not validation.is_traced(first) and first.committed else None
    remapping = jnp.array(np.concatenate(parts), device=device) if pruned else None
    return Fields(tuple(stacks), remapping, Layout.build(layout.tables, layout.features), stored, pruned)
