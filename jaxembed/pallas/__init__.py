"""Kernels in the Mosaic GPU backend of Pallas, which need nothing but `jax[cuda]`."""
