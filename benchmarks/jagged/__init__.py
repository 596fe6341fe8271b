"""Times the jagged ops against FBGEMM_GPU. Run as `python -m benchmarks.jagged`."""
