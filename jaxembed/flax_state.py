"""Teaches `flax.serialization` the library's pytrees."""

import dataclasses
import itertools
import json
from typing import Any

import numpy as np
from flax import serialization

from jaxembed.formats import PackedRows
from jaxembed.optim.state import FusedState
from jaxembed.tables.cached import refuse_offloaded
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.sharding.layout import ShardedLayout
from jaxembed.tables.storage import Tables

_FORMAT = 1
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
    state = {field: serialization.to_state_dict(getattr(node, field)) for field in _FIELDS[type(node)]}
    if isinstance(node, QuantizedTables):  # whose codes would pass for those of another format
        return state | {"about": _encode(_describe(node))}
    if placed := _describe_sharding(node):  # whose rows would pass for those of another plan
        return state | {"sharding": _encode(placed)}
    return state


def _from_state_dict(target: Any, state: dict[str, Any]) -> Any:
    _refuse_cache(target)
    if (_decode(state["sharding"]) if "sharding" in state else []) != _describe_sharding(target):
        raise ValueError(
            "The tables were saved under another sharding plan than the target's, or only one is sharded. "
            "Restore them as they were; jaxembed.checkpoint can then move them to any plan."
        )
    if ("about" in state) != isinstance(target, QuantizedTables):
        raise ValueError(
            f"The tables were saved {'' if 'about' in state else 'un'}quantized, but the target is a "
            f"{type(target).__name__}; restore into the kind that was saved."
        )
    if isinstance(target, QuantizedTables):
        _check(target, _decode(state["about"]))
    fields = _FIELDS[type(target)]
    values = {field: serialization.from_state_dict(getattr(target, field), state[field]) for field in fields}
    return dataclasses.replace(target, **values)


def _refuse_cache(node: Any) -> None:
    if isinstance(node, Tables):
        refuse_offloaded(
            node.layout, node.layout.positions, "use jaxembed.checkpoint, and pass it the `cache`"
        )


def _describe(tables: QuantizedTables) -> list[dict[str, Any]]:
    formats = tables.formats
    kept = {table.name: tables.stored.positions[table.name][0].rows for table in tables.pruned}
    return [
        {"name": x.name, "format": formats[x.name], "rows": x.rows, "dim": x.dim, "kept": kept.get(x.name)}
        for x in tables.specs
    ]


def _describe_sharding(node: Any) -> list[list[Any]]:
    """For each sharded table: its name, height, placement, first device and rows on a device."""
    layouts = [group.span.layout for group in getattr(node, "groups", ())] or [getattr(node, "layout", None)]
    return [
        [table.name, table.rows, *layout.plan._homes[table.name]]
        for layout in dict.fromkeys(layouts)
        if isinstance(layout, ShardedLayout)
        for table in layout.tables
    ]


def _encode(tables: list[Any]) -> np.ndarray:
    """As bytes, so that every leaf is an array."""
    return np.frombuffer(json.dumps({"format": _FORMAT, "tables": tables}).encode(), np.uint8)


def _decode(data: Any) -> list[Any]:
    about = json.loads(np.asarray(data).tobytes())
    if about["format"] != _FORMAT:
        raise ValueError(
            f"The tables have format {about['format']!r}, and this jaxembed reads {_FORMAT}; upgrade it."
        )
    return list(about["tables"])


def _check(target: QuantizedTables, tables: list[Any]) -> None:
    for saved, ours in itertools.zip_longest(tables, _describe(target), fillvalue="no table"):
        if saved != ours:
            raise ValueError(f"The target has {ours} where {saved} was saved; quantize it as that was.")
