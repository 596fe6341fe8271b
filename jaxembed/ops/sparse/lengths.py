"""Ops on jagged rows that are given as in FBGEMM, by separate arrays of values and of lengths or offsets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.dense import jagged_to_padded_dense
from jaxembed.ops.jagged.reduce import jagged_sum


def offsets_range(offsets: Any, range_size: int) -> jax.Array:
    """How far each of `range_size` positions is from the start of its row. From lengths, see `repeat_arange`.

    Args:
      offsets: where the rows start, with no closing entry. Positions before the first give 0.
      range_size: where the last row ends.

    >>> offsets_range([0, 3, 3], 5).tolist()
    [0, 1, 2, 0, 1]
    """
    size = packing.choose_capacity(validation.whole_number("range_size", range_size, 0), None)
    offsets = packing.as_indices("offsets", offsets)
    fault: Fault = False
    if len(offsets):
        offsets = checks.as_offsets("offsets", offsets)[0]
        fault = faults.in_offsets("offsets", offsets, size)
        if not validation.is_traced(offsets) and offsets[-1] > size:
            raise ValueError(
                f"`offsets` ends at {offsets[-1]}, but `range_size` is {size}; pass at least that."
            )
    _, along, inside = layout.locate(jnp.append(jnp.asarray(offsets, jnp.int32), jnp.int32(size)), size)
    return faults.spoil(layout.where(inside, along), fault)


def segment_sum_csr(
    batch_size: int, csr_seg: Any, values: Any, *, implementation: str | None = None
) -> jax.Array:
    """`jagged_sum` of the rows `values[batch_size * csr_seg[i] : batch_size * csr_seg[i + 1]]`.

    With the flat lengths of some features as `values`, it counts the ids of each group of features.

    >>> segment_sum_csr(2, [0, 1, 3], [0, 1, 2, 3, 4, 5]).tolist()
    [1, 14]
    """
    batch, values = validation.whole_number("batch_size", batch_size, 0), checks.as_values("values", values)
    segments = checks.as_offsets("csr_seg", csr_seg)[0]
    if not validation.is_traced(segments) and int(segments[-1]) * batch > len(values):
        raise ValueError(
            f"`csr_seg` ends at {segments[-1]}, which times a `batch_size` of {batch} is past the "
            f"{len(values)} `values`; it counts batches, not values."
        )
    wrong = faults.in_offsets("csr_seg", segments, len(values) // batch if batch else None)
    offsets = segments.clip(0, len(values) // max(batch, 1)) * min(batch, len(values))
    return jagged_sum(layout.packed(values, offsets, wrong), implementation=implementation)


def pack_segments(
    values: Any,
    lengths: Any,
    max_length: int,
    padding_value: Any = 0,
    *,
    return_presence_mask: bool = False,
    implementation: str | None = None,
) -> Any:
    """`jagged_to_padded_dense` for rows given by their lengths.

    Returns:
      `[rows, max_length, ...]`; with `return_presence_mask`, a pair of that and `[rows, max_length]`
      booleans that are false for padding.

    >>> packed, present = pack_segments([1, 2, 3, 4], [3, 1], 2, return_presence_mask=True)
    >>> packed.tolist(), present.tolist()
    ([[1, 2], [4, 0]], [[True, True], [True, False]])
    """
    x, fault = from_lengths("values", values, *checks.as_lengths("lengths", lengths), implementation)
    x = layout.packed(x.values, x.offsets, fault)
    packed = jagged_to_padded_dense(x, max_length, padding_value, implementation=implementation)
    if not validation.as_flag("return_presence_mask", return_presence_mask):
        return packed
    counts = jnp.asarray(layout.lengths_of(x), jnp.int32)
    return packed, faults.spoil(jnp.arange(max_length, dtype=jnp.int32)[None] < counts[:, None], fault)


def from_lengths(
    name: str, data: Any, lengths: Any, fault: Fault, implementation: str | None
) -> tuple[Jagged, Fault]:
    """Builds a `Jagged` from the argument `name`. `lengths` and `fault` come from `checks.as_lengths`."""
    values = checks.as_values(name, data)
    if validation.is_traced(lengths):
        offsets = layout.lay_out(lengths, len(values), None, implementation)[0]
        problem = f"`lengths` add up to more than the {len(values)} that `{name}` holds; pass them all."
        return layout.packed(values, offsets), fault | faults.found(offsets[-1] > len(values), problem)
    if lengths.sum() > len(values):
        raise ValueError(
            f"`lengths` add up to {lengths.sum()}, but `{name}` holds {len(values)}. Pass them all, or if "
            "they were cut off by an overflow, make them with a larger `capacity`."
        )
    # The offsets stay in NumPy, so that they can still be read under jit.
    return Jagged.tree_unflatten(None, (values, packing.offsets_of(lengths).astype(np.int32))), fault
