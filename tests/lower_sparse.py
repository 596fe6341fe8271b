"""Lowers the sparse ops' kernels for an H100, on behalf of `lower_for_h100.py`."""

import jax
import jax.numpy as jnp

from jaxembed import ops


def lower_sparse():
    def route(order, lengths, ids, weights):
        moved = ops.permute_2d_sparse_data(order, lengths, ids, weights, len(ids))
        return (
            ops.block_bucketize_sparse_features(lengths, ids, [9] * 16, 8),
            ops.block_bucketize_sparse_features(*moved[:2], [9] * 16, 300, moved[2], return_permute=True),
        )

    arguments = jnp.arange(16), jnp.zeros((16, 512), int), jnp.zeros(2**18, int), jnp.zeros(2**18, "bfloat16")
    jax.jit(route).trace(*arguments).lower(lowering_platforms=("cuda",))
