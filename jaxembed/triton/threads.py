"""Shared memory and votes within a warp, which Triton's language lacks, as inline PTX.

An address is an int32 that counts bytes. Triton does not know of these accesses, so a kernel must separate
the writes and reads of different warps with `tl.debug_barrier`.

`rank_among_equals` and `fill_forward` depend on which thread holds which element. Their arguments are vectors
in which thread `t` of `T` holds the elements `t, t + T, ...`, so that a warp takes 32 neighbours at a time.
Triton lays a vector out like that, unless it can prove that one of its loads or stores is aligned.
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
    code: tl.constexpr = (
        f"{{ .shared .align 16 .b8 memory[{BYTES}]; mov.u32 $0, memory; }}"
        if BYTES < 48000
        else "mov.u32 $0, global_smem; add.u32 $0, $0, 1024;"
    )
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
def _ranking_code(bits: int, match: bool) -> str:
    source, low = ("w", 11) if match == 3 else ("$2", 0)
    bits = 5 if match == 3 else bits
    flip = "mad.lo.s32 v{0}, v{0}, $3, $3;" if match >= 2 else "not.b32 v{0}, v{0};"
    votes = "".join(
        f"and.b32 x, {source}, {1 << bit + low}; setp.ne.u32 p, x, 0; vote.sync.ballot.b32 v{bit}, p, -1; @!p "
        + flip.format(bit)
        for bit in range(bits)
    )
    votes += "mov.b32 equals, v0;" + "".join(
        f"lop3.b32 equals, equals, v{bit}, v{min(bit + 1, bits - 1)}, 0x80;" for bit in range(1, bits, 2)
    )
    if match == 1:
        votes = "match.any.sync.b32 equals, $2, -1;"
    read = "ld.shared.u16 count, [$1]; bar.warp.sync -1;"
    if match == 3:
        votes = (
            read
            + "mov.u32 w, %laneid; mad.lo.u32 w, w, 2048, count; st.shared.u16 [$1], w; bar.warp.sync -1; ld.volatile.shared.u16 w, [$1];"
            + votes
        )
    else:
        votes += read
    return f"""{{
        .reg .pred p; .reg .b32 equals, x, w, count, v<{bits}>;
        {votes}
        mov.u32 x, %lanemask_lt; and.b32 x, x, equals; popc.b32 x, x; add.u32 count, count, x;
        mov.u32 x, %lanemask_gt; and.b32 x, x, equals; setp.eq.u32 p, x, 0;
        add.u32 x, count, 1; @p st.shared.u16 [$1], x;
        bar.warp.sync -1;
        mov.u32 $0, count;
    }}"""


@_primitive
def rank_among_equals(
    counter: tl.tensor, value: tl.tensor, BITS: tl.constexpr, MATCH: tl.constexpr, minus
) -> tl.tensor:
    """Adds one to the 16-bit `counter` of each element in order, and returns what the counter held before.

    Each warp has its own counters, one for each `value`, which has `BITS` bits.
    """
    return tl.inline_asm_elementwise(
        _ranking_code(BITS, MATCH), "=r,r,r,r", [counter, value, minus], tl.int32, False, 1
    )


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
