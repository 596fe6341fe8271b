"""Embedding tables: their description, storage, lookups and sparse gradients."""
