"""Ops that route ids: between features, samples and shards."""
