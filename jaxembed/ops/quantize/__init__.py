"""Ops that convert to and from quantized formats. They write the same bytes as FBGEMM."""
