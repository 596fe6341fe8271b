"""Saves large arrays in chunks. Each process writes and reads only the shards of its own devices.

Orbax would copy a whole shard to the host, so these arrays use their own files. Process `p` writes chunks of
raw little-endian rows, one after another, to `p.bin`. For each chunk, `p.json` lists the key of its entry,
its start and stop on each axis of that entry, its offset in the file and its CRC-32.
"""

import collections
import contextlib
import dataclasses
import io
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxembed.checkpoint import streaming
from jaxembed.checkpoint.entries import Entry, pieces, shape_of

type Chunk = tuple[str, list[tuple[int, int]], np.ndarray]
type Explaining = Callable[[], contextlib.AbstractContextManager[None]]


def own_chunks(entries: Sequence[Entry], leaves: Sequence[Any]) -> Iterator[Chunk]:
    """Yields the chunks of these entries that this process must write, fetching them lazily."""
    by_leaf = collections.defaultdict(list)
    for entry in entries:
        by_leaf[entry.leaf].append(entry)
    for leaf, parts in by_leaf.items():
        array, keys = leaves[leaf], {part.table: part.key for part in parts}
        for (own, *others), data in _own_shards(array):
            for window in streaming.windows(array, own.start, own.stop):
                values = streaming.fetch(data, streaming.shifted(window, -own.start))
                for table, rows, there in pieces(parts, window):
                    yield keys[table], [(x.start, x.stop) for x in (rows, *others)], values[there]


def own_bytes(entries: Sequence[Entry], leaves: Sequence[Any]) -> int:
    """Returns an upper bound on the bytes that `own_chunks` yields."""
    return sum(data.nbytes for leaf in {x.leaf for x in entries} for _, data in _own_shards(leaves[leaf]))


def is_global(leaf: Any) -> bool:
    """Returns whether `leaf` spans several processes. Each process has its own copy of any other leaf."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def _own_shards(array: Any) -> list[tuple[streaming.Index, Any]]:
    if not is_global(array) and jax.process_index():
        return []
    if not isinstance(array, jax.Array):
        return [(streaming.explicit((), array.shape), array)]
    held = (x for x in array.addressable_shards if x.replica_id == 0)
    return [(streaming.explicit(x.index, array.shape), x.data) for x in held]


def write(folder: epath.Path, chunks: Iterable[Chunk]) -> int:
    """Writes this process's two files, and returns the checksum of the JSON index."""
    index, offset = [], 0
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{jax.process_index()}.bin").open("wb") as file:
        for key, bounds, values in chunks:
            data = streaming.as_bytes(values)
            index.append({"key": key, "bounds": bounds, "offset": offset, "crc32": zlib.crc32(data)})
            file.write(data if isinstance(file, io.BufferedWriter) else data.tobytes())
            offset += len(data)
        _sync(file)
    with (folder / f"{jax.process_index()}.json").open("wb") as file:
        file.write(text := json.dumps(index).encode())
        _sync(file)
    return zlib.crc32(text)


class _Place(NamedTuple):
    file: epath.Path
    offset: int
    crc32: int


@dataclasses.dataclass
class Stored:
    """An entry that is stored in chunks. Indexing it with slices reads and verifies the chunks it needs."""

    entry: Entry
    shape: tuple[int, ...]
    dtype: Any
    places: list[_Place]
    extents: np.ndarray  # [chunks, axes, 2]
    recent: dict[_Place, bytes]  # recently read chunks of all entries, kept since windows can end mid-chunk
    explaining: Explaining

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        wanted: np.ndarray = np.array([(x.start, x.stop) for x in streaming.explicit(index, self.shape)])
        values = np.empty(wanted[:, 1] - wanted[:, 0], self.dtype)
        lows, highs = np.maximum(self.extents, wanted)[..., 0], np.minimum(self.extents, wanted)[..., 1]
        for at in np.flatnonzero((lows < highs).all(1)):
            low, high, bounds = lows[at], highs[at], self.extents[at]
            here, there = (tuple(map(slice, low - x[:, 0], high - x[:, 0])) for x in (wanted, bounds))
            values[here] = self._read(at)[there]
        return values

    def check(self) -> None:
        """Reads every chunk, and raises if a checksum is wrong."""
        for at in range(len(self.places)):
            self._read(at)

    def _read(self, at: Any) -> np.ndarray:
        place, shape = self.places[at], np.diff(self.extents[at])[:, 0].tolist()
        with self.explaining():
            if (data := self.recent.get(place)) is None:
                while sum(map(len, self.recent.values())) > 2 * streaming.WINDOW or len(self.recent) > 64:
                    del self.recent[next(iter(self.recent))]
                with place.file.open("rb") as file:
                    file.seek(place.offset)
                    data = file.read(math.prod(shape) * self.dtype.itemsize)
                if zlib.crc32(data) != place.crc32:
                    raise ValueError(f"the checksum of {self.entry} is wrong")
                self.recent[place] = data
            return np.frombuffer(data, self.dtype).reshape(shape)


def find(
    folder: epath.Path,
    manifest: dict[str, Any],
    entries: Sequence[Entry],
    leaves: Sequence[Any],
    explaining: Explaining,
) -> dict[str, Stored]:
    """Returns a `Stored` for each entry, by key. All but their rows must be known to fit their leaves."""
    chunks = collections.defaultdict(list)
    for process in range(manifest["processes"] if entries else 0):
        text, file = (folder / f"{process}.json").read_bytes(), folder / f"{process}.bin"
        if "lists" in manifest and zlib.crc32(text) != manifest["lists"][process]:
            raise ValueError(f"the checksum of {process}.json is wrong")
        for x in json.loads(text):
            chunks[x["key"]].append((_Place(file, x["offset"], x["crc32"]), x["bounds"]))
    found, recent = {}, dict[_Place, bytes]()
    for entry in entries:
        leaf, places = leaves[entry.leaf], [place for place, _ in chunks[entry.key]]
        shape = (*manifest["arrays"][entry.key]["shape"][:1], *shape_of(entry, leaf)[1:])
        extents = np.array([bounds for _, bounds in chunks[entry.key]])
        if not math.prod(shape):
            places, extents = [], np.zeros((0, len(shape), 2), int)
        elif not _covers(extents, shape):
            raise ValueError(f"part of {entry} is missing")
        # For quantized rows the manifest gives the format, and not the dtype of their codes.
        dtype = leaf.dtype if entry.quantized else jnp.dtype(manifest["arrays"][entry.key]["dtype"])
        found[entry.key] = Stored(entry, shape, dtype, places, extents, recent, explaining)
    return found


def _covers(extents: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Returns whether the chunks fill an array, with no gap and no overlap."""
    if extents.dtype.kind != "i" or extents.shape[1:] != (len(shape), 2) or (np.diff(extents) < 0).any():
        return False
    # Counted with signs, the corners of chunks that meet cancel out, and those of the whole array are left.
    corners = collections.Counter[tuple[int, ...]]()
    cut = [axis for axis, size in enumerate(shape) if (extents[:, axis] != (0, size)).any()]
    for sign, box in [(-1, [(0, size) for size in shape]), *((1, x) for x in extents.tolist())]:
        for ends in np.ndindex((2,) * len(cut)):
            corners[tuple(box[axis][end] for axis, end in zip(cut, ends, strict=True))] += sign * (-1) ** sum(
                ends
            )
    return not any(corners.values())


def _sync(file: Any) -> None:
    file.flush()
    with contextlib.suppress(AttributeError, NotImplementedError, io.UnsupportedOperation):  # in a bucket
        os.fsync(file.fileno())
