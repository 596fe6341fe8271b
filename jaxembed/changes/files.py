"""The file format of `Changes`: safetensors, with a tensor "<table>.<field>" for each of a table's arrays.

Keys are stored as two int32 words, with the low word first. The metadata holds the format's number, both
versions, and each table's size.
"""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, BinaryIO

from jaxembed.changes.versions import Version
from jaxembed.checkpoint import tensor_files
from jaxembed.checkpoint.tensor_files import Source, Tensor
from jaxembed.data.keys import from_words, to_words

type Fields = dict[str, Any]  # those of a `TableChanges`

_FORMATS = (1,)  # all can be read, and the last is written
_PLAIN, _KEYS = ("rows", "values"), ("keys", "removed_keys")
_MANAGED = (*_PLAIN, *_KEYS, "freed_rows", "header")


def write(path: str | os.PathLike[str], since: Version, until: Version, tables: Mapping[str, Fields]) -> None:
    path, tensors, listed = pathlib.Path(path).expanduser(), {}, []
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"`path` is {path}, but must name a file in a folder that exists.")
    for name, fields in tables.items():
        is_managed = fields["keys"] is not None
        listed.append({"name": name, "rows": fields["table_rows"], "managed": is_managed})
        for field in _MANAGED if is_managed else _PLAIN:
            array = to_words(fields[field]) if field in _KEYS else fields[field]
            tensors[f"{name}.{field}"] = Source(array.shape, array.dtype, [array])
    about = {"changes_format": _FORMATS[-1], "since": since, "until": until, "tables": listed}
    tensor_files.write(path, tensors, json.dumps(about))


def read(path: str | os.PathLike[str]) -> tuple[Version, Version, dict[str, Fields]]:
    if not (path := pathlib.Path(path).expanduser()).is_file():
        raise FileNotFoundError(f"`path` is {path}, which is not a file; pass one that Changes.save wrote.")
    with path.open("rb") as file:
        tensors, text = tensor_files.read(file)
        about = _about(file, text, tensors)
        try:
            tables = {x["name"]: _fields(x, tensors) for x in about["tables"]}
            return Version(*about["since"]), Version(*about["until"]), tables
        except (KeyError, TypeError) as error:
            raise tensor_files.damage(file, repr(error)) from error


def _about(file: BinaryIO, text: str | None, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the metadata of a file of changes, and raises for any other file."""
    is_checked = bool(tensors) and all(x.crc32 is not None for x in tensors.values())
    about = json.loads(text) if text and is_checked else {}
    if "changes_format" not in about:
        raise ValueError(
            f"{file.name} is damaged, or does not hold changes; pass a file that Changes.save wrote. Whole "
            "tables are read by jaxembed.checkpoint.load_safetensors."
        )
    if about["changes_format"] not in _FORMATS:
        raise ValueError(
            f"{file.name} has format {about['changes_format']}, and this jaxembed reads {_FORMATS}; upgrade "
            "jaxembed."
        )
    return about


def _fields(table: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Fields:
    fields = {"table_rows": table["rows"]}
    for field in _MANAGED if table["managed"] else _PLAIN:
        tensor = tensors[f"{table['name']}.{field}"]
        array = tensor.read(slice(0, tensor.shape[0]))
        fields[field] = from_words(array) if field in _KEYS else array
    return fields
