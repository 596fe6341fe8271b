"""The ops that read tables. See `LookupPlan` for the meaning of stacks and keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.descriptors import (
    PADDING_ID,
    Entries,
    LookupPlan,
    Screening,
    VariableBatch,
    is_disordered,
)
from jaxembed.backends.dispatch import op
from jaxembed.backends.formats import Stack
from jaxembed.ops.quantize.stacks import decode
from jaxembed.ops.segments import chunked_on_cpu, row_of_each, segment_sum


@op("screen")
def screen(
    ids: jax.Array, offsets: jax.Array, variable_batch: VariableBatch | None, *, plan: LookupPlan
) -> Screening:
    """Finds the bags with ids outside their table, counts padding, and checks the offsets.

    The results are undefined for the bags of a feature that is `UNREAD`.
    """
    bags = len(offsets) - 1
    bag = row_of_each(offsets, len(ids))
    feature = (
        bag // (bags // len(plan.features))
        if variable_batch is None
        else variable_batch.features.at[bag].get(mode="clip")
    )
    rows = jnp.array([each.rows for each in plan.features], jnp.int32).at[feature].get(mode="clip")

    def count(chosen: jax.Array) -> jax.Array:
        return jnp.zeros(bags, jnp.int32).at[jnp.where(chosen, bag, bags)].add(1, mode="drop")

    padding = count(ids == PADDING_ID) if plan.divides else None
    return Screening(count(is_outside(ids, rows)) > 0, padding, is_disordered(offsets))


def is_outside(ids: jax.Array, rows: jax.Array | int) -> jax.Array:
    """Marks the ids that are neither padding nor valid for a table with `rows` rows."""
    return (ids < PADDING_ID) | (ids >= rows)


@op("locate")
def locate(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    faults: jax.Array | None,
    *,
    plan: LookupPlan,
) -> Entries:
    """Returns the key, the output offset and the per-id weight of each position of `ids`.

    `faults` is an int32 of shape `[1]`. If it is not 0, every position gets `plan.no_key`, and reads no row.
    """
    bags = len(offsets) - 1
    batch = bags // len(plan.features)
    owner = row_of_each(offsets, len(ids))
    bag = jnp.minimum(owner, bags - 1)
    feature = bag // batch if variable_batch is None else variable_batch.features[bag]
    first_key, rows, column = jnp.asarray(plan.key_table())[feature].T
    if variable_batch is None:
        output_row = bag % batch if plan.pooled else jnp.arange(len(ids), dtype=jnp.int32)
        output_offsets = output_row * (plan.width // plan.unit) + column
    else:
        output_offsets = variable_batch.output_offsets[bag]
    valid = (owner < bags) & (ids >= 0) & (ids < rows) & (output_offsets >= 0)
    valid &= True if faults is None else faults == 0
    id_weights = weights
    if divisors is not None:
        id_weights = (1 if weights is None else weights) / divisors[bag]
    return Entries(
        jnp.where(valid, first_key + ids, plan.no_key),
        jnp.where(valid, output_offsets, 0),
        None if id_weights is None else jnp.where(valid, id_weights, 0),
    )


@op("pool")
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
    """Sums the rows of each bag in float32 and divides the sum, giving the output that `plan` describes."""
    keys, _, id_weights = locate.xla(ids, offsets, weights, None, variable_batch, None, plan=plan)
    bag = row_of_each(offsets, len(ids))
    sums = {x: _sum_bags(stacks, x, keys, id_weights, bag, len(offsets) - 1, plan) for x in plan.stacks_read}
    if divisors is not None:
        sums = {stack: x / divisors[:, None] for stack, x in sums.items()}
    return (
        _side_by_side(sums, plan) if variable_batch is None else _scatter_bags(sums, variable_batch, plan)
    ).astype(dtype)


def _sum_bags(
    stacks: Sequence[Stack],
    stack: int,
    keys: jax.Array,
    id_weights: jax.Array | None,
    bag: jax.Array,
    bags: int,
    plan: LookupPlan,
) -> jax.Array:
    def scaled_rows(keys: jax.Array, id_weights: jax.Array | None) -> jax.Array:
        rows, _ = _read_rows(stacks, stack, keys, plan)
        return rows if id_weights is None else rows * id_weights[:, None]

    def add(sums: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
        return sums.at[chunk[0]].add(scaled_rows(*chunk[1:]), mode="drop"), None

    def whole() -> jax.Array:
        return segment_sum(scaled_rows(keys, id_weights), bag, bags)

    def in_chunks(chunks: Any) -> jax.Array:
        return jax.lax.scan(add, jnp.zeros((bags, dim), jnp.float32), chunks)[0]

    dim = plan.shapes[stack][1]
    return chunked_on_cpu(whole, in_chunks, (bag, keys, id_weights), bags, dim) if bags else whole()


def _scatter_bags(
    sums_by_stack: dict[int, jax.Array], variable_batch: VariableBatch, plan: LookupPlan
) -> jax.Array:
    output = jnp.zeros((plan.flat_rows, plan.unit), jnp.float32)
    stack_of = jnp.array([feature.stack for feature in plan.features])[variable_batch.features]
    for stack, sums in sums_by_stack.items():
        first = jnp.where(
            (stack_of == stack) & (variable_batch.output_offsets >= 0),
            variable_batch.output_offsets,
            len(output),
        )
        rows = first[:, None] + np.arange(sums.shape[1] // plan.unit)
        output = output.at[rows].set(sums.reshape(*rows.shape, plan.unit), mode="drop")
    return output


def _side_by_side(sums_by_stack: dict[int, jax.Array], plan: LookupPlan) -> jax.Array:
    blocks, columns = [], []
    for stack, sums in sums_by_stack.items():
        batch, dim = len(sums) // len(plan.features), sums.shape[1]
        mine = [at for at, feature in enumerate(plan.features) if feature.stack == stack]
        sums = sums.reshape(len(plan.features), batch, -1)
        sums = sums if len(mine) == len(plan.features) else sums[np.array(mine)]
        blocks.append(sums.swapaxes(0, 1).reshape(batch, -1))
        columns += [plan.features[at].column + np.arange(dim) for at in mine]
    output, order = jnp.concatenate(blocks, axis=1), np.argsort(np.concatenate(columns))
    return output if (np.diff(order) == 1).all() else output[:, order]


@op("rows")
def gather(stacks: Sequence[Stack], entries: Entries, *, plan: LookupPlan, dtype: Any) -> jax.Array:
    """Returns each entry's row times its per-id weight, as `[capacity, plan.width]`.

    A narrower row is padded with zeros. An entry with no row gives zeros, or NaN if its weight is NaN.
    """
    output = jnp.zeros((len(entries.keys), plan.width), jnp.float32)
    for stack in plan.stacks_read:
        rows, mine = _read_rows(stacks, stack, entries.keys, plan)
        output = jnp.where(mine[:, None], jnp.pad(rows, ((0, 0), (0, plan.width - rows.shape[1]))), output)
    return (output if entries.id_weights is None else output * entries.id_weights[:, None]).astype(dtype)


@op("rows")
def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: LookupPlan) -> jax.Array:
    """Returns the dot product of each entry's weighted row with the cotangent at its output offset.

    This is the gradient of the per-id weights.
    """
    output = jnp.zeros(len(entries.keys), jnp.float32)
    for stack in plan.stacks_read:
        rows, mine = _read_rows(stacks, stack, entries.keys, plan)
        products = rows * read_outputs(cotangent, entries.output_offsets, rows.shape[1], plan.unit)
        output = jnp.where(mine, products.sum(1), output)
    return output if entries.id_weights is None else output * entries.id_weights


def read_outputs(output: jax.Array, output_offsets: jax.Array, dim: int, unit: int) -> jax.Array:
    """Reads `dim` numbers at each output offset of an output or of its cotangent, as float32."""
    units = output.reshape(-1, unit).at[output_offsets[:, None] + np.arange(dim // unit)].get(mode="clip")
    return units.reshape(len(output_offsets), dim).astype(jnp.float32)


def _read_rows(
    stacks: Sequence[Stack], stack: int, keys: jax.Array, plan: LookupPlan
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 row of each key, with zeros for keys of other stacks, and a mask of the rest."""
    rows = keys - plan.first_keys[stack]
    mine = (rows >= 0) & (rows < plan.shapes[stack][0])
    stored = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), stacks[stack])
    return jnp.where(mine[:, None], decode(stored), 0), mine
