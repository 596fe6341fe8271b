"""The inputs of the jagged ops, and the NumPy references that contenders must match."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxembed.tools.bench.device import Footprint
from jaxembed.tools.bench.timing import INPUT_SETS

CALLS = 12  # in each round
CUT = 64  # the length that truncation keeps
_PERIOD = 1_000_003


@dataclasses.dataclass(frozen=True)
class Shape:
    """A batch of rows. Each input set has the same lengths in another order, and other values."""

    dtype: str = "bfloat16"
    rows: int = 512
    longest: int = 512
    median: int | None = None  # of log-normal lengths; None for lengths that are uniform from 1
    dim: int = 128

    def lengths(self, number: int, kind: str = "rows") -> np.ndarray:
        rng = np.random.default_rng(0)
        if self.median is None:
            lengths = rng.integers(1, self.longest + 1, self.rows)
        else:
            logs = rng.standard_normal(self.rows)
            logs = (logs - np.median(logs)) / (logs.max() - np.median(logs))
            lengths = np.maximum(np.round(self.median * (self.longest / self.median) ** logs), 1).astype(int)
        order = self._order(number)
        return {
            "rows": lengths[order],
            "blocks": lengths[order] ** 2,
            "picked": lengths[self._picked],
            "cut": np.minimum(lengths[order], CUT),
            "longer": lengths[order] + 1,
            "gaps": (lengths[order] - 1) ** 2,
        }[kind]

    def _order(self, number: int) -> np.ndarray:
        return np.random.default_rng(number).permutation(self.rows) if number else np.arange(self.rows)

    @property
    def _picked(self) -> np.ndarray:
        return np.random.default_rng(1).integers(0, self.rows, self.rows)

    def indices(self, number: int) -> np.ndarray:
        """Returns the rows to select, with repeats. They have the same lengths in every input set."""
        return np.argsort(self._order(number))[self._picked]

    def offsets(self, number: int, kind: str = "rows") -> np.ndarray:
        return np.pad(np.cumsum(self.lengths(number, kind)), (1, 0))

    def of(self, spec: str) -> tuple[int, ...]:
        """Returns the shape of the array that a spec such as "rows:dim" describes.

        Before the colon is a kind of `lengths`, whose sum is the size of the first axis, or "each" for a
        dense array with one entry for each row. After the colon come the other axes.
        """
        kind, axes = spec.split(":")
        first = self.rows if kind == "each" else int(self.lengths(0, kind).sum())
        sizes = {"dim": self.dim, "half": self.dim // 2, "longest": self.longest, "2": 2}
        return first, *(sizes[axis] for axis in axes.split(",") if axis)

    def span(self, spec: str, row: int) -> slice:
        """Returns the slice of the first axis that holds one row of the first input set."""
        kind = spec.split(":")[0]
        return slice(*([row, row + 1] if kind == "each" else self.offsets(0, kind)[row : row + 2].tolist()))


SHAPES = {
    "even": Shape(),
    "long-tail": Shape(longest=4096, median=30),
    "short": Shape(rows=8192, longest=32, dim=64),
    "float32": Shape("float32"),
}


@functools.cache
def noise() -> np.ndarray:
    """Returns the random numbers from which all inputs are taken. They are exact in bfloat16."""
    numbers = np.random.default_rng(0).standard_normal(_PERIOD, np.float32) / 4
    return (numbers.view(np.uint32) & 0xFFFF0000).view(np.float32)


def index_in_noise(index: Any, number: int, argument: int) -> Any:
    """Maps the flat indices of one argument of input set `number` into `noise`, in any array library."""
    return (index + 7919 * (INPUT_SETS * argument + number)) % _PERIOD


class Op(NamedTuple):
    inputs: str  # a spec for each input, as `Shape.of` reads them
    output: str
    reference: Callable[..., np.ndarray]  # takes the `Shape` and one row of each input
    backward: bool = True
    is_main: bool = False  # main ops are timed by default, and on all of the `SHAPES`


def _softmax(scores: np.ndarray, axis: int) -> np.ndarray:
    return np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)


def _padded(shape: Shape, x: np.ndarray, axes: int = 1) -> np.ndarray:
    return np.pad(x, [(0, shape.longest - len(x))] * axes + [(0, 0)] * (x.ndim - axes))


def _square(block: np.ndarray) -> np.ndarray:
    return block.reshape(math.isqrt(len(block)), -1)


def _causal(_: Shape, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return _softmax(np.where(np.tri(len(q), dtype=bool), q @ k.T, -np.inf), 1) @ v


def _silu(shape: Shape, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.tril(q @ k.T / (1 + np.exp(-q @ k.T))) @ v / shape.longest


def _heads(shape: Shape, *qkv: np.ndarray) -> np.ndarray:
    q, k, v = (x.swapaxes(0, 1) for x in qkv)
    return (_softmax(q @ k.swapaxes(1, 2), 2) @ v).swapaxes(0, 1) / shape.longest


_X, _PADDED, _MATRIX = "rows:dim", "each:longest,dim", "each:dim,dim"
_QKV = f"{_X} {_X} {_X}"
_MAIN = {
    "jagged_to_padded_dense": Op(_X, _PADDED, _padded),
    "dense_to_jagged": Op(f"{_PADDED} rows:", _X, lambda _, dense, x: dense[: len(x)]),
    "jagged_softmax": Op(_X, _X, lambda _, x: _softmax(x, 0)),
    "jagged_dense_bmm": Op(f"{_X} {_MATRIX}", _X, lambda _, x, dense: x @ dense),
    "jagged_jagged_bmm": Op(f"{_X} {_X}", _MATRIX, lambda _, x, y: x.T @ y),
    "jagged_jagged_bmm_jagged_out": Op(f"{_X} {_X}", "blocks:", lambda _, x, y: x @ y.T),
    "array_jagged_bmm_jagged_out": Op(f"blocks: {_X}", _X, lambda _, block, y: _square(block) @ y),
    "jagged_attention": Op(_QKV, _X, lambda _, q, k, v: _softmax(q @ k.T, 1) @ v),
    "jagged_attention:causal": Op(_QKV, _X, _causal),
}
OPS = {name: op._replace(is_main=True) for name, op in _MAIN.items()} | {
    "jagged_attention:silu": Op(_QKV, _X, _silu),
    "jagged_flash_attention_basic:masked": Op(
        _QKV, _X, lambda shape, q, k, v: np.triu(_softmax(q @ k.T, 1)) @ v / shape.longest
    ),
    "multi_head_jagged_flash_attention": Op(" ".join(["rows:2,half"] * 3), "rows:2,half", _heads),
    "jagged_dense_flash_attention": Op(
        f"{_X} {_MATRIX} {_X} {_PADDED}",
        _MATRIX,
        lambda _, q, k, v, bias: _softmax(q @ k + bias[: len(q)], 0).T @ v,
    ),
    "jagged2_softmax": Op("blocks:", "blocks:", lambda _, block: _softmax(_square(block), 1)),
    "jagged2_softmax:transposed": Op("blocks:", "blocks:", lambda _, block: _softmax(_square(block), 0)),
    "jagged2_to_padded_dense": Op(
        "blocks:", "each:longest,longest", lambda shape, x: _padded(shape, _square(x), 2)
    ),
    "jagged_dense_elementwise_mul_jagged_out": Op("blocks:", "blocks:", lambda _, x: np.tril(_square(x))),
    "jagged_self_substraction_jagged_out": Op("rows:", "gaps:", lambda _, x: x[:-1, None] - x[1:], False),
    "jagged_dense_elementwise_add": Op(
        f"{_X} {_PADDED}", _PADDED, lambda shape, x, dense: _padded(shape, x) + dense
    ),
    "jagged_dense_elementwise_add_jagged_output": Op(
        f"{_X} {_PADDED}", _X, lambda _, x, dense: x + dense[: len(x)]
    ),
    "jagged_dense_elementwise_mul": Op(f"{_X} {_PADDED}", _X, lambda _, x, dense: x * dense[: len(x)]),
    "batched_dense_vec_jagged_2d_mul": Op(f"each:longest {_X}", "each:dim", lambda _, v, x: v[: len(x)] @ x),
    "jagged_sum": Op(_X, "each:dim", lambda _, x: x.sum(0)),
    "jagged_max": Op(_X, "each:dim", lambda _, x: x.max(0), False),
    "jagged_index_select": Op(_X, "picked:dim", lambda _, x: x),
    "jagged_1d_to_truncated_values": Op("rows:", "cut:", lambda _, x: x[:CUT], False),
    "dense_jagged_cat_jagged_out": Op(
        "each: rows:", "longer:", lambda _, first, x: np.append(first, x), False
    ),
}


@dataclasses.dataclass(frozen=True)
class JaggedProblem:
    name: str
    shape: Shape

    @property
    def op(self) -> Op:
        return OPS[self.name]

    @property
    def specs(self) -> list[str]:
        """The specs of the inputs, followed by that of the output's cotangent."""
        return [*self.op.inputs.split(), self.op.output]

    @property
    def footprint(self) -> Footprint:
        """The device holds the input sets and results. The host holds results, and one row's reference."""
        shape = self.shape
        held = sum(math.prod(shape.of(spec)) for spec in self.specs) * (4 if shape.dtype == "float32" else 2)
        square = "attention" in self.name or any("blocks" in x or "gaps" in x for x in self.specs)
        return Footprint((INPUT_SETS + 1) * held, held + 64 * shape.longest**2 * square)

    def least_bytes(self) -> dict[str, int]:
        """Counts no bytes, because many of these ops are limited by arithmetic rather than by memory."""
        return {}

    def check(self, read: Callable[[int, slice], np.ndarray], with_gradients: bool, gain: float = 1) -> None:
        """Compares a short, a middling and a long row, and their gradients along a random direction.

        Args:
          read: takes an input's index and a slice, and returns that part of its gradient. -1 is the output.
          with_gradients: whether to check the gradients too.
          gain: the factor by which this contender's op is known to differ.
        """
        shape, rng = self.shape, np.random.default_rng(0)
        sources = shape.indices(0) if self.op.output.startswith("picked") else np.arange(shape.rows)
        once = np.flatnonzero(np.bincount(sources)[sources] == 1)
        by_length = once[np.argsort(shape.lengths(0)[sources[once]])]
        for row in by_length[[len(once) // 10, len(once) // 2, max(len(once) - 2, 0)]]:
            inputs = [self._row(at, sources[row]) for at in range(len(self.specs) - 1)]
            expected = self.op.reference(shape, *inputs).ravel() * gain
            error = np.linalg.norm(read(-1, shape.span(self.op.output, row)).ravel() - expected)
            if not error <= 0.02 * np.linalg.norm(expected):
                raise AssertionError(f"wrong output in row {row}")
            for at, value in enumerate(inputs if with_gradients else []):
                gradient, step = (
                    read(at, shape.span(self.specs[at], sources[row])),
                    rng.normal(0, 1e-6, value.shape),
                )
                moved = self.op.reference(shape, *inputs[:at], value + step, *inputs[at + 1 :]).ravel() * gain
                change = (moved - expected) @ self._row(len(inputs), row).ravel()
                error = abs(gradient.ravel() @ step.ravel() - change)
                if not error <= 0.1e-6 * np.linalg.norm(gradient) + 1e-14:
                    raise AssertionError(f"wrong gradient in row {row}")

    def _row(self, argument: int, row: int) -> np.ndarray:
        spec = self.specs[argument]
        span, (_, *axes) = self.shape.span(spec, row), self.shape.of(spec)
        index = np.arange(span.start * math.prod(axes), span.stop * math.prod(axes))
        values = noise()[index_in_noise(index, 0, argument)].astype(np.float64).reshape(-1, *axes)
        return values[0] if spec.startswith("each") else values
