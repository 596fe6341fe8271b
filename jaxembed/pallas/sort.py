"""Pallas has no sort of its own. Its kernel locates the entries, and XLA sorts them."""

from typing import Any

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.ops import sort
from jaxembed.pallas.locate import locate

sort_entries = sort.sort_entries.xla


def sorted_entries(*operands: Any, plan: LookupPlan) -> Entries:
    return sort_entries(locate(*operands, plan=plan), no_key=plan.no_key)
