"""A stable radix sort of entries. In each pass, every thread counts and then moves one block of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.numba import threads
from jaxembed.numba.launch import FLOATS, INT, INTS, MATRIX, compiled, launch
from jaxembed.numba.locate import locate
from jaxembed.numba.vectors import claim

_MOST_BITS = 12  # of a digit
_SHORTEST_BLOCK = 2**15


@functools.cache
def _kernel() -> Callable[..., None]:
    def sort_pass(
        counter: Any,
        moves: int,
        places: Any,
        shift: int,
        keys: Any,
        output_offsets: Any,
        id_weights: Any,
        new_keys: Any,
        new_output_offsets: Any,
        new_id_weights: Any,
    ) -> None:
        """Adds one to its digit's place for each entry of a block. If `moves`, the entry goes there first."""
        blocks, mask = len(places), places.shape[1] - 1
        while True:
            block = claim(counter)
            if block < 0:
                break
            for at in range(
                np.uint64(block * len(keys) // blocks), np.uint64((block + 1) * len(keys) // blocks)
            ):
                digit = np.uint64(keys[at] >> shift & mask)
                place = np.uint32(places[block, digit])
                places[block, digit] = place + 1
                if moves:
                    new_keys[place], new_output_offsets[place] = keys[at], output_offsets[at]
                    if len(id_weights):
                        new_id_weights[place] = id_weights[at]

    return compiled(sort_pass, (), INT, MATRIX, INT, *(INTS, INTS, FLOATS) * 2)


def sort_entries(entries: Entries, *, no_key: int) -> Entries:
    kernel, blocks = _kernel(), min(len(entries.keys) // _SHORTEST_BLOCK + 1, threads.COUNT)
    passes = -(-max(no_key.bit_length(), 1) // _MOST_BITS)
    bits = -(-no_key.bit_length() // passes)

    def run(first: Any, second: Any) -> None:
        source, target = first, second
        for number in range(passes):
            counts = np.zeros((blocks, 1 << bits), np.int32)
            threads.run([threads.Launch(kernel, blocks, (0, counts, number * bits, *source, *target))])
            places = np.ascontiguousarray(counts.T.cumsum(dtype=np.int32).reshape(-1, blocks).T - counts)
            threads.run([threads.Launch(kernel, blocks, (1, places, number * bits, *source, *target))])
            source, target = target, source

    spare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), entries)
    return launch(run, {}, {"first": entries, "second": spare})[passes % 2]


def sorted_entries(*operands: Any, plan: LookupPlan) -> Entries:
    return sort_entries(locate(*operands, plan=plan), no_key=plan.no_key)
