"""Shards tables over a mesh of devices."""
