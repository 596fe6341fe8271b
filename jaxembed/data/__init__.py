"""The input pipeline: reading columns on the host, hashing, packing, and prefetching to the device."""
