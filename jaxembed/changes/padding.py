"""Cuts any number of rows into blocks of a few sizes, so that few programs are compiled for them."""

from collections.abc import Iterator

import numpy as np

BLOCK = 2**22  # the most numbers in a block
SMALLEST = 256  # rows


def blocks(count: int, dim: int) -> Iterator[tuple[slice, int]]:
    """Yields slices that cover `count` rows, each with its padded size: a power of 4, or a full block."""
    most = max(BLOCK // dim, 1)
    for first in range(0, count, most):
        length, size = min(count - first, most), SMALLEST
        while size < length:
            size *= 4
        yield slice(first, first + length), min(size, most)


def padded(array: np.ndarray, size: int, value: int) -> np.ndarray:
    result = np.full((size, *array.shape[1:]), value, array.dtype)
    result[: len(array)] = array
    return result
