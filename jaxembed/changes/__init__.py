"""Exporting the rows that training has changed, and applying them to a served copy of the tables."""

from jaxembed.changes.exporting import export
from jaxembed.changes.marks import Mark
from jaxembed.changes.records import Changes
from jaxembed.changes.replicas import Replica

__all__ = ["Changes", "Mark", "Replica", "export"]
