"""The kernels that handle each id alone: the sequence lookup, and the gradient of per-id weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.descriptors import Entries, LookupPlan
from jaxembed.backends.formats import Stack, format_of
from jaxembed.numba import threads
from jaxembed.numba.formats import BITS
from jaxembed.numba.launch import FLOATS, INT, INTS, address, compiled, launch
from jaxembed.numba.stacks import WIDEST, storage
from jaxembed.numba.vectors import (
    claim,
    cut,
    dot,
    load_row,
    prefetch,
    store_row,
    times,
    width_for,
    word_at,
    zeros,
)

_JOB, _AHEAD = 1024, 16  # entries


@functools.cache
def _kernel(format: str, other: str, width: int, takes_dots: bool) -> Callable[..., None]:
    """`other` is the dtype of `matrix`, which is the cotangent if `takes_dots`, and otherwise the output."""
    bits, other_bytes, has_scales = BITS[format], BITS[other] // 8, format.startswith("int")
    block_bytes = width * bits // 8

    def read_rows(
        counter: Any,
        stack: int,
        row_bytes: int,
        scales: int,
        first_key: int,
        rows: int,
        dim: int,
        blank_key: int,
        keys: Any,
        output_offsets: Any,
        weights: Any,
        matrix: int,
        stride: int,
        dots: Any,
    ) -> None:
        """Handles the entries of one stack, and those with `blank_key`, which read no row."""
        while True:
            job = claim(counter)
            if job < 0:
                break
            for at in range(job * _JOB, min((job + 1) * _JOB, len(keys))):
                row, later = keys[at] - first_key, keys[min(at + _AHEAD, len(keys) - 1)] - first_key
                if 0 <= later < rows:
                    prefetch(stack + later * row_bytes, block_bytes)
                columns = dim if 0 <= row < rows else 0
                if columns == 0 and keys[at] != blank_key:
                    continue
                scale = word_at(scales + 4 * row) if has_scales and columns else 0
                weight, total = weights[at] if len(weights) else np.float32(1), np.float32(0)
                for start in range(0, columns if takes_dots else stride, width):
                    values, count = zeros(width), columns - start
                    if count > 0:
                        source = stack + row * row_bytes + start * bits // 8
                        values = cut(load_row(format, width, source, count, scale), count)
                    if takes_dots:
                        source = matrix + (output_offsets[at] * stride + start) * other_bytes
                        total += dot(values, load_row(other, width, source, count, 0))
                    else:
                        target = matrix + (at * stride + start) * other_bytes
                        store_row(other, target, stride - start, times(values, weight))
                if takes_dots:
                    dots[at] = total * weight

    types = *(INT,) * 7, INTS, INTS, FLOATS, INT, INT, FLOATS
    return compiled(read_rows, (format, other, width, takes_dots), *types)


def _read_rows(
    stacks: Sequence[Stack], entries: Entries, plan: LookupPlan, matrix: Any, dots: Any
) -> jax.Array:
    read, stride = plan.stacks_read, plan.width if dots is None else plan.unit
    kernels = [
        _kernel(
            format_of(stacks[at]), matrix.dtype.name, width_for(plan.shapes[at][1], WIDEST), dots is not None
        )
        for at in read
    ]

    def run(stacks: Any, entries: Any, matrix: Any, dots: Any = None) -> None:
        shared = *entries, address(matrix), stride, dots
        launches = []
        for at, stack, kernel in zip(read, stacks, kernels, strict=True):
            own = plan.first_keys[at], *plan.shapes[at], plan.no_key if at == read[0] else -1
            launches.append(
                threads.Launch(kernel, -(-len(entries.keys) // _JOB), (*storage(stack), *own, *shared))
            )
        threads.run(launches)

    reads = {"stacks": [stacks[at] for at in read], "entries": entries}
    if dots is None:
        return launch(run, reads, {"matrix": matrix})[0]
    return launch(run, reads | {"matrix": matrix}, {"dots": dots})[0]


def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    return _read_rows(
        stacks, entries, plan, jax.ShapeDtypeStruct((len(entries.keys), plan.width), dtype), None
    )


def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    return _read_rows(stacks, entries, plan, cotangent, jax.ShapeDtypeStruct(entries.keys.shape, jnp.float32))
