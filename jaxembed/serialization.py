"""Lets `jax.export` serialize functions that take or return this package's pytrees.

JAX stores the arrays' types, and asks for the static part of each pytree as bytes. Those are JSON, with the
number of their format. After deserializing, the static parts compare equal to those of the originals.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jaxembed.backends.formats import PackedRows
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.keyed_array import KeyedArray
from jaxembed.data.specs import FeatureSpec, Managed, TableSpec
from jaxembed.tables.id_maps import IdMap, Pruning
from jaxembed.tables.layout import Layout
from jaxembed.tables.managed.finding import ManagedIds
from jaxembed.tables.managed.key_map import KeyMap
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.routing import Router
from jaxembed.tables.storage import Tables

# An exported program depends on how rows and keys lie in the tables' arrays, so a change to that needs a new
# format too.
FORMAT = 1


class _UnknownInit:
    """Stands in for a managed table's `init`, which is code and is not stored. It equals any `init`."""

    def __call__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "These managed tables have the structure of a deserialized export, which lacks their `init`, so "
            "they cannot admit keys. To train them, restore them into the result of Tables.create."
        )

    def __eq__(self, other: Any) -> bool:
        return callable(other)

    def __hash__(self) -> int:
        return 0


def register() -> None:
    _register(Jagged, lambda key: {"key": key}, lambda x: x["key"])
    _register(KeyedJagged, lambda keys: {"keys": keys}, lambda x: tuple(x["keys"]))
    _register(
        KeyedArray, lambda x: {"keys": x[0], "dims": x[1]}, lambda x: (tuple(x["keys"]), tuple(x["dims"]))
    )
    _register(PackedRows, lambda x: {"row_format": x[0], "dim": x[1]}, lambda x: (x["row_format"], x["dim"]))
    for kind in (Tables, QuantizedTables):
        _register(kind, lambda static: _describe(*static), lambda x: (_layout(x),))
    jax.export.register_namedtuple_serialization(KeyMap, serialized_name="jaxembed.KeyMap")


def _register(kind: type, write: Callable[[Any], dict[str, Any]], read: Callable[[Any], Any]) -> None:
    def deserialize(data: bytes) -> Any:
        if (found := json.loads(data))["format"] != FORMAT:
            raise ValueError(
                f"The export holds a {kind.__name__} of format {found['format']}, but this jaxembed reads "
                f"format {FORMAT}. Upgrade jaxembed to the version that exported it."
            )
        return read(found)

    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxembed.{kind.__name__}",
        serialize_auxdata=lambda static: json.dumps({"format": FORMAT} | write(static)).encode(),
        deserialize_auxdata=deserialize,
    )


def _describe(layout: Layout) -> dict[str, Any]:
    id_map = layout.id_map
    if layout.router != Router() or id_map.offloaded:
        raise TypeError(
            "An export cannot be serialized with sharded or offloaded tables among its arguments or results. "
            "Restore a checkpoint of them into tables on one device, and export those."
        )
    return {
        "tables": [
            {"name": x.name, "rows": x.rows, "dim": x.dim, "ids": x.ids and dataclasses.asdict(x.ids)}
            for x in layout.tables
        ],
        "features": [dataclasses.asdict(x) for x in layout.features],
        "stacks": layout.stack_of,
        "pruned": {x.name: x.rows for x in id_map.pruned},
        "trainable_keys": isinstance(id_map, ManagedIds) and bool(id_map.inits),
    }


def _layout(found: dict[str, Any]) -> Layout:
    tables = {
        x["name"]: TableSpec(x["name"], x["rows"], x["dim"], ids=x["ids"] and Managed(**x["ids"]))
        for x in found["tables"]
    }
    id_map = IdMap()
    if managed := tuple(x for x in tables.values() if x.ids):
        id_map = ManagedIds(managed, inits=(_UnknownInit(),) * len(managed) * found["trainable_keys"])
    elif pruned := found["pruned"]:
        id_map = Pruning(tuple(dataclasses.replace(tables[name], rows=rows) for name, rows in pruned.items()))
    features = tuple(FeatureSpec(**x) for x in found["features"])
    return Layout(tuple(tables.values()), features, tuple(found["stacks"]), id_map=id_map)
