"""Kernels for jagged values. All of them clip offsets to the buffer, and write every output element."""
