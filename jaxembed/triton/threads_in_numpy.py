"""What the functions of `threads` do, for Triton's interpreter, which runs one program at a time."""

from typing import Any

import numpy as np
import triton.language as tl

from jaxembed.backends.partitions import WARP

_memory = np.zeros(0, np.uint8)


def _array(x: Any) -> np.ndarray:
    return np.asarray(x.handle.data if isinstance(x, tl.tensor) else x)


def _tensor(array: np.ndarray, like: tl.tensor) -> tl.tensor:
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(array.astype(np.int32), tl.int32), like.type)


def _cells(address: Any, bits: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """Returns the memory as numbers of `bits` bits, and each address's index, which is never negative."""
    return _memory.view(np.int32 if bits == 32 else np.uint16), _array(address).view(np.uint32) // (bits // 8)


def shared_memory(size: Any) -> tl.tensor:
    global _memory
    _memory = np.full(int(size), 0x55, np.uint8)
    return tl.full((), 0, tl.int32)


def load_shared(address: tl.tensor, bits: int = 32) -> tl.tensor:
    cells, at = _cells(address, bits)
    return _tensor(cells[at], address)


def store_shared(address: tl.tensor, value: Any) -> None:
    cells, at = _cells(address)
    cells[at] = _array(value)


def increment_shared(address: tl.tensor) -> None:
    np.add.at(*_cells(address), 1)


def maximize_shared(address: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    (cells, at), chosen = _cells(address), _array(mask).astype(bool)
    np.maximum.at(cells, at[chosen], _array(value)[chosen])


def rank_among_equals(counter: tl.tensor, value: tl.tensor, bits: Any) -> Any:
    cells, at = _cells(counter, 16)
    order = np.argsort(at, kind="stable")
    ranks = cells[at].astype(np.int32)
    ranks[order] += np.arange(len(at)) - np.searchsorted(at[order], at[order])
    np.add.at(cells, at, 1)
    return _tensor(ranks, counter), counter


def check_layout(value: tl.tensor, thread: tl.tensor) -> None:
    assert value.shape == thread.shape


def fill_forward(value: tl.tensor) -> tl.tensor:
    rows = _array(value).reshape(-1, WARP)
    lanes = np.maximum.accumulate(np.where(rows >= 0, np.arange(WARP), 0), axis=1)
    return _tensor(np.take_along_axis(rows, lanes, axis=1).ravel(), value)
