"""The fused update: sum the gradient of each distinct row and apply the rule, in place, without atomics.

The entries are sorted by row, and the entries of one row form a *run*. They are divided into equal chunks,
so that many programs share the work of a hot row. All ranges of rows with one width class and one kind of
rule share four launches:

1. `partition_work` finds each range's entries and chooses the chunk length, which only the device can do.
2. `update_chunks` walks each chunk and updates the rows whose run lies wholly inside it. For a run that
   crosses the chunk's edge, it saves a partial sum. That is the chunk's *head* if the run began in an earlier
   chunk, and its *tail* if the run begins in this one.
3. `fold_heads` sums the heads of a run within each group of chunks, so that the last step has short loops.
4. `finish_runs` adds each tail to the heads that follow it, and updates that row.

Sums are taken in an order that depends on the entries alone, so results repeat bit for bit.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jax import lax

from jaxembed.backends import partitions
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import RowRange, RuleInputs, is_narrow
from jaxembed.backends.partitions import CHUNKS_PER_GROUP, WARP
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.triton import rules, widths
from jaxembed.triton.launch import launch
from jaxembed.triton.tuning import power_of_two
from jaxembed.triton.update.chunks import update_chunks
from jaxembed.triton.update.finishing import finish_runs, fold_heads
from jaxembed.triton.update.work import work_partition

MAX_DIM = 16384  # one program holds a whole row of every array in registers


class _Config(NamedTuple):
    lanes: int  # chunks that a program walks side by side
    unroll: int  # entries of each chunk in flight
    finish: int  # chunks per program of `finish_runs`
    warps: int


def _config(columns: int) -> _Config:
    """Returns block shapes that were measured on an H100."""
    finish = min(max(1024 // columns, 1), 16)
    if columns <= 32:
        return _Config(min(WARP * 4 // columns, WARP // 2), 4, finish, 1)
    return _Config(1, 4 if columns <= 4096 else 1, finish, min(max(columns // 256, 1), 16))


class _Member(NamedTuple):
    """One of the ranges that share a launch."""

    number: int
    range: RowRange
    inputs: RuleInputs
    literals: list[float]  # that were taken out of its rule


def update_rows(
    stacks: Sequence[jax.Array],
    inputs: Sequence[RuleInputs],
    entries: Entries,
    cotangent: jax.Array,
    *,
    ranges: tuple[RowRange, ...],
    unit: int,
    sharers: int,
) -> tuple[list[jax.Array], list[list[jax.Array]]]:
    if (dim := max(x.dim for x in ranges)) > MAX_DIM:
        raise UnsupportedCase(f"the Triton update takes dims up to {MAX_DIM}, but got {dim}.")
    stacks, states, members = list(stacks), [x.state for x in inputs], []
    for at, (own, given) in enumerate(zip(ranges, inputs, strict=True)):
        # A lone range gets its dim and hyperparameters as constants. Otherwise they are data.
        rule, literals = (own.rule, []) if sharers == 1 else own.rule.without_literals()
        members.append(_Member(at, own._replace(rule=rule), given, literals))

    def kind(x: _Member) -> Hashable:
        arrays = [(y.dtype, y.shape[1:] == (x.range.dim,)) for y in (stacks[x.range.stack], *x.inputs.state)]
        return widths.width_class(x.range.dim), x.range.rule, tuple(arrays), x.inputs.seed is None

    for together in widths.launches(members, kind):
        own_stacks = {x.range.stack: stacks[x.range.stack] for x in together}
        new_stacks, *new_state = _update_together(own_stacks, together, entries, cotangent, unit, sharers)
        for at, stack in zip(own_stacks, new_stacks, strict=True):
            stacks[at] = stack
        for at, member in enumerate(together):
            states[member.number] = [x[at] for x in new_state]
    return stacks, states


def _update_together(
    stacks: dict[int, jax.Array],
    members: Sequence[_Member],
    entries: Entries,
    cotangent: jax.Array,
    unit: int,
    sharers: int,
) -> tuple[tuple[jax.Array, ...], ...]:
    """Returns the new stacks, and then for each array of the rule's state, that of every member."""
    (_, first, given, _), dim = members[0], max(x.range.dim for x in members)
    count, columns, divisor = len(entries.keys), power_of_two(dim), math.gcd(dim, 4)
    config, share = _config(columns), count * len(members) // sharers
    shortest = partitions.chunk_length(dim, share)
    most = partitions.most_chunks(count, share, shortest, config.lanes)
    # Each range starts at a multiple of `config.finish` chunks, so that no program serves two.
    chunks = (triton.cdiv(most, config.finish) + len(members) - 1) * config.finish
    numbers = {stack: at for at, stack in enumerate(stacks)}
    ranges = [x.range._replace(stack=numbers[x.range.stack], dim=x.range.dim // divisor) for x in members]
    work = work_partition(entries.keys, ranges, shortest, most, config.finish)

    alike, words = [stacks[first.stack], *given.state], _words(members)
    wide = sum((x.shape[1:] == (first.dim,)) << i for i, x in enumerate(alike))
    narrow = sum(is_narrow(x.dtype) << i for i, x in enumerate(alike))
    stride = dim if sharers == 1 else columns
    shared: dict[str, Any] = {
        "warps": config.warps,
        "RULE": rules.as_function(first.rule),
        "RANGES": power_of_two(len(members)),
        "WORDS": 0 if words is None else words.shape[1],
        "DIM": dim if sharers == 1 else 0,
        "DIVISOR": divisor,
        "STRIDE": stride,
        "COLUMNS": columns,
        "WIDE": wide,
        "ROUNDED": 0 if given.seed is None else wide & narrow,
        "WARPS": config.warps,
    }
    arrays = tuple(stacks.values()), *zip(*(x.inputs.state for x in members), strict=True)
    sums, keys = (
        jax.ShapeDtypeStruct((chunks, stride), jnp.float32),
        jax.ShapeDtypeStruct((chunks,), jnp.int32),
    )
    arrays, heads, tails, head_keys, tail_keys = launch(
        update_chunks,
        chunks // config.lanes,
        reads={**entries._asdict(), "cotangent": cotangent, "words": words, "work": work},
        writes={"arrays": arrays, "heads": sums, "tails": sums, "head_keys": keys, "tail_keys": keys},
        **shared,
        UNIT=unit,
        LANES=config.lanes,
        UNROLL=config.unroll,
        INSIDE_UNROLL=max(2 * config.unroll, 4),
    )
    reads = {"head_keys": head_keys, "chunks": chunks}
    (heads,) = launch(
        fold_heads,
        (triton.cdiv(chunks, CHUNKS_PER_GROUP), triton.cdiv(stride, 64)),
        reads=reads,
        writes={"heads": heads},
        warps=1,
        STRIDE=stride,
        COLUMNS=min(columns, 64),
    )
    return launch(
        finish_runs,
        chunks // config.finish,
        reads=reads | {"tail_keys": tail_keys, "heads": heads, "tails": tails, "words": words, "work": work},
        writes={"arrays": arrays},
        **shared,
        TILE=min(max(1024 * config.warps // columns, 1), CHUNKS_PER_GROUP // 2),
        LANES=config.finish,
    )[0]


def _words(members: Sequence[_Member]) -> jax.Array | None:
    """Returns an int32 row for each member: its rule's scalars, then its seed. Floats are stored as bits."""

    def column(values: Sequence[jax.Array]) -> jax.Array:
        x = jnp.stack(values)[:, None]
        return x.astype(jnp.int32) if x.dtype == bool else lax.bitcast_convert_type(x, jnp.int32)

    parts: list[Any] = [column(x) for x in zip(*(x.inputs.scalars for x in members), strict=True)]
    if members[0].literals:
        parts.append(np.array([x.literals for x in members], np.float32).view(np.int32))
    if seeds := [x.inputs.seed for x in members if x.inputs.seed is not None]:
        parts.append(column(seeds))
    return jnp.concatenate(parts, 1) if parts else None
