"""Times managed tables against FBGEMM_GPU and plain ones. Run as `python -m benchmarks.managed`."""
