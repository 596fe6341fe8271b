"""Kernels that encode and decode quantized formats."""
