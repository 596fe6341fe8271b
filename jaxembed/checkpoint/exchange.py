"""Tables as safetensors files, with one tensor per table."""

import dataclasses
import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.checkpoint import managed_tensors, quantized, streaming, tensor_files, tensor_index, torchrec
from jaxembed.checkpoint.tensor_files import Source, Tensor
from jaxembed.checkpoint.tensor_index import Metadata, Path
from jaxembed.data.packing import first_lossy_cast
from jaxembed.data.specs import FeatureSpec, Managed, TableSpec
from jaxembed.data.validation import abridge, check_not_donated
from jaxembed.tables.converting import checked_formats
from jaxembed.tables.layout import Layout
from jaxembed.tables.quantized import QuantizedTables, checked_alignment
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import COPY_FROM_CACHE, check_not_offloaded

_FORMATS = 1, 2, 3, 4, 5  # all can be read; 5 is written if there are managed tables, and otherwise 4
_TORCHREC = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")
_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}


def save_safetensors(path: Path, tables: Tables | QuantizedTables, *, tensor_name: str = "{name}") -> None:
    """Writes each table as one tensor. An existing file is replaced only once the new one is whole.

    A quantized table's tensor holds the bytes of `QuantizedTables.to_fbgemm`. A pruned table has a second
    tensor, whose name ends in ".index_remapping". So has a managed table: ".keys", with the int64 key of
    each row or -1. Unless it is quantized, it also has ".scores", which decide eviction and expiry.

    Args:
      path: the file.
      tables: their order, features and checksums are stored too, as metadata that other programs ignore.
      tensor_name: the template for a table's tensor name. TorchRec's is like "embedding_bags.{name}.weight".
    """
    if not isinstance(tables, Tables | QuantizedTables):
        raise TypeError(
            f"`tables` must be a Tables, but got {type(tables).__name__}; for NNX, pass bags.tables."
        )
    check_not_offloaded(tables.layout, tables.layout.positions, COPY_FROM_CACHE)
    check_not_donated("tables", tables)
    keys, path = _keys(tensor_name, tables.specs), pathlib.Path(path).expanduser()
    if "__metadata__" in keys.values():
        raise ValueError(
            'safetensors reserves the name "__metadata__"; pass a `tensor_name` like "{name}.weight".'
        )
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"`path` is {path}, but must name a file in a folder that exists.")
    fields = "name", "table", "pooling", "key"
    features = [{field: getattr(feature, field) for field in fields} for feature in tables.features]
    about = {"format": 4, "tables": list(keys.items()), "features": features}
    if isinstance(tables, QuantizedTables):
        tensors, about["quantized"] = quantized.to_tensors(tables, keys)
    else:
        tensors = {keys[name]: source for name, source in _sources(tables)}
    if tables.layout.managed:
        more, details = managed_tensors.to_tensors(tables, keys, tensors)
        tensors, about = tensors | more, about | {"format": 5, "managed": details}
    tensor_files.write(path, tensors, json.dumps(about))


def _sources(tables: Tables) -> Iterator[tuple[str, Source]]:
    for at, stack in enumerate(tables.stacks):
        for table, windows in streaming.by_table(stack, tables.layout.span(at)):
            yield table.name, Source((table.rows, table.dim), stack.dtype, windows)


def load_safetensors(
    path: Path | Iterable[Path],
    specs: Iterable[TableSpec] | None = None,
    features: Iterable[FeatureSpec] | None = None,
    *,
    tensor_name: str | None = None,
    formats: Any = None,
    row_alignment: int = 16,
) -> Any:
    """Reads tables from a file of `save_safetensors`, or from a PyTorch or TorchRec state dict.

    Args:
      path: a file; or for a sharded state dict, its `*.safetensors.index.json` or a list of its files.
      specs: the tables to read, in order; a missing one or a wrong shape is an error. By default: what
        `save_safetensors` wrote; else every `embedding_bags.<name>.weight` and `embeddings.<name>.weight`;
        else every tensor. Other programs' files record no order, so for several tables of theirs, pass
        `specs` or `features`. A managed table's spec may change its policy, and gives the `init` of new
        keys. Without one, a table that was not made with the default `init` serves but cannot be trained.
      features: as in `Tables.create`. By default, those that `save_safetensors` stored for these tables.
      tensor_name: the template for a table's tensor name, like "sparse.{name}.weight". By default the tensor
        is named `<name>`, or its name ends in `<name>.weight`.
      formats: for a quantized TorchRec state dict, the format of its bytes: one for all tables, or a dict by
        table, as in `Tables.quantize`. Such a file records neither formats nor dims, so it needs `specs` too.
        Only a table that has a `weight_qscale` may be left out, since its size then gives its format.
      row_alignment: the multiple of bytes to which that state dict's rows are padded.

    Returns:
      `Tables` that keep 16-bit dtypes, and are float32 otherwise; or `QuantizedTables`, if those were saved.
    """
    alignment = checked_alignment(row_alignment)
    with tensor_index.opened(path) as (tensors, texts):
        stored_keys, stored_features, details, maps = _stored(texts)
        shapes: dict[str, list[int]] = {}
        given: tuple[TableSpec, ...] = ()
        if specs is None:
            of_maps = {tensor + suffix for tensor in maps for suffix in managed_tensors.SUFFIXES}
            of_maps -= {*stored_keys.values()}  # beside a quantized table "t", one may be named "t.scores"
            others = {name: x for name, x in tensors.items() if name not in of_maps}
            keys = stored_keys if stored_keys and tensor_name is None else _discover(others, tensor_name)
            keys = {name: keys[name] for name in stored_keys if name in keys} | keys
        else:
            specs = list(specs) if isinstance(specs, Iterable) else specs
            Layout.build(specs, None)  # checks them
            given = tuple(specs)
            shapes = {table.name: [table.rows, table.dim] for table in specs}
            keys = (
                _keys(tensor_name, specs)
                if tensor_name
                else {x: stored_keys.get(x) or _find(x, tensors) for x in shapes}
            )
        for name, tensor in keys.items():
            _check_present(name, tensor, tensors)
        described, padded = torchrec.interpret(
            {name: x for name, x in keys.items() if x not in details}, tensors, given, formats, alignment
        )
        details, tensors = details | described, tensors | padded
        chosen = {name: details[tensor] for name, tensor in keys.items() if tensor in details}
        if formats is not None:
            _check_formats(formats, keys, chosen)
        if specs is None and features is None and len(keys) > 1 and not keys.keys() <= stored_keys.keys():
            _refuse_to_guess({name: tensors[tensor] for name, tensor in keys.items()})
        if features is None:
            kept = [feature for feature in stored_features if feature.table in keys]
            features = kept + [FeatureSpec(name, name) for name in keys if name not in stored_keys] or None
        managed = {name: maps[tensor] for name, tensor in keys.items() if tensor in maps}
        policies = managed_tensors.policies(managed, given)
        tables: Tables | QuantizedTables
        if chosen:
            tables = quantized.from_tensors(chosen, keys, tensors, shapes, features, policies, padded)
        else:
            for name, tensor in keys.items():
                _check_floats(name, tensors[tensor], shapes.get(name))
            tables = _read({name: tensors[tensor] for name, tensor in keys.items()}, features, policies)
        if not managed:
            return tables
        layout = tables.layout if chosen else managed_tensors.with_inits(tables.layout, managed, given)
        key_map = managed_tensors.from_tensors(layout, managed, keys, tensors, is_trainable=not chosen)
        return dataclasses.replace(tables, layout=layout, key_map=key_map)


def _check_formats(formats: Any, keys: Mapping[str, str], found: Mapping[str, quantized.Details]) -> None:
    """Raises if `formats` contradicts the file, as when it is taken for a request to quantize."""
    layout = Layout.build([TableSpec(name, 1, 1) for name in keys], None)
    for name, format in checked_formats(layout, formats).items():
        if not found or (name in found and found[name].format != format):
            raise ValueError(
                f"`formats` gives {format} for table {name!r}, which the file holds "
                f"{f'in {found[name].format}' if name in found else 'unquantized'}. It only describes a "
                "quantized TorchRec state dict, so leave it out; to convert float tables, call `quantize`."
            )


def _refuse_to_guess(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        _check_floats(name, tensor, None)
    specs = [f"TableSpec({name!r}, {x.shape[0]}, {x.shape[1]})" for name, x in tensors.items()]
    raise ValueError(
        "The file does not record the order of its tables, which decides the columns of the pooled output. "
        "Pass `specs`, or `features`, in the order of the model that was saved. The tables are "
        f"{', '.join(specs[:12])}{f' and {len(specs) - 12} more' if len(specs) > 12 else ''}."
    )


def _read(
    tensors: Mapping[str, Tensor], features: Iterable[FeatureSpec] | None, policies: Mapping[str, Managed]
) -> Tables:
    dtypes = {name: _DTYPES[tensor.dtype] for name, tensor in tensors.items()}
    specs = [TableSpec(name, x.shape[0], x.shape[1], ids=policies.get(name)) for name, x in tensors.items()]
    layout, stacks = Layout.build(specs, features, list(dtypes.values())), []
    for tables, shape in zip(layout.members, layout.shapes, strict=True):
        like = jax.ShapeDtypeStruct(shape, dtypes[tables[0].name])
        stacks.append(tensor_files.stacked([tensors[x.name] for x in tables], like, _check_fits_float32))
    return Tables(tuple(stacks), layout)


def _check_fits_float32(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    if tensor.dtype == "F64" and (at := first_lossy_cast(values, np.dtype(np.float32))) is not None:
        raise ValueError(
            f"The tensor {tensor.name!r} holds the float64 {values[at]}, which float32 cannot hold. Scale "
            "the table, or save it as float32 if rounding does no harm."
        )
    return values


def _check_template(tensor_name: Any) -> None:
    if not isinstance(tensor_name, str) or tensor_name.count("{name}") != 1:
        raise ValueError(
            f'`tensor_name` must hold "{{name}}" once, as in "{{name}}.weight", but got {tensor_name!r}.'
        )


def _keys(tensor_name: str, specs: Iterable[TableSpec]) -> dict[str, str]:
    _check_template(tensor_name)
    return {table.name: tensor_name.replace("{name}", table.name) for table in specs}


def _stored(
    texts: list[Metadata],
) -> tuple[
    dict[str, str], list[FeatureSpec], dict[str, quantized.Details], dict[str, managed_tensors.Details]
]:
    """Returns what `save_safetensors` recorded.

    That is tensor names by table, features, and by tensor, the details of quantized and of managed tables.
    """
    maps: dict[str, managed_tensors.Details] = {}
    keys: dict[str, str] = {}
    details: dict[str, quantized.Details] = {}
    features = []
    for file, text, tensors in texts:
        try:
            about = json.loads(text)
            if (version := about["format"]) in _FORMATS:
                if version >= 4 and any(tensor.crc32 is None for tensor in tensors.values()):
                    raise ValueError("its checksums are missing")
                own = {str(name): tensors[key].name for name, key in about["tables"]}
                if (
                    not own
                    or not about["features"]
                    or any("pooling" not in x or x["table"] not in own for x in about["features"])
                ):
                    raise ValueError("its features or tables are incomplete")
                keys |= own
                features += [FeatureSpec(**feature) for feature in about["features"]]
                if version == 2 or "quantized" in about:
                    details |= {key: quantized.Details(**about["quantized"][key]) for key in own.values()}
                if version >= 5:
                    parsed = {x: managed_tensors.Details.parse(y) for x, y in dict(about["managed"]).items()}
                    if not parsed or parsed.keys() - own.values():
                        raise ValueError("its managed tables are not among its tables")
                    maps |= parsed
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise tensor_files.damage(file, f"in its metadata: {error!r}") from error
        if version not in _FORMATS:
            raise ValueError(
                f"The file has format {version!r}, and this jaxembed reads {_FORMATS}; upgrade jaxembed."
            )
    return keys, features, details, maps


def _discover(tensors: Mapping[str, Any], tensor_name: str | None) -> dict[str, str]:
    pattern = _TORCHREC
    if tensor_name is not None:
        _check_template(tensor_name)
        pattern = re.compile(
            "^{}$".format("(.+)".join(map(re.escape, tensor_name.split("{name}")))), re.DOTALL
        )
    found = [(match[1], tensor) for tensor in tensors if (match := pattern.search(tensor))]
    if not found and tensor_name is None:
        found = [(tensor.removesuffix(".weight"), tensor) for tensor in tensors]
    if not found or len(dict(found)) < len(found):
        raise ValueError(
            f"The tensors {abridge(tensors)} do not name one set of tables. "
            'Say which are tables, with a `tensor_name` like "sparse.embedding_bags.{name}.weight".'
        )
    return dict(sorted(found))


def _find(name: str, tensors: Mapping[str, Any]) -> str:
    found = [x for x in tensors if f".{x}".endswith(f".{name}.weight")]
    found = [x for x in found if _TORCHREC.search(x)] or found
    if len(found) > 1 and name not in tensors:
        raise ValueError(f"Table {name!r} could be any of {abridge(found)}; choose with `tensor_name`.")
    return name if name in tensors or not found else found[0]


def _check_present(name: str, tensor: str, tensors: Mapping[str, Tensor]) -> None:
    if tensor not in tensors:
        raise ValueError(
            f"Table {name!r} is not in the file, whose tensors are {abridge(tensors)}. "
            "Leave it out of `specs`, or give the form of the tensors' names in `tensor_name`."
        )


def _check_floats(name: str, header: Tensor, shape: list[int] | None) -> None:
    if header.dtype not in _DTYPES or len(header.shape) != 2:
        raise ValueError(
            f"Table {name!r} is {header.dtype}{header.shape} in the file, but must be "
            "[rows, dim] floats, or [rows, bytes] of U8 if it is quantized. Choose the tables with `specs` "
            "or `tensor_name`."
        )
    if shape is not None and header.shape != shape:
        raise ValueError(f"Table {name!r} has shape {header.shape} in the file, but {shape} in `specs`.")
