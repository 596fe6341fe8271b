"""Computes offsets from lengths in one launch, or in two for a long list. XLA needs six or more."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch
from jaxembed.triton.tuning import power_of_two

_BLOCK = 2048
_SUMS = tl.constexpr(1024)  # the most programs; each one reads the sums of all the others' chunks


@triton.jit
def _load_block(lengths: tl.tensor, count: int, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    at = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, tl.load(lengths + at, at < count, 0)


@triton.jit
def sum_chunks(
    lengths: tl.tensor, count: int, sums: tl.tensor, BLOCK: tl.constexpr, TURNS: tl.constexpr
) -> None:
    total = tl.zeros((), tl.int64)
    for turn in range(TURNS):
        total += tl.sum(_load_block(lengths, count, tl.program_id(0) * TURNS + turn, BLOCK)[1].to(tl.int64))
    tl.store(sums + tl.program_id(0), tl.minimum(total, 2**31 - 1).to(tl.int32))


@triton.jit
def add_up_lengths(
    lengths: tl.tensor,
    sums: tl.tensor,
    count: int,
    offsets: tl.tensor,
    BLOCK: tl.constexpr,
    TURNS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    before = tl.zeros((), tl.int32)
    if sums is not None:
        chunk = tl.arange(0, _SUMS)
        loaded = tl.load(sums + chunk, chunk < tl.num_programs(0), 0)
        before = tl.sum(tl.where(chunk < tl.program_id(0), loaded, 0))
        total = tl.sum(loaded.to(tl.int64))
    for turn in range(TURNS):
        at, own = _load_block(lengths, count, tl.program_id(0) * TURNS + turn, BLOCK)
        if sums is None:
            total = tl.sum(own.to(tl.int64))
        tl.store(offsets + 1 + at, tl.where(total > MOST, 2**31 - 1, before + tl.cumsum(own, 0)), at < count)
        if TURNS > 1:
            before += tl.sum(own)
    tl.store(offsets, 0, tl.program_id(0) == 0)


def running_totals(lengths: jax.Array, *, most: int) -> jax.Array:
    count, sums = len(lengths), None
    block = min(max(power_of_two(count), 32), _BLOCK)
    turns = triton.cdiv(count, block * _SUMS.value)
    grid = triton.cdiv(count, block * turns)
    sizes = {"warps": max(block // 256, 1), "BLOCK": block, "TURNS": turns}
    reads = {"lengths": lengths, "count": count}
    if grid > 1:
        (sums,) = launch(
            sum_chunks, grid, reads=reads, writes={"sums": jax.ShapeDtypeStruct((grid,), jnp.int32)}, **sizes
        )
    writes = {"offsets": jax.ShapeDtypeStruct((count + 1,), jnp.int32)}
    return launch(add_up_lengths, grid, reads=reads | {"sums": sums}, writes=writes, **sizes, MOST=most)[0]
