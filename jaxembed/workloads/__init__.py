"""Describe a workload, draw batches like it, or record the one that a pipeline really has."""

from jaxembed.workloads.batches import Batch
from jaxembed.workloads.config import Config
from jaxembed.workloads.generation import generate
from jaxembed.workloads.popularity import Zipf

__all__ = ["Batch", "Config", "Zipf", "generate"]
