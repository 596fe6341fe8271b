"""Element-wise arithmetic that XLA versions and Pallas kernels both run.

It uses only what Mosaic GPU can compile: all operands have the same shape, and constants are Python or
NumPy numbers.
"""
