"""Builds the fields of a `QuantizedTables`, from trained tables or from FBGEMM's bytes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import registry
from jaxembed.backends.formats import Stack, format_of
from jaxembed.data import packing, validation
from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.ops.quantize.checks import format_name
from jaxembed.tables import ranges, support
from jaxembed.tables.base import TableSet
from jaxembed.tables.id_maps import Pruning
from jaxembed.tables.layout import Layout, Span
from jaxembed.tables.managed.finding import ManagedIds
from jaxembed.tables.placement import Placement, take_block

_BLOCK = 2**24  # numbers quantized at a time


type Fields = tuple[tuple[Any, ...], jax.Array | None, Layout]  # the stacks, the remapping and the layout


def from_tables(tables: TableSet, formats: Any, keep: Any, implementation: str | None) -> Fields:
    registry.check_name(implementation)
    source = tables.layout
    formats = {
        name: str(tables.stacks[at].dtype) for name, (_, at, _) in source.positions.items()
    } | checked_formats(source, formats)
    masks = {name: _mask(source, name, mask) for name, mask in _by_table("keep", source, keep).items()}
    layout = stored_layout(source, formats, {name: max(int(mask.sum()), 1) for name, mask in masks.items()})

    def kept_rows(name: str) -> np.ndarray:
        rows = np.flatnonzero(masks[name]) if name in masks else np.arange(source.whole[name].rows)
        return rows.astype(np.int32)

    stacks = []
    for span in map(layout.span, range(len(layout.members))):
        format = formats[span.tables[0].name]
        stack = _zeros((span.rows, span.dim), format, span.placement)
        for at in dict.fromkeys(source.positions[table.name][1] for table in span.tables):
            kept = {x.name: kept_rows(x.name) for x in span.tables if source.positions[x.name][1] == at}
            stack = _copy(tables.stacks[at], source.span(at), kept, stack, span, implementation)
        stacks.append(stack)
    return _fields(stacks, {name: np.where(x, np.cumsum(x) - 1, -1) for name, x in masks.items()}, layout)


def _zeros(shape: tuple[int, int], format: str, placement: Placement) -> Stack:
    types = jax.eval_shape(lambda: stacking.encode(jnp.zeros(shape), format, None))
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=placement.sharding(x.shape)), types)


def _copy(
    source: Any,
    source_span: Span,
    kept: Mapping[str, np.ndarray],
    stack: Stack,
    span: Span,
    implementation: Any,
) -> Stack:
    """Checks the range of each table's `kept` rows of `source`, then encodes them into `stack` in blocks."""
    format, placement = format_of(stack), span.placement
    old = np.concatenate([source_span.address(name, x) for name, x in kept.items()], axis=1)
    new = np.concatenate(
        [span.address(name, np.arange(len(x), dtype=np.int32)) for name, x in kept.items()], 1
    )
    if not (count := old.shape[1]):
        return stack
    size = min(max(_BLOCK // span.dim, 1), count)
    blocks = [slice(first, first + size) for first in (*range(0, count - size, size), count - size)]

    def read(block: slice) -> Any:
        devices, rows = old[:, block]
        if isinstance(source, np.ndarray):  # only a block at a time goes to the device
            return source[devices.astype(np.int64) * source_span.local_rows + rows]
        return take_block(placement, source, devices, rows)

    sizes: Any = jnp.zeros(count, jnp.int8)
    for block in blocks:
        sizes = _finished(_classify_block(placement, sizes, read(block), block.start, format))
    sizes, lost, first = sizes if isinstance(sizes, jax.core.Tracer) else np.asarray(sizes), [], 0
    for name, rows in kept.items():

        def describe(at: int, name: str = name, first: int = first) -> Any:
            return f"Row {kept[name][at]} of table {name!r}", read(slice(first + at, first + at + 1))[0]

        lost.append(ranges.check(name, sizes[first : (first := first + len(rows))], format, describe))
    is_lost = jnp.concatenate(lost)
    for block in blocks:
        stack = _finished(_put(placement, stack, read(block), is_lost[block], new[:, block], implementation))
    return stack


def _finished[T](tree: T) -> T:
    """Waits until `tree` is computed, so that asynchronous dispatch does not keep many blocks in memory."""
    return tree if isinstance(jax.tree.leaves(tree)[0], jax.core.Tracer) else jax.block_until_ready(tree)


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=1)
def _classify_block(
    placement: Placement, sizes: jax.Array, values: Any, first: Any, format: str
) -> jax.Array:
    sizes = placement.constrain(sizes, False)
    return placement.constrain(lax.dynamic_update_slice(sizes, ranges.sizes(values, format), (first,)), False)


@functools.partial(jax.jit, static_argnums=(0, 5), donate_argnums=1)
def _put(
    placement: Placement, stack: Stack, values: Any, lost: Any, address: Any, implementation: Any
) -> Stack:
    encoded = placement.map_replicated(
        stacking.encode, values, format=format_of(stack), implementation=implementation
    )
    return jax.tree.map(
        lambda old, new: placement.put(old, address[0], address[1], new), stack, stacking.spoil(encoded, lost)
    )


def from_fbgemm(layout: Layout, rows: Any, formats: Any, remappings: Any, alignment: int) -> Fields:
    rows, formats = _by_table("rows", layout, rows), checked_formats(layout, formats)
    for argument, given in (("rows", rows), ("formats", formats)):
        if missing := [name for name in layout.positions if name not in given]:
            raise ValueError(f"`{argument}` has nothing for the tables {abridge(missing)}; add them.")
    remappings = _by_table("remappings", layout, remappings)
    for table in layout.tables:
        name, format = table.name, formats[table.name]
        is_split = isinstance(rows[name], tuple) and len(rows[name]) == 3 and np.ndim(rows[name][0]) == 2
        convert = functools.partial(_joined, format) if is_split else packing.as_numbers
        array = rows[name] = convert(f"rows[{name!r}]", rows[name])
        padding = 1 if is_split else alignment
        width = stacking.row_bytes(format, table.dim, padding)
        num_rows = len(np.atleast_1d(array)) if name in remappings else table.rows
        if (array.dtype, array.shape) != (np.uint8, (num_rows, width)):
            raise ValueError(
                f"`rows[{name!r}]` is {array.dtype}{list(array.shape)}, but {num_rows} rows of {table.dim} "
                f"in {format} are uint8{[num_rows, width]} with row_alignment={padding}. Check the spec, "
                "the format and the alignment, which is 16 on a GPU and in TorchRec, and pass `remappings` "
                "if it is pruned."
            )
        if name in remappings:
            remappings[name] = _remapping(table, remappings[name], num_rows)
            rows[name] = array if num_rows else np.zeros((1, width), np.uint8)  # a stack needs a row
    stored, stacks = stored_layout(layout, formats, {name: len(rows[name]) for name in remappings}), []
    for members in stored.members:
        parts = [stacking.from_bytes(rows[t.name], formats[t.name], t.dim) for t in members]
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        stacks.append(jax.device_put(joined, may_alias=False))
    return _fields(stacks, remappings, stored)


def _joined(format: str, argument: str, parts: tuple[Any, Any, Any]) -> np.ndarray:
    """Returns the inference rows of a table that is given as its codes, scales and biases."""
    codes, *fields = (packing.as_numbers(argument, x) for x in parts if x is not None)
    wanted = [f"float16{[len(codes), 1]}"] * 2 if format in stacking.SCALED else []
    if (found := [f"{x.dtype}{list(x.shape)}" for x in fields]) != wanted:
        raise ValueError(
            f"`{argument}` has the scales and biases {found or None}, but {format} has {wanted or None}. "
            "Check the format, and pass (weight, weight_qscale, weight_qbias) with TorchRec's dtypes."
        )
    return stacking.join(codes, *fields) if fields else codes


def _remapping(table: TableSpec, data: Any, num_rows: int) -> np.ndarray:
    argument = f"remappings[{table.name!r}]"
    remapping = np.asarray(packing.as_indices(argument, data))
    if len(remapping) != table.rows:
        raise ValueError(
            f"`{argument}` has {len(remapping)} entries, but the table's spec has {table.rows} rows. "
            "Give the spec its number of rows before pruning, and leave out tables that are not pruned."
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


def checked_formats(layout: Layout, formats: Any) -> dict[str, str]:
    if not isinstance(formats, Mapping):
        return dict.fromkeys(layout.positions, format_name("formats", formats, stacking.LARGEST))
    given = _by_table("formats", layout, formats)
    return {name: format_name(f"formats[{name!r}]", x, stacking.LARGEST) for name, x in given.items()}


def stored_layout(layout: Layout, formats: Mapping[str, str], pruned: Mapping[str, int]) -> Layout:
    """Returns `layout` restacked for these formats, with each table in `pruned` cut to its number of rows."""
    support.check_formats(layout, formats)
    if pruned:
        support.check_not_managed(layout, "pruned with managed", "Leave out `keep`, or use two Tables.")
    specs = [dataclasses.replace(table, rows=pruned.get(table.name, table.rows)) for table in layout.tables]
    stored = Layout.build(specs, layout.features, [formats[x.name] for x in specs]).with_router(layout.router)
    if layout.managed:
        return dataclasses.replace(stored, id_map=ManagedIds(layout.managed, inits=()))
    id_map = Pruning(tuple(table for table in layout.tables if table.name in pruned))
    return dataclasses.replace(stored, id_map=id_map) if pruned else stored


def _fields(stacks: list[Stack], remappings: Mapping[str, Any], layout: Layout) -> Fields:
    if not remappings:
        return tuple(stacks), None, layout
    remapping = np.concatenate([remappings[table.name] for table in layout.id_map.pruned]).astype(np.int32)
    first = jax.tree.leaves(stacks)[0]
    if layout.placements[0].kind or validation.is_traced(first) or not first.committed:
        return tuple(stacks), layout.placements[0].constrain(jnp.array(remapping), False), layout
    return tuple(stacks), jnp.array(remapping, device=first.device), layout
