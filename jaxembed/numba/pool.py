"""The pooled lookup. A job is some bags of one feature, and a bag's rows are added in order."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.descriptors import LookupPlan, VariableBatch
from jaxembed.backends.formats import Stack, format_of
from jaxembed.numba import threads
from jaxembed.numba.formats import BITS
from jaxembed.numba.launch import (
    FLOATS,
    INT,
    INTS,
    MATRIX,
    address,
    compiled,
    launch,
    repaired,
)
from jaxembed.numba.stacks import WIDEST, storage
from jaxembed.numba.vectors import (
    add_scaled,
    claim,
    divide,
    load_row,
    prefetch,
    store_row,
    width_for,
    word_at,
    zeros,
)

_JOB = 1024  # ids or bags, on average


@functools.cache
def _kernel(format: str, result: str, width: int, is_whole: bool) -> Callable[..., None]:
    """`is_whole` says that the dim is a multiple of `width`."""
    bits, result_bytes, has_scales = BITS[format], BITS[result] // 8, format.startswith("int")
    block_bytes = width * bits // 8
    ahead = 16 if block_bytes > 128 else 32  # ids between a row's prefetch and its use

    def pool_bags(
        counter: Any,
        stack: int,
        row_bytes: int,
        scales: int,
        features: Any,
        parts: int,
        ids: Any,
        offsets: Any,
        weights: Any,
        divisors: Any,
        edges: Any,
        output_offsets: Any,
        output: int,
        output_width: int,
        unit: int,
    ) -> None:
        while True:
            job = claim(counter)
            if job < 0:
                break
            feature, first_row, rows, column, _, dim = features[job // parts]
            first, bags = edges[feature], edges[feature + 1] - edges[feature]
            table, own_scales, last = stack + first_row * row_bytes, scales + 4 * first_row, len(ids) - 1
            for sample in range(job % parts * bags // parts, (job % parts + 1) * bags // parts):
                bag, target = first + sample, sample * output_width + column * unit
                if len(output_offsets):
                    target = output_offsets[bag] * unit
                for start in range(0, dim if target >= 0 else 0, width):
                    count = width if is_whole else dim - start
                    source, total = table + start * bits // 8, zeros(width)
                    for at in range(offsets[bag], offsets[bag + 1]):
                        later, row = ids[np.uint64(min(at + ahead, last))], ids[np.uint64(at)]
                        prefetch(source + later * row_bytes, block_bytes)
                        if has_scales:
                            prefetch(own_scales + 4 * later, 4)
                        if np.uint32(row) < np.uint32(rows):
                            scale = word_at(own_scales + 4 * row) if has_scales else 0
                            weight = weights[np.uint64(at)] if len(weights) else np.float32(1)
                            total = add_scaled(
                                total, load_row(format, width, source + row * row_bytes, count, scale), weight
                            )
                    if len(divisors) and divisors[bag] != 1:
                        total = divide(total, divisors[bag])
                    store_row(result, output + (target + start) * result_bytes, count, total)

    types = INT, INT, INT, MATRIX, INT, INTS, INTS, FLOATS, FLOATS, INTS, INTS, INT, INT, INT
    return compiled(pool_bags, (format, result, width, is_whole), *types)


def pool(
    stacks: Sequence[Stack],
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    *,
    plan: LookupPlan,
    dtype: Any,
) -> jax.Array:
    bags = len(offsets) - 1
    batch, kernels = bags // len(plan.features), []
    for at in plan.stacks_read:
        width = width_for(dim := plan.shapes[at][1], WIDEST)
        kernel = _kernel(format_of(stacks[at]), jnp.dtype(dtype).name, width, dim % width == 0)
        kernels.append((kernel, plan.feature_table([at])))
    # One feature may have most of the ids, so each is cut into enough parts for all threads.
    parts = max(min((len(ids) + bags) // (len(plan.features) * _JOB), batch), 1)
    even_edges = np.arange(len(plan.features) + 1, dtype=np.int32) * batch

    def run(
        stacks: Any, ids: Any, offsets: Any, weights: Any, divisors: Any, variable: Any, output: Any
    ) -> None:
        shared = (
            parts,
            ids,
            repaired(offsets, len(ids)),
            weights,
            divisors,
            *((repaired(variable.edges, bags), variable.output_offsets) if variable else (even_edges, None)),
            address(output),
            plan.width,
            plan.unit,
        )
        threads.run(
            [
                threads.Launch(kernel, len(features) * parts, (*storage(stack), features, *shared))
                for stack, (kernel, features) in zip(stacks, kernels, strict=True)
            ]
        )

    reads = {"stacks": [stacks[at] for at in plan.stacks_read], "ids": ids, "offsets": offsets}
    reads |= {"weights": weights, "divisors": divisors, "variable": variable_batch}
    output: Any = jax.ShapeDtypeStruct((batch, plan.width), dtype)
    if variable_batch is not None:
        output = jnp.zeros((plan.flat_rows, plan.width), dtype)
    return launch(run, reads, {"output": output})[0]
