"""Times quantization and quantized lookups against FBGEMM_GPU. Run as `python -m benchmarks.quantized`."""
