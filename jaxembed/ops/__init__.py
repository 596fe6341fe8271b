"""Ops on arrays. Those that FBGEMM also has keep its names."""

from jaxembed.ops.inputs import bounds_check_indices, tbe_input_combine, tbe_input_combine_with_length
from jaxembed.ops.outputs import clip_gradient, write_blocks
from jaxembed.ops.unary import batched_unary_embeddings

__all__ = [
    "batched_unary_embeddings",
    "bounds_check_indices",
    "clip_gradient",
    "tbe_input_combine",
    "tbe_input_combine_with_length",
    "write_blocks",
]
