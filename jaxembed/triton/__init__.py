"""Triton kernels for NVIDIA GPUs, each with a launcher named after the op it implements."""
