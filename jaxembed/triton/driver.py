"""The few calls of the CUDA driver that JAX does not offer: pinning memory, and streams beside its own."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_PORTABLE_AND_MAPPED = 3
_NON_BLOCKING = 1
_MOST_URGENT = -100  # the driver clamps it
_SLOW_CALLS = ("cuMemHostRegister_v2", "cuMemHostUnregister", "cuModuleLoadData", "cuStreamSynchronize")

type Handle = ctypes.c_void_p


class Driver:
    """Makes driver calls in the CUDA context that JAX uses for one GPU. Any thread may use it."""

    def __init__(self, ordinal: int) -> None:
        device, self._context = ctypes.c_int(), ctypes.c_void_p()
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)

    def pin(self, array: np.ndarray) -> int:
        """Lets the GPU read and write `array`, at the address returned, as long as that object lives."""
        start, address = ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64()
        with self._current():
            _call("cuMemHostRegister_v2", start, ctypes.c_size_t(array.nbytes), _PORTABLE_AND_MAPPED)
            _call("cuMemHostGetDevicePointer_v2", ctypes.byref(address), start, 0)
        self._later(array, "cuMemHostUnregister", start)
        return address.value

    def stream(self) -> Handle:
        stream = ctypes.c_void_p()
        with self._current():
            _call("cuStreamCreateWithPriority", ctypes.byref(stream), _NON_BLOCKING, _MOST_URGENT)
        self._later(stream, "cuStreamDestroy_v2", ctypes.c_void_p(stream.value))
        return stream

    def load(self, binary: bytes, name: str) -> Handle:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with self._current():
            _call("cuModuleLoadData", ctypes.byref(module), binary)
            _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        return function

    def launch(
        self, stream: Handle, function: Handle, grid: int, threads: int, shared: int, arguments: Sequence[int]
    ) -> None:
        """Starts a kernel on `stream`. Every argument of the kernel must be 64 bits wide."""
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(arguments))(*range(first, first + 8 * len(arguments), 8))
        with self._current():
            _call("cuLaunchKernel", function, grid, 1, 1, threads, 1, 1, shared, stream, pointers, None)

    def wait(self, stream: Handle) -> None:
        with self._current():
            _call("cuStreamSynchronize", stream)

    def _later(self, owner: Any, name: str, handle: Handle) -> None:
        """Makes a call once `owner` is gone, unless the process is ending."""

        def release() -> None:
            with self._current():
                _call(name, handle)

        weakref.finalize(owner, release).atexit = False

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _library(is_slow: bool) -> ctypes.CDLL:
    # Quick calls keep the GIL, because getting it back from a busy thread takes milliseconds.
    return (ctypes.CDLL if is_slow else ctypes.PyDLL)("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(name in _SLOW_CALLS), name)(*arguments):
        text = ctypes.c_char_p()
        _library(False).cuGetErrorString(status, ctypes.byref(text))
        raise OSError(f"{name} failed: {(text.value or b'unknown error').decode()}")
