"""Imports jax-triton, and works around its incompatibilities with some versions of Triton."""

from triton.backends.nvidia import driver

# jax-triton 0.4.1 treats a Triton without this constant (3.6, which torch 2.11 pins) as having no
# NVIDIA backend. The value matters only to tensor descriptors, which no kernel here uses.
if not hasattr(driver, "TMA_TF32"):
    driver.TMA_TF32 = 0

from jax_triton import triton_call

BACKEND_OPTIONS = {
    # Triton labels its output for the assembler that it ships, but JAX uses its own, which may be older.
    "ptx_version": 88,  # CUDA 12.9
    "enable_fp_fusion": True,  # Triton 3.9 warns that this default will change
}

__all__ = ["BACKEND_OPTIONS", "triton_call"]
