"""Saves and restores the smallest arrays with Orbax, up to a total size that the host can hold at once."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxembed.checkpoint import streaming
from jaxembed.checkpoint.entries import Entry, is_key, is_number
from jaxembed.sharding.mesh import to_host

_WINDOWS = 4  # Orbax gets this many windows' worth of arrays in all, and makes about two more copies


def choose(entries: Sequence[Entry], leaves: Sequence[Any], fewest: bool) -> dict[str, np.ndarray]:
    """Chooses the entries for Orbax, and returns their values on the host by key. All processes must call it.

    With `fewest`, it chooses only the entries that cannot be written in chunks.
    """
    whole = [x for x in entries if not (x.sharded or x.cached)]
    shared = {x.leaf for x in whole if x.group and x.rows is None}  # stored once for each table
    sizes = {x.leaf: 0 if x.leaf in shared else _size(leaves[x.leaf]) for x in whole}
    room, on_host = 0 if fewest else _WINDOWS * streaming.WINDOW, {}
    for at in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[at]) >= 0:
            on_host[at] = to_host(jax.random.key_data(leaves[at]) if is_key(leaves[at]) else leaves[at])
    return {x.key: on_host[x.leaf][x.rows or ...] for x in whole if x.leaf in on_host}


def _size(leaf: Any) -> int:
    """Returns the leaf's size in bytes, or 0 if it cannot be split into rows."""
    return 0 if is_number(leaf) or is_key(leaf) or not leaf.shape else int(leaf.nbytes)


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(streaming.as_bytes(array))


def write(folder: epath.Path, arrays: Mapping[str, np.ndarray]) -> None:
    if filled := {key: array for key, array in arrays.items() if array.size}:  # Orbax refuses empty ones
        folder.mkdir(parents=True, exist_ok=True)
        handler = _handler()
        handler.save(folder, args=ocp.args.PyTreeSave(filled))
        handler.finalize(folder)


def read(folder: epath.Path, stored: dict[str, Any], entries: list[Entry]) -> dict[str, np.ndarray]:
    shapes = {entry.key: stored[entry.key]["shape"] for entry in entries}
    arrays = {key: np.zeros(shape) for key, shape in shapes.items() if not math.prod(shape)}
    if wanted := {key: ocp.RestoreArgs(np.ndarray) for key in shapes if key not in arrays}:
        how = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
        arrays |= _handler().restore(folder, args=how)
    for entry in entries:
        array, about = arrays[entry.key], stored[entry.key]
        if not isinstance(array, np.ndarray) or checksum(array) != about["crc32"]:
            raise ValueError(f"the checksum of {entry} is wrong")
    return arrays


def _handler() -> Any:
    """Returns an Orbax handler that does not wait for other processes."""
    me = jax.process_index()
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    )
