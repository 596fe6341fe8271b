"""The op that writes tables. It sums the gradient of each distinct row, and then applies the rule once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.arithmetic.rounding import random_bits, round_stochastically
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.dispatch import op
from jaxembed.backends.in_place import counted_once
from jaxembed.backends.optimizer_ir import RowRange, Rule, RuleInputs
from jaxembed.ops.lookup import read_outputs
from jaxembed.ops.segments import cached_length, chunk_length, for_chunks, run_ends, segment_sum

type Updated = tuple[list[jax.Array], list[list[jax.Array]]]  # the stacks, and the state of each range


def _unchanged(stacks: Sequence[jax.Array], inputs: Sequence[RuleInputs], *_: Any, **__: Any) -> Updated:
    return list(stacks), [x.state for x in inputs]


@op("update", types=_unchanged, ids=2)
def update_rows(
    stacks: Sequence[jax.Array],
    inputs: Sequence[RuleInputs],
    entries: Entries,
    cotangent: jax.Array,
    *,
    ranges: tuple[RowRange, ...],
    unit: int,
    sharers: int,
) -> Updated:
    """Runs each range's rule on its touched rows. `RowGradient` describes the other arguments."""
    stacks, states = list(stacks), []
    ends = np.array([(x.first_key, x.first_key + x.rows) for x in ranges], np.int32)
    for own, given, bounds in zip(ranges, inputs, jnp.searchsorted(entries.keys, ends), strict=True):
        update = functools.partial(
            _update_range, [stacks[own.stack], *given.state], given, entries, cotangent, bounds, own, unit
        )
        length = chunk_length(len(entries.keys), 1 / sharers)
        on_cpu = min(length, cached_length(own.dim))
        if on_cpu >= len(entries.keys):
            stacks[own.stack], *state = update(on_cpu, False)
        else:
            stacks[own.stack], *state = lax.platform_dependent(
                cpu=functools.partial(update, on_cpu, True), default=functools.partial(update, length, False)
            )
        states.append(state)
    return stacks, states


def _update_range(
    arrays: list[jax.Array],
    given: RuleInputs,
    entries: Entries,
    cotangent: jax.Array,
    bounds: jax.Array,
    own: RowRange,
    unit: int,
    length: int,
    adds_in_order: bool,
) -> list[jax.Array]:
    """Takes the entries within `bounds` in chunks of `length`, so that the work follows their number.

    `adds_in_order` says that the platform's scatter does, which is quicker than `segment_sum`.
    """

    def terms(entries: Entries) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the distinct rows, each entry's index into them, and each entry's gradient."""
        rows, runs = number_runs(entries.keys - own.first_key, own.rows)
        gradients = read_outputs(cotangent, entries.output_offsets, own.dim, unit)
        if entries.id_weights is not None:
            gradients *= entries.id_weights[:, None]
        return rows, jnp.where(runs < 0, len(rows), runs), gradients

    def apply(arrays: Sequence[jax.Array], rows: jax.Array, sums: jax.Array) -> list[jax.Array]:
        rule = functools.partial(own.rule.run, given.scalars, sums)
        return rewrite(arrays, rows, own.first_row, own.rows, rule, given.seed)

    def update_chunk(positions: jax.Array, carry: tuple[list[jax.Array], jax.Array]) -> Any:
        """Updates the rows of one chunk. A row that continues in the next passes its partial sum on."""
        (arrays, begun), positions = carry, jnp.append(positions, positions[-1] + 1)
        keys = entries.keys.at[positions].get(mode="fill", fill_value=own.first_key + own.rows)
        rows, runs, gradients = terms(
            jax.tree.map(lambda x: x.at[positions[:-1]].get(mode="clip"), entries)._replace(keys=keys[:-1])
        )
        if adds_in_order:
            sums = jnp.zeros_like(gradients).at[0].set(begun).at[runs].add(gradients, mode="drop")
        else:
            sums = segment_sum(gradients.at[0].add(begun), runs, length)
        begun = jnp.where(keys[-2] == keys[-1], sums.at[runs[-1]].get(mode="fill", fill_value=0), 0)
        return apply(arrays, jnp.where(rows == keys[-1] - own.first_key, own.rows, rows), sums), begun

    if length >= len(entries.keys):
        rows, runs, gradients = terms(entries)
        sums = segment_sum(gradients, runs, len(rows))
        return counted_once(lambda x: apply(x, rows, sums), arrays)
    start = arrays, jnp.zeros(own.dim, jnp.float32)
    return for_chunks(bounds[0], bounds[1], length, update_chunk, start)[0]


def number_runs(rows: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct valid rows of a sorted list, padded with `num_rows`, and each entry's index there.

    The second result is sorted too: it is -1 before the valid entries and `len(rows)` after them.
    """
    count = len(rows)
    valid = (rows >= 0) & (rows < num_rows)
    ends = (run_ends(rows) & valid).astype(jnp.int32)
    runs = jnp.where(valid, jnp.cumsum(ends) - ends, jnp.where(rows < 0, -1, count))
    return jnp.full(count, num_rows, jnp.int32).at[jnp.where(ends, runs, count)].set(rows, mode="drop"), runs


def rewrite(
    arrays: Sequence[jax.Array],
    rows: jax.Array,
    first_row: int,
    num_rows: int,
    rule: Rule,
    seed: jax.Array | None,
) -> list[jax.Array]:
    """Reads `rows` of each array, passes them through `rule`, and writes the results back.

    `rows` is padded with `num_rows`. In the first array, which is the stack, they count from `first_row`.
    """
    indices = [jnp.where(rows < num_rows, rows + first_row, len(arrays[0])), *(rows for _ in arrays[1:])]
    old = [x.at[index].get(mode="clip") for x, index in zip(arrays, indices, strict=True)]
    # Every read comes before every write, or XLA copies an array whose new rows do not depend on its old.
    new = lax.optimization_barrier(rule(*(x.astype(optimizer_ir.widened(x.dtype)) for x in old)))
    written = []
    for at, (x, index, value) in enumerate(zip(arrays, indices, new, strict=True)):
        if seed is not None and optimizer_ir.is_narrow(x.dtype) and x.shape[1:] == arrays[0].shape[1:]:
            # The noise depends on the seed, the array, the row and the column, not on the batch's order.
            columns = lax.iota(jnp.uint32, x.shape[1]) + at * x.shape[1]
            noise = random_bits(rows.astype(jnp.uint32)[:, None], columns[None], seed)
            value = round_stochastically(value.astype(jnp.float32), x.dtype, noise)
        written.append(x.at[index].set(value.astype(x.dtype), mode="drop"))
    return written
