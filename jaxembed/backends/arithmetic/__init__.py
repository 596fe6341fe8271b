"""Element-wise arithmetic that XLA versions and Pallas kernels both run.

It keeps to what Mosaic GPU can compile: operands have one shape, and constants are Python or NumPy numbers.
"""
