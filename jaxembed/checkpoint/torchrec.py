"""Interprets the tensors of a quantized TorchRec state dict, which record neither a dim nor a format.

A table's `weight` holds FBGEMM's inference rows, padded to the row alignment. In the split layout it holds
only the codes, unpadded, and an integer table also has a `weight_qscale` and a `weight_qbias`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxembed.checkpoint.quantized import REMAPPING, Details
from jaxembed.checkpoint.tensor_files import Tensor
from jaxembed.data.specs import TableSpec
from jaxembed.data.validation import abridge
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables.converting import checked_formats
from jaxembed.tables.layout import Layout

_FORMATS = "int8", "int4", "int2", "float16", "float32"  # those that TorchRec quantizes to


@dataclasses.dataclass
class _SplitRows(Tensor):
    """The codes, scales and biases of one table, which read as one tensor of inference rows."""

    parts: Sequence[Tensor] = ()

    def read(self, rows: slice) -> np.ndarray:
        return stacking.join(*(part.read(rows) for part in self.parts))


def interpret(
    keys: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    specs: Sequence[TableSpec],
    formats: Any,
    alignment: int,
) -> tuple[dict[str, Details], dict[str, Tensor]]:
    """Returns, by tensor name, the `Details` and the inference rows of the quantized tables in `keys`."""
    keys = {name: x for name, x in keys.items() if tensors[x].dtype == "U8" and len(tensors[x].shape) == 2}
    if not keys:
        return {}, {}
    if not specs:
        raise ValueError(
            f"The tables {abridge(keys)} are quantized, and the file records neither their dims nor their "
            "formats, which a row's size in bytes does not determine. Pass `specs` in the order of the model "
            'that was saved, and `formats`, such as "int8".'
        )
    named = {} if formats is None else checked_formats(Layout.build(specs, None), formats)
    details, rows = {}, {}
    for table in (x for x in specs if x.name in keys):
        tensor = rows[keys[table.name]] = _rows(tensors[keys[table.name]], tensors)
        is_pruned = tensor.name + REMAPPING in tensors
        if tensor.shape[0] != table.rows and not is_pruned:
            raise ValueError(
                f"Table {table.name!r} has {tensor.shape[0]} rows in the file, but {table.rows} in `specs`. "
                "If TorchRec pruned it, give the spec its `num_embeddings_post_pruning`."
            )
        format = _format(table, tensor, named.get(table.name), alignment)
        details[tensor.name] = Details(format, table.rows, table.dim, is_pruned)
    return details, rows


def _rows(weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    names = [weight.name + suffix for suffix in ("_qscale", "_qbias")]
    if not any(name in tensors for name in names):
        return weight
    rows, width = weight.shape
    for name in names:
        if (part := tensors.get(name)) is None or (part.dtype, part.shape) != ("F16", [rows, 1]):
            raise ValueError(
                f"The tensor {name!r} is {'missing' if part is None else f'{part.dtype}{part.shape}'}, but "
                f"the codes in {weight.name!r} need a scale and a bias, each F16{[rows, 1]}. Pass all the "
                "files of the state dict, with the dtypes that TorchRec gave its tensors."
            )
    parts = [weight, *(tensors[name] for name in names)]
    return _SplitRows(weight.name, "U8", [rows, stacking.HEADER + width], weight.file, 0, parts=parts)


def _format(table: TableSpec, rows: Tensor, named: str | None, alignment: int) -> str:
    """Checks the `named` format against the size of a row. Only split rows can do without one."""
    is_split = isinstance(rows, _SplitRows)

    def fits(format: str) -> bool:
        bare, padded = (stacking.row_bytes(format, table.dim, x) for x in (1, alignment))
        if format in stacking.SCALED:
            return rows.shape[1] == (bare if is_split else padded)
        return not is_split and rows.shape[1] in (bare, padded)  # floats are bare in the split layout

    fitting = [format for format in _FORMATS if fits(format)]
    if named is not None and fits(named):
        return named
    if named is None and is_split and len(fitting) == 1:
        return fitting[0]
    size = f"{rows.shape[1] - stacking.HEADER} bytes of codes" if is_split else f"{rows.shape[1]} bytes"
    where = f"a dim of {table.dim}" + ("" if is_split else f" and row_alignment={alignment}")
    choices = " or ".join(fitting) or "no format"
    found = f"Table {table.name!r} has rows of {size}, which with {where} fit {choices}"
    if named is None and fitting:
        raise ValueError(
            f"{found}. The file does not record the format, and padding can give several formats one size; "
            "name it in `formats`."
        )
    raise ValueError(
        f"{found}{f', not {named}' if named and fitting else ''}. Check the dim in `specs`, `formats` and "
        "`row_alignment` against the TorchRec model, and that all of its files are given."
    )
