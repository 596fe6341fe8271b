"""Describes a stack to the kernels that read it."""

from typing import Any

import numpy as np

from jaxembed.backends.formats import PackedRows
from jaxembed.numba.launch import address

WIDEST = 128  # columns that a lookup takes at a time


def storage(stack: Any) -> tuple[int, int, int]:
    """Returns the address of a stack's rows, the bytes of each, and the address of its scales, if any."""
    rows: np.ndarray = stack.codes if isinstance(stack, PackedRows) else stack
    scales = getattr(stack, "scales", None)
    return address(rows), rows.shape[1] * rows.itemsize, 0 if scales is None else address(scales)
