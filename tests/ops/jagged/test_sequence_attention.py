"""Targets, windows, contexts, biases and dropout in `jagged_attention`, against dense matrices."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits

import jaxembed as je

LENGTHS, TARGETS, N, HEADS, DIM = (37, 0, 1, 9, 20, 3), (5, 0, 1, 0, 2, 2), 40, 2, 3


@pytest.fixture
def attention(implementation):
    return functools.partial(je.ops.jagged_attention, implementation=implementation)


def mask(n, targets, causal, window, context):
    """The published rules, one pair at a time. They assume that the history holds the whole context."""
    s = max(min(context, n - targets) - 1, 0)
    most = n - s - targets
    place = [min(max(i - s, 0), most) for i in range(n)]

    def sees(i, j):
        d = place[i] - place[j] if causal else abs(place[i] - place[j])
        is_near = (i == j or d > 0) and (not window or d <= window)
        return is_near or (context > 0 and place[i] == 0 and place[j] < most)

    return np.array([[sees(i, j) for j in range(n)] for i in range(n)], bool).reshape(n, n)


def bias_indices(times, targets, longest, buckets):
    n, history = len(times), len(times) - targets
    positions, elapsed = np.zeros((2, n, n), int)
    for i, j in itertools.product(range(n), repeat=2):
        positions[i, j] = longest - 1 + min(j, history) - min(i, history)
        seconds = abs(int(times[i + (i + 1 < history)]) - int(times[j]))
        elapsed[i, j] = min(int(math.log(max(seconds, 1)) / 0.301), buckets - 1)
    return positions, elapsed


def packed(values, lengths):
    """Packs with NaN, or for integers garbage, in the padding."""
    padding = jnp.full((5, *values.shape[1:]), 77 if values.dtype.kind in "iu" else np.nan, values.dtype)
    return je.Jagged.from_lengths(jnp.concatenate([values, padding]), np.array(lengths), len(values) + 5)


@dataclasses.dataclass(frozen=True)
class Case:
    activation: str = "silu"
    causal: bool = True
    targets: tuple | None = None
    window: int | None = None
    context: int = 0
    biases: tuple = ((), ())  # the leading shape of the bias by position and of that by time, or None
    last: int | None = None  # only so many values of each row have a query
    lengths: tuple = LENGTHS
    longest: int = N
    heads: int = HEADS
    dim: int = DIM
    buckets: int = 50
    dtype: str = "float32"
    time_dtype: str = "int32"


def draw(seed, case=Case()):
    rng, count = np.random.default_rng(seed), sum(case.lengths)
    arrays = [rng.normal(size=(count, case.heads, case.dim)).astype(jnp.dtype(case.dtype)) for _ in "qkv"]
    sizes = zip(case.biases, (2 * case.longest - 1, case.buckets), strict=True)
    arrays += [rng.normal(size=(*(heads or ()), size)).astype("f") for heads, size in sizes]
    limits = np.iinfo(case.time_dtype)
    times = limits.min + 9 + np.cumsum(np.exp(rng.uniform(0, 17, count)).astype(int))
    times[3] = limits.max  # out of order, and so late that a difference overflows int32
    return [jnp.asarray(x) for x in arrays], times.astype(case.time_dtype)


def compare(attention, case):
    """Returns the output and all gradients of `attention`, and then those of one dense matrix of scores."""
    (arrays, times), lengths = draw(0, case), case.lengths
    starts, counts = np.cumsum([0, *lengths]), [min(n, case.last or n) for n in lengths]
    asked = np.concatenate([np.arange(end - n, end) for end, n in zip(starts[1:], counts, strict=True)])

    def fused(q, k, v, by_position, by_time):
        options = {name: getattr(case, name) for name in ("causal", "activation", "window", "context")}
        if case.biases[0] is not None:
            options |= {"position_bias": by_position}
        if case.biases[1] is not None:
            options |= {"time_bias": by_time, "timestamps": packed(times, lengths)}
        given = packed(q[asked], counts), packed(k, lengths), packed(v, lengths)
        return attention(*given, case.longest, num_targets=case.targets, **options).values[: len(asked)]

    visible, indices = np.zeros((starts[-1],) * 2, bool), np.zeros((2, starts[-1], starts[-1]), np.int32)
    for start, n, targets in zip(starts, lengths, case.targets or itertools.repeat(0), strict=False):
        own = slice(start, start + n)
        visible[own, own] = mask(n, targets, case.causal, case.window, case.context)
        indices[:, own, own] = bias_indices(times[own], targets, case.longest, case.buckets)

    def dense(visible, indices, q, k, v, *biases):
        q, k, v = (x.astype("f") for x in (q, k, v))
        scores = jnp.einsum("ihd,jhd->hij", q, k)
        for bias, index, heads in zip(biases, indices, case.biases, strict=True):
            scores += 0 if heads is None else jnp.atleast_2d(bias)[:, index]
        scores /= case.dim**0.5
        is_silu = case.activation == "silu"
        weights = (
            jax.nn.silu(scores) / case.longest if is_silu else jax.nn.softmax(scores, where=visible[None])
        )
        return jnp.einsum("hij,jhd->ihd", jnp.where(visible[None], weights, 0), v)[asked].astype(case.dtype)

    def results(function, arrays):
        output, pullback = jax.vjp(function, *arrays)
        given = jnp.sin(jnp.arange(output.size, dtype="f")).reshape(output.shape)
        return output, *pullback(given.astype(case.dtype))

    functions = jax.tree_util.Partial(fused), jax.tree_util.Partial(dense, visible, indices)
    return [jax.jit(results)(x, arrays) for x in functions]


CHOICES = (False, True), (None, TARGETS), (None, 6), (0, 3), ((None, None), ((), ())), (None, 4)


@pytest.mark.parametrize("case", [Case(*x) for x in itertools.product(("softmax", "silu"), *CHOICES)])
def test_values_and_gradients(attention, case):
    assert_close(*compare(attention, case))


@pytest.mark.parametrize(
    "case",
    [
        Case("softmax", False, TARGETS, biases=((HEADS,), (HEADS,))),
        Case(biases=((HEADS,), ()), buckets=1),
        Case(biases=((), None), heads=3),
        Case(biases=(None, (HEADS,)), buckets=129, time_dtype="uint32"),
    ],
)
def test_either_bias_of_any_shape(attention, case):
    assert_close(*compare(attention, case))


LONG = {"lengths": (700, 1, 333), "longest": 700, "heads": 4, "dtype": "bfloat16"}
NARROW = {"lengths": (150, 70), "longest": 150, "dtype": "bfloat16", "dim": 16}
on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize("implementation", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        Case("silu", True, (80, 3), **NARROW),
        Case("softmax", False, (80, 3), 20, 2, **NARROW),
        on_gpu(Case("silu", True, (300, 0, 9), dim=64, **LONG)),
        on_gpu(Case("silu", True, None, 200, 70, dim=128, **LONG)),
        # If one bucket had nearly all pairs, softmax would cancel its gradient down to the output's rounding.
        on_gpu(Case("softmax", False, (300, 1, 9), 150, 5, last=400, dim=32, buckets=129, **LONG)),
        on_gpu(Case("softmax", biases=((4,), (4,)), dim=256, **LONG)),
        on_gpu(Case(biases=(None, None), dim=64, **LONG | {"lengths": (700, 600)})),
        on_gpu(Case(biases=(None, None), dim=128, **LONG | {"lengths": (700, 600), "dtype": "float16"})),
        on_gpu(Case(dim=50, **LONG | {"dtype": "float32"})),
        on_gpu(Case(dim=32, dtype="bfloat16")),
    ],
)
def test_the_tiles_of_the_tensor_cores(attention, case):
    run = functools.partial(attention, precision="default")
    found, expected = compare(run, case)
    for x, y in zip(found, expected, strict=True):
        x, y = np.asarray(x, "f"), np.asarray(y, "f")
        assert abs(x - y).max() <= 2e-2 * abs(y).max()
    if jax.default_backend() == "gpu":
        assert_same_bits(found, compare(run, case)[0])


def test_later_values_are_left_out_of_the_biases_too(attention):
    """The queries lie so far beyond `max_length` that the first entry of the bias serves them all."""
    q, k = je.Jagged(jnp.zeros((2, 1)), [0, 2]), je.Jagged(jnp.ones((600, 1)), [0, 600])

    def total(bias):
        return attention(q, k, k, 3, activation="silu", position_bias=bias, truncate=True).values.sum()

    assert_close(
        *(jax.value_and_grad(f)(jnp.arange(1.0, 6)) for f in (total, lambda x: 2 * jax.nn.silu(x[0])))
    )


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_candidates_score_together_as_they_do_alone(attention, activation):
    ((q, k, v, by_position, by_time), times), history = draw(1), np.arange(20)

    def last(chosen, count):
        keys, values, stamps = (packed(x[chosen], [len(chosen)]) for x in (k, v, times))
        options = {"position_bias": by_position, "time_bias": by_time, "timestamps": stamps, "window": 8}
        options |= {"causal": True, "activation": activation, "context": 2}
        options |= {"num_targets": count} if count > 1 else {}
        return attention(packed(q[chosen[-count:]], [count]), keys, values, N, **options).values[:count]

    alone = jnp.concatenate([last(np.append(history, at), 1) for at in range(20, 25)])
    assert_close(last(np.arange(25), 5), alone)


@pytest.mark.parametrize("causal", [False, True])
def test_no_tile_is_skipped_that_more_queries_than_keys_need(attention, causal):
    (q, k, v, *_), _ = draw(3)
    visible = np.tri(70, 9, 9 - 70, bool) | (not causal)

    def fused(q, k, v):
        given = packed(q, [69, 1] + [0] * 9), *(packed(x[:10], [9, 1] + [0] * 9) for x in (k, v))
        return attention(*given, causal=causal).values[:69]

    def dense(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("ihd,jhd->hij", q[:69], k[:9]) / DIM**0.5, where=visible[1:])
        return jnp.einsum("hij,jhd->ihd", weights, v[:9])

    assert_close(*(jax.jit(jax.grad(lambda x, f=f: jnp.sin(f(*x)).sum()))((q, k, v)) for f in (fused, dense)))


def test_a_history_shorter_than_the_context_is_all_context(attention):
    x, v = je.Jagged(jnp.zeros((4, 1)), [0, 4]), je.Jagged(jnp.eye(4), [0, 4])
    seen = np.float32([[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 0, 1]])
    weights = attention(x, x, v, causal=True, context=3, num_targets=2).values
    assert_close(weights, seen / seen.sum(1, keepdims=True))


def test_a_huge_bias_leaves_the_gradient_right(attention):
    x, options = je.Jagged(jnp.zeros((4, 2, 1)), [0, 4]), {"causal": True, "position_bias": jnp.full(7, -1e9)}
    gradient = jax.grad(lambda v: attention(x, x, je.Jagged(v, [0, 4]), 4, **options).values.sum())(x.values)
    assert_close(gradient[:, 1, 0], np.cumsum([1 / 4, 1 / 3, 1 / 2, 1])[::-1])


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_an_entry_of_a_bias_that_no_pair_uses_reaches_nothing(attention, activation):
    def loss(x, bias):
        x = je.Jagged(x, [0, 5])
        return jnp.sin(attention(x, x, x, 20, activation=activation, position_bias=bias).values).sum()

    run, x = jax.jit(jax.value_and_grad(loss, (0, 1))), jnp.arange(5.0)[:, None]
    assert_close(run(x, jnp.full(39, np.nan).at[15:24].set(1)), run(x, jnp.ones(39)))


def test_queries_take_their_own_timestamps(attention):
    x, v = je.Jagged.from_lists([[[0.0]] * 3]), je.Jagged(jnp.eye(3), [0, 3])
    times, later = (je.Jagged.from_lists([y]) for y in ([0, 10, 100], [1, 11, 1100]))
    options = {"time_bias": jnp.arange(30.0), "timestamps": times, "query_timestamps": later}
    buckets = np.float32([[0, 7, 15], [7, 0, 14], [23, 23, 22]])
    assert_close(attention(x, x, v, **options).values, jax.nn.softmax(buckets))


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_dropout_drops_its_share_and_the_gradient_knows_which(attention, activation):
    rng, n = np.random.default_rng(2), 70
    q, k, v = (jnp.asarray(rng.normal(size=(2 * n, HEADS, DIM)), "f") for _ in range(3))

    def run(q, k, v, seed=0, rate=0.3):
        given = (je.Jagged(x, [0, n, 2 * n]) for x in (q, k, v))
        return attention(*given, n, activation=activation, dropout=rate, key=jax.random.key(seed)).values

    each_key = jnp.tile(jnp.eye(n)[:, None], (2, HEADS, 1))  # with these values, the output is the weights
    kept = np.asarray(run(q, k, each_key) != 0)
    everywhere = je.ops.jagged_attention(
        *(je.Jagged(x, [0, n, 2 * n]) for x in (q, k, each_key)),
        dropout=0.3,
        key=jax.random.key(0),
        implementation="xla",
    )
    np.testing.assert_array_equal(kept, everywhere.values != 0)  # every implementation drops the same
    for other in (np.roll(kept, 1, 0), np.roll(kept, n, 0), kept[:, ::-1], run(q, k, each_key, 1) != 0):
        assert (kept & other).mean() == pytest.approx(0.7**2, abs=0.015)
    assert kept.mean() == pytest.approx(0.7, abs=0.01)
    assert_same_bits(run(q, k, v), run(q, k, v))

    def dense(q, k, v):
        weights = (run(q, k, each_key, rate=0) * kept.astype("f") / 0.7).reshape(2, n, HEADS, n)
        return jnp.einsum("bihj,bjhd->bihd", weights, v.reshape(2, n, HEADS, DIM)).reshape(v.shape)

    assert_close(
        *(jax.value_and_grad(lambda x, f=f: jnp.sin(f(*x)).mean() * 99)((q, k, v)) for f in (run, dense))
    )


X, TIMES = je.Jagged.from_lists([[[1.0]] * 3, [[1.0]]]), je.Jagged.from_lists([[1, 2, 3], [4]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_targets": 2}, "`num_targets` exceeds the length"),
        ({"num_targets": [1, -1]}, "num_targets"),
        ({"num_targets": [1]}, "`num_targets` has 1 rows"),
        ({"window": 0}, "`window`"),
        ({"position_bias": np.ones(5)}, "`max_length` is None"),
        ({"position_bias": np.ones(5), "max_length": 4}, r"make it \[7\]"),
        ({"time_bias": np.ones(5)}, "go together"),
        ({"timestamps": TIMES}, "go together"),
        ({"time_bias": np.ones(5), "timestamps": je.Jagged(np.ones(4), [0, 3, 4])}, "round a Unix time"),
        ({"time_bias": np.ones(5), "timestamps": je.Jagged(TIMES.values, [0, 2, 4])}, "offsets"),
        ({"dropout": 0.1}, "`key` is None"),
        ({"dropout": 1}, "from 0 to below 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.ops.jagged_attention(X, X, X, **options)


def test_mistakes_under_jit_give_nan(attention):
    def loss(bias, q, targets):
        return attention(q, X, X, 3, position_bias=bias, num_targets=targets).values.sum()

    run, swapped = jax.jit(jax.value_and_grad(loss)), je.Jagged(X.values, [0, 1, 4])
    assert np.isfinite(np.hstack(run(jnp.ones(5), X, jnp.array([3, 1])))).all()
    for q, targets in ((X, [1, 2]), (X, [-1, 0]), (swapped, [0, 0])):
        assert np.isnan(np.hstack(run(jnp.ones(5), q, jnp.array(targets)))).all()
