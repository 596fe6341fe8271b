"""The op that writes tables. It sums the gradient of each distinct row, and then applies the optimizer once.

See `backends/optimizer_ir.py` for what a rule is.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.arithmetic.rounding import random_bits, round_stochastically
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.dispatch import op
from jaxembed.backends.optimizer_ir import OptimizerIR, Rule
from jaxembed.ops.lookup import read_outputs
from jaxembed.ops.segments import chunked_on_cpu, run_ends, segment_sum, sort_with_order


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RowGradient:
    """The sparse gradient of a stack, or of a range of its rows, before duplicate rows are summed.

    It consists of the entries whose keys lie in `[first_key, first_key + shape[0])`. Each adds the cotangent
    at its output offset, times its per-id weight, to its row.
    """

    entries: Entries  # sorted by key
    cotangent: jax.Array
    unit: int = jax.tree.static()
    first_key: int = jax.tree.static()
    shape: tuple[int, int] = jax.tree.static()
    # About how many gradients read these same entries. The kernels use it only to size their work partition.
    sharers: int = jax.tree.static(default=1)
    first_row: int = jax.tree.static(default=0)  # within the stack

    def of_rows(self, first_row: int, rows: int, sharers: int) -> "RowGradient":
        """Returns the gradient of `rows` rows from `first_row` on."""
        return dataclasses.replace(
            self,
            first_key=self.first_key + first_row,
            shape=(rows, self.shape[1]),
            sharers=max(sharers, self.sharers),
            first_row=first_row,
        )


def sort_entries(entries: Entries) -> Entries:
    """Brings equal keys together. The sort is stable, which fixes the order of every later sum."""
    if entries.id_weights is None:
        return Entries(*lax.sort_key_val(entries.keys, entries.output_offsets), None)
    # XLA has its fast radix sort for pairs only.
    keys, order = sort_with_order(entries.keys)
    output_offsets, id_weights = (
        x.at[order].get(mode="promise_in_bounds") for x in (entries.output_offsets, entries.id_weights)
    )
    return Entries(keys, output_offsets, id_weights)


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
      gradient: the sparse gradient, whose keys also say which rows are touched.
      rule: treats rows independently. It sees 16-bit floats as float32.
      arrays: the whole stack, then any arrays with one row per row of the gradient.
      seed: a uint32 for rounding stochastically into 16-bit rows; None rounds to nearest.
      implementation: the name of a backend, "xla", or None for the automatic choice.
    """
    if not len(gradient.entries.keys):
        return list(arrays)
    try:
        ir, scalars = optimizer_ir.translate(optimizer_ir.trace(rule, gradient.shape[1], arrays))
    except optimizer_ir.Untranslatable:
        return apply_unfused(gradient, rule, arrays, seed, implementation)
    return apply_program(gradient, ir, scalars, arrays, seed, implementation)


def apply_unfused(
    gradient: RowGradient,
    rule: Rule,
    arrays: Sequence[jax.Array],
    seed: jax.Array | None,
    implementation: str | None,
) -> list[jax.Array]:
    """Does what `apply_rule` does, but the kernel only sums each row's gradient, and XLA runs the rule."""
    rows, by_run = _by_run(gradient)
    sums = densify(by_run, implementation)
    return _rewrite(arrays, rows, gradient.first_row, gradient.shape[0], lambda *x: rule(sums, *x), seed)


def apply_program(
    gradient: RowGradient,
    ir: OptimizerIR,
    scalars: Sequence[jax.Array],
    arrays: Sequence[jax.Array],
    seed: jax.Array | None,
    implementation: str | None,
) -> list[jax.Array]:
    """Does what `apply_rule` does, for a rule that is already translated to the optimizer IR."""
    return update_rows(
        list(arrays),
        gradient.entries,
        gradient.cotangent,
        list(scalars),
        seed if any(optimizer_ir.is_narrow(x.dtype) for x in arrays) else None,
        rule=ir,
        shape=gradient.shape,
        unit=gradient.unit,
        first_key=gradient.first_key,
        first_row=gradient.first_row,
        sharers=gradient.sharers,
        implementation=implementation,
    )


def add_rows(gradient: jax.Array, rows: jax.Array) -> list[jax.Array]:
    """A rule that adds the gradient to the rows."""
    return [rows + gradient]


def densify(gradient: RowGradient, implementation: str | None, is_faulty: Any = False) -> jax.Array:
    """Returns the gradient as a dense array, which is all NaN if `is_faulty`."""
    start = jnp.full(gradient.shape, jnp.where(is_faulty, jnp.nan, 0), jnp.float32)
    return apply_rule(gradient, add_rows, [start], implementation=implementation)[0]


def squared_norm(gradient: RowGradient, implementation: str | None) -> jax.Array:
    """Returns the squared norm of the gradient after summing duplicates. Its scratch is one number per id."""
    rows, by_run = _by_run(gradient)
    zeros = jnp.zeros(len(rows), jnp.float32)
    (norms,) = apply_rule(by_run, lambda g, _: [(g * g).sum(1)], [zeros], implementation=implementation)
    return norms.sum()


def _fastest(arrays: Sequence[Any], *_: Any, shape: tuple[int, int], **__: Any) -> str | None:
    """Prefers Pallas where it measured faster on an H100: narrow rows, with one number of state per row."""
    return "pallas" if 8 <= shape[1] <= 32 and all(x.size == x.shape[0] for x in arrays[1:]) else None


@op("update", prefer=_fastest)
def update_rows(
    arrays: Sequence[jax.Array],
    entries: Entries,
    cotangent: jax.Array,
    scalars: Sequence[jax.Array],
    seed: jax.Array | None,
    *,
    rule: OptimizerIR,
    shape: tuple[int, int],
    unit: int,
    first_key: int,
    first_row: int,
    sharers: int,
) -> list[jax.Array]:
    """Runs the optimizer IR on the touched rows. See `RowGradient` and `apply_rule` for the arguments."""
    num_rows, dim = shape

    def terms(entries: Entries) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the distinct rows, each entry's index into them, and each entry's gradient."""
        rows, runs = _number_runs(entries.keys, num_rows)
        gradients = read_outputs(cotangent, entries.output_offsets, dim, unit)
        if entries.id_weights is not None:
            gradients *= entries.id_weights[:, None]
        return rows, jnp.where(runs < 0, len(rows), runs), gradients

    def rewrite(arrays: Sequence[jax.Array], rows: jax.Array, sums: jax.Array) -> list[jax.Array]:
        return _rewrite(arrays, rows, first_row, num_rows, lambda *x: rule.run(scalars, sums, *x), seed)

    def update_chunk(carry: Any, chunk: tuple[Entries, jax.Array]) -> tuple[Any, None]:
        """Updates the rows of one chunk. A row that continues in the next passes its partial sum on."""
        (arrays, begun), (entries, next_row) = carry, chunk
        rows, runs, gradients = terms(entries)
        sums = jnp.zeros_like(gradients).at[0].set(begun).at[runs].add(gradients, mode="drop")
        begun = jnp.where(entries.keys[-1] == next_row, sums.at[runs[-1]].get(mode="fill", fill_value=0), 0)
        return (rewrite(arrays, jnp.where(rows == next_row, num_rows, rows), sums), begun), None

    def whole() -> list[jax.Array]:
        rows, runs, gradients = terms(entries)
        return rewrite(arrays, rows, segment_sum(gradients, runs, len(rows)))

    def in_chunks(chunks: Entries) -> list[jax.Array]:
        next_rows = jnp.append(chunks.keys[1:, 0], num_rows)
        return lax.scan(update_chunk, (list(arrays), jnp.zeros(dim, jnp.float32)), (chunks, next_rows))[0][0]

    entries = entries._replace(keys=entries.keys - first_key)
    return chunked_on_cpu(whole, in_chunks, entries, num_rows, dim)


def _number_runs(rows: jax.Array, num_rows: int) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct valid rows of a sorted list, padded with `num_rows`, and each entry's index there.

    The second result is sorted too: it is -1 before the valid entries and `len(rows)` after them.
    """
    count = len(rows)
    valid = (rows >= 0) & (rows < num_rows)
    ends = (run_ends(rows) & valid).astype(jnp.int32)
    runs = jnp.where(valid, jnp.cumsum(ends) - ends, jnp.where(rows < 0, -1, count))
    return jnp.full(count, num_rows, jnp.int32).at[jnp.where(ends, runs, count)].set(rows, mode="drop"), runs


def _by_run(gradient: RowGradient) -> tuple[jax.Array, RowGradient]:
    """Returns the touched rows, and the gradient renumbered for an array that holds only those rows."""
    rows, runs = _number_runs(gradient.entries.keys - gradient.first_key, gradient.shape[0])
    entries = gradient.entries._replace(keys=runs)
    return rows, dataclasses.replace(
        gradient, entries=entries, first_key=0, first_row=0, shape=(len(rows), gradient.shape[1])
    )


def _rewrite(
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
            noise = random_bits(rows.astype(jnp.uint32)[:, None], columns, seed)
            value = round_stochastically(value.astype(jnp.float32), x.dtype, noise)
        written.append(x.at[index].set(value.astype(x.dtype), mode="drop"))
    return written
