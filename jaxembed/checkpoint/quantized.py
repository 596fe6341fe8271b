"""The tensors and metadata of quantized tables in a safetensors file, whose format fixes these names."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec, abridge

_REMAPPING = ".index_remapping"


@dataclasses.dataclass(frozen=True)
class Details:
    """What a tensor of bytes does not tell."""

    format: str
    rows: int  # before pruning
    dim: int
    pruned: bool

    def __post_init__(self) -> None:
        TableSpec("table", self.rows, self.dim)  # checks them


def to_tensors(tables: QuantizedTables, keys: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors, and the details of those that hold rows."""
    tensors = {keys[name]: rows for name, rows in tables.to_fbgemm().items()}
    remappings, formats = tables.remappings, tables.formats
    for name, remapping in remappings.items():
        if keys[name] + _REMAPPING in tensors:
            raise ValueError(
                f"The remapping of table {name!r} would have the name of another table's tensor; "
                'pass a `tensor_name` like "{name}.weight".'
            )
        tensors[keys[name] + _REMAPPING] = np.ascontiguousarray(remapping)
    details = {
        keys[x.name]: Details(formats[x.name], x.rows, x.dim, x.name in remappings) for x in tables.specs
    }
    return tensors, {key: dataclasses.asdict(x) for key, x in details.items()}


def from_tensors(
    details: Mapping[str, Details],
    keys: Mapping[str, str],
    homes: Mapping[str, Any],
    shapes: Mapping[str, list[int]],
    features: Iterable[FeatureSpec] | None,
) -> QuantizedTables:
    """Reads the tables in `keys`, each from the file that `homes` has for its tensor."""
    if others := [name for name in keys if name not in details]:
        raise ValueError(
            f"The tables {abridge(others)} are not among the quantized ones, {abridge(details)}. "
            "Choose tables of one kind with `specs`."
        )
    for name, about in details.items():
        if shapes.get(name, shape := [about.rows, about.dim]) != shape:
            raise ValueError(f"Table {name!r} has shape {shape} in the file, but {shapes[name]} in `specs`.")

    def tensor(key: str) -> np.ndarray:
        return homes[key].get_tensor(key)

    layout = Layout.build([TableSpec(name, x.rows, x.dim) for name, x in details.items()], features)
    try:
        return QuantizedTables.from_fbgemm(
            layout.tables,
            {name: tensor(keys[name]) for name in details},
            {name: about.format for name, about in details.items()},
            layout.features,
            remappings={name: tensor(keys[name] + _REMAPPING) for name, x in details.items() if x.pruned},
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The file's tensors do not fit its metadata ({error!s:.200}); save it again."
        ) from error
