"""Compiles kernels, keeps them on disk, and runs them on XLA's own buffers."""

import contextlib
import ctypes
import functools
import hashlib
import mmap
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numba
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from llvmlite import binding
from numba.core import codegen

from jaxembed.backends.registry import UnsupportedCase
from jaxembed.backends.sources import source_hash
from jaxembed.numba import threads

# The types of a kernel's arguments. Rows are passed by address, since Numba has no 16-bit floats.
INT, INTS, FLOATS, BYTES = numba.int64, numba.int32[::1], numba.float32[::1], numba.uint8[::1]
LONGS, MATRIX = numba.int64[::1], numba.int32[:, ::1]
_LARGE = 2**22  # bytes


def compiled(kernel: Any, variant: Hashable, *arguments: Any) -> Callable[..., None]:
    """Compiles `kernel(counter, *arguments)`, or loads it from disk. See `threads.run` for the counter.

    `variant` must tell apart the closures that one function makes.
    """
    # Without F16C, a conversion from float16 would call a function that is missing, and crash the process.
    if binding.get_process_triple().startswith("x86") and "+f16c" not in _features():
        raise UnsupportedCase("on x86, Numba must compile for F16C instructions; check NUMBA_CPU_NAME.")
    # Numba names a cache file after the function. It sees no change to another file, and processes that add
    # different variants to one file at the same time can mix them up. So each variant gets its own name.
    described = numba.__version__, _features(), source_hash("numba"), variant
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    kernel.__qualname__ = f"{kernel.__name__}_{digest[:32]}"
    function = numba.njit(kernel, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    with contextlib.suppress(RuntimeError):  # no folder can be written
        function.enable_caching()
    # The entry point skips Numba's dispatch, which holds the GIL. Of a dtype, it checks only the size.
    return function.compile((LONGS, *arguments))


def _features() -> str:
    """Returns the instruction sets that Numba compiles for, which a user can choose."""
    chosen = numba.config.CPU_FEATURES
    return codegen.get_host_cpu_features() if chosen is None else chosen


def launch(function: Callable[..., None], reads: Mapping[str, Any], writes: Mapping[str, Any]) -> list[Any]:
    """Calls `function` with NumPy views of the buffers, by name, and returns the final `writes` in order.

    Args:
      function: is called each time the program does.
      reads: pytrees of arrays.
      writes: pytrees of `ShapeDtypeStruct`s, for new, uninitialised buffers, or of arrays to update in place.
    """
    threads.start()
    (operands, read_tree), (results, write_tree) = map(jax.tree.flatten, (dict(reads), dict(writes)))
    if wide := [x for x in (*operands, *results) if x.dtype.itemsize > 4]:  # now, while XLA can take over
        raise TypeError(f"The kernels take numbers of up to 32 bits, but got {wide[0].dtype}.")
    updated = [at for at, x in enumerate(results) if not isinstance(x, jax.ShapeDtypeStruct)]
    large = [at for at, x in enumerate(results) if at not in updated and x.size * x.dtype.itemsize >= _LARGE]
    count = len(operands)  # `call` outlives the trace, so it must not refer to tracers

    def call(_: Any, outputs: list[Any], *inputs: Any) -> None:
        given = jax.tree.unflatten(read_tree, [np.asarray(x) for x in inputs[:count]])
        outputs = [np.asarray(x) for x in outputs]
        for at in large:
            _ask_for_huge_pages(outputs[at])
        function(**given, **jax.tree.unflatten(write_tree, outputs))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    aliases = {count + number: at for number, at in enumerate(updated)}
    outputs = buffer_callback(call, types, input_output_aliases=aliases)(
        *operands, *(results[at] for at in updated)
    )
    by_name = jax.tree.unflatten(write_tree, outputs)
    return [by_name[name] for name in writes]


def _ask_for_huge_pages(array: np.ndarray) -> None:
    """XLA maps new memory for each large result. Small pages would take longer to map than to fill."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address(array) % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address(array) + skipped), ctypes.c_size_t(array.nbytes - skipped)
        _libc().madvise(start, size, mmap.MADV_HUGEPAGE)


_libc = functools.cache(lambda: ctypes.CDLL(None))


def address(array: np.ndarray) -> int:
    return array.ctypes.data


def repaired(offsets: np.ndarray, end: int) -> np.ndarray:
    """Returns offsets that ascend within `[0, end]`, so that no fault makes a kernel unsafe or slow."""
    if offsets[0] >= 0 and offsets[-1] <= end and (offsets[1:] >= offsets[:-1]).all():
        return offsets
    return np.maximum.accumulate(offsets.clip(0, end))
