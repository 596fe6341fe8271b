"""Lookups and training steps on table-batched embeddings."""
