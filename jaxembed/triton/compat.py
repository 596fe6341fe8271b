"""Imports jax-triton, working around the version faults that are detected."""

from triton.backends.nvidia import driver

# jax-triton 0.4.1 treats a Triton without this constant (3.6, which torch 2.11 pins) as having no
# NVIDIA backend. The value matters only to tensor descriptors, which no kernel here uses.
if not hasattr(driver, "TMA_TF32"):
    driver.TMA_TF32 = 0

from jax_triton import triton_call

# Triton labels its output for the assembler that it ships, but JAX uses its own, which may be older.
PTX_VERSION = 88  # CUDA 12.9

__all__ = ["PTX_VERSION", "triton_call"]
