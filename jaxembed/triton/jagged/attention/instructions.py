"""Instructions that Triton's language lacks, as inline PTX. The interpreter gets the same in plain terms."""

import math

import triton
import triton.language as tl

from jaxembed.backends.descriptors import TIME_BUCKET_WIDTH
from jaxembed.backends.registry import triton_is_interpreted

_INTERPRETED = tl.constexpr(triton_is_interpreted())
_BUCKETS_PER_DOUBLING = tl.constexpr(math.log(2) / TIME_BUCKET_WIDTH)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Takes one instruction, and is right to 11 bits or more."""
    if _INTERPRETED:
        result = 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def look_up(pointers: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Loads float32 that no kernel is changing, each in the thread that needs it.

    `tl.load` would choose the threads by the addresses, and pass the values on through shared memory.
    """
    if _INTERPRETED:
        result = tl.load(pointers + index)
    else:
        code: tl.constexpr = "{ .reg .b64 x; mad.wide.u32 x, $2, 4, $1; ld.global.nc.f32 $0, [x]; }"
        result = tl.inline_asm_elementwise(
            code, "=f,l,r", [pointers.to(tl.int64), index], tl.float32, True, 1
        )
    return result


@triton.jit
def time_bucket(now: tl.tensor, then: tl.tensor) -> tl.tensor:
    """Returns the bucket of the time between two int32, without the slow conversion from float to int."""
    if _INTERPRETED:
        elapsed = (tl.maximum(now, then) - tl.minimum(now, then)).to(tl.uint32).to(tl.float32)
        result = (tl.log2(tl.maximum(elapsed, 1.0)) * _BUCKETS_PER_DOUBLING).to(tl.int32)
    else:  # rounded down to a multiple of the smallest float, a number has the bits of an integer
        code: tl.constexpr = f"""{{
            .reg .b32 elapsed; .reg .f32 x;
            sad.s32 elapsed, $1, $2, 0; cvt.rn.f32.u32 x, elapsed; lg2.approx.ftz.f32 x, x;
            mul.sat.f32 x, x, {_BUCKETS_PER_DOUBLING / 128}; mul.rm.f32 $0, x, 0f00000080;
        }}"""
        result = tl.inline_asm_elementwise(code, "=r,r,r", [now, then], tl.int32, True, 1)
    return result
