"""Gives each position of an id buffer its entry. A job is a stretch of positions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.numba import threads
from jaxembed.numba.launch import (
    FLOATS,
    INT,
    INTS,
    LONGS,
    MATRIX,
    compiled,
    launch,
    repaired,
)
from jaxembed.numba.vectors import claim

_JOB = 2**14


@functools.cache
def _kernel() -> Callable[..., None]:
    def locate_entries(
        counter: Any,
        ids: Any,
        offsets: Any,
        first_bags: Any,
        weights: Any,
        divisors: Any,
        bag_features: Any,
        bag_output_offsets: Any,
        features: Any,
        batch: int,
        sample_units: int,
        position_units: int,
        no_key: int,
        keys: Any,
        output_offsets: Any,
        id_weights: Any,
    ) -> None:
        """`first_bags` has the bag of each job's first position, which is -1 or too large for padding."""
        bags = len(offsets) - 1
        while True:
            job = claim(counter)
            if job < 0:
                break
            start, stop, bag = job * _JOB, min((job + 1) * _JOB, len(ids)), first_bags[job]
            while start < stop:
                end = min(offsets[bag + 1], stop) if bag < bags else stop
                first_key, rows, place, divisor = 0, 0, 0, np.float32(1)
                if 0 <= bag < bags:
                    feature = bag_features[bag] if len(bag_features) else bag // batch
                    first_key, rows = features[feature, 0], features[feature, 1]
                    place = (bag - feature * batch) * sample_units + features[feature, 2]
                    if len(bag_features):
                        place = bag_output_offsets[bag]
                        rows = rows if place >= 0 else 0
                    divisor = divisors[bag] if len(divisors) else divisor
                for at in range(np.uint64(start), np.uint64(end)):
                    is_valid = np.uint32(ids[at]) < np.uint32(rows)
                    keys[at] = first_key + ids[at] if is_valid else no_key
                    output_offsets[at] = place + np.int64(at) * position_units if is_valid else 0
                    if len(id_weights):
                        weight = weights[at] if len(weights) else np.float32(1)
                        id_weights[at] = weight / divisor if is_valid else np.float32(0)
                start, bag = end, bag + 1

    types = INTS, INTS, LONGS, FLOATS, FLOATS, INTS, INTS, MATRIX, INT, INT, INT, INT, INTS, INTS, FLOATS
    return compiled(locate_entries, (), *types)


def locate(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    faults: jax.Array | None,
    *,
    plan: LookupPlan,
) -> Entries:
    kernel, features, units = _kernel(), plan.key_table(), plan.width // plan.unit
    sizes = (len(offsets) - 1) // len(features), units * plan.pooled, units * (not plan.pooled), plan.no_key

    def run(ids: Any, offsets: Any, scales: Any, variable: Any, faults: Any, entries: Any) -> None:
        offsets = repaired(offsets, 0 if faults is not None and faults[0] else len(ids))
        first_bags = offsets.searchsorted(np.arange(0, len(ids), _JOB, dtype=np.int32), "right") - 1
        by_bag = (variable.features, variable.output_offsets) if variable else (None, None)
        arguments = ids, offsets, first_bags, *scales, *by_bag, features, *sizes, *entries
        threads.run([threads.Launch(kernel, len(first_bags), arguments)])

    each = jax.ShapeDtypeStruct(ids.shape, np.int32)
    id_weights = None if weights is None and divisors is None else jax.ShapeDtypeStruct(ids.shape, np.float32)
    reads = {"ids": ids, "offsets": offsets, "scales": (weights, divisors), "variable": variable_batch}
    return Entries(*launch(run, reads | {"faults": faults}, {"entries": (each, each, id_weights)})[0])
