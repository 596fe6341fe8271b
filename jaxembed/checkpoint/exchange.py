"""Tables as safetensors files, with one tensor per table."""

import contextlib
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxembed.checkpoint import quantized
from jaxembed.packing import check_not_donated
from jaxembed.tables.cached import COPY_THEM, refuse_offloaded
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.sharding.layout import ShardedLayout
from jaxembed.tables.specs import FeatureSpec, Layout, TableSpec, abridge
from jaxembed.tables.storage import Tables

type Path = str | os.PathLike[str]

FORMAT, QUANTIZED_FORMAT, KEYED_FORMAT = _FORMATS = 1, 2, 3  # a file gets the lowest that can hold it
_METADATA = "jaxembed"
_TORCHREC = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")
_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_BLOCK = 2**24  # numbers read at a time


def save_safetensors(path: Path, tables: Tables | QuantizedTables, *, tensor_name: str = "{name}") -> None:
    """Writes each table as one tensor. An existing file is replaced only once the new one is whole.

    A quantized table's tensor is that of `QuantizedTables.to_fbgemm`. If it is pruned, it has another,
    whose name ends in ".index_remapping".

    Args:
      path: the file.
      tables: their order and features are stored too, as metadata that other programs ignore.
      tensor_name: that of a table's tensor. TorchRec's is like "embedding_bags.{name}.weight".
    """
    if not isinstance(tables, Tables | QuantizedTables):
        raise TypeError(
            f"`tables` must be a Tables, but got {type(tables).__name__}; for NNX, pass bags.tables."
        )
    refuse_offloaded(tables.layout, tables.layout.positions, COPY_THEM)
    check_not_donated("tables", tables)
    keys, path = _keys(tensor_name, tables.specs), pathlib.Path(path).expanduser()
    if "__metadata__" in keys.values():
        raise ValueError(
            'safetensors reserves the name "__metadata__"; pass a `tensor_name` like "{name}.weight".'
        )
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"`path` is {path}, but must name a file in a folder that exists.")
    has_keys = any(feature.key is not None for feature in tables.features)
    fields = ["name", "table", "pooling", *["key"] * has_keys]
    features = [{field: getattr(feature, field) for field in fields} for feature in tables.features]
    about = {"format": FORMAT, "tables": list(keys.items()), "features": features}
    if isinstance(tables, QuantizedTables):
        tensors, details = quantized.to_tensors(tables, keys)
        about |= {"format": QUANTIZED_FORMAT, "quantized": details}
    elif isinstance(tables.layout, ShardedLayout):
        tensors = {keys[name]: np.asarray(array) for name, array in tables.to_arrays().items()}
    else:
        stacks = [np.ascontiguousarray(stack) for stack in jax.device_get(tables.stacks)]
        tensors = {
            keys[name]: stacks[stack][first : first + table.rows]
            for name, (table, stack, first) in tables.layout.positions.items()
        }
    about |= {"format": KEYED_FORMAT} if has_keys else {}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = pathlib.Path(folder, "draft")
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # safetensors makes its files private
        safetensors.numpy.save_file(tensors, draft, {_METADATA: json.dumps(about)})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def load_safetensors(
    path: Path | Iterable[Path],
    specs: Iterable[TableSpec] | None = None,
    features: Iterable[FeatureSpec] | None = None,
    *,
    tensor_name: str | None = None,
) -> Any:
    """Reads tables from a file of `save_safetensors`, or from a PyTorch or TorchRec state dict.

    Args:
      path: a file, or a list of the files of one sharded state dict.
      specs: the tables to read, in order; a missing one or a wrong shape is an error. By default: what
        `save_safetensors` wrote; else every `embedding_bags.<name>.weight` and `embeddings.<name>.weight`;
        else every tensor. Other programs' files record no order, so those tables are sorted by name.
      features: as in `Tables.create`. By default, those that `save_safetensors` stored for these tables.
      tensor_name: that of a table's tensor, like "sparse.{name}.weight". By default it is `<name>`, or ends
        in `<name>.weight`.

    Returns:
      `Tables` that keep 16-bit dtypes, and are float32 otherwise; or `QuantizedTables`, if those were saved.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    with contextlib.ExitStack() as files:
        opened = [files.enter_context(_open(pathlib.Path(x).expanduser())) for x in paths]
        homes: dict[str, Any] = {}
        for file in opened:
            if twice := [name for name in file.keys() if name in homes]:  # noqa: SIM118 (no dict)
                raise ValueError(f"Two of the files hold {twice[0]!r}; pass the files of one state dict.")
            homes |= dict.fromkeys(file.keys(), file)
        stored_keys, stored_features, details = _stored(opened)
        shapes: dict[str, list[int]] = {}
        if specs is None:
            keys = stored_keys if stored_keys and tensor_name is None else _discover(homes, tensor_name)
            keys = {name: keys[name] for name in stored_keys if name in keys} | keys
        else:
            specs = Layout.build(specs, None).tables
            shapes = {table.name: [table.rows, table.dim] for table in specs}
            keys = (
                _keys(tensor_name, specs)
                if tensor_name
                else {x: stored_keys.get(x) or _find(x, homes) for x in shapes}
            )
        if features is None:
            kept = [feature for feature in stored_features if feature.table in keys]
            features = kept + [FeatureSpec(name, name) for name in keys if name not in stored_keys] or None
        if chosen := {name: details[tensor] for name, tensor in keys.items() if tensor in details}:
            return quantized.from_tensors(chosen, keys, homes, shapes, features)
        for name, tensor in keys.items():
            _check_tensor(name, tensor, homes, shapes.get(name))
        return _read({name: homes[tensor].get_slice(tensor) for name, tensor in keys.items()}, features)


def _read(tensors: Mapping[str, Any], features: Iterable[FeatureSpec] | None) -> Tables:
    """Fills one stack at a time, in blocks, so that the host holds little beyond that stack."""
    dtypes = {name: _DTYPES[tensor.get_dtype()] for name, tensor in tensors.items()}
    specs = [TableSpec(name, *tensor.get_shape()) for name, tensor in tensors.items()]
    layout, stacks = Layout.build(specs, features, list(dtypes.values())), []
    for tables, shape in zip(layout.members, layout.shapes, strict=True):
        stack, block = np.empty(shape, dtypes[tables[0].name]), max(_BLOCK // shape[1], 1)
        for table in tables:
            rows = stack[layout.positions[table.name][2] :][: table.rows]
            for first in range(0, table.rows, block):
                rows[first : first + block] = tensors[table.name][first : min(first + block, table.rows)]
        stacks.append(jax.device_put(stack, may_alias=False))
    return Tables(tuple(stacks), layout)


def _check_template(tensor_name: Any) -> None:
    if not isinstance(tensor_name, str) or tensor_name.count("{name}") != 1:
        raise ValueError(
            f'`tensor_name` must hold "{{name}}" once, as in "{{name}}.weight", but got {tensor_name!r}.'
        )


def _keys(tensor_name: str, specs: Iterable[TableSpec]) -> dict[str, str]:
    _check_template(tensor_name)
    return {table.name: tensor_name.replace("{name}", table.name) for table in specs}


def _open(path: pathlib.Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(
            f"`path` is {path}, which is not a file; pass a safetensors file, or a list of them."
        )
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). A file from torch.save is a pickle, which is "
            "never read here; convert it in PyTorch with safetensors.torch.save_file."
        ) from error


def _stored(files: list[Any]) -> tuple[dict[str, str], list[FeatureSpec], dict[str, quantized.Details]]:
    """What `save_safetensors` recorded: each table's tensor, the features, and quantized tensors' details."""
    keys: dict[str, str] = {}
    details: dict[str, quantized.Details] = {}
    features = []
    for text in filter(None, ((file.metadata() or {}).get(_METADATA) for file in files)):
        try:
            about = json.loads(text)
            if (version := about["format"]) in _FORMATS:
                keys |= {str(name): str(key) for name, key in about["tables"]}
                features += [FeatureSpec(**feature) for feature in about["features"]]
            if version == QUANTIZED_FORMAT or (version == KEYED_FORMAT and "quantized" in about):
                details |= {
                    str(key): quantized.Details(**about["quantized"][key]) for _, key in about["tables"]
                }
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The file's jaxembed metadata is damaged ({error!r}); save it again."
            ) from error
        if version not in _FORMATS:
            raise ValueError(
                f"The file has format {version!r}, and this jaxembed reads {_FORMATS}; upgrade jaxembed."
            )
    return keys, features, details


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


def _check_tensor(name: str, tensor: str, homes: Mapping[str, Any], shape: list[int] | None) -> None:
    if tensor not in homes:
        raise ValueError(
            f"Table {name!r} is not in the file, whose tensors are {abridge(homes)}. "
            "Leave it out of `specs`, or give the form of the tensors' names in `tensor_name`."
        )
    header = homes[tensor].get_slice(tensor)
    if header.get_dtype() not in _DTYPES or len(header.get_shape()) != 2:
        raise ValueError(
            f"Table {name!r} is {header.get_dtype()}{header.get_shape()} in the file, but must be "
            "[rows, dim] floats. Choose the tables with `specs` or `tensor_name`; for FBGEMM's "
            "quantized rows, use QuantizedTables.from_fbgemm."
        )
    if shape is not None and header.get_shape() != shape:
        raise ValueError(
            f"Table {name!r} has shape {header.get_shape()} in the file, but {shape} in `specs`."
        )
