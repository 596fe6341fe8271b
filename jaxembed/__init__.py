"""Table-batched embeddings for JAX, with the optimizer fused into the backward pass."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxembed import ops, optim, serialization, workloads
from jaxembed.autodiff.gradient import SparseGrad
from jaxembed.autodiff.transform import value_and_grad
from jaxembed.data.hashing import hash_ids
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.keyed_array import KeyedArray
from jaxembed.data.keys import split_keys
from jaxembed.data.packer import Packer
from jaxembed.data.prefetch import prefetch
from jaxembed.data.specs import FeatureSpec, Managed, TableSpec
from jaxembed.offload.cache import TableCache
from jaxembed.optim.fusion import fused, labels, optimizer
from jaxembed.sharding.plan import ShardingPlan
from jaxembed.sharding.planner import plan_sharding
from jaxembed.tables.lookup import lookup, lookup_sequence, lookup_variable_batch
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.retrieval import top_k
from jaxembed.tables.sampled_softmax import sampled_softmax
from jaxembed.tables.storage import Tables
from jaxembed.tools.memory import memory_report

if TYPE_CHECKING:
    from jaxembed import changes, checkpoint, linen, nnx

__version__ = "0.2.0"

serialization.register()

__all__ = [
    "FeatureSpec",
    "Jagged",
    "KeyedArray",
    "KeyedJagged",
    "Managed",
    "Packer",
    "QuantizedTables",
    "ShardingPlan",
    "SparseGrad",
    "TableCache",
    "TableSpec",
    "Tables",
    "changes",
    "checkpoint",
    "fused",
    "hash_ids",
    "labels",
    "linen",
    "lookup",
    "lookup_sequence",
    "lookup_variable_batch",
    "memory_report",
    "nnx",
    "ops",
    "optim",
    "optimizer",
    "plan_sharding",
    "prefetch",
    "sampled_softmax",
    "split_keys",
    "top_k",
    "value_and_grad",
    "workloads",
]


def __getattr__(name: str) -> Any:
    if name in ("changes", "checkpoint", "linen", "nnx"):  # Orbax and Flax take a while to import
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
