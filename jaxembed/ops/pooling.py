"""The XLA version of a pooled lookup, in which each stack reads only the ids of its own features."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.descriptors import Entries, LookupPlan, VariableBatch
from jaxembed.backends.formats import Stack
from jaxembed.data.validation import is_symbolic
from jaxembed.ops.quantize.stacks import decode
from jaxembed.ops.segments import (
    cached_length,
    chunk_length,
    chunked_on_cpu,
    for_chunks,
    row_of_each,
    segment_sum,
    take,
)


class _Batch(NamedTuple):
    """A batch whose bags are reordered, so that those of each stack are adjacent."""

    sources: jax.Array  # [bags]: the number of each bag in the given batch
    offsets: jax.Array
    bag: jax.Array  # [capacity], like the rest
    keys: jax.Array
    id_weights: jax.Array | None


def pool(
    stacks: Sequence[Stack],
    entries: Entries,
    offsets: jax.Array,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    plan: LookupPlan,
) -> jax.Array:
    """Returns the output in float32. See `lookup.pool`."""
    if len(plan.stacks_read) == 1:
        return _pool_one(stacks, entries, offsets, divisors, variable_batch, plan)
    several = functools.partial(_pool_several, stacks, entries, offsets, divisors, variable_batch, plan)
    return lax.platform_dependent(cpu=lambda: several(True), default=lambda: several(False))


def _pool_one(
    stacks: Sequence[Stack],
    entries: Entries,
    offsets: jax.Array,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    plan: LookupPlan,
) -> jax.Array:
    ((stack, features),) = features_by_stack(plan).items()
    bag, bags, dim = row_of_each(offsets, entries.keys.shape[0]), offsets.shape[0] - 1, plan.shapes[stack][1]
    scaled_rows = functools.partial(_scaled_rows, stacks, stack, plan)

    def add(sums: jax.Array, chunk: Any) -> tuple[jax.Array, None]:
        return sums.at[chunk[0]].add(scaled_rows(*chunk[1:]), mode="drop"), None

    def whole() -> jax.Array:
        return segment_sum(scaled_rows(entries.keys, entries.id_weights), bag, bags)

    def in_chunks(chunks: Any) -> jax.Array:
        return lax.scan(add, jnp.zeros((bags, dim), jnp.float32), chunks)[0]

    lists = bag, entries.keys, entries.id_weights
    sums = chunked_on_cpu(whole, in_chunks, lists, bags, dim) if bags else whole()
    sums = sums if divisors is None else sums / divisors[:, None]
    if variable_batch is None:
        sums = sums.reshape(len(plan.features), -1, dim)
        return _side_by_side({stack: sums if len(features) == len(sums) else sums[np.array(features)]}, plan)
    is_read = jnp.array([feature.stack == stack for feature in plan.features])[variable_batch.features]
    output = jnp.zeros((plan.flat_rows, plan.unit), jnp.float32)
    places = jnp.where(is_read, variable_batch.output_offsets, -1)
    return write_outputs(output, places, sums.reshape(bags, -1, plan.unit))


def _pool_several(
    stacks: Sequence[Stack],
    entries: Entries,
    offsets: jax.Array,
    divisors: jax.Array | None,
    variable_batch: VariableBatch | None,
    plan: LookupPlan,
    on_cpu: bool,
) -> jax.Array:
    by_stack, bags, capacity = features_by_stack(plan), offsets.shape[0] - 1, entries.keys.shape[0]
    size = bags // len(plan.features)
    order = np.array([at for features in by_stack.values() for at in features], np.int32)
    if variable_batch is None:
        edges: Any = [at * size for at in range(len(order) + 1)]
        sources = jnp.ravel(jnp.asarray(order)[:, None] * size + lax.iota(jnp.int32, size)[None])
    else:
        edges, _, sources = _choose_rows(variable_batch.edges, order, bags)
    offsets, bag, positions = _choose_rows(offsets, sources, capacity)
    weights = None if entries.id_weights is None else take(entries.id_weights, positions, 0)
    batch = _Batch(sources, offsets, bag, take(entries.keys, positions, plan.no_key), weights)

    def pooled(stack: int, chosen: jax.Array, end: Any) -> jax.Array:
        """Pools the adjacent bags that are `chosen`. The results from bag `end` on are meaningless."""
        length = chunk_length(capacity, len(by_stack[stack]) / len(order))
        length = jax.core.min_dim(length, cached_length(plan.shapes[stack][1])) if on_cpu else length
        sums = _sum_bags(stacks, stack, plan, batch, chosen[0], chosen.shape[0], end, length, on_cpu)
        return sums if divisors is None else sums / take(divisors, take(sources, chosen, bags), 1)[:, None]

    bounds = itertools.pairwise(itertools.accumulate(map(len, by_stack.values()), initial=0))
    spans = [(stack, edges[start], edges[end]) for stack, (start, end) in zip(by_stack, bounds, strict=True)]
    if variable_batch is None:
        sums = {x: pooled(x, start + lax.iota(jnp.int32, end - start), end) for x, start, end in spans}
        return _side_by_side({x: sums[x].reshape(len(by_stack[x]), size, -1) for x in sums}, plan)

    def write(stack: int, end: jax.Array, chosen: jax.Array, output: jax.Array) -> jax.Array:
        places = take(variable_batch.output_offsets, take(sources, chosen, bags), -1)
        sums = pooled(stack, chosen, end).reshape(chosen.shape[0], -1, plan.unit)
        return write_outputs(output, jnp.where(chosen < end, places, -1), sums)

    # Only the device knows how many bags a stack has, so they too are taken in chunks.
    output = jnp.zeros((plan.flat_rows, plan.unit), jnp.float32)
    for stack, start, end in spans:
        length = chunk_length(bags, len(by_stack[stack]) / len(order))
        output = for_chunks(start, end, length, functools.partial(write, stack, end), output)
    return output


def _choose_rows(offsets: jax.Array, rows: Any, capacity: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Packs distinct `rows` anew. Returns their offsets, and each position's row and former position.

    Padding gets `len(rows)` and `capacity`. Offsets are repaired first, so that the rows always fit.
    """
    offsets = lax.cummax(jnp.clip(offsets, 0, capacity))
    starts, ends = take(offsets, rows, 0), take(offsets, rows + 1, 0)
    packed = jnp.cumulative_sum(jnp.maximum(ends - starts, 0), dtype=jnp.int32, include_initial=True)
    row = row_of_each(packed, capacity)
    positions = lax.iota(jnp.int32, capacity) + take(starts - packed[:-1], row, 0)
    return packed, row, jnp.where(row < rows.shape[0], positions, capacity)


def _sum_bags(
    stacks: Sequence[Stack],
    stack: int,
    plan: LookupPlan,
    batch: _Batch,
    first: jax.Array,
    count: int,
    end: Any,
    length: int,
    on_cpu: bool,
) -> jax.Array:
    """Sums `count` bags from `first` on, or those before `end`, taking `length` ids at a time."""

    def add(positions: jax.Array, sums: jax.Array) -> jax.Array:
        weights = None if batch.id_weights is None else take(batch.id_weights, positions, 0)
        rows = _scaled_rows(stacks, stack, plan, take(batch.keys, positions, plan.no_key), weights)
        bag = take(batch.bag, positions, batch.sources.shape[0]) - first
        return sums.at[bag].add(rows, mode="drop") if on_cpu else sums + segment_sum(rows, bag, count)

    start, stop = batch.offsets[jnp.minimum(first, end)], batch.offsets[jnp.minimum(first + count, end)]
    return for_chunks(start, stop, length, add, jnp.zeros((count, plan.shapes[stack][1]), jnp.float32))


def _side_by_side(sums_by_stack: dict[int, jax.Array], plan: LookupPlan) -> jax.Array:
    """Puts each stack's sums, which are `[its features, batch, dim]`, in their columns of the output."""
    blocks, columns = [], []
    for stack, features in features_by_stack(plan).items():
        _, batch, dim = sums_by_stack[stack].shape
        blocks.append(sums_by_stack[stack].swapaxes(0, 1).reshape(batch, -1))
        columns += [plan.features[at].column + np.arange(dim) for at in features]
    output, order = jnp.concatenate(blocks, axis=1), np.argsort(np.concatenate(columns))
    return output if (np.diff(order) == 1).all() else output[:, order]


def features_by_stack(plan: LookupPlan) -> dict[int, list[int]]:
    """Returns, for each stack that is read, the indices of the features that read it."""
    found = collections.defaultdict(list)
    for at, feature in enumerate(plan.features):
        found[feature.stack].append(at)
    return {stack: found[stack] for stack in plan.stacks_read}


def write_outputs(output: jax.Array, places: jax.Array, blocks: jax.Array) -> jax.Array:
    """Writes each of `blocks` into `output`, from the start of row `places[i]` on, if it lies within."""
    if is_symbolic(rows := output.shape[0]):  # it may be shorter than a block, which a window must not be
        along = places[:, None] + lax.broadcasted_iota(jnp.int32, blocks.shape[:2], 1)
        places = jnp.where((places[:, None] >= 0) & (along[:, -1:] < rows), along, rows)
        return output.at[places, : blocks.shape[2]].set(blocks, mode="drop")
    if blocks.shape[1] > rows:
        return output
    window = lax.ScatterDimensionNumbers((1, 2), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,))
    return lax.scatter(output, places[:, None], blocks, window, mode="drop")


def read_rows(
    stacks: Sequence[Stack], stack: int, keys: jax.Array, plan: LookupPlan
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 row of each key, with zeros for keys of other stacks, and a mask of the rest."""
    rows = keys - plan.first_keys[stack]
    mine = (rows >= 0) & (rows < plan.shapes[stack][0])
    stored = jax.tree.map(lambda array: array.at[rows].get(mode="clip"), stacks[stack])
    return jnp.where(mine[:, None], decode(stored), 0), mine


def _scaled_rows(
    stacks: Sequence[Stack], stack: int, plan: LookupPlan, keys: jax.Array, id_weights: jax.Array | None
) -> jax.Array:
    rows, _ = read_rows(stacks, stack, keys, plan)
    return rows if id_weights is None else rows * id_weights[:, None]
