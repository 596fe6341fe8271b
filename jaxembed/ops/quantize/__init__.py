"""Quantized formats, with the bytes that FBGEMM writes."""
