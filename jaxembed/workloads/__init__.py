"""Generated inputs and timing, for the demo and the benchmark. Nothing here is public."""
