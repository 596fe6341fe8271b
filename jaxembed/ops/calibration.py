"""Calibrates predicted probabilities with the rates that were observed for similar predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import dtypes
from jaxembed.data import faults, packing, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.ops.jagged import checks, layout
from jaxembed.ops.jagged.gather import take_repeatedly


class Calibrated(NamedTuple):
    probabilities: jax.Array
    bins: jax.Array  # positions in the flattened counts


def histogram_binning_calibration(
    logits: Any,
    bin_num_examples: Any,
    bin_num_positives: Any,
    *,
    positive_weight: Any = 1.0,
    lower_bound: Any = 0.0,
    upper_bound: Any = 1.0,
    bin_boundaries: Any = None,
    segments: Any = None,
    bin_ctr_in_use_after: Any = 0,
    bin_ctr_weight_value: Any = 1.0,
) -> Calibrated:
    """Blends each prediction `p = sigmoid(logit + log(positive_weight))` with the observed rate of its bin.

    The result is `w * positives / examples + (1 - w) * p` where the bin has enough examples, and else `p`.
    A bin includes its upper edge, and the first and last bins take whatever lies outside.

    Args:
      logits: floats of any shape; with `segments`, `[batch]` or `[batch, 1]`.
      bin_num_examples: `[bins]` counts; with `segments`, `[number of segments + 1, bins]`.
      bin_num_positives: of the same shape.
      positive_weight: undoes the downsampling of negatives in training.
      lower_bound: where equal bins start.
      upper_bound: where they end.
      bin_boundaries: `[bins - 1]` rising edges, for unequal bins. The two bounds are then not used.
      segments: a `Jagged` with a row for each logit, or one integer for each. A logit with exactly one
        segment `s` uses row `s + 1` of the counts; with none, several, or one out of range, it uses row 0.
      bin_ctr_in_use_after: a bin needs more examples than this, and than 0.
      bin_ctr_weight_value: `w`.

    Returns:
      `probabilities` like `logits`, and int32 `bins`, which index the flattened counts.

    >>> calibrated = histogram_binning_calibration([-1.0, 0.0, 1.0], [8, 4], [1, 3])
    >>> calibrated.probabilities.tolist(), calibrated.bins.tolist()
    ([0.125, 0.125, 0.75], [0, 0, 1])
    """
    (logits,) = checks.as_floats(logits=checks.as_dense("logits", logits))
    dtype = dtypes.wide(logits.dtype)
    examples = _as_reals("bin_num_examples", bin_num_examples, dtype)
    positives = _as_reals("bin_num_positives", bin_num_positives, dtype)
    if examples.ndim != (1 if segments is None else 2) or not examples.size:
        raise ValueError(
            f"`bin_num_examples` has shape {examples.shape}; pass [bins] counts, or with `segments`, "
            "[number of segments + 1, bins]."
        )
    checks.check_shape("bin_num_positives", positives, *examples.shape)
    if not validation.is_traced(positive_weight) and not np.all(np.asarray(positive_weight) > 0):
        raise ValueError(
            f"`positive_weight` must be above 0, but got {positive_weight!r}; 1 changes nothing."
        )
    wrong = faults.found(~(jnp.asarray(positive_weight) > 0), "`positive_weight` must be above 0.")

    predicted = jax.nn.sigmoid(logits.astype(dtype) + jnp.log(jnp.asarray(positive_weight, dtype)))
    bins, fault = _bin_of(predicted, examples.shape[-1], lower_bound, upper_bound, bin_boundaries)
    fault |= wrong
    if segments is not None:
        rows, wrong = _row_of(segments, len(examples), logits)
        bins, fault = bins + rows.reshape(bins.shape) * examples.shape[1], fault | wrong
    predicted, examples, positives = (faults.guard(x, fault) for x in (predicted, examples, positives))
    counts = take_repeatedly(jnp.stack([examples.ravel(), positives.ravel()], 1), bins.ravel(), True, "xla")
    seen, hits = counts.T.reshape(2, *bins.shape)
    in_use = (seen > 0) & (seen > jnp.asarray(bin_ctr_in_use_after, dtype))
    blended = (
        bin_ctr_weight_value * hits / jnp.where(in_use, seen, 1) + (1 - bin_ctr_weight_value) * predicted
    )
    probabilities = jnp.where(in_use, blended, predicted).astype(logits.dtype)
    return Calibrated(faults.spoil(probabilities, fault), faults.spoil(bins, fault | jnp.isnan(predicted)))


def _as_reals(name: str, data: Any, dtype: Any) -> Any:
    """Converts `data` to floats, in NumPy if possible, so that counts that need over 32 bits do not wrap."""
    array = packing.as_array(name, data)
    return layout.namespace(array).asarray(array, dtype)


def _bin_of(
    predicted: jax.Array, count: int, lower: Any, upper: Any, boundaries: Any
) -> tuple[jax.Array, Fault]:
    if boundaries is None:
        if not validation.is_traced(lower, upper) and not float(lower) < float(upper):
            raise ValueError(f"`lower_bound` is {lower}, but must be below `upper_bound`, which is {upper}.")
        lower, upper = (
            jnp.asarray(x, predicted.dtype) if validation.is_traced(x) else x for x in (lower, upper)
        )
        bins = jnp.ceil((predicted - lower) * (count / (upper - lower))) - 1
        fault = faults.found(~jnp.less(lower, upper), "`lower_bound` must be below `upper_bound`.")
        return jnp.clip(bins.astype(jnp.int32), 0, count - 1), fault
    edges = _as_reals("bin_boundaries", boundaries, predicted.dtype)
    checks.check_shape("bin_boundaries", edges, count - 1)
    rises = edges[1:] >= edges[:-1]
    if not validation.is_traced(rises) and not rises.all():
        raise ValueError(f"`bin_boundaries` does not rise after position {rises.argmin()}; sort it.")
    fault = faults.found(~rises, "`bin_boundaries` does not rise; sort it.")
    return jnp.searchsorted(edges, predicted, method="scan_unrolled"), fault


def _row_of(segments: Any, rows: int, logits: jax.Array) -> tuple[jax.Array, Fault]:
    """Returns, for each logit, the row of the counts that its segment selects."""
    if isinstance(segments, Jagged):
        fault = checks.check_jagged("segments", segments)
        values, single = segments.values, layout.lengths_of(segments) == 1
        packing.check_index_vector("segments.values", values)
        segment = layout.take(packing.narrow_ids(values), segments.offsets[:-1])
    else:
        packing.check_index_vector("segments", values := checks.as_dense("segments", segments))
        segment, single, fault = packing.narrow_ids(values), True, False
    if logits.shape not in (segment.shape, (len(segment), 1)):
        raise ValueError(
            f"`logits` has shape {logits.shape}, but `segments` has {len(segment)} rows; pass one for each."
        )
    return jnp.where(single & (segment >= 0) & (segment < rows - 1), segment + 1, 0), fault
