"""Array-level operations: their XLA versions, and the choice between those and the kernels."""
