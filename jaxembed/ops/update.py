"""The op that writes tables: sum the gradient of each distinct row, then apply a rule to it once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed import program
from jaxembed.ops.dispatch import op
from jaxembed.ops.lookup import read_places
from jaxembed.ops.rounding import round_stochastically
from jaxembed.ops.segments import run_ends, segment_sum
from jaxembed.plan import Entries
from jaxembed.program import RowProgram, Rule


class RowGradient(NamedTuple):
    """The gradient of one stack, not yet summed: the entries whose keys fall in the stack."""

    entries: Entries  # sorted by key
    cotangent: jax.Array
    unit: int
    first_key: int
    shape: tuple[int, int]


def sort_entries(entries: Entries) -> Entries:
    """Brings equal keys together. The sort is stable, which fixes the order of every later sum."""
    if entries.factors is None:
        return Entries(*lax.sort_key_val(entries.keys, entries.places), None)
    # XLA has its fast radix sort for pairs only.
    keys, order = lax.sort_key_val(entries.keys, lax.iota(jnp.int32, len(entries.keys)))
    places, factors = (x.at[order].get(mode="promise_in_bounds") for x in (entries.places, entries.factors))
    return Entries(keys, places, factors)


def apply_rule(
    gradient: RowGradient,
    rule: Rule,
    arrays: Sequence[jax.Array],
    *,
    seed: jax.Array | None = None,
    implementation: str | None,
) -> list[jax.Array]:
    """Replaces the touched rows of `arrays` by `rule(summed gradient, *their rows)`.

    Args:
      gradient: also says which rows are touched.
      rule: treats rows independently. It sees the first array, the table, in float32.
      arrays: each has one row per row of the stack.
      seed: a uint32 for rounding stochastically into a 16-bit table; None rounds to nearest.
      implementation: as everywhere.
    """
    count, dim = len(gradient.entries.keys), gradient.shape[1]
    if count == 0:
        return list(arrays)
    seed = seed if arrays[0].dtype.itemsize == 2 else None
    try:
        row_program, scalars = program.translate(program.trace(rule, dim, arrays))
    except program.Untranslatable:
        rows, by_run = _by_run(gradient)
        (sums,) = apply_rule(
            by_run, add_rows, [jnp.zeros((count, dim), jnp.float32)], implementation=implementation
        )
        return _write(arrays, rows, rule(sums, *_read(arrays, rows)), seed)
    return update_rows(
        list(arrays),
        gradient.entries,
        gradient.cotangent,
        scalars,
        seed,
        rule=row_program,
        dim=dim,
        unit=gradient.unit,
        first_key=gradient.first_key,
        implementation=implementation,
    )


def add_rows(gradient: jax.Array, rows: jax.Array) -> list[jax.Array]:
    """The rule that accumulates a gradient."""
    return [rows + gradient]


def squared_norm(gradient: RowGradient, implementation: str | None) -> jax.Array:
    """The squared norm of the gradient with its duplicates summed, using one number per id."""
    rows, by_run = _by_run(gradient)
    zeros = jnp.zeros(len(rows), jnp.float32)
    (norms,) = apply_rule(by_run, lambda g, _: [(g * g).sum(1)], [zeros], implementation=implementation)
    return norms.sum()


@op("update")
def update_rows(
    arrays: Sequence[jax.Array],
    entries: Entries,
    cotangent: jax.Array,
    scalars: Sequence[jax.Array],
    seed: jax.Array | None,
    *,
    rule: RowProgram,
    dim: int,
    unit: int,
    first_key: int,
) -> list[jax.Array]:
    """`apply_rule` for a rule that has been translated."""
    rows, runs = _number_runs(entries.keys - first_key, len(arrays[0]))
    gradients = read_places(cotangent, entries.places, dim, unit)
    if entries.factors is not None:
        gradients *= entries.factors[:, None]
    sums = segment_sum(gradients, jnp.where(runs < 0, len(rows), runs), len(rows))
    return _write(arrays, rows, rule.run(scalars, sums, *_read(arrays, rows)), seed)


def _number_runs(rows: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
    """The distinct valid rows of a sorted list, padded with `height`, and where each entry's row is in them.

    The second result is sorted too: it is -1 before the valid entries and `len(rows)` after them.
    """
    count = len(rows)
    valid = (rows >= 0) & (rows < height)
    ends = (run_ends(rows) & valid).astype(jnp.int32)
    runs = jnp.where(valid, jnp.cumsum(ends) - ends, jnp.where(rows < 0, -1, count))
    return jnp.full(count, height, jnp.int32).at[jnp.where(ends, runs, count)].set(rows, mode="drop"), runs


def _by_run(gradient: RowGradient) -> tuple[jax.Array, RowGradient]:
    """The touched rows, and the same gradient for an array that holds just those."""
    rows, runs = _number_runs(gradient.entries.keys - gradient.first_key, gradient.shape[0])
    entries = gradient.entries._replace(keys=runs)
    return rows, gradient._replace(entries=entries, first_key=0, shape=(len(rows), gradient.shape[1]))


def _read(arrays: Sequence[jax.Array], rows: jax.Array) -> list[jax.Array]:
    table, *others = (x.at[rows].get(mode="clip") for x in arrays)
    return [table.astype(jnp.float32), *others]


def _write(
    arrays: Sequence[jax.Array], rows: jax.Array, values: Sequence[jax.Array], seed: jax.Array | None
) -> list[jax.Array]:
    if seed is not None:
        values = [round_stochastically(values[0], arrays[0].dtype, rows, seed), *values[1:]]
    return [x.at[rows].set(new.astype(x.dtype), mode="drop") for x, new in zip(arrays, values, strict=True)]
