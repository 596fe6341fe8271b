"""Every differentiable jagged op, with a NumPy oracle that handles one row, and the check that they agree."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxembed as je
from jaxembed import ops


@dataclasses.dataclass(frozen=True)
class Sizes:
    x: tuple[int, ...] = (0, 1, 70, 5, 33)  # lengths
    y: tuple[int, ...] = (3, 0, 37, 5, 41)
    n: int = 40  # max_length
    k: int = 20
    m: int = 5
    before: int = 3  # padding
    after: int = 6

    def lengths(self, kind):
        """Of "x", of "y", or of blocks such as "xy"."""
        return math.prod(np.array(getattr(self, side), int) for side in kind)


class Case(NamedTuple):
    inputs: str  # each is lengths and trailing axes, as in "x:k"; without lengths, an array with a row each
    ours: Callable  # (sizes, implementation, *inputs)
    oracle: Callable  # (sizes, *one row of each input)
    has_kernel: bool = True


def softmax(scores, axis):
    weights = np.exp(scores - scores.max(axis, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1e-300)


def fit(array, *sizes, fill=0):
    """Cuts or pads the first axes."""
    array = array[tuple(map(slice, sizes))]
    missing = [size - had for size, had in zip(sizes, array.shape, strict=False)]
    return np.pad(array, [(0, x) for x in missing + [0] * (array.ndim - len(sizes))], constant_values=fill)


def square(block):
    return block.reshape(math.isqrt(len(block)), math.isqrt(len(block)))


def attention(q, k, v, n, scale=None, causal=False, silu=False, fbgemm=False, upper=False):
    heads = []
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        scores = q[:n, head] @ k[:n, shared].T * (scale or q.shape[2] ** -0.5)
        seen = np.tri(*scores.shape, len(k) - len(q), bool) | (not causal)
        weights = (
            scores / (1 + np.exp(-scores)) * seen if silu else softmax(np.where(seen, scores, -np.inf), 1)
        )
        heads.append((np.triu(weights) if upper else weights) / (n if silu or fbgemm else 1) @ v[:n, shared])
    return fit(np.stack(heads, 1), len(q))


def basic_attention(s, *qkv, upper=False):
    return attention(*(x[:, None] for x in qkv), s.n, 1, fbgemm=True, upper=upper)


def block_times(s, block, y, x):
    return fit(block.reshape(len(x), len(y))[: s.n, : s.n] @ y[: s.n], len(x))


def room(s, kind):
    return int(s.lengths(kind).sum()) + s.after


CASES = {
    "pad": Case(
        "x:2,k",
        lambda s, i, x: ops.jagged_to_padded_dense(x, s.n, -2.5, implementation=i),
        lambda s, x: fit(x, s.n, fill=-2.5),
    ),
    "pad 1-D": Case(
        "x:", lambda s, i, x: ops.jagged_to_padded_dense(x, s.n, implementation=i), lambda s, x: fit(x, s.n)
    ),
    "unpad": Case(
        ":n,k x:",
        lambda s, i, d, x: ops.dense_to_jagged(d, x.offsets, x.capacity, truncate=True, implementation=i),
        lambda s, d, x: fit(d, len(x)),
    ),
    "add": Case(
        "x:m :n,m",
        lambda s, i, *a: ops.jagged_dense_elementwise_add(*a, truncate=True, implementation=i),
        lambda s, x, d: fit(x, s.n) + d,
    ),
    "add jagged": Case(
        "x:m :n,m :2,m",
        lambda s, i, *a: ops.jagged_dense_elementwise_add_jagged_output(*a, truncate=True, implementation=i),
        lambda s, x, a, b: x + fit(a, len(x)) + fit(b, len(x)),
    ),
    "mul": Case(
        "x:m :n,m",
        lambda s, i, *a: ops.jagged_dense_elementwise_mul(*a, truncate=True, implementation=i),
        lambda s, x, d: x * fit(d, len(x)),
    ),
    "sum": Case("x:k", lambda s, i, x: ops.jagged_sum(x, implementation=i), lambda s, x: x.sum(0)),
    "mean 1-D": Case(
        "x:", lambda s, i, x: ops.jagged_mean(x, implementation=i), lambda s, x: x.sum() / max(len(x), 1)
    ),
    "max": Case(
        "x:2,m",
        lambda s, i, x: ops.jagged_max(x, implementation=i),
        lambda s, x: fit(x, max(len(x), 1)).max(0),
    ),
    "vector times rows": Case(
        ":2,n x:2,m",
        lambda s, i, v, x: ops.batched_dense_vec_jagged_2d_mul(
            v.reshape(-1, s.n),
            je.Jagged(x.values.reshape(-1, 2 * s.m), x.offsets),
            truncate=True,
            implementation=i,
        ).reshape(-1, 2, s.m),
        lambda s, v, x: np.einsum("hn,nhd->hd", v, fit(x, s.n)),
    ),
    "softmax": Case(
        "x:2,k",
        lambda s, i, x: ops.jagged_softmax(x, s.n, implementation=i),
        lambda s, x: fit(softmax(x[: s.n], 0), len(x)),
    ),
    "softmax 1-D": Case(
        "x:", lambda s, i, x: ops.jagged_softmax(x, implementation=i), lambda s, x: softmax(x, 0)
    ),
    "slice": Case("x:m", lambda s, i, x: ops.jagged_slice(x, -9, 7), lambda s, x: x[-9:][:7], False),
    "truncate": Case(
        "x:", lambda s, i, x: ops.jagged_1d_to_truncated_values(x, s.n), lambda s, x: x[: s.n], False
    ),
    "masked select": Case(
        "x:m",
        lambda s, i, x: ops.masked_select_jagged_1d(x, ~(x.values[:, 0] < 0)),
        lambda s, x: x[x[:, 0] >= 0],
        False,
    ),
    "concatenate": Case(
        "x:m y:m x:m",
        lambda s, i, *a: ops.jagged_concatenate(a, axis=1),
        lambda s, *a: np.concatenate(a),
        False,
    ),
    "put in front": Case(
        ": x:",
        lambda s, i, *a: ops.dense_jagged_cat_jagged_out(*a, implementation=i),
        lambda s, d, x: np.append(d, x),
    ),
    "block softmax": Case(
        "xx:",
        lambda s, i, x: ops.jagged2_softmax(x, s.n, implementation=i),
        lambda s, x: fit(softmax(square(x)[: s.n, : s.n], 1), *square(x).shape),
    ),
    "block softmax of columns": Case(
        "xx:",
        lambda s, i, x: ops.jagged2_softmax(x, s.n, transpose=True, implementation=i),
        lambda s, x: fit(softmax(square(x)[: s.n, : s.n], 0), *square(x).shape),
    ),
    "pad blocks": Case(
        "xx:",
        lambda s, i, x: ops.jagged2_to_padded_dense(x, s.n, 7, implementation=i),
        lambda s, x: fit(square(x), s.n, s.n, fill=7),
    ),
    "mask blocks": Case(
        "xx:",
        lambda s, i, x: ops.jagged_dense_elementwise_mul_jagged_out(
            x, np.tri(s.n + 10, s.n + 5, dtype=x.values.dtype), s.n, implementation=i
        ),
        lambda s, x: square(x) * fit(np.tri(s.n), *square(x).shape),
    ),
    "differences": Case(
        "x:",
        lambda s, i, x: ops.jagged_self_substraction_jagged_out(x, s.n, room(s, "xx"), implementation=i),
        lambda s, x: fit((x[:-1, None] - x[1:])[: s.n, : s.n], len(x[1:]), len(x[1:])),
    ),
    "times dense": Case(
        "x:k :k,m",
        lambda s, i, *a: ops.jagged_dense_bmm(*a, s.n, implementation=i),
        lambda s, x, d: fit(x[: s.n] @ d, len(x)),
    ),
    "outer sums": Case(
        "x:k x:m",
        lambda s, i, *a: ops.jagged_jagged_bmm(*a, s.n, implementation=i),
        lambda s, x, y: x[: s.n].T @ y[: s.n],
    ),
    "to blocks": Case(
        "x:k y:k",
        lambda s, i, *a: ops.jagged_jagged_bmm_jagged_out(*a, s.n, room(s, "xy"), implementation=i),
        lambda s, x, y: fit(x[: s.n] @ y[: s.n].T, len(x), len(y)),
    ),
    "blocks times": Case(
        "xy: y:m x:",
        lambda s, i, b, y, x: ops.array_jagged_bmm_jagged_out(
            b, y, s.n, x.capacity, offsets=x.offsets, implementation=i
        ),
        block_times,
    ),
    "square blocks times": Case(
        "xx: x:m",
        lambda s, i, *a: ops.array_jagged_bmm_jagged_out(*a, s.n, implementation=i),
        lambda s, block, y: block_times(s, block, y, y),
    ),
    "attention": Case(
        "x:2,k y:1,k y:1,m",
        lambda s, i, *a: ops.jagged_attention(*a, s.n, implementation=i),
        lambda s, *a: attention(*a, s.n),
    ),
    "causal attention": Case(
        "x:2,k y:2,k y:2,k",
        lambda s, i, *a: ops.jagged_attention(*a, None, causal=True, scale=0.2, implementation=i),
        lambda s, *a: attention(*a, None, 0.2, causal=True),
    ),
    "silu attention": Case(
        "x:1,k x:1,k x:1,m",
        lambda s, i, *a: ops.jagged_attention(
            *a, s.n, causal=True, activation="silu", truncate=True, implementation=i
        ),
        lambda s, *a: attention(*a, s.n, causal=True, silu=True),
    ),
    "basic attention": Case(
        "x:m x:m x:m",
        lambda s, i, *a: ops.jagged_flash_attention_basic(
            *a, s.n, use_mask=True, truncate=True, implementation=i
        ),
        functools.partial(basic_attention, upper=True),
    ),
    "multi-head attention": Case(
        "x:2,m x:2,m x:2,m",
        lambda s, i, *a: ops.multi_head_jagged_flash_attention(*a, s.n, truncate=True, implementation=i),
        lambda s, *a: attention(*a, s.n, 1, fbgemm=True),
    ),
    "dense attention": Case(
        "x:m :m,k x:m :n,k",
        lambda s, i, *a: ops.jagged_dense_flash_attention(*a, s.n, implementation=i),
        lambda s, q, k, v, bias: softmax(q[: s.n] @ k + bias[: len(q)], 0).T @ v[: s.n],
    ),
}


WITH_KERNELS = [name for name, case in CASES.items() if case.has_kernel]


def draw(case, sizes, dtype, rng):
    """The values, with NaN for padding, and the offsets, or None for an array."""
    values, offsets = [], []
    for kind, axes in (spec.split(":") for spec in case.inputs.split()):
        shape = [int(getattr(sizes, axis, axis)) for axis in axes.split(",") if axis]
        edges = sizes.before + np.cumsum([0, *sizes.lengths(kind)], dtype=np.int32) if kind else None
        array = rng.standard_normal((edges[-1] + sizes.after if kind else len(sizes.x), *shape))
        if kind:
            array[: edges[0]] = array[edges[-1] :] = np.nan
        values.append(array.astype(dtype))
        offsets.append(edges)
    return values, offsets


def rows_of(values, offsets):
    values = np.asarray(values, np.float64)
    return list(values) if offsets is None else [values[a:b] for a, b in itertools.pairwise(offsets)]


def padding_of(values, offsets):
    values = np.asarray(values, np.float64)
    return values[:0] if offsets is None else np.concatenate([values[: offsets[0]], values[offsets[-1] :]])


def call(case, sizes, implementation, values, offsets):
    """Returns the result's values, and its offsets or None."""
    inputs = [v if o is None else je.Jagged(v, o, padded=True) for v, o in zip(values, offsets, strict=True)]
    result = case.ours(sizes, implementation, *inputs)
    return (result.values, result.offsets) if isinstance(result, je.Jagged) else (result, None)


def value_and_gradients(case, sizes, implementation):
    def run(values, offsets, cotangent, nan_padding=True):
        output, pullback, edges = jax.vjp(
            lambda v: call(case, sizes, implementation, v, offsets), values, has_aux=True
        )
        if edges is not None:
            position = np.arange(len(output), dtype=np.int32).reshape(-1, *[1] * (output.ndim - 1))
            is_padding = (position < edges[0]) | (position >= edges[-1])
            cotangent = jax.numpy.where(is_padding & nan_padding, np.nan, cotangent)
        return output, edges, pullback(cotangent)[0]

    return run


def is_faulty(offsets, capacity):
    offsets = np.asarray(offsets, np.int64)
    return offsets[0] < 0 or offsets[-1] > capacity or (np.diff(offsets) < 0).any()


def check_faults(run, values, offsets, cotangent, gradients, most):
    """Spoils the offsets of each input in each way, up to `most` times. Nothing plausible may come out."""
    ways = [(at, way) for way in range(3) for at, edges in enumerate(offsets) if edges is not None]
    for at, way in ways[-most:]:
        wrong = offsets[at].copy()
        place, value = [(0, -1), (1, wrong[-1] + 1), (-1, len(values[at]) + 1)][way]
        wrong[place] = value
        if not is_faulty(wrong, len(values[at])):
            continue
        given = [wrong if number == at else edges for number, edges in enumerate(offsets)]
        output, edges, spoiled = jax.device_get(
            run([np.nan_to_num(x) for x in values], given, cotangent, False)
        )
        assert np.isnan(output).all(), (at, way)
        assert edges is None or is_faulty(edges, len(output)), (at, way)
        for sound, gradient in zip(gradients, spoiled, strict=True):
            assert np.isnan(gradient[sound != 0]).all(), (at, way)


def check(case, implementation, sizes, dtype="float32", tolerance=2e-5, seed=0):
    """Compares values with the oracle's, and gradients with its differences in random directions.

    Tolerances are relative to the typical size of what is compared. All padding holds NaN, that of the
    cotangent too, and must come out as zero. Wrong offsets must give NaN.
    """
    rng = np.random.default_rng(seed)
    values, offsets = draw(case, sizes, dtype, rng)
    shape = jax.eval_shape(functools.partial(call, case, sizes, implementation), values, offsets)[0].shape
    cotangent = rng.standard_normal(shape).astype(dtype)
    run = jax.jit(value_and_gradients(case, sizes, implementation))
    output, edges, gradients = jax.device_get(run(values, offsets, cotangent, True))
    check_faults(run, values, offsets, cotangent, gradients, 9 if implementation in (None, "xla") else 1)

    def flat(rows):
        return np.concatenate([np.zeros(0), *map(np.ravel, rows)])

    def oracle(values):
        return [case.oracle(sizes, *row) for row in zip(*map(rows_of, values, offsets), strict=True)]

    assert output.dtype == dtype
    assert not padding_of(output, edges).any()
    for actual, expected in zip(rows_of(output, edges), oracle(values), strict=True):
        assert np.size(actual) == np.size(expected)
        size = np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            np.ravel(actual), np.ravel(expected), 0, tolerance * max(size, 1 / sizes.n), False
        )
    weights = flat(rows_of(cotangent, edges))
    for at, gradient in enumerate(gradients):
        assert not padding_of(gradient, offsets[at]).any()
        gradient = np.asarray(gradient, np.float64)
        for _ in range(2):
            direction = rng.standard_normal(gradient.shape)
            if case is CASES["max"]:  # moves tied values together, as the maximum has no derivative otherwise
                direction = np.nan_to_num(np.sin(1000 * np.asarray(values[at], np.float64)))
            moved = [
                [
                    np.asarray(v, np.float64) + (step * direction if i == at else 0)
                    for i, v in enumerate(values)
                ]
                for step in (1e-7, -1e-7)
            ]
            slope = (flat(oracle(moved[0])) - flat(oracle(moved[1]))) @ weights / 2e-7
            assert abs((gradient * direction).sum() - slope) <= 2 * tolerance * max(
                np.linalg.norm(gradient), 0.1
            )
