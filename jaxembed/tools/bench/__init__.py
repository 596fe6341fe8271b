"""`jaxembed bench`, whose problems and timing also serve the comparison with FBGEMM. It is private."""
