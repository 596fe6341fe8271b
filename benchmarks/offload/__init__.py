"""Training through a cache, with the tables in host memory."""
