"""A stable radix sort of a lookup's entries, which uses that their ids arrive grouped by feature.

The features that read one table form a *segment*, and each segment is sorted on its own. Only the bits of a
row within its table then need sorting, which takes two passes for tables of up to 4 million rows.

A pass cuts each *part* of its input into *tiles*. The first pass's parts are the features, and later ones'
are the segments. The first pass also does the work of `locate`, and drops padding and bad ids.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.ops import sort
from jaxembed.triton.launch import launch
from jaxembed.triton.locate import locate
from jaxembed.triton.sort.counting import count_digits, scan_counts
from jaxembed.triton.sort.scattering import scatter_entries
from jaxembed.triton.sort.tiles import PAD, ROWS, TILE, TILE_COLUMNS, WARPS, describe_parts
from jaxembed.triton.tuning import power_of_two

_FEWEST_BITS, _MOST_BITS = 6, 11  # of a digit

sort_entries = sort.sort_entries.xla  # entries in any order gain nothing from this sort


class _Input(NamedTuple):
    """What a pass reads. `offsets` delimit its parts, and `bag_offsets` are given if it needs bags."""

    ids: jax.Array
    offsets: jax.Array
    id_weights: jax.Array | None
    bag_offsets: jax.Array | None
    output_offsets: jax.Array | None = None
    divisors: jax.Array | None = None
    variable_batch: VariableBatch | None = None
    faults: jax.Array | None = None


def sorted_entries(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    faults: jax.Array | None,
    *,
    plan: LookupPlan,
) -> Entries:
    if not _pays(len(ids), len(plan.features)):
        return sort_entries(
            locate(ids, offsets, weights, divisors, variable_batch, faults, plan=plan), no_key=plan.no_key
        )
    features, segments = describe_parts(plan)
    output_rows = plan.flat_rows or ((len(offsets) - 1) // len(features) if plan.pooled else len(ids))
    widths, pack = _digits(int(segments[:, ROWS.value].max()), output_rows * (plan.width // plan.unit))
    bag_offsets = offsets if plan.pooled else None
    given = _Input(ids, offsets, weights, bag_offsets, None, divisors, variable_batch, faults)
    for number in range(len(widths)):
        given = _pass(given, segments if number else features, len(segments), widths, number, pack, plan)
    assert given.output_offsets is not None
    return Entries(given.ids, given.output_offsets, given.id_weights)


def _pays(capacity: int, features: int) -> bool:
    """Returns whether to prefer this sort to XLA's. Each feature costs a whole tile, however few its ids."""
    return max(2**16, features * TILE.value // 4) <= capacity < 2**30 and features <= 2048


def _digits(rows: int, output_offsets: int) -> tuple[list[int], int]:
    """Returns the bits of each pass's digit, and the bit at which the second digit is packed, or 0.

    After the first pass, an entry's position tells its first digit. If its second and last digit fits into
    one word with its output offset, the entry is packed, which halves the traffic between the passes.
    """
    bits = max((rows - 1).bit_length(), 1)
    passes, spare = triton.cdiv(bits, _MOST_BITS), 32 - (output_offsets - 1).bit_length()
    widths = [max((bits + passes - 1 - at) // passes, _FEWEST_BITS) for at in range(passes)]
    if passes != 2 or spare < max(_FEWEST_BITS, bits - _MOST_BITS):
        return widths, 0
    first = max(widths[0], bits - spare)
    second = max(bits - first, _FEWEST_BITS)
    return [first, second], 32 - second


def _new(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _pass(
    given: _Input,
    parts: np.ndarray,
    segments: int,
    widths: list[int],
    number: int,
    pack: int,
    plan: LookupPlan,
) -> _Input:
    """Sorts each segment stably by the digit with this `number`."""
    capacity, bags, variable = len(given.ids), len(given.offsets) - 1, given.variable_batch
    is_first, bits, shift = number == 0, widths[number], sum(widths[:number])
    count, bins = triton.cdiv(capacity, TILE.value) + len(parts), 1 << bits
    shared = {
        "ids": given.ids,
        "bag_offsets": given.bag_offsets,
        "bag_output_offsets": variable and variable.output_offsets,
        "parts": jnp.asarray(parts),
        "capacity": capacity,
        "segments": segments,
    }
    tiles, first_tiles, starts, found_bags = launch(
        count_digits,
        count,
        reads=shared
        | {
            "offsets": given.offsets,
            "edges": variable and variable.edges,
            "faults": given.faults,
            "batch": bags if variable else bags // len(parts),
            "num_parts": len(parts),
        },
        writes={
            "tiles": _new(count, TILE_COLUMNS.value),
            "first_tiles": _new(segments + 1),
            "starts": _new(count, bins + PAD.value, dtype=jnp.int16),
            "found_bags": None if given.bag_offsets is None else _new(count, TILE.value // 32),
        },
        warps=WARPS.value,
        FIRST=is_first,
        PARTS=max(power_of_two(len(parts)), 32),
        SHIFT=pack if pack and not is_first else shift,
        BITS=bits,
        LOW_BITS=shift,
    )
    digits = min(128, bins)
    segment_starts, digit_starts, moves = launch(
        scan_counts,
        (segments, bins // digits + 1),
        reads={"starts": starts, "first_tiles": first_tiles},
        writes={
            "segment_starts": _new(segments + 1),
            "digit_starts": _new(segments, bins),
            "moves": _new(count, bins),
        },
        warps=4,
        BITS=bits,
        TILES=32,
        DIGITS=digits,
    )
    is_weighted = given.id_weights is not None or given.divisors is not None
    ids, output_offsets, id_weights = launch(
        scatter_entries,
        count,
        reads=shared
        | {
            "output_offsets": given.output_offsets,
            "id_weights": given.id_weights,
            "divisors": given.divisors,
            "tiles": tiles,
            "starts": starts,
            "found_bags": found_bags,
            "segment_starts": segment_starts,
            "digit_starts": digit_starts,
            "moves": moves,
            "no_key": plan.no_key,
            "row_units": plan.width // plan.unit,
        },
        writes={
            "new_ids": None if pack and is_first else _new(capacity),
            "new_output_offsets": _new(capacity),
            "new_id_weights": _new(capacity, dtype=jnp.float32) if is_weighted else None,
        },
        warps=WARPS.value,
        registers=128,  # so that a multiprocessor holds two programs
        FIRST=is_first,
        LAST=number == len(widths) - 1,
        SHIFT=shift,
        BITS=bits,
        PACK=pack,
    )
    if ids is None:  # the words are packed, and the next pass searches `digit_starts` for their first digits
        return _Input(output_offsets, segment_starts, id_weights, digit_starts)
    return _Input(ids, segment_starts, id_weights, None, output_offsets)
