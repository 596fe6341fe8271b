"""Finds a cache's arrays among the leaves of a user's parameters and optimizer state."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxembed.data.validation import is_traced
from jaxembed.offload.cache_groups import CacheGroup, locate
from jaxembed.ops.quantize import stacks as stacking
from jaxembed.tables.layout import Layout
from jaxembed.tables.rows import by_table
from jaxembed.tables.search import find_quantized, find_stacks


class SlotFinder:
    """Finds the arrays that hold the slots. It searches each tree structure only once."""

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self._groups = groups
        self._places: dict[Any, list[list[int]]] = {}

    def find(self, tree: Any) -> tuple[list[list[int]], list[list[jax.Array]]]:
        """Returns, for each column of each group, its index among the leaves of `tree`, and its array."""
        leaves, structure = jax.tree.flatten(tree)
        if structure not in self._places:
            self._places[structure] = locate(self._groups, tree)
        arrays = [[leaves[at] for at in places] for places in self._places[structure]]
        for array in (x for cache_group in arrays for x in cache_group):
            if is_traced(array) or not isinstance(array, jax.Array):
                raise TypeError(
                    f"`tree` holds a {type(array).__name__} for the cache's slots. Pass the arrays that are "
                    "on the device, outside jit."
                )
            if array.is_deleted():
                raise ValueError(
                    "`tree` has been donated. Pass the one that `load` or the step returned last."
                )
        return self._places[structure], arrays


def by_leaf(places: list[list[int]], arrays: list[list[jax.Array]]) -> tuple[dict[int, jax.Array], ...]:
    """Returns the stacks, and the other columns (optimizer state or scales), as dicts by leaf index."""
    pairs = list(zip(places, arrays, strict=True))
    stacks = {own[0]: its[0] for own, its in pairs}
    return stacks, {at: x for own, its in pairs for at, x in zip(own[1:], its[1:], strict=True)}


def resident_arrays(tree: Any, layout: Layout, quantized: bool) -> dict[str, np.ndarray]:
    """Returns each table that is not offloaded, by name, on the host. Quantized tables are dequantized."""
    leaves = jax.tree.leaves(tree)
    stacks = {
        x.span.stack: x.tables.stacks[x.span.stack] for x in find_quantized(tree) if x.span.layout == layout
    }
    stacks |= {span.stack: leaves[leaf] for leaf, span in find_stacks(tree) if span.layout == layout}
    arrays: dict[str, np.ndarray] = {}
    for at, stack in stacks.items():
        if not (span := layout.span(at)).is_offloaded:
            arrays |= by_table(np.array(stacking.decode(stack) if quantized else stack), span)
    return arrays
