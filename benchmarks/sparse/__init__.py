"""Times the sparse and pooled ops against FBGEMM_GPU. Run as `python -m benchmarks.sparse`."""
