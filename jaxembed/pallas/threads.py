"""Operations that Pallas lacks: loads and stores with an address for each thread, and a warp-wide maximum.

They are written as inline PTX. Pallas's interpreter cannot run that, so the tests replace them with NumPy.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector
from jaxlib.mlir.dialects import llvm

_WIDEST_ACCESS = 16  # bytes
# Newer JAX refuses inlined code that might write to an input. Older JAX neither checks nor can be told.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def load(
    ref: Any, row: jax.Array, column: jax.Array, mask: jax.Array, fills: Sequence[jax.Array], layout: Any
) -> list[jax.Array]:
    """Returns, for each `i`, `ref[row, column * len(fills) + i]` where `mask` holds, and else `fills[i]`.

    All operands have `layout`. Numbers that a thread holds side by side move in one access, as far as the
    rows of `ref` are aligned for it. So they must be adjacent in memory, aligned, and masked alike.
    A column may run on into later rows.
    """
    result = plgpu.ShapeDtypeStruct(row.shape, ref.dtype, layout)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**_READ_ONLY), layout, layout, layout, [layout] * len(fills)),
        return_type=[result] * len(fills),
    )
    def inlined(_: Any, ref: Any, row: Any, column: Any, mask: Any, fills: list[Any]) -> list[Any]:
        loaded = []
        for address, wanted, numbers in _accesses(ref, row, column, mask, fills):
            words = _as_words(numbers)
            count, kind = len(words), words[0].type
            results = llvm.inline_asm(
                kind if count == 1 else llvm.StructType.get_literal([kind] * count),
                [wanted, address, *words],
                f"@${count} ld.global{_suffix(numbers)} {_operands(0, count)}, [${count + 1}];",
                ",".join(["=r"] * count + ["b", "l", *map(str, range(count))]),
                has_side_effects=True,
            )
            words = [results] if count == 1 else [llvm.extractvalue(kind, results, [i]) for i in range(count)]
            loaded += _from_words(words, numbers[0].type, len(numbers))
        return [_holding(fill, loaded[i :: len(fills)]) for i, fill in enumerate(fills)]

    return inlined(ref, row, column, mask, list(fills))


def store(
    ref: Any, row: jax.Array, column: jax.Array, mask: jax.Array, values: Sequence[jax.Array], layout: Any
) -> None:
    """Writes `values` to where `load` would read them."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout, layout, [layout] * len(values)))
    def inlined(_: Any, ref: Any, row: Any, column: Any, mask: Any, values: list[Any]) -> None:
        for address, wanted, numbers in _accesses(ref, row, column, mask, values):
            words = _as_words(numbers)
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [wanted, address, *words],
                f"@$0 st.global{_suffix(numbers)} [$1], {_operands(2, len(words))};",
                ",".join(["b", "l", *"r" * len(words)]),
                has_side_effects=True,
            )

    inlined(ref, row, column, mask, list(values))


def warp_max(x: jax.Array, layout: Any) -> jax.Array:
    """Returns the maximum of this warp's part of the int32 `x`, so that warps can end a loop independently.

    The result differs between the warps of a program, so what depends on it must hold no barrier.
    """

    @plgpu.inline_mgpu(
        arg_types=(layout,),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT(())),
    )
    def inlined(_: Any, x: Any) -> Any:
        mine, *others = _numbers(x)
        for other in others:
            mine = arith.maxsi(mine, other)
        instruction = "redux.sync.max.s32 $0, $1, 0xffffffff;"
        largest = llvm.inline_asm(mine.type, [mine], instruction, "=r,r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(largest, (), is_signed=True)

    return inlined(x)


def numbers_per_access(side_by_side: int, width: int, itemsize: int) -> int:
    """Returns how many of a thread's adjacent numbers one vector access can move, in rows of `width`."""
    return math.gcd(side_by_side, width, _WIDEST_ACCESS // itemsize)


def _accesses(
    ref: Any, row: Any, column: Any, mask: Any, parts: list[Any]
) -> Iterator[tuple[ir.Value, ir.Value, list[ir.Value]]]:
    """Yields the address, the mask and the numbers of each of this thread's accesses."""
    i64, ways = ir.IntegerType.get_signless(64), len(parts)
    width, itemsize = math.prod(ref.type.shape[1:]), mgpu.bytewidth(ref.type.element_type)
    count = numbers_per_access(row.layout.vector_length * ways, width, itemsize)
    base = arith.index_cast(i64, memref.extract_aligned_pointer_as_index(ref))
    rows, columns, masks = map(_numbers, (row, column, mask))
    numbers = [number for together in zip(*map(_numbers, parts), strict=True) for number in together]
    for first in range(0, len(numbers), count):
        at, way = divmod(first, ways)
        address = arith.addi(base, mgpu.c(way * itemsize, i64))
        for index, stride in ((columns[at], ways), (rows[at], width)):
            address = arith.addi(address, arith.muli(arith.extui(i64, index), mgpu.c(stride * itemsize, i64)))
        yield address, masks[at], numbers[first : first + count]


def _numbers(array: Any) -> list[ir.Value]:
    """Returns the elements of an array that this thread holds in its registers."""
    length = array.layout.vector_length
    return [vector.extract(register, [], [i]) for register in jax.tree.leaves(array) for i in range(length)]


def _holding(like: Any, numbers: list[ir.Value]) -> Any:
    """Builds an array with the layout of `like` from this thread's elements. It undoes `_numbers`."""
    (registers, tree), length = jax.tree.flatten(like), like.layout.vector_length
    return jax.tree.unflatten(
        tree,
        [
            vector.from_elements(x.type, numbers[i * length : (i + 1) * length])
            for i, x in enumerate(registers)
        ],
    )


def _word_shape(kind: ir.Type, count: int) -> tuple[int, int]:
    """Returns how many words hold `count` numbers, and how many bits each word has."""
    bits = mgpu.bitwidth(kind) * count
    return max(bits // 32, 1), min(bits, 32)


def _as_words(numbers: list[ir.Value]) -> list[ir.Value]:
    count, bits = _word_shape(numbers[0].type, len(numbers))
    joined = vector.from_elements(ir.VectorType.get((len(numbers),), numbers[0].type), numbers)
    cast = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(bits)), joined)
    words = [vector.extract(cast, [], [i]) for i in range(count)]
    return words if bits == 32 else [arith.extui(ir.IntegerType.get_signless(32), words[0])]


def _from_words(words: list[ir.Value], kind: ir.Type, count: int) -> list[ir.Value]:
    bits = _word_shape(kind, count)[1]
    words = words if bits == 32 else [arith.trunci(ir.IntegerType.get_signless(bits), words[0])]
    joined = vector.from_elements(ir.VectorType.get((len(words),), words[0].type), words)
    cast = vector.bitcast(ir.VectorType.get((count,), kind), joined)
    return [vector.extract(cast, [], [i]) for i in range(count)]


def _suffix(numbers: list[ir.Value]) -> str:
    count, bits = _word_shape(numbers[0].type, len(numbers))
    return f".u{bits}" if count == 1 else f".v{count}.u{bits}"


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"
