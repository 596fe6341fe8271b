"""The command line, the demo, the benchmarks and the memory report."""
