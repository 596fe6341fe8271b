"""Times jaxembed against FBGEMM_GPU and plain JAX. Run `python -m benchmarks --help`."""
