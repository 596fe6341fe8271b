"""Opens the safetensors files of one state dict, which a list or a Hugging Face index may name."""

import collections
import contextlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from jaxembed.checkpoint import tensor_files
from jaxembed.checkpoint.tensor_files import Tensor
from jaxembed.data.validation import abridge

type Path = str | os.PathLike[str]

_MAX_INDEX_BYTES = 2**27


class Metadata(NamedTuple):
    """The text that `save_safetensors` stored in a file, and all of that file's tensors."""

    file: BinaryIO
    text: str
    tensors: dict[str, Tensor]


@contextlib.contextmanager
def opened(path: Path | Iterable[Path]) -> Iterator[tuple[dict[str, Tensor], list[Metadata]]]:
    """Yields the tensors by name, and the metadata of the files that jaxembed wrote."""
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    tensors: dict[str, Tensor] = {}
    metadata = []
    with contextlib.ExitStack() as files:
        for given in (pathlib.Path(x).expanduser() for x in paths):
            if not given.is_file():
                raise FileNotFoundError(
                    f"`path` is {given}, which is not a file; pass a safetensors file, a list of them, or "
                    "their *.safetensors.index.json."
                )
            for shard, names in _shards(given) if given.name.endswith(".index.json") else [(given, None)]:
                found, text = tensor_files.read(file := files.enter_context(shard.open("rb")))
                names = list(found) if names is None else names
                if absent := [name for name in names if name not in found]:
                    raise ValueError(
                        f"The index {given} puts the tensors {abridge(absent)} in {shard.name}, which does "
                        "not hold them. Copy the index and all of its shards again, from one save."
                    )
                if twice := [name for name in names if name in tensors]:
                    raise ValueError(f"Two of the files hold {twice[0]!r}; pass the files of one state dict.")
                tensors |= {name: found[name] for name in names}
                metadata += [] if text is None else [Metadata(file, text, found)]
        yield tensors, metadata


def _shards(index: pathlib.Path) -> list[tuple[pathlib.Path, list[str]]]:
    """Returns each shard of an index, with the tensors that the index puts in it."""
    names = collections.defaultdict(list)
    for tensor, shard in _weight_map(index).items():
        names[shard].append(tensor)
    # Only the names are checked. In a Hugging Face cache, every file is a link to a blob in another folder.
    for shard in names:
        if (relative := pathlib.PureWindowsPath(shard)).anchor or ".." in relative.parts:  # splits at / and \
            raise ValueError(
                f"The index {index} names the shard {shard!r:.200}, which is outside its folder. Put the "
                "shards, or links to them, beside the index, and name them relative to it."
            )
    if missing := [shard for shard in sorted(names) if not (index.parent / shard).is_file()]:
        raise FileNotFoundError(
            f"The index {index} names the shards {abridge(missing)}, which are missing from its folder. Copy "
            "or download them, or pass a list of the shards that hold the tables."
        )
    return [(index.parent / shard, names[shard]) for shard in sorted(names)]


def _weight_map(index: pathlib.Path) -> dict[str, str]:
    fault = f"{index} is not a safetensors index"
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"{fault}: it is past the limit of {_MAX_INDEX_BYTES:,} bytes.")
    try:
        data = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{fault}: it is not JSON ({error}); copy it again.") from None
    shards = data.get("weight_map") if isinstance(data, dict) else None
    if not isinstance(shards, dict) or not shards or not all(isinstance(x, str) for x in shards.values()):
        raise ValueError(
            f"{fault}: its `weight_map` must give the file name of each tensor, but is {shards!r:.80}."
        )
    return shards
