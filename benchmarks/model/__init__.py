"""A whole model, timed from data on the host."""
