"""The registry of kernel backends, the dispatch of ops to them, and the code that their kernels share."""
