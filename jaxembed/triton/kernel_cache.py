"""Keeps compiled launches inside the folder of JAX's persistent cache, if the user has set one.

JAX asks its own cache only after it has lowered a program, and lowering needs the compiled kernels.
"""

import contextlib
import dataclasses
import enum
import hashlib
import pathlib
from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl
from triton.compiler.compiler import get_cache_invalidating_env_vars

from jaxembed.backends.sources import source_hash
from jaxembed.host import drafts
from jaxembed.triton.compat import VERSIONS, compute_capability

_PLAIN = (type(None), int, float, str, enum.Enum, np.generic, np.dtype, tl.dtype)  # a repr says all of these


def folder() -> pathlib.Path | None:
    """Returns where launches are kept, or None if JAX's cache is off or is not in a local file system."""
    path = jax.config.jax_compilation_cache_dir
    is_usable = path and jax.config.jax_enable_compilation_cache and "://" not in str(path)
    return pathlib.Path(path, "jaxembed-kernels") if is_usable else None


def key_of(device: Any, *parts: Any) -> str:
    """Returns a name for `parts` as this process would compile them, which is the same in every process.

    `device` is the abstract device, or None. jax-triton compiles for it on a machine without a GPU.
    """
    tools = *VERSIONS, source_hash("triton")  # Triton's own hash of a kernel misses some globals
    described = (
        tools,
        compute_capability() or repr(device),
        sorted(get_cache_invalidating_env_vars().items()),
        parts,
    )
    return hashlib.sha256(_text(described).encode()).hexdigest()


def read(folder: pathlib.Path | None, key: str) -> bytes | None:
    """Returns what was written for `key`, or None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        if folder and (found := (folder / key).read_bytes())[:32] == _checksum(key, found[32:]):
            return found[32:]
    return None


def write(folder: pathlib.Path | None, key: str, payload: bytes) -> None:
    """Keeps `payload`, unless the folder cannot be written."""
    if folder:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with drafts.writing(folder / key) as file:
                file.write(_checksum(key, payload) + payload)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _text(value: Any) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}{getattr(value, '_fields', '')}({','.join(map(_text, value))})"
    if isinstance(value, dict):
        return _text(sorted(value.items()))
    if isinstance(value, triton.JITFunction):
        return value.cache_key  # a hash of its source, and that of the functions that it calls
    if isinstance(value, tl.constexpr):
        return _text(value.value)
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _text(
            {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        )
    raise TypeError(f"A kernel's constant must be plain data or a Triton function, but got {value!r:.80}.")
