"""The jagged ops, forward and with their gradients."""
