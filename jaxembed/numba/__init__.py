"""Kernels for CPUs, compiled by Numba. Each module has the kernels of the ops that name it."""
