"""Ops that route ids: between features, samples and shards."""

from jaxembed.ops.sparse import keyed  # noqa: F401 (it supplies methods of KeyedJagged)
