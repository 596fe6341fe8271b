"""Searching a sorted array with one warp, which probes many places in each round."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxembed.triton.launch import launch

PROBES = 32


def top_stride(count: int) -> int:
    """The distance between the probes of the first round."""
    stride = 1
    while stride * PROBES < count:
        stride *= PROBES
    return stride


@triton.jit
def narrow(
    values: tl.tensor, target: tl.tensor, low: tl.tensor, stride: tl.tensor, count: int, PROBES: tl.constexpr
) -> tl.tensor:
    """The last of the positions `low, low + stride, ...` whose value is at most `target`; else `low`."""
    step = tl.arange(0, PROBES) * stride
    inside = step < count - low
    passed = inside & (tl.load(values + low + step, inside, 0) <= target)
    return low + tl.max(tl.where(passed, step, 0))


@triton.jit
def find_bounds(
    keys: tl.tensor,
    count: int,
    first_key: int,
    height: int,
    first_stride: int,
    bounds: tl.tensor,
    PROBES: tl.constexpr,
) -> None:
    last_before = first_key + tl.program_id(0) * height - 1
    low = last_before * 0
    stride = low + first_stride
    while stride > 0:
        low = narrow(keys, last_before, low, stride, count, PROBES)
        stride = stride // PROBES
    tl.store(bounds + tl.program_id(0), low + (tl.load(keys + low) <= last_before).to(tl.int32))


def bounds_of(keys: jax.Array, first_key: int, height: int) -> jax.Array:
    """Where the sorted keys from `first_key` up to `first_key + height` start and stop."""
    numbers = {
        "count": len(keys),
        "first_key": first_key,
        "height": height,
        "first_stride": top_stride(len(keys)),
    }
    writes = {"bounds": jax.ShapeDtypeStruct((2,), jnp.int32)}
    return launch(find_bounds, 2, reads={"keys": keys, **numbers}, writes=writes, warps=1, PROBES=PROBES)[0]
