"""Lets one launch serve several stacks, so that the number of kernels does not follow a model's dims.

Stacks whose dims fall in one *width class* share a kernel. It gets a tuple of their buffers, and each program
picks the one that it works on.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable

import triton
import triton.language as tl

from jaxembed.triton.tuning import power_of_two

MOST_SHARERS = 64  # of one launch, since a kernel's arguments are limited to 4 KiB


def width_class(dim: int) -> tuple[int, int]:
    """Returns the largest dim of `dim`'s class, and a number that divides all of its dims.

    A warp spends the same instructions on any row of 33 to 128 numbers. Narrower rows share a warp.
    """
    return 32 if dim <= 32 else max(power_of_two(dim), 128), math.gcd(dim, 4)


def launches[T](items: Iterable[T], kind: Callable[[T], Hashable]) -> list[list[T]]:
    """Divides `items` into lists of one kind, each short enough for one launch."""
    kinds = collections.defaultdict(list)
    for item in items:
        kinds[kind(item)].append(item)
    return [x[at : at + MOST_SHARERS] for x in kinds.values() for at in range(0, len(x), MOST_SHARERS)]


@triton.jit
def pick(buffers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns `buffers[index]`, for an index that is known only on the device."""
    chosen = buffers[0]
    for i in tl.static_range(1, len(buffers)):
        chosen = tl.where(index == i, buffers[i], chosen)
    return chosen
