"""Ops on the output of a lookup: clipping its gradient, and merging it with the outputs of other lookups."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks
from jaxembed.ops.varying import vary_like


def clip_gradient[T](x: T, max_gradient: Any = 1.0) -> T:
    """Returns `x`, and clamps each element of its gradient to `[-max_gradient, max_gradient]`.

    On a lookup's output this is FBGEMM's `gradient_clipping`: it comes before per-id weights and before
    duplicates are summed, so a row's total may exceed the bound. `x` may be a `Jagged`, or any pytree.

    >>> jax.grad(lambda x: clip_gradient(x, 2.0) @ jnp.array([1.0, -5.0]))(jnp.ones(2))
    Array([ 1., -2.], dtype=float32)
    """
    if jnp.ndim(max_gradient) != 0 or not (
        validation.is_traced(max_gradient) or np.asarray(max_gradient) > 0
    ):
        raise ValueError(f"`max_gradient` must be one positive number, but got {max_gradient!r}.")

    if validation.is_traced(max_gradient):
        max_gradient = jnp.where(max_gradient > 0, max_gradient, jnp.nan)

    def clip(leaf: Any) -> Any:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        bound = jnp.asarray(max_gradient, jnp.result_type(leaf))
        return _clip_gradient(vary_like(leaf, bound), bound)

    return jax.tree.map(clip, x)


@jax.custom_vjp
def _clip_gradient(x: jax.Array, bound: jax.Array) -> jax.Array:
    return x


_clip_gradient.defvjp(lambda x, bound: (x, bound), lambda bound, g: (jnp.clip(g, -bound, bound), None))


def write_blocks(output: jax.Array, blocks: Jagged, starts: Any) -> jax.Array:
    """Writes each row of `blocks` into a flat `output`, from its start on. The rest keeps its values.

    With the results of `lookup_variable_batch`, this is FBGEMM's merged output: several lookups fill one
    buffer in turn. It is differentiable in `output` and `blocks`.

    Args:
      output: one-dimensional, of the dtype of `blocks`.
      blocks: rows of numbers.
      starts: a position in `output` for each row, flat or as `[ranks, features]`. Rows that overlap or do
        not fit are an error; under `jit`, they make the result NaN.

    >>> write_blocks(jnp.zeros(6), Jagged.from_lists([[1.0, 2.0], [3.0]]), [4, 1])
    Array([0., 3., 0., 0., 1., 2.], dtype=float32)
    """
    if not isinstance(blocks, Jagged):
        raise TypeError(
            f"`blocks` must be a Jagged, but got {type(blocks).__name__}; see lookup_variable_batch."
        )
    fault = checks.check_jagged("blocks", blocks)
    output, count = jnp.asarray(output), len(blocks.offsets) - 1
    if output.ndim != 1 or blocks.values.ndim != 1 or output.dtype != blocks.values.dtype:
        raise ValueError(
            f"`output` is {jax.typeof(output)} and `blocks` holds {jax.typeof(blocks.values)}; "
            "make both one-dimensional, and of one dtype."
        )
    packing.choose_capacity(len(output), None)
    traced = validation.is_traced(*jax.tree.leaves(starts))
    starts = (jnp.asarray(starts) if traced else packing.as_numbers("starts", starts)).ravel()
    packing.check_index_vector("starts", starts)
    if len(starts) != count:
        raise ValueError(
            f"`starts` has {len(starts)} entries, but `blocks` has {count} rows; pass one per row."
        )
    if not traced:
        known = not validation.is_traced(blocks.offsets)
        _check_fit(
            starts, np.diff(np.asarray(blocks.offsets)) if known else np.zeros(count, int), len(output)
        )
    lengths, starts = blocks.lengths, packing.narrow_ids(starts)
    outside = (starts < 0) | (starts > len(output) - lengths)
    fault |= faults.found(outside, f"`starts` puts a row outside the {len(output)} numbers of `output`.")
    if 0 in (count, blocks.capacity, len(output)):
        return faults.spoil(output, fault)

    starts = jnp.where(lengths > 0, starts, len(output))
    order, position = jnp.argsort(starts), jnp.arange(len(output), dtype=jnp.int32)
    block = order[jnp.searchsorted(starts[order][1:], position, side="right", method="scan_unrolled")]
    along = position - starts[block]
    inside = (along >= 0) & (along < lengths[block])
    source = jnp.where(inside, blocks.offsets[block] + along, blocks.capacity)
    overlaps = (starts + lengths)[order[:-1]] > starts[order[1:]]
    fault |= faults.found(overlaps, "`starts` puts one row inside another; space them apart.")

    def write(values: jax.Array, output: jax.Array) -> jax.Array:
        return jnp.where(inside, jnp.asarray(values).at[source].get(mode="fill", fill_value=0), output)

    return faults.through(fault, write, blocks.values, output)


def _check_fit(starts: np.ndarray, lengths: np.ndarray, size: int) -> None:
    stops = starts.astype(np.int64) + lengths
    if (outside := (starts < 0) | (stops > size)).any():
        at = outside.argmax()
        raise ValueError(
            f"`starts` puts row {at} at [{starts[at]}, {stops[at]}), but `output` has {size} numbers; "
            "move it, or enlarge `output`."
        )
    order = np.flatnonzero(lengths)[np.argsort(starts[lengths > 0])]
    if (overlaps := stops[order[:-1]] > starts[order[1:]]).any():
        first, second = order[overlaps.argmax() :][:2]
        raise ValueError(
            f"`starts` puts row {second} at {starts[second]}, inside row {first}, which covers "
            f"[{starts[first]}, {stops[first]}); space them apart."
        )
