"""Pallas kernels for the quantized formats."""
