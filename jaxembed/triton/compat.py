"""Imports jax-triton, and works around its incompatibilities with some versions of Triton.

No other module may import jax-triton, since one workaround must come first.
"""

import sys
import threading
from typing import Any

import jax
import jaxlib
import triton
from triton._C import libtriton
from triton.backends.nvidia import driver
from triton.compiler import code_generator

from jaxembed.backends import ptx
from jaxembed.backends.registry import UnsupportedCase

# jax-triton 0.4.1 treats a Triton without this constant (3.6, which torch 2.11 pins) as having no
# NVIDIA backend. The value matters only to tensor descriptors, which no kernel here uses.
if not hasattr(driver, "TMA_TF32"):
    driver.TMA_TF32 = 0

import jax_triton
from jax_triton import triton_call
from jax_triton.triton_lib import CUSTOM_CALL_TARGET_NAME as CALL_TARGET
from jax_triton.triton_lib import compile_ttir_inplace, make_cuda_target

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


def compute_capability() -> int | None:
    """Returns what jax-triton compiles for, such as 90 for an H100, or None if it finds no GPU.

    On a machine without one, some versions of JAX let it use the abstract device of the current mesh.
    """
    try:
        return make_cuda_target(None, num_ctas=1).arch
    except (AttributeError, RuntimeError, SystemError, ValueError):  # by JAX's version and plugins
        return None


def backend_options(capability: int | None) -> dict[str, Any]:
    """Returns the compiler's options for that GPU, or declines a GPU that it cannot compile for here."""
    if capability and (reason := ptx.obstacle(capability)):
        raise UnsupportedCase(f"Triton cannot run: {reason}.")
    return {
        "ptx_version": ptx.version(capability),
        "enable_fp_fusion": True,  # Triton 3.9 warns that this default will change
        "sanitize_overflow": False,  # these checks run only when debugging, but take time to generate
    }


__all__ = [
    "CALL_TARGET",
    "VERSIONS",
    "backend_options",
    "compile_ttir_inplace",
    "compute_capability",
    "triton_call",
]
