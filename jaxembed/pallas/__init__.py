"""Kernels in the Mosaic GPU backend of Pallas, which need nothing but `jax[cuda]`.

Each has a launcher with the name and the arguments of its op in `ops`, whose XLA version says what it must
compute. A *program* is one instance of a kernel in its grid, and has 128 threads.
"""
