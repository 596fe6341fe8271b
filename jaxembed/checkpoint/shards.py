"""Sharded arrays on disk. Each process writes what its own devices hold, and reads only what they will.

Process `p` writes chunks of raw little-endian rows, one after another, to `p.bin`. `p.json` lists for each
the key of its entry, its first and last-plus-one index on each axis of that entry, its offset and its CRC-32.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxembed.checkpoint.entries import Entry
from jaxembed.tables.sharding import shards

CHUNK = 2**26  # bytes

type Chunk = tuple[str, list[tuple[int, int]], np.ndarray]


def own_chunks(entries: Sequence[Entry], leaves: Sequence[Any]) -> Iterator[Chunk]:
    """What this process has to write of sharded entries. It is fetched as it is asked for."""
    by_leaf = collections.defaultdict(list)
    for entry in entries:
        by_leaf[entry.leaf].append(entry)
    for leaf, parts in by_leaf.items():
        array, span, keys = leaves[leaf], parts[0].sharded, {part.table: part.key for part in parts}
        assert span is not None
        if isinstance(array, jax.Array):
            held = [(x.index, x.data) for x in array.addressable_shards if x.replica_id == 0]
        else:
            held = [((slice(None),) * array.ndim, array)] if jax.process_index() == 0 else []
        for index, data in held:
            (start, stop), *others = _bounds(index, array.shape)
            step = max(CHUNK * len(data) // max(data.nbytes, 1), 1)
            for first in range(start, stop, step):
                window = np.asarray(data[first - start : first - start + step])
                for table, rows, there in shards.pieces(span, first, first + len(window)):
                    yield keys[table.name], [(rows.start, rows.stop), *others], window[there]


class Handler(ocp.CheckpointHandler):
    """Writes within Orbax's step, which becomes visible only once every process has finished."""

    def save(self, directory: epath.Path, args: "Save") -> None:
        index, offset = [], 0
        with (directory / f"{jax.process_index()}.bin").open("wb") as file:
            for key, bounds, values in args.chunks():
                data = as_bytes(values)
                index.append({"key": key, "bounds": bounds, "offset": offset, "crc32": zlib.crc32(data)})
                file.write(data.tobytes())
                offset += len(data)
            _sync(file)
        with (directory / f"{jax.process_index()}.json").open("w") as text:
            json.dump(index, text)
            _sync(text)

    def restore(self, directory: epath.Path, args: Any = None) -> Any:
        raise NotImplementedError("Sharded tables are read by jaxembed.checkpoint.restore.")


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    chunks: Callable[[], Iterator[Chunk]]


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.CheckpointArgs):
    """Orbax wants one for every handler."""


@dataclasses.dataclass
class Stored:
    """An entry in chunks. Indexing it with slices reads and checks those that are needed."""

    entry: Entry
    shape: tuple[int, ...]
    dtype: Any
    chunks: list[tuple[epath.Path, dict[str, Any]]]
    explaining: Callable[[], contextlib.AbstractContextManager[None]]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        wanted = np.array(_bounds(index, self.shape))
        values, filled = np.empty(wanted[:, 1] - wanted[:, 0], self.dtype), 0
        with self.explaining():
            lows, highs = np.maximum(self._extents, wanted)[..., 0], np.minimum(self._extents, wanted)[..., 1]
            for at in np.flatnonzero((lows < highs).all(1)):
                low, high, bounds = lows[at], highs[at], self._extents[at]
                here, there = (tuple(map(slice, low - x[:, 0], high - x[:, 0])) for x in (wanted, bounds))
                values[here] = self._read(at)[there]
                filled += math.prod((high - low).tolist())
            if filled != values.size:
                raise ValueError(f"part of {self.entry} is missing")
        return values

    def check(self) -> None:
        """Reads every chunk, and keeps none."""
        with self.explaining():
            if sum(self._read(at).size for at in range(len(self.chunks))) != math.prod(self.shape):
                raise ValueError(f"part of {self.entry} is missing")

    @functools.cached_property
    def _extents(self) -> np.ndarray:
        return np.array([x["bounds"] for _, x in self.chunks], int).reshape(-1, len(self.shape), 2)

    def _read(self, at: Any) -> np.ndarray:
        (path, chunk), shape = self.chunks[at], np.diff(self._extents[at])[:, 0].tolist()
        with path.open("rb") as file:
            file.seek(chunk["offset"])
            data = file.read(min(math.prod(shape), math.prod(self.shape)) * self.dtype.itemsize)
        if zlib.crc32(data) != chunk["crc32"]:
            raise ValueError(f"the checksum of {self.entry} is wrong")
        return np.frombuffer(data, self.dtype).reshape(shape)


def find(folder: epath.Path, manifest: dict[str, Any], entries: Sequence[Entry], explaining: Any) -> Any:
    """A `Stored` for the key of each entry."""
    chunks = collections.defaultdict(list)
    for process in range(manifest["processes"] if entries else 0):
        for chunk in json.loads((folder / f"{process}.json").read_text()):
            chunks[chunk["key"]].append((folder / f"{process}.bin", chunk))
    about = manifest["arrays"]
    return {
        x.key: Stored(
            x, tuple(about[x.key]["shape"]), jnp.dtype(about[x.key]["dtype"]), chunks[x.key], explaining
        )
        for x in entries
    }


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _bounds(index: Sequence[slice], shape: Sequence[int]) -> list[tuple[int, int]]:
    whole = [slice(None)] * (len(shape) - len(index))
    return [part.indices(size)[:2] for part, size in zip([*index, *whole], shape, strict=True)]


def _sync(file: Any) -> None:
    file.flush()
    with contextlib.suppress(AttributeError, NotImplementedError, io.UnsupportedOperation):  # in a bucket
        os.fsync(file.fileno())
