"""Checks a batch's ids and offsets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxembed.backends.descriptors import PADDING_ID, LookupPlan, Screening, VariableBatch, is_disordered
from jaxembed.numba import threads
from jaxembed.numba.launch import BYTES, INT, INTS, compiled, launch, repaired
from jaxembed.numba.vectors import claim
from jaxembed.ops import sequence_faults

_JOB = 2**15  # ids or bags, on average

mark_ids = sequence_faults.mark_ids.xla  # which is one pass over the ids already


@functools.cache
def _kernel() -> Callable[..., None]:
    def screen_ids(
        counter: Any, ids: Any, offsets: Any, edges: Any, sizes: Any, length: int, is_bad: Any, padding: Any
    ) -> None:
        while True:
            job = claim(counter)
            if job < 0:
                break
            feature = 0
            for bag in range(job * length, min((job + 1) * length, len(is_bad))):
                while feature < len(sizes) - 1 and bag >= edges[feature + 1]:
                    feature += 1
                bad, padded = False, 0
                for at in range(offsets[bag], offsets[bag + 1]):
                    row = ids[np.uint64(at)]
                    bad |= (row < PADDING_ID) | (row >= sizes[feature])
                    padded += row == PADDING_ID
                is_bad[bag] = bad
                if len(padding):
                    padding[bag] = padded

    return compiled(screen_ids, (), INTS, INTS, INTS, INTS, INT, BYTES, INTS)


def screen(
    ids: jax.Array, offsets: jax.Array, variable_batch: VariableBatch | None, *, plan: LookupPlan
) -> Screening:
    bags, kernel = len(offsets) - 1, _kernel()
    sizes = np.array([x.rows for x in plan.features], np.int32)
    even_edges = np.arange(len(sizes) + 1, dtype=np.int32) * (bags // len(sizes))
    length = max(bags * _JOB // (len(ids) + bags), 1)

    def run(ids: Any, offsets: Any, edges: Any, is_bad: Any, padding: Any) -> None:
        given = ids, repaired(offsets, len(ids)), even_edges if edges is None else edges, sizes, length
        threads.run([threads.Launch(kernel, -(-bags // length), (*given, is_bad, padding))])

    reads = {"ids": ids, "offsets": offsets, "edges": variable_batch and variable_batch.edges}
    padding = jax.ShapeDtypeStruct((bags,), np.int32) if plan.divides else None
    is_bad, padding = launch(run, reads, {"is_bad": jax.ShapeDtypeStruct((bags,), bool), "padding": padding})
    return Screening(is_bad, padding, is_disordered(offsets))
