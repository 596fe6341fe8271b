"""Ops on arrays. An op that FBGEMM also has keeps its name there."""

from jaxembed.ops.calibration import histogram_binning_calibration
from jaxembed.ops.inputs import bounds_check_indices, tbe_input_combine, tbe_input_combine_with_length
from jaxembed.ops.jagged.attention import (
    jagged_attention,
    jagged_dense_flash_attention,
    jagged_flash_attention_basic,
    multi_head_jagged_flash_attention,
)
from jaxembed.ops.jagged.block_matmul import array_jagged_bmm_jagged_out, jagged_jagged_bmm_jagged_out
from jaxembed.ops.jagged.blocks import (
    jagged2_to_padded_dense,
    jagged_dense_elementwise_mul_jagged_out,
    jagged_self_substraction_jagged_out,
)
from jaxembed.ops.jagged.dense import (
    dense_to_jagged,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
    jagged_to_padded_dense,
)
from jaxembed.ops.jagged.indices import (
    get_source_mask,
    jagged_acc_weights_and_counts,
    jagged_unique_indices,
    repeat_arange,
)
from jaxembed.ops.jagged.matmul import jagged_dense_bmm, jagged_jagged_bmm
from jaxembed.ops.jagged.reduce import batched_dense_vec_jagged_2d_mul, jagged_max, jagged_mean, jagged_sum
from jaxembed.ops.jagged.select import (
    dense_jagged_cat_jagged_out,
    jagged_1d_to_truncated_values,
    jagged_concatenate,
    jagged_index_select,
    jagged_slice,
    keyed_jagged_index_select_dim1,
    masked_select_jagged_1d,
)
from jaxembed.ops.jagged.softmax import jagged2_softmax, jagged_softmax
from jaxembed.ops.outputs import clip_gradient, write_blocks
from jaxembed.ops.pooled import (
    merge_pooled_embeddings,
    permute_pooled_embs,
    regroup_keyed_tensor,
    sum_reduce_to_one,
)
from jaxembed.ops.quantize.codec import Codec
from jaxembed.ops.quantize.collectives import (
    quantized_all_gather,
    quantized_all_to_all,
    quantized_psum_scatter,
)
from jaxembed.ops.quantize.floats import (
    dequantize_fp8_rowwise,
    dequantize_hfp8,
    fake_quantize_msfp,
    quantize_fp8_rowwise,
    quantize_hfp8,
)
from jaxembed.ops.quantize.mx4 import dequantize_mx4, fake_quantize_mx4, quantize_mx4
from jaxembed.ops.quantize.rowwise import dequantize_rowwise, quantize_rowwise
from jaxembed.ops.sparse.bucketize import block_bucketize_sparse_features
from jaxembed.ops.sparse.lengths import offsets_range, pack_segments, segment_sum_csr
from jaxembed.ops.sparse.permute import (
    expand_into_jagged_permute,
    invert_permute,
    permute_1d_sparse_data,
    permute_2d_sparse_data,
    reorder_batched_ad_indices,
)
from jaxembed.ops.sparse.select import batch_index_select_dim0, group_index_select_dim0
from jaxembed.ops.unary import batched_unary_embeddings

__all__ = [
    "Codec",
    "array_jagged_bmm_jagged_out",
    "batch_index_select_dim0",
    "batched_dense_vec_jagged_2d_mul",
    "batched_unary_embeddings",
    "block_bucketize_sparse_features",
    "bounds_check_indices",
    "clip_gradient",
    "dense_jagged_cat_jagged_out",
    "dense_to_jagged",
    "dequantize_fp8_rowwise",
    "dequantize_hfp8",
    "dequantize_mx4",
    "dequantize_rowwise",
    "expand_into_jagged_permute",
    "fake_quantize_msfp",
    "fake_quantize_mx4",
    "get_source_mask",
    "group_index_select_dim0",
    "histogram_binning_calibration",
    "invert_permute",
    "jagged2_softmax",
    "jagged2_to_padded_dense",
    "jagged_1d_to_truncated_values",
    "jagged_acc_weights_and_counts",
    "jagged_attention",
    "jagged_concatenate",
    "jagged_dense_bmm",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_dense_elementwise_mul_jagged_out",
    "jagged_dense_flash_attention",
    "jagged_flash_attention_basic",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_jagged_bmm_jagged_out",
    "jagged_max",
    "jagged_mean",
    "jagged_self_substraction_jagged_out",
    "jagged_slice",
    "jagged_softmax",
    "jagged_sum",
    "jagged_to_padded_dense",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "masked_select_jagged_1d",
    "merge_pooled_embeddings",
    "multi_head_jagged_flash_attention",
    "offsets_range",
    "pack_segments",
    "permute_1d_sparse_data",
    "permute_2d_sparse_data",
    "permute_pooled_embs",
    "quantize_fp8_rowwise",
    "quantize_hfp8",
    "quantize_mx4",
    "quantize_rowwise",
    "quantized_all_gather",
    "quantized_all_to_all",
    "quantized_psum_scatter",
    "regroup_keyed_tensor",
    "reorder_batched_ad_indices",
    "repeat_arange",
    "segment_sum_csr",
    "sum_reduce_to_one",
    "tbe_input_combine",
    "tbe_input_combine_with_length",
    "write_blocks",
]
