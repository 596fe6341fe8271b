"""Reads and writes safetensors files a window at a time. The safetensors library would hold whole tensors."""

import dataclasses
import json
import math
import pathlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from jaxembed.checkpoint import streaming
from jaxembed.host import drafts

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
}
_ABOUT, _CHECKSUMS = "jaxembed", "jaxembed_crc32"  # entries of the metadata


class Source(NamedTuple):
    """A tensor to be written."""

    shape: tuple[int, ...]
    dtype: Any
    windows: Iterable[np.ndarray]


@dataclasses.dataclass
class Tensor:
    """A tensor in an open file."""

    name: str
    dtype: str
    shape: list[int]
    file: BinaryIO
    offset: int
    crc32: int | None = None
    _so_far: int = 0

    def read(self, rows: slice) -> np.ndarray:
        """Reads `rows`. Calls must go in order from row 0, and the last verifies the tensor's checksum."""
        values = np.empty((rows.stop - rows.start, *self.shape[1:]), DTYPES[self.dtype])
        self.file.seek(self.offset + rows.start * math.prod(self.shape[1:]) * values.itemsize)
        data = streaming.as_bytes(values)
        is_whole = self.file.readinto(data) == len(data)  # type: ignore[attr-defined]
        if self.crc32 is not None:
            self._so_far = zlib.crc32(data, self._so_far if rows.start else 0)
        if not is_whole or (rows.stop == self.shape[0] and self.crc32 not in (None, self._so_far)):
            raise damage(self.file, f"the checksum of {self.name!r} is wrong")
        return values


def write(path: pathlib.Path, tensors: Mapping[str, Source], about: str) -> None:
    names, header, offset = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each aligned
    for name in order:
        shape, dtype, _ = tensors[name]
        offsets = [offset, offset := offset + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": offsets}

    def encoded(checksums: dict[str, int]) -> bytes:
        """Returns the file's header, whose length does not depend on the checksums."""
        sums = {
            "header": f"{_checksum(about, header):08x}",
            "tensors": {x: f"{y:08x}" for x, y in checksums.items()},
        }
        text = json.dumps({"__metadata__": {_ABOUT: about, _CHECKSUMS: json.dumps(sums)}} | header).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with drafts.writing(path) as file:
        file.write(encoded(checksums := dict.fromkeys(order, 0)))
        for name in order:
            for data in map(streaming.as_bytes, tensors[name].windows):
                checksums[name] = zlib.crc32(data, checksums[name])
                file.write(data)
        file.seek(0)
        file.write(encoded(checksums))


def read(file: BinaryIO) -> tuple[dict[str, Tensor], str | None]:
    """Returns a file's tensors, and the `about` text that `write` was given, if any."""
    try:
        with safetensors.safe_open(file.name, "numpy"):  # checks the header against the file's size
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        metadata = header.pop("__metadata__", None) or {}
        tensors = {
            name: Tensor(name, x["dtype"], x["shape"], file, 8 + size + x["data_offsets"][0])
            for name, x in header.items()
        }
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file.name} is not a whole safetensors file ({error}). A file from torch.save is a pickle, "
            "which is never read here; convert it in PyTorch with safetensors.torch.save_file."
        ) from error
    if _CHECKSUMS in metadata:
        try:
            sums = json.loads(metadata[_CHECKSUMS])
            if int(sums["header"], 16) != _checksum(metadata[_ABOUT], header):
                raise ValueError("the checksum of its header is wrong")
            for name, tensor in tensors.items():
                tensor.crc32 = int(sums["tensors"][name], 16)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise damage(file, repr(error)) from error
    return tensors, metadata.get(_ABOUT)


def stacked(
    tensors: Sequence[Tensor], like: Any, convert: Callable[[Tensor, np.ndarray], np.ndarray]
) -> jax.Array:
    """Returns an array like `like` on the default device, with the converted rows of each tensor in turn."""
    starts = np.cumsum([0, *(x.shape[0] for x in tensors)])

    def window(index: streaming.Index) -> np.ndarray:
        values, rows = np.empty([x.stop - x.start for x in index], like.dtype), index[0]
        lows, highs = np.maximum(starts[:-1], rows.start), np.minimum(starts[1:], rows.stop)
        for at in np.flatnonzero(lows < highs).tolist():
            both = slice(int(lows[at]), int(highs[at]))
            tensor = tensors[at]
            # A row may take far more room in the file than in `like`.
            for some in streaming.windows(
                jax.ShapeDtypeStruct(tensor.shape, DTYPES[tensor.dtype]), both.start, both.stop
            ):
                part = tensor.read(streaming.shifted(some, -int(starts[at])))
                values[streaming.shifted(some, -rows.start)] = convert(tensor, part)
        return values

    return streaming.build(like, None, window)


def damage(file: BinaryIO, fault: str) -> ValueError:
    return ValueError(
        f"{file.name} is damaged ({fault:.200}); copy or save it again. If another program has edited it on "
        "purpose, have that leave out jaxembed's metadata."
    )


def _checksum(about: str, header: Mapping[str, Any]) -> int:
    """Returns the header's checksum. It omits the offsets, which change if safetensors rewrites the file."""
    tensors = {name: [x["dtype"], x["shape"]] for name, x in header.items()}
    return zlib.crc32(json.dumps([about, tensors], sort_keys=True).encode())
