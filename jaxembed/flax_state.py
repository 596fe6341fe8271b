"""Teaches `flax.serialization` the library's pytrees."""

import dataclasses
import itertools
import json
from typing import Any

import numpy as np
from flax import serialization

from jaxembed.formats import PackedRows
from jaxembed.optim.state import FusedState
from jaxembed.tables.quantized import QuantizedTables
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
    state = {field: serialization.to_state_dict(getattr(node, field)) for field in _FIELDS[type(node)]}
    if isinstance(node, QuantizedTables):  # whose codes would pass for those of another format
        about = json.dumps({"format": _FORMAT, "tables": _describe(node)})
        return state | {"about": np.frombuffer(about.encode(), np.uint8)}  # so that every leaf is an array
    return state


def _from_state_dict(target: Any, state: dict[str, Any]) -> Any:
    if ("about" in state) != isinstance(target, QuantizedTables):
        raise ValueError(
            f"The tables were saved {'' if 'about' in state else 'un'}quantized, but the target is a "
            f"{type(target).__name__}; restore into the kind that was saved."
        )
    if isinstance(target, QuantizedTables):
        _check(target, json.loads(np.asarray(state["about"]).tobytes()))
    fields = _FIELDS[type(target)]
    values = {field: serialization.from_state_dict(getattr(target, field), state[field]) for field in fields}
    return dataclasses.replace(target, **values)


def _describe(tables: QuantizedTables) -> list[dict[str, Any]]:
    formats = tables.formats
    kept = {table.name: tables.stored.positions[table.name][0].rows for table in tables.pruned}
    return [
        {"name": x.name, "format": formats[x.name], "rows": x.rows, "dim": x.dim, "kept": kept.get(x.name)}
        for x in tables.specs
    ]


def _check(target: QuantizedTables, about: dict[str, Any]) -> None:
    if about["format"] != _FORMAT:
        raise ValueError(
            f"The tables have format {about['format']!r}, and this jaxembed reads {_FORMAT}; upgrade it."
        )
    for saved, ours in itertools.zip_longest(about["tables"], _describe(target), fillvalue="no table"):
        if saved != ours:
            raise ValueError(f"The target has {ours} where {saved} was saved; quantize it as that was.")
