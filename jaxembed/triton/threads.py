"""Shared memory and votes within a warp, which Triton's language lacks, as inline PTX.

An address is an int32 that counts bytes. Triton does not know of these accesses, so a kernel must separate
the writes and reads of different warps with `tl.debug_barrier`.

`rank_among_equals` and `fill_forward` depend on which thread holds which element. Their arguments are vectors
in which thread `t` of `T` holds the elements `t, t + T, ...`, so that a warp takes 32 neighbours at a time.
Triton lays a vector out like that, unless it can prove that one of its loads or stores is aligned.
`check_layout` turns any other layout into an error.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from jaxembed.backends.registry import triton_is_interpreted
from jaxembed.triton import threads_in_numpy


def _primitive(function: Callable[..., Any]) -> Any:
    """Is `triton.jit`, except that the interpreter, which cannot run PTX, gets the NumPy version."""
    return getattr(threads_in_numpy, function.__name__) if triton_is_interpreted() else triton.jit(function)


@_primitive
def shared_memory(BYTES: tl.constexpr) -> tl.tensor:
    """Returns the address of the program's uninitialised shared memory. Call it once, for under 48 KB."""
    code: tl.constexpr = f"{{ .shared .align 16 .b8 memory[{BYTES}]; mov.u32 $0, memory; }}"
    return tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@_primitive
def load_shared(address: tl.tensor, BITS: tl.constexpr = 32) -> tl.tensor:
    """Reads a word, or an unsigned number of fewer bits."""
    return tl.inline_asm_elementwise(f"ld.shared.u{BITS} $0, [$1];", "=r,r", [address], tl.int32, False, 1)


@_primitive
def store_shared(address: tl.tensor, value: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [address, value], tl.int32, False, 1)


@_primitive
def increment_shared(address: tl.tensor) -> None:
    """Adds one, atomically."""
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [address], tl.int32, False, 1)


@_primitive
def maximize_shared(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Keeps the larger of the word and `value`, atomically, where `mask` is true."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p red.shared.max.s32 [$1], $2; }"
    tl.inline_asm_elementwise(code, "=r,r,r,r", [address, value, mask.to(tl.int32)], tl.int32, False, 1)


@triton.constexpr_function
def _ranking_code(bits: int) -> str:
    # A vote on each bit finds the lanes with an equal value. `match.any` is slower unless most are equal.
    votes = "".join(
        f"and.b32 x, $2, {1 << bit}; setp.ne.u32 p, x, 0; vote.sync.ballot.b32 agree{bit}, p, -1;"
        f"@!p not.b32 agree{bit}, agree{bit};"
        for bit in range(bits)
    )
    and_of_all = "".join(
        f"lop3.b32 agree0, agree0, agree{bit}, agree{min(bit + 1, bits - 1)}, 0x80;"
        for bit in range(1, bits, 2)
    )
    return f"""{{
        .reg .pred p; .reg .b32 x, count, agree<{bits}>;
        {votes} {and_of_all}
        ld.shared.u16 count, [$1];
        bar.warp.sync -1;
        mov.u32 x, %lanemask_lt; and.b32 x, x, agree0; popc.b32 x, x; add.u32 count, count, x;
        mov.u32 x, %lanemask_gt; and.b32 x, x, agree0; setp.eq.u32 p, x, 0;
        add.u32 x, count, 1; @p st.shared.u16 [$1], x;
        bar.warp.sync -1;
        mad.lo.u32 $0, count, 65536, $1;
    }}"""


@_primitive
def rank_among_equals(counter: tl.tensor, value: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Adds one to the 16-bit `counter` of each element in order. Returns what it held before, and `counter`.

    Each warp must have its own counters, one for each `value`, which has `BITS` bits.
    """
    code: tl.constexpr = _ranking_code(BITS)
    both = tl.inline_asm_elementwise(code, "=r,r,r", [counter, value], tl.int32, False, 1)
    return both >> 16, both & 0xFFFF  # until they are used, they share a register


@_primitive
def check_layout(value: tl.tensor, thread: tl.tensor) -> None:
    """Aborts the kernel unless each element of `value` is held by its `thread`.

    Call it after the last vote, since the assembler makes votes slow wherever a thread might have left.
    """
    code: tl.constexpr = "{ .reg .pred p; .reg .b32 x; mov.u32 x, %tid.x; setp.ne.u32 p, x, $2; @p trap; }"
    tl.inline_asm_elementwise(code, "=r,r,r", [value, thread], tl.int32, False, 1)


@_primitive
def fill_forward(value: tl.tensor) -> tl.tensor:
    """Replaces each negative value by the last one before it that is not. Every 32nd must not be negative."""
    code: tl.constexpr = """{
        .reg .pred p; .reg .b32 lanes, x;
        setp.ge.s32 p, $1, 0; vote.sync.ballot.b32 lanes, p, -1;
        mov.u32 x, %lanemask_le; and.b32 x, x, lanes; bfind.u32 x, x;
        shfl.sync.idx.b32 $0, $1, x, 31, -1;
    }"""
    return tl.inline_asm_elementwise(code, "=r,r", [value], tl.int32, False, 1)
