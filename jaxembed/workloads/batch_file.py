"""Batches as `.npz` files."""

import pathlib
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from jaxembed.data import packing, validation
from jaxembed.data.validation import abridge
from jaxembed.workloads import checks, files
from jaxembed.workloads.batches import Batch, HostBatch, used_bags

FORMAT = 1
_VERSION = "jaxembed_batch"
_ARRAYS = ("ids", "offsets", "weights", "batch_sizes", "keys", _VERSION)
_MAX_BYTES = 8 * checks.MAX_BATCH + 2**16  # the limit for one array after decompression
_DAMAGE = (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, MemoryError, tokenize.TokenError)


def replay(paths: files.Path | Iterable[files.Path]) -> Iterator[Batch]:
    """Reads batches from `.npz` files, one at a time, as a `Recorder` keeps them or `np.savez` writes them.

    Every file is checked before the first batch is given. All are padded to the shape of the largest, so that
    a step compiles once; a batch with fewer samples gains empty ones.

    Args:
      paths: a file, a folder of them, or a list of either. A folder's files are taken by name, with numbers
        in order. Each holds `ids` and `offsets`, with every feature's bags in turn, and perhaps `weights`,
        `batch_sizes`, and the features' names as `keys`. Pickled arrays are refused.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/0.npz", ids=[7, 8, 9], offsets=[0, 2, 3], keys=["item"])
    ...     [batch.ids["item"].to_lists() for batch in replay(folder)]
    [[[7, 8], [9]]]
    """
    listed = paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    found = [file for path in listed for file in _files(files.local_path("paths", path))]
    if not found:
        raise ValueError("`paths` is empty; pass a .npz file, a folder of them, or a list of either.")
    bags = capacity = 0
    expected: dict[str, Any] = {}
    for path in found:
        batch = load(path)
        traits = _traits(batch)
        expected = expected or traits
        for trait, value in traits.items():
            if value != expected[trait]:
                raise ValueError(
                    f"The files differ in {trait}: {expected[trait]!r:.200} in {found[0]}, but "
                    f"{value!r:.200} in {path}. Replay them separately."
                )
        bags, capacity = max(bags, len(batch.lengths)), max(capacity, len(batch.ids))
    return (load(path).padded(bags, capacity) for path in found)


def _traits(batch: HostBatch) -> dict[str, Any]:
    """Returns the properties that all replayed batches must share, since padding cannot change them."""
    unnamed = batch.keys is None and batch.batch_sizes is None
    return {
        "`keys`": batch.keys,
        "having `weights`": batch.weights is not None,
        "the shape of `batch_sizes`": None if batch.batch_sizes is None else batch.batch_sizes.shape,
        "their number of bags, and have no `keys`": len(batch.lengths) if unnamed else None,
    }


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    if not path.is_dir():
        return [path]
    inside = sorted((x for x in path.iterdir() if not x.name.startswith(".")), key=_by_numbers)
    if found := [x for x in inside if x.suffix.lower() == ".npz" and x.is_file()]:
        return found
    folders = [x.name for x in inside if x.is_dir()]
    hint = f"pass one of its folders, {abridge(folders)}" if folders else "record with keep_batches=True"
    raise FileNotFoundError(f"{path} holds no .npz file; {hint}.")


def _by_numbers(path: pathlib.Path) -> tuple[list[Any], str]:
    parts = re.split("([0-9]+)", path.name)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name


def save(batch: HostBatch, path: pathlib.Path) -> None:
    arrays: dict[str, Any] = batch._asdict() | {_VERSION: FORMAT}
    arrays["offsets"] = packing.offsets_of(arrays.pop("lengths")).astype(np.int32)
    with files.writing(path) as file:
        np.savez(file, **{name: array for name, array in arrays.items() if array is not None})


def load(path: pathlib.Path) -> HostBatch:
    with path.open("rb") as file, files.blaming(path):
        arrays = _read(file)
        ids, offsets = (packing.as_indices(name, _integers(arrays[name])) for name in ("ids", "offsets"))
        if not len(offsets):
            raise ValueError("`offsets` is empty, but has one entry more than there are bags.")
        checks.count("len(ids)", len(ids))
        packing.check_offsets(offsets, len(ids))
        weights, sizes = arrays.get("weights"), arrays.get("batch_sizes")
        keys = (
            validation.as_keys("keys", np.atleast_1d(arrays["keys"]).tolist()) if "keys" in arrays else None
        )
        features = len(keys) if keys else len(sizes) if sizes is not None and sizes.ndim else 1
        bags, sizes = used_bags(checks.count("len(offsets) - 1", len(offsets) - 1), features, sizes)
        start, stop = int(offsets[0]), int(offsets[bags])
        narrow = ids[start:stop].astype(np.int32)
        if (wraps := narrow != ids[start:stop]).any():
            raise ValueError(
                f"`ids` holds {ids[start + wraps.argmax()]}, which does not fit in 32 bits. Map wide ids to "
                "table rows with jaxembed.hash_ids."
            )
        if weights is not None:
            if weights.shape != ids.shape or weights.dtype.kind not in "fiub":
                raise ValueError(
                    f"`weights` is {weights.dtype}{list(weights.shape)}, but there are {len(ids)} ids; "
                    "store one number for each."
                )
            weights = weights[start:stop].astype(np.float32)
        return HostBatch(keys, narrow, np.diff(offsets[: bags + 1]).astype(np.int32), weights, sizes)


def _integers(array: np.ndarray) -> np.ndarray:
    """Casts an empty array to integers, because NumPy saves an empty list as floats."""
    return array if array.size else array.astype(np.int32)


def _read(file: BinaryIO) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if _VERSION in members and (version := _array(archive, members[_VERSION]).tolist()) != FORMAT:
                raise ValueError(
                    f"The file has format {version!r:.80}, but this version reads {FORMAT}; upgrade jaxembed."
                )
            if not {"ids", "offsets"} <= members.keys() <= set(_ARRAYS):
                raise ValueError(
                    f"The file holds {abridge(members)}, but a batch has `ids` and `offsets`, and perhaps "
                    "`weights`, `batch_sizes` and `keys`. Save it with np.savez under those names."
                )
            return {name: _array(archive, member) for name, member in members.items()}
    except _DAMAGE as error:
        raise ValueError(
            f"The file is damaged, or is not a .npz ({error}); write it with np.savez."
        ) from None


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    name = member.filename.removesuffix(".npy")
    if member.file_size > _MAX_BYTES:
        raise ValueError(
            f"`{name}` has {member.file_size:,} bytes, past {_MAX_BYTES:,}; use smaller batches."
        )
    with archive.open(member) as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(
                f"`{name}` is damaged or pickled ({error}). Save it as a flat array of numbers or strings."
            ) from None
