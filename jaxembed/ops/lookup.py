"""The ops that read tables. `Plan` defines stacks, slots and keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.formats import Stack
from jaxembed.ops.dispatch import op
from jaxembed.ops.quantize.stacks import decode
from jaxembed.ops.segments import pieces, row_of_each, segment_sum
from jaxembed.plan import PADDING_ID, Entries, Placement, Plan, Screening


@op("screen", pallas=True)
def screen(ids: jax.Array, offsets: jax.Array, placement: Placement | None, *, plan: Plan) -> Screening:
    """Finds the ids that read no row. Of a slot that is not read, the results may say anything."""
    bags = len(offsets) - 1
    bag = row_of_each(offsets, len(ids))
    slot = bag // (bags // len(plan.slots)) if placement is None else placement.slots.at[bag].get(mode="clip")
    rows = jnp.array([each.rows for each in plan.slots], jnp.int32).at[slot].get(mode="clip")

    def count(chosen: jax.Array) -> jax.Array:
        return jnp.zeros(bags, jnp.int32).at[jnp.where(chosen, bag, bags)].add(1, mode="drop")

    padding = count(ids == PADDING_ID) if plan.divides else None
    return Screening(count(is_outside(ids, rows)) > 0, padding, is_disordered(offsets))


def is_disordered(offsets: jax.Array) -> jax.Array:
    """Whether offsets are negative or decrease."""
    return ((offsets[:-1] < 0) | (offsets[1:] < offsets[:-1])).any()


def is_outside(ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Which ids are neither padding nor one of `rows` rows."""
    return (ids < PADDING_ID) | (ids >= rows)


@op("locate", pallas=True)
def locate(
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    placement: Placement | None,
    faults: jax.Array | None,
    *,
    plan: Plan,
) -> Entries:
    """Works out, for each position, the row it reads, where that goes, and with what factor.

    If `faults`, an int32 of shape `[1]`, is not 0, no position reads a row.
    """
    bags = len(offsets) - 1
    batch = bags // len(plan.slots)
    owner = row_of_each(offsets, len(ids))
    bag = jnp.minimum(owner, bags - 1)
    slot = bag // batch if placement is None else placement.slots[bag]
    first_key, rows, column = jnp.asarray(plan.slot_table())[slot].T
    if placement is None:
        output_row = bag % batch if plan.pooled else jnp.arange(len(ids), dtype=jnp.int32)
        places = output_row * (plan.width // plan.unit) + column
    else:
        places = placement.places[bag]
    valid = (owner < bags) & (ids >= 0) & (ids < rows) & (places >= 0)
    valid &= True if faults is None else faults == 0
    factors = weights
    if divisors is not None:
        factors = (1 if weights is None else weights) / divisors[bag]
    return Entries(
        jnp.where(valid, first_key + ids, plan.no_key),
        jnp.where(valid, places, 0),
        None if factors is None else jnp.where(valid, factors, 0),
    )


@op("pool", pallas=True)
def pool(
    stacks: Sequence[Stack],
    ids: jax.Array,
    offsets: jax.Array,
    weights: jax.Array | None,
    divisors: jax.Array | None,
    placement: Placement | None,
    *,
    plan: Plan,
    dtype: Any,
) -> jax.Array:
    """Sums the rows of each bag in float32 and divides the sum, giving the output that `Plan` describes."""
    keys, _, factors = locate.xla(ids, offsets, weights, None, placement, None, plan=plan)
    bag = row_of_each(offsets, len(ids))
    sums = {x: _sum_bags(stacks, x, keys, factors, bag, len(offsets) - 1, plan) for x in plan.stacks_read}
    if divisors is not None:
        sums = {stack: x / divisors[:, None] for stack, x in sums.items()}
    return (_side_by_side(sums, plan) if placement is None else _placed(sums, placement, plan)).astype(dtype)


def _sum_bags(
    stacks: Sequence[Stack],
    stack: int,
    keys: jax.Array,
    factors: jax.Array | None,
    bag: jax.Array,
    bags: int,
    plan: Plan,
) -> jax.Array:
    def scaled_rows(keys: jax.Array, factors: jax.Array | None) -> jax.Array:
        rows, _ = _read_rows(stacks, stack, keys, plan)
        return rows if factors is None else rows * factors[:, None]

    def add(sums: jax.Array, piece: Any) -> tuple[jax.Array, None]:
        bag, *entries = piece
        return sums.at[bag].add(scaled_rows(*entries), mode="drop"), None

    dim = plan.shapes[stack][1]
    if not bags or (cut := pieces((bag, keys, factors), bags, dim)) is None:
        return segment_sum(scaled_rows(keys, factors), bag, bags)
    return jax.lax.scan(add, jnp.zeros((bags, dim), jnp.float32), cut)[0]


def _placed(sums_by_stack: dict[int, jax.Array], placement: Placement, plan: Plan) -> jax.Array:
    output = jnp.zeros((plan.flat_rows, plan.unit), jnp.float32)
    stack_of = jnp.array([slot.stack for slot in plan.slots])[placement.slots]
    for stack, sums in sums_by_stack.items():
        first = jnp.where((stack_of == stack) & (placement.places >= 0), placement.places, len(output))
        rows = first[:, None] + np.arange(sums.shape[1] // plan.unit)
        output = output.at[rows].set(sums.reshape(*rows.shape, plan.unit), mode="drop")
    return output


def _side_by_side(sums_by_stack: dict[int, jax.Array], plan: Plan) -> jax.Array:
    blocks, columns = [], []
    for stack, sums in sums_by_stack.items():
        batch, dim = len(sums) // len(plan.slots), sums.shape[1]
        mine = [at for at, slot in enumerate(plan.slots) if slot.stack == stack]
        sums = sums.reshape(len(plan.slots), batch, -1)
        sums = sums if len(mine) == len(plan.slots) else sums[np.array(mine)]
        blocks.append(sums.swapaxes(0, 1).reshape(batch, -1))
        columns += [plan.slots[at].column + np.arange(dim) for at in mine]
    output, order = jnp.concatenate(blocks, axis=1), np.argsort(np.concatenate(columns))
    return output if (np.diff(order) == 1).all() else output[:, order]


@op("rows", pallas=True)
def gather(stacks: Sequence[Stack], entries: Entries, *, plan: Plan, dtype: Any) -> jax.Array:
    """The scaled row of each entry, as `[capacity, plan.width]`, with zeros after a narrower row.

    An entry with no row gives zeros times its factor, so NaN if that is NaN.
    """
    output = jnp.zeros((len(entries.keys), plan.width), jnp.float32)
    for stack in plan.stacks_read:
        rows, mine = _read_rows(stacks, stack, entries.keys, plan)
        output = jnp.where(mine[:, None], jnp.pad(rows, ((0, 0), (0, plan.width - rows.shape[1]))), output)
    return (output if entries.factors is None else output * entries.factors[:, None]).astype(dtype)


@op("rows", pallas=True)
def dots(stacks: Sequence[Stack], entries: Entries, cotangent: jax.Array, *, plan: Plan) -> jax.Array:
    """Each entry's scaled row times the cotangent at its place: the gradient of a per-sample weight."""
    output = jnp.zeros(len(entries.keys), jnp.float32)
    for stack in plan.stacks_read:
        rows, mine = _read_rows(stacks, stack, entries.keys, plan)
        products = rows * read_places(cotangent, entries.places, rows.shape[1], plan.unit)
        output = jnp.where(mine, products.sum(1), output)
    return output if entries.factors is None else output * entries.factors


def read_places(output: jax.Array, places: jax.Array, dim: int, unit: int) -> jax.Array:
    """The `dim` numbers at each place of an output or its cotangent, in float32."""
    pieces = output.reshape(-1, unit).at[places[:, None] + np.arange(dim // unit)].get(mode="clip")
    return pieces.reshape(len(places), dim).astype(jnp.float32)


def _read_rows(
    stacks: Sequence[Stack], stack: int, keys: jax.Array, plan: Plan
) -> tuple[jax.Array, jax.Array]:
    """The float32 row of each key, zero for the keys outside this stack, and which keys are inside."""
    rows = keys - plan.first_keys[stack]
    mine = (rows >= 0) & (rows < plan.shapes[stack][0])
    stored = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), stacks[stack])
    return jnp.where(mine[:, None], decode(stored), 0), mine
