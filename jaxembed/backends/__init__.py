"""The registry of backends, dispatch to them, and what their kernels share."""
