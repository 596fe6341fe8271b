"""Registers the library's pytrees with `flax.serialization`."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxembed.backends.formats import PackedRows
from jaxembed.checkpoint import key_maps
from jaxembed.data.validation import is_traced
from jaxembed.optim.state import FusedState
from jaxembed.tables.managed.key_map import check_map, map_span
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import check_not_offloaded

# The format versions of each metadata entry. The last is written if it describes a managed table.
_FORMATS = {"about": (1,), "sharding": (1,), "layout": (2, 3)}
_AS_THEY_WERE = (
    "flax.serialization goes by position, so give it the tables and features as they were. After that, "
    "jaxembed.checkpoint can move them by name"
)
_FIELDS = {
    Tables: ("stacks",),
    QuantizedTables: ("stacks", "remapping"),
    PackedRows: ("codes", "scales"),
    FusedState: ("step", "rounding_seed", "inner"),
}


def register() -> None:
    for kind in _FIELDS:
        serialization.register_serialization_state(kind, _to_state_dict, _from_state_dict)


def _to_state_dict(node: Any) -> dict[str, Any]:
    _refuse_cache(node)
    fields = _fields(node)
    state: dict[str, Any] = {field: serialization.to_state_dict(getattr(node, field)) for field in fields}
    if isinstance(node, QuantizedTables):  # or its codes could be restored as another format
        state["about"] = _encode("about", _describe(node))
    if placed := _describe_sharding(node):  # or its rows could be restored under another sharding plan
        state["sharding"] = _encode("sharding", placed)
    if not isinstance(node, PackedRows):  # or its rows could be restored into other tables
        state["layout"] = _encode("layout", _describe_layout(node))
    return state


def _from_state_dict(target: Any, state: dict[str, Any]) -> Any:
    _refuse_cache(target)
    fields, optional = _fields(target), {*_FORMATS, "remapping", "key_map"}
    if not isinstance(state, Mapping) or state.keys() - optional != {*fields} - optional:
        raise ValueError(
            f"The target has a {type(target).__name__} at {serialization.current_path()!r}, but something "
            "else was saved there, or the bytes are damaged."
        )
    if ("key_map" in state) != ("key_map" in fields):
        raise ValueError(
            f"The tables were saved {'with' if 'key_map' in state else 'without'} the keys of managed "
            f"tables, but the target has {'no' if 'key_map' in state else 'some'} managed tables; give its "
            "specs the `ids` that were saved."
        )
    if (_decode(state, "sharding") if "sharding" in state else []) != _describe_sharding(target):
        raise ValueError(
            "The tables were saved under another sharding plan than the target's, or only one is sharded. "
            "Restore them as they were; jaxembed.checkpoint can then move them to any plan."
        )
    if ("about" in state and "remapping" in state) != isinstance(target, QuantizedTables):
        raise ValueError(
            f"The tables were saved {'' if 'about' in state else 'un'}quantized, but the target is a "
            f"{type(target).__name__}; restore into the kind that was saved."
        )
    if isinstance(target, QuantizedTables):
        _check(_decode(state, "about"), _describe(target), "quantize it as that was")
    if "layout" in state:  # version 0.1.0 did not write this entry
        _check(_decode(state, "layout"), _describe_layout(target), _AS_THEY_WERE)
    values = {field: serialization.from_state_dict(getattr(target, field), state[field]) for field in fields}
    restored = dataclasses.replace(target, **values)
    if "layout" not in state and not isinstance(target, PackedRows):
        saved, ours = ([np.shape(x) for x in jax.tree.leaves(tree)] for tree in (restored, target))
        if len(saved) == len(ours):  # a target may have placeholders for arrays
            _check(saved, [new or old for old, new in zip(saved, ours, strict=True)], _AS_THEY_WERE)
    if "key_map" in fields:
        _check_key_map(restored)
    return restored


def _fields(node: Any) -> tuple[str, ...]:
    is_managed = isinstance(node, Tables | QuantizedTables) and bool(node.layout.managed)
    return _FIELDS[type(node)] + ("key_map",) * is_managed


def _check_key_map(tables: Tables | QuantizedTables) -> None:
    header = tables.key_map.header
    if not isinstance(header, np.ndarray | jax.Array) or is_traced(header):  # it may be masked or abstract
        return
    try:
        check_map(tables.layout, tables.key_map)
        for table, line in zip(tables.layout.managed, np.asarray(header), strict=True):
            key_maps.check_header(table.name, table.rows, line)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"The tables' key map is damaged ({error!s:.200}); save them again.") from error


def _refuse_cache(node: Any) -> None:
    hint = "use jaxembed.checkpoint, and pass it the `cache`"
    if isinstance(node, Tables | QuantizedTables):
        check_not_offloaded(node.layout, node.layout.positions, hint)
    for group in node.groups if isinstance(node, FusedState) else ():
        check_not_offloaded(group.span.layout, (table.name for table in group.span.tables), hint)


def _describe(tables: QuantizedTables) -> list[dict[str, Any]]:
    formats = tables.formats
    kept = {table.name: tables.layout.positions[table.name][0].rows for table in tables.layout.id_map.pruned}
    return [
        {"name": x.name, "format": formats[x.name], "rows": x.rows, "dim": x.dim, "kept": kept.get(x.name)}
        for x in tables.specs
    ]


def _describe_sharding(node: Any) -> list[list[Any]]:
    """Returns each sharded table's name, rows, placement, first device and rows per device.

    A key map is cut over the whole mesh, wherever the rows are, so its number of shards comes last.
    """
    keys = map_span(node.layout).placement if "key_map" in _fields(node) else None
    layouts = [group.span.layout for group in getattr(node, "groups", ())] or [getattr(node, "layout", None)]
    return [
        [table.name, table.rows, shards.placement.kind, shards.first_device, shards.rows_each]
        for layout in filter(None, dict.fromkeys(layouts))
        for table in layout.tables
        if (shards := layout.router.shards(table)).placement.kind
    ] + ([["key_map", keys.row_shards]] if keys and keys.kind else [])


def _describe_layout(node: Any) -> list[dict[str, Any]]:
    """Returns the tables of each array in order, then the features in the order of the pooled columns."""
    is_state = isinstance(node, FusedState)
    arrays = [group.span.tables for group in node.groups] if is_state else node.layout.members
    tables = [
        {"table": x.name, "rows": x.rows, "dim": x.dim, "array": at}
        | ({"ids": dataclasses.asdict(x.ids)} if x.ids else {})
        for at, xs in enumerate(arrays)
        for x in xs
    ]
    features = [] if is_state else node.layout.features
    return tables + [{"key": x.input_key, "table": x.table, "pooling": x.pooling} for x in features]


def _encode(entry: str, tables: list[Any]) -> np.ndarray:
    """Encodes metadata as a uint8 array of JSON, so that every leaf of the state dict is an array."""
    version = _FORMATS[entry][-1 if any("ids" in x for x in tables) else 0]
    return np.frombuffer(json.dumps({"format": version, "tables": tables}).encode(), np.uint8)


def _decode(state: dict[str, Any], entry: str) -> list[Any]:
    try:
        about = json.loads(np.asarray(state[entry]).tobytes())
        if (version := about["format"]) in _FORMATS[entry]:
            return list(about["tables"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"The tables' entry {entry!r} is damaged ({error!r:.200}); save them again."
        ) from error
    raise ValueError(
        f"The tables have format {version!r}, and this jaxembed reads {_FORMATS[entry]}; upgrade it."
    )


def _check(saved: list[Any], ours: list[Any], hint: str) -> None:
    for old, new in itertools.zip_longest(saved, ours, fillvalue="nothing"):
        if old != new:
            raise ValueError(f"The target has {new} where {old} was saved; {hint}.")
