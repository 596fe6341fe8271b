"""Converts quantized tables to and from safetensors. The names used here are part of the file format."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxembed.checkpoint import streaming, tensor_files
from jaxembed.checkpoint.tensor_files import Source, Tensor
from jaxembed.data.specs import FeatureSpec, Managed, TableSpec
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables.converting import stored_layout
from jaxembed.tables.id_maps import first_rows
from jaxembed.tables.layout import Layout
from jaxembed.tables.quantized import QuantizedTables, to_fbgemm_rows

REMAPPING = ".index_remapping"


@dataclasses.dataclass(frozen=True)
class Details:
    """The metadata that is needed to interpret a quantized table's tensor of bytes."""

    format: str
    rows: int  # before pruning
    dim: int
    pruned: bool

    def __post_init__(self) -> None:
        TableSpec("table", self.rows, self.dim)  # validates `rows` and `dim`
        if self.format not in stacking.LARGEST or not isinstance(self.pruned, bool):
            raise ValueError(f"a table has {self}")


def to_tensors(tables: QuantizedTables, keys: Mapping[str, str]) -> tuple[dict[str, Source], dict[str, Any]]:
    """Returns the tensors to write, and the `Details` of those that hold rows."""
    pruned, tensors, formats = tables.layout.id_map.pruned, {}, tables.formats
    for at, stack in enumerate(tables.stacks):
        for table, parts in streaming.by_table(stack, tables.layout.span(at)):
            shape, rows = (
                (table.rows, stacking.row_bytes(formats[table.name], table.dim)),
                functools.partial(to_fbgemm_rows, table.name),
            )
            tensors[keys[table.name]] = Source(shape, np.dtype(np.uint8), map(rows, parts))
    starts = first_rows(pruned)
    for table in pruned:
        if (key := keys[table.name] + REMAPPING) in tensors:
            raise ValueError(
                f"The remapping of table {table.name!r} would have the name of another table's tensor; "
                'pass a `tensor_name` like "{name}.weight".'
            )
        windows = streaming.windows(tables.remapping, starts[table.name], starts[table.name] + table.rows)
        fetch = functools.partial(streaming.fetch, tables.remapping)
        tensors[key] = Source((table.rows,), np.dtype(np.int32), map(fetch, windows))
    details = {keys[x.name]: Details(formats[x.name], x.rows, x.dim, x.name in starts) for x in tables.specs}
    return tensors, {key: dataclasses.asdict(x) for key, x in details.items()}


def from_tensors(
    details: Mapping[str, Details],
    keys: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, list[int]],
    features: Iterable[FeatureSpec] | None,
    policies: Mapping[str, Managed],
    padded: Container[str],
) -> QuantizedTables:
    """Reads the tables in `keys`, without the key map of those that have `policies`.

    The tensors in `padded` may have rows of any size, which the caller has checked.
    """
    if others := [name for name in keys if name not in details]:
        raise ValueError(
            f"The tables {abridge(others)} are not among the quantized ones, {abridge(details)}. "
            "Choose tables of one kind with `specs`."
        )
    for name, about in details.items():
        if shapes.get(name, shape := [about.rows, about.dim]) != shape:
            raise ValueError(f"Table {name!r} has shape {shape} in the file, but {shapes[name]} in `specs`.")

    specs = [TableSpec(name, x.rows, x.dim, ids=policies.get(name)) for name, x in details.items()]
    layout = Layout.build(specs, features)
    rows, row_counts, remappings = {}, {}, []
    for name, x in details.items():
        width = tensors[keys[name]].shape[1] if keys[name] in padded else stacking.row_bytes(x.format, x.dim)
        rows[name] = _checked(tensors, keys[name], "U8", None if x.pruned else x.rows, width)
        if x.pruned:
            remappings.append(_checked(tensors, keys[name] + REMAPPING, "I32", x.rows))
            row_counts[remappings[-1].name] = rows[name].shape[0]
    kept = {name: rows[name].shape[0] for name, x in details.items() if x.pruned}
    stored = stored_layout(layout, {name: x.format for name, x in details.items()}, kept)
    stacks = [_stack([rows[x.name] for x in xs], details[xs[0].name]) for xs in stored.members]

    def in_range(tensor: Tensor, values: np.ndarray) -> np.ndarray:
        if values.min() < -1 or values.max() >= row_counts[tensor.name]:
            raise tensor_files.damage(tensor.file, f"{tensor.name!r} names rows that are not stored")
        return values

    pruned = stored.id_map.pruned
    like = jax.ShapeDtypeStruct((sum(table.rows for table in pruned),), np.int32)
    remapping = tensor_files.stacked(remappings, like, in_range) if pruned else None
    return QuantizedTables(tuple(stacks), remapping, stored)


def _checked(
    tensors: Mapping[str, Tensor], key: str, dtype: str, num_rows: int | None, *width: int
) -> Tensor:
    """Returns the tensor `key`, after checking its dtype and shape. A `num_rows` of None allows any but 0."""
    found = tensors.get(key)
    if (
        found is None
        or not found.shape
        or (found.dtype, found.shape) != (dtype, [num_rows or found.shape[0] or 1, *width])
    ):
        raise ValueError(
            f"The file's tensor {key!r} is missing, or does not fit its metadata; save it again."
        )
    return found


def _stack(tensors: list[Tensor], about: Details) -> Any:
    """Reads the tensors into one stack, with one pass for the codes and another for the scales."""

    def split(rows: np.ndarray) -> tuple[list[np.ndarray], Any]:
        return jax.tree.flatten(stacking.from_bytes(rows, about.format, about.dim))

    def part(at: int, _: Tensor, rows: np.ndarray) -> np.ndarray:
        return split(rows)[0][at]

    (samples, structure), num_rows = (
        split(np.zeros((1, tensors[0].shape[1]), np.uint8)),
        sum(x.shape[0] for x in tensors),
    )
    likes = [jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), x.dtype) for x in samples]
    arrays = [
        tensor_files.stacked(tensors, like, functools.partial(part, at)) for at, like in enumerate(likes)
    ]
    return jax.tree.unflatten(structure, arrays)
