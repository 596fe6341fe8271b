"""Embedding tables and sequence blocks for Flax NNX, trained by the stock `nnx.Optimizer`."""

from jaxembed.nnx.bags import EmbeddingBags, TableParam, reset_rows, restore
from jaxembed.nnx.blocks import HstuBlock, SasRecBlock
from jaxembed.nnx.training import accumulate, value_and_grad

__all__ = [
    "EmbeddingBags",
    "HstuBlock",
    "SasRecBlock",
    "TableParam",
    "accumulate",
    "reset_rows",
    "restore",
    "value_and_grad",
]
