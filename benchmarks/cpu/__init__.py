"""Times jaxembed on a CPU against FBGEMM and `nnx.Embed`. Run as `python -m benchmarks.cpu`."""
