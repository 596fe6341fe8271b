"""Triton kernels for NVIDIA GPUs. Each has a launcher with the name and the arguments of its op in `ops`.

The op's XLA version says what the launcher must compute. A *program* is one instance of a kernel in its grid.
"""
