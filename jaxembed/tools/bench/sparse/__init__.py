"""The sparse and pooled ops."""
