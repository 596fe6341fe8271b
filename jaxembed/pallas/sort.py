"""Pallas has no sort of its own. Its kernel locates the entries, and XLA sorts them."""

from typing import Any

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.ops import sort
from jaxembed.ops.update import sort_entries
from jaxembed.pallas.locate import locate

ordered_entries = sort.ordered_entries.xla


def sorted_entries(*operands: Any, plan: LookupPlan) -> Entries:
    return sort_entries(locate(*operands, plan=plan))
