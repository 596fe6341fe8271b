"""Imports jax-triton, and works around its incompatibilities with some versions of Triton.

No other module may import jax-triton, since one workaround must come first.
"""

import functools
import sys
import threading
from typing import Any

import jax
import jaxlib
import triton
from jaxlib import gpu_triton
from triton._C import libtriton
from triton.backends.nvidia import driver
from triton.compiler import code_generator

# jax-triton 0.4.1 treats a Triton without this constant (3.6, which torch 2.11 pins) as having no
# NVIDIA backend. The value matters only to tensor descriptors, which no kernel here uses.
if not hasattr(driver, "TMA_TF32"):
    driver.TMA_TF32 = 0

import jax_triton
from jax_triton import triton_call
from jax_triton.triton_lib import CUSTOM_CALL_TARGET_NAME as CALL_TARGET

_IS_OLD = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)

# Older versions import PyTorch, if it is installed, when they first look at an argument. That takes seconds,
# and Triton accepts PyTorch's tensors without it.
if _IS_OLD and "torch" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        libtriton.native_specialize_impl(None, 0, False, False, False)
    finally:
        del sys.modules["torch"]

# They also swap Python's warning filters while they read a kernel, so threads must take turns.
if _IS_OLD:
    _read_kernel, _reading = code_generator.ast_to_ttir, threading.RLock()

    def _read_in_turn(*args: Any, **kwargs: Any) -> Any:
        with _reading:
            return _read_kernel(*args, **kwargs)

    code_generator.ast_to_ttir = _read_in_turn

VERSIONS = tuple(x.__version__ for x in (triton, jax_triton, jax, jaxlib))
BACKEND_OPTIONS = {
    # Triton labels its output for the assembler that it ships, but JAX uses its own, which may be older.
    "ptx_version": 88,  # CUDA 12.9
    "enable_fp_fusion": True,  # Triton 3.9 warns that this default will change
    "sanitize_overflow": False,  # these checks run only when debugging, but take time to generate and drop
}


@functools.cache
def compute_capability() -> int | None:
    """Returns what jax-triton compiles for, such as 90 for an H100, or None on a machine without a GPU."""
    try:
        return gpu_triton.get_compute_capability(0)
    except (RuntimeError, SystemError):  # which of them depends on the version of jaxlib
        return None


__all__ = ["BACKEND_OPTIONS", "CALL_TARGET", "VERSIONS", "compute_capability", "triton_call"]
