"""Describe a workload, draw batches like it, or record the one that a pipeline really has."""

from jaxembed.workloads.batch_file import replay
from jaxembed.workloads.batches import Batch
from jaxembed.workloads.config import Config
from jaxembed.workloads.fitting import fit
from jaxembed.workloads.generation import generate
from jaxembed.workloads.popularity import Zipf
from jaxembed.workloads.recorder import Recorder

__all__ = ["Batch", "Config", "Recorder", "Zipf", "fit", "generate", "replay"]
