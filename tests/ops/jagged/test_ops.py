"""Values and gradients of the jagged ops, against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from jagged_cases import CASES, WITH_KERNELS, Sizes, attention, call, check, draw, value_and_gradients

import jaxembed as je
from jaxembed import ops

SMALL = Sizes(x=(2, 0, 5), y=(1, 3, 4), n=4, k=3, m=2)


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_ops_with_kernels(implementation, name):
    check(CASES[name], implementation, Sizes())


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITH_KERNELS])
def test_ops_without_kernels(name):
    check(CASES[name], None, Sizes())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("times dense", "bfloat16"),
        ("to blocks", "float16"),
        ("softmax", "bfloat16"),
        ("attention", "bfloat16"),
    ],
)
def test_sixteen_bits_and_dims_of_several_tiles(implementation, name, dtype):
    check(CASES[name], implementation, dataclasses.replace(SMALL, k=150, m=130), dtype, 3e-2)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if " " in case.inputs])
def test_mixed_operands_are_promoted_in_strict_mode(name, x64):
    case = CASES[name]
    (first, *others), offsets = draw(case, SMALL, "float32", np.random.default_rng(0))
    values = [first.astype(jnp.bfloat16), *others]
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        output = jax.eval_shape(functools.partial(call, case, SMALL, "xla"), values, offsets)[0]
        gradients = jax.eval_shape(value_and_gradients(case, SMALL, "xla"), values, offsets, output)[2]
    assert output.dtype == (jnp.bfloat16 if name == "unpad" else jnp.float32)  # it reads only offsets of `x`
    assert [x.dtype for x in gradients] == [x.dtype for x in values]


@pytest.mark.parametrize("name", ["times dense", "to blocks", "attention"])
def test_long_rows_under_a_small_limit_end_in_zeros(implementation, name):
    check(CASES[name], implementation, Sizes(x=(40, 0, 0, 2), y=(19, 0, 0, 35), n=3, k=3, m=2))


def test_a_few_long_rows_are_summed_in_parts(implementation):
    check(CASES["outer sums"], implementation, Sizes(x=(1100,), n=1090, k=2, m=2))


@pytest.mark.parametrize(
    "sizes",
    [Sizes(x=(), y=()), Sizes(x=(0, 0), y=(0, 0), before=0, after=0), dataclasses.replace(SMALL, m=0)],
    ids=["no rows", "no values", "no columns"],
)
def test_empty_inputs_give_the_right_shapes(sizes):
    for name, case in CASES.items():
        if sizes.m == 0 and name in (
            "masked select",
            "vector times rows",
            *(x for x in CASES if "attention" in x),
        ):
            continue
        values, offsets = draw(case, sizes, "float32", np.random.default_rng(0))
        run = functools.partial(call, case, sizes, None)
        output, edges = jax.eval_shape(run, values, offsets)
        assert (len(output) if edges is None else len(edges) - 1) == len(sizes.x), name
        gradients = jax.eval_shape(value_and_gradients(case, sizes, None), values, offsets, output)[2]
        assert [x.shape for x in gradients] == [x.shape for x in values], name


@pytest.mark.parametrize(
    "name",
    ["pad", "softmax", "max", "times dense", "to blocks", "block softmax", "differences", "causal attention"],
)
def test_any_offsets_stay_inside_the_buffers(implementation, name):
    """The interpreter checks every access. Valid offsets with only empty rows must give zeros."""
    case, rng = CASES[name], np.random.default_rng(0)
    values, offsets = draw(case, SMALL, "float32", rng)
    cotangent = jnp.ones_like(jax.eval_shape(functools.partial(call, case, SMALL, None), values, offsets)[0])
    run = jax.jit(value_and_gradients(case, SMALL, implementation))
    for wrong in ([0, 3, 2, 5], [-7, 2, 99, 4], [2**31 - 1, -(2**31), 0, 2**31 - 1], [0, 9, 60, 2000]):
        output = run(values, [x if x is None else np.int32(wrong) for x in offsets], cotangent)[0]
        assert np.isnan(output).all()
    output, _, gradients = run(
        values, [x if x is None else np.full(4, 2, np.int32) for x in offsets], cotangent
    )
    assert (output == (-2.5 if name == "pad" else 0)).all()
    assert not any(x.any() for x in gradients)


@pytest.fixture(scope="module")
def many_ops(implementation):
    @jax.jit
    def run(x):
        how = {"implementation": implementation}
        blocks = ops.jagged_jagged_bmm_jagged_out(x, x, None, 64 * 64, **how)
        return (
            ops.dense_to_jagged(ops.jagged_to_padded_dense(x, 16, **how), x.offsets, x.capacity, **how),
            ops.array_jagged_bmm_jagged_out(ops.jagged2_softmax(blocks, **how), x, None, **how),
            ops.jagged_attention(x, x, x, None, scale=1, **how),
        )

    return run


@given(lengths=st.lists(st.integers(0, 16), min_size=4, max_size=4))
def test_padding_round_trips_and_attention_is_its_parts(many_ops, lengths):
    values = np.random.default_rng(sum(lengths)).standard_normal((64, 3), "f")
    x = je.Jagged.from_lengths(np.where(np.arange(64)[:, None] < sum(lengths), values, np.nan), lengths, 64)
    round_trip, in_parts, fused = many_ops(x)
    assert round_trip.to_lists() == x.to_lists()
    assert_close(in_parts, fused)


def test_rows_are_found_among_more_than_one_search_round_covers(implementation):
    lengths = np.zeros(530, int)
    lengths[[0, 511, 512, 529]] = [2, 1, 17, 3]
    x = je.Jagged.from_lengths(np.ones((23, 1), "f"), lengths)
    result = ops.jagged_dense_bmm(
        x, np.arange(530, dtype="f").reshape(-1, 1, 1), implementation=implementation
    )
    assert result.values.ravel().tolist() == np.repeat(np.arange(530), lengths).tolist()


def test_cut_rows_get_exactly_no_gradient(implementation):
    def total(values):
        x = je.Jagged.from_lengths(values, [10, 5, 8])
        return ops.jagged_to_padded_dense(x, 4, implementation=implementation).sum()

    expected = np.concatenate([np.arange(length) < 4 for length in (10, 5, 8)])
    assert jax.grad(total)(jnp.ones(23)).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "float16"])
def test_any_dtype_is_padded(implementation, dtype):
    x = je.Jagged(np.array([1, 0, 1, 1], dtype), [0, 2, 3], padded=True)
    dense = ops.jagged_to_padded_dense(x, 3, 1, implementation=implementation)
    assert (dense.dtype, dense.tolist()) == (dtype, [[1, 0, 1], [1, 1, 1]])
    assert ops.dense_to_jagged(dense, x.offsets, 4, implementation=implementation).values.tolist() == [
        1,
        0,
        1,
        0,
    ]


def test_a_learned_padding_value_gets_its_gradient():
    x = je.Jagged.from_lists([[1.0], [2.0, 3.0, 4.0], []])
    assert jax.grad(lambda fill: ops.jagged_to_padded_dense(x, 2, fill).sum())(0.5) == 3


def test_sums_are_taken_in_float32(implementation):
    ones = je.Jagged(jnp.ones((1000, 1), jnp.bfloat16), [0, 1000])
    assert ops.jagged_sum(ones, implementation=implementation).item() == 1000
    assert ops.jagged_jagged_bmm(ones, ones, implementation=implementation).item() == 1000


def test_maxima_share_ties_and_keep_special_values(implementation):
    def highest(values):
        return ops.jagged_max(je.Jagged(values, [0, 3, 4, 6]), implementation=implementation)

    values = jnp.array([2, 2, 1, -np.inf, 1, np.nan])
    np.testing.assert_array_equal(highest(values), [2, -np.inf, np.nan])
    assert jax.grad(lambda x: highest(x)[0])(values).tolist() == [0.5, 0.5, 0, 0, 0, 0]


def test_integers_are_reduced_exactly():
    x = je.Jagged.from_lists([[2**24, 1], [], [-5, -7]], 6)
    assert (ops.jagged_sum(x).tolist(), ops.jagged_max(x).tolist()) == ([2**24 + 1, 0, -12], [2**24, 0, -5])
    assert ops.jagged_sum(je.Jagged(x.values > 0, x.offsets)).tolist() == [2, 0, 0]


def test_softmax_takes_huge_and_masked_scores(implementation):
    lowest = float(np.finfo("f").min)
    x = je.Jagged.from_lists([[-np.inf] * 40 + [3.0, 3.0], [1e30, 0.0], [lowest, lowest]])
    assert_close(
        ops.jagged_softmax(x, implementation=implementation).values,
        np.array([0] * 40 + [0.5, 0.5, 1, 0, 0.5, 0.5]),
    )


def test_attention_with_very_negative_scores_and_isolated_rows(implementation):
    rng = np.random.default_rng(0)
    q, v = 3 + 0.02 * rng.standard_normal((24, 1, 16), "f"), rng.standard_normal((24, 1, 16), "f")
    v[1:5] = np.nan  # a whole row, which must not reach its neighbours

    def attend(*arrays):
        q, k, v = (je.Jagged(x, [0, 0, 1, 5, 24]) for x in arrays)
        return ops.jagged_attention(q, k, v, 32, scale=1, implementation=implementation).values

    output, pullback = jax.vjp(jax.jit(attend), q, -q, v)
    assert_close(output[5:], attention(q[5:].astype(float), -q[5:], v[5:], 32, 1), 1e-4)
    assert_close(output[0], v[0])
    assert all(np.isfinite(np.delete(x, range(1, 5), 0)).all() for x in pullback(jnp.ones_like(output)))


@pytest.mark.parametrize("masked", [-1e9, np.finfo("f").min])
def test_a_target_whose_values_are_all_masked_takes_their_mean(implementation, masked):
    def pooled(values):
        q, v = (je.Jagged(x, [0, 4]) for x in (np.zeros((4, 1), "f"), values))
        bias = np.full((1, 6, 1), masked, "f")
        return ops.jagged_dense_flash_attention(
            q, np.ones((1, 1, 1)), v, bias, 5, implementation=implementation
        ).sum()

    assert_close(jax.jit(jax.value_and_grad(pooled))(jnp.arange(4.0)[:, None]), (1.5, np.full((4, 1), 0.25)))


def test_under_jit_blocks_of_the_wrong_size_are_reported(implementation):
    @jax.jit
    def run(blocks, y):
        how = {"implementation": implementation}
        return ops.jagged2_softmax(blocks, **how), ops.array_jagged_bmm_jagged_out(blocks, y, **how)

    weights, product = run(
        je.Jagged(np.ones(9, "f"), [0, 1, 4, 8], padded=True),
        je.Jagged(np.ones((9, 1), "f"), [0, 1, 3, 5], padded=True),
    )
    assert all(x.offsets[-1] > x.capacity and np.isnan(x.values).all() for x in (weights, product))


def test_the_mask_matrix_has_a_gradient():
    blocks = je.Jagged(np.array([1, 2, 3, 4, 5, np.nan], "f"), [0, 4, 5], padded=True)
    gradient = jax.grad(lambda m: ops.jagged_dense_elementwise_mul_jagged_out(blocks, m).values.sum())
    assert gradient(jnp.ones((3, 2))).tolist() == [[6, 2], [3, 4], [0, 0]]


def test_integer_times_are_subtracted_exactly(implementation):
    times = je.Jagged.from_lists([[1_700_000_000, 1_700_000_001, 1_700_000_003]])
    assert ops.jagged_self_substraction_jagged_out(times, implementation=implementation).to_lists() == [
        [-1, -3, 0, -2]
    ]


def test_blocks_keep_their_true_stride_when_cut(implementation):
    x = je.Jagged.from_lists([[[1.0], [2.0], [3.0]]])
    assert ops.jagged_jagged_bmm_jagged_out(x, x, 2, implementation=implementation).to_lists() == [
        [1, 2, 0, 2, 4, 0, 0, 0, 0]
    ]


def test_rectangular_blocks_give_their_own_lengths():
    blocks, y = je.Jagged.from_lists([[1.0, 2.0, 3.0], []]), je.Jagged.from_lists([[[10.0]], []])
    assert ops.array_jagged_bmm_jagged_out(blocks, y, None).to_lists() == [[[10], [20], [30]], []]
    cut = jax.jit(lambda *x: ops.array_jagged_bmm_jagged_out(*x, None))(blocks, y)
    assert cut.offsets[-1] > cut.capacity


def test_an_overflow_of_blocks_is_reported_downstream(implementation):
    @jax.jit
    def run(x):
        blocks = ops.jagged_jagged_bmm_jagged_out(x, x, None, 6, implementation=implementation)
        weights = ops.jagged2_softmax(blocks, implementation=implementation)
        return blocks, ops.array_jagged_bmm_jagged_out(weights, x, None, implementation=implementation)

    blocks, result = run(je.Jagged.from_lengths(np.arange(4, dtype="f")[:, None], [2, 2]))
    assert blocks.offsets.tolist() == [0, 4, 8]
    assert result.offsets[-1] > result.capacity
    assert np.isnan(blocks.values).all()
    assert np.isnan(result.values).all()


@pytest.mark.parametrize("lengths", [[2**16, 1], [46_000, 46_000, 9_000]])
def test_block_sizes_past_int32_are_reported(lengths):
    x = je.Jagged.from_lengths(jnp.ones((sum(lengths), 1)), lengths)
    assert jax.jit(lambda x: ops.jagged_jagged_bmm_jagged_out(x, x, 0, 10).offsets[-1])(x) > 10
    with pytest.raises(ValueError, match="past the limit"):
        ops.jagged_jagged_bmm_jagged_out(x, x, None)


def test_float64_is_kept_by_xla():
    with jax.enable_x64():
        check(CASES["attention"], "xla", SMALL, "float64", 1e-7)


def test_x64_keeps_offsets_narrow_and_takes_a_wide_bias():
    with jax.enable_x64():
        x = je.Jagged(np.ones((2, 1), "f"), [0, 2])
        assert jax.eval_shape(lambda x: ops.jagged_slice(x, 0, None), x).offsets.dtype == "int32"
        output = jax.eval_shape(
            lambda x: ops.jagged_dense_flash_attention(x, x.values[:1, None], x, np.zeros((1, 2, 1))), x
        )
        assert output.dtype == "float32"


@pytest.mark.parametrize("implementation", ["pallas"], indirect=True)
def test_first_and_later_tiles_cover_every_row_over_several_rounds(implementation, monkeypatch):
    monkeypatch.setattr("jaxembed.pallas.jagged.matmul._ROUND", 2)
    offsets = np.cumsum([70, 58, 128, 0, 65, 1])  # with padding before and after
    x = np.random.default_rng(0).integers(-3, 4, (offsets[-1] + 66, 1)).astype(jnp.bfloat16)
    dense = np.arange(1, 6).reshape(5, 1, 1).astype(jnp.bfloat16)
    result = ops.jagged_dense_bmm(je.Jagged(x, offsets, padded=True), dense, implementation=implementation)
    factors = np.pad(np.repeat(dense.ravel(), np.diff(offsets)), (70, 66))
    np.testing.assert_array_equal(np.float32(result.values), np.float32(x * factors[:, None]))
