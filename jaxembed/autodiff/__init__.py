"""Sparse gradients of tables: `value_and_grad` and `SparseGrad`."""
