"""Choosing rows of several dense arrays at once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.gather import take_repeatedly


def group_index_select_dim0(
    arrays: Sequence[Any], indices: Sequence[Any], *, implementation: str | None = None
) -> list[jax.Array]:
    """`arrays[i][indices[i]]` for each `i`. The gradients of repeated rows add in float32, in a fixed order.

    Args:
      arrays: of any shapes and dtypes.
      indices: a vector of row numbers for each. One that is out of range is an error; under `jit`, it gives
        a row of NaN, as with `jnp.take`.
      implementation: of the gradient, "xla" or "triton"; None picks the fastest that can run.

    >>> [x.tolist() for x in group_index_select_dim0([[1, 2], [[3, 4], [5, 6]]], [[1, 1, 0], [1]])]
    [[2, 2, 1], [[5, 6]]]
    """
    checks.check_list("arrays", arrays, "arrays")
    checks.check_list("indices", indices, "arrays")
    checks.check_entry_counts(arrays=len(arrays), indices=len(indices))
    results = []
    for at, (array, chosen) in enumerate(zip(arrays, indices, strict=True)):
        array = checks.as_values(f"arrays[{at}]", array)
        rows, fault = checks.as_rows(f"indices[{at}]", chosen, len(array))
        taken = take_repeatedly(faults.guard(array, fault), jnp.asarray(rows), True, implementation)
        results.append(faults.spoil(taken, validation.is_traced(rows) and rows < 0))
    return results


def batch_index_select_dim0(
    inputs: Any,
    indices: Any,
    input_num_indices: Sequence[int],
    input_rows: Sequence[int],
    input_columns: Sequence[int],
    permute_output_dim_0_1: bool = False,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`group_index_select_dim0` for matrices that are flattened and joined.

    Args:
      inputs: the matrices, flat.
      indices: the row numbers for each matrix in turn.
      input_num_indices: how many of those each matrix has.
      input_rows: the number of rows of each.
      input_columns: the width of each.
      permute_output_dim_0_1: whether to put the chosen rows side by side, which needs equally many of each.
      implementation: as in `group_index_select_dim0`.

    Returns:
      The chosen rows, flat: those of each matrix in turn, or else a flattened `[count, sum of widths]`.

    >>> batch_index_select_dim0([1, 2, 30, 40, 50, 60], [1, 0, 0, 1], [2, 2], [2, 2], [1, 2], True).tolist()
    [2, 30, 40, 1, 50, 60]
    """
    counts = validation.as_sizes("input_num_indices", input_num_indices)
    checks.check_list("input_num_indices", counts, "counts")
    row_counts, widths = (
        validation.as_sizes("input_rows", input_rows),
        validation.as_sizes("input_columns", input_columns),
    )
    checks.check_entry_counts(
        input_num_indices=len(counts), input_rows=len(row_counts), input_columns=len(widths)
    )
    side_by_side = validation.as_flag("permute_output_dim_0_1", permute_output_dim_0_1)
    if side_by_side and len(set(counts)) > 1:
        raise ValueError(
            f"`input_num_indices` is {list(counts)!r:.80}, but `permute_output_dim_0_1` needs them all equal."
        )
    inputs, indices = checks.as_values("inputs", inputs), packing.as_indices("indices", indices)
    sizes = np.multiply(row_counts, widths, dtype=np.int64)
    checks.check_shape("inputs", inputs, int(sizes.sum()))
    checks.check_shape("indices", indices, sum(counts))
    flat = jnp.split(inputs, np.cumsum(sizes)[:-1])
    matrices = [x.reshape(shape) for x, *shape in zip(flat, row_counts, widths, strict=True)]
    xp = layout.namespace(indices)
    rows = xp.split(xp.asarray(indices), np.cumsum(counts)[:-1])
    chosen = group_index_select_dim0(matrices, rows, implementation=implementation)
    return jnp.concatenate(chosen if side_by_side else [x.ravel() for x in chosen], axis=-1).ravel()
