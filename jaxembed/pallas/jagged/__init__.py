"""Pallas kernels for the jagged ops."""
