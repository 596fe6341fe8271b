"""Quantization, and lookups in quantized tables."""
