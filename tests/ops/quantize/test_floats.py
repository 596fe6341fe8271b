"""8-bit floats and MSFP, against NumPy loops; and the errors of all quantizing ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantize_oracle as oracle
from helpers import assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from quantize_oracle import each_row

import jaxembed as je
from jaxembed import ops

X = (np.random.default_rng(0).standard_normal((6, 41)) * 8.0 ** np.arange(-4, 2)[:, None]).astype("f")


@pytest.mark.parametrize(
    ("exponent_bits", "bias", "most"),
    [
        (4, 7, 240),
        (4, 7, 480),
        (4, 15, 0.9375),
        (4, 0, 1000),
        (5, 31, 0.875),
        (5, 15, 114688),
        (1, 0, 3),
        (6, 120, 1e-17),
    ],
)
def test_hfp8_at_and_beside_every_tie(exponent_bits, bias, most):
    codes = np.arange(256, dtype=np.uint8)
    grid = oracle.hfp8_values(codes, exponent_bits, bias).astype("f")
    assert_same_bits(ops.dequantize_hfp8(codes, exponent_bits, bias, max_value=float(grid.max())), grid)
    x = np.r_[grid, (grid[1:] + grid[:-1]) / 2, 1e38, -1e38].astype("f")
    x = np.r_[x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(0))]
    encode = jax.jit(ops.quantize_hfp8, static_argnums=(1, 2, 3))
    assert_same_bits(encode(x, exponent_bits, bias, most), oracle.hfp8_bytes(x, exponent_bits, bias, most))


def test_hfp8_by_default_is_a_jax_type():
    assert_same_bits(ops.quantize_hfp8(X).view(jnp.float8_e4m3fn), X.astype(jnp.float8_e4m3fn))


@pytest.mark.parametrize(("format", "dtype"), [("e4m3", "float32"), ("e5m2", "bfloat16")])
def test_fp8_rowwise(format, dtype):
    packed = jax.jit(ops.quantize_fp8_rowwise, static_argnums=1)(X.astype(dtype), format)
    assert_same_bits(packed, each_row(oracle.fp8_bytes, X.astype(dtype), format, 44))
    assert ops.dequantize_fp8_rowwise(packed, format).shape == (6, 44)


@pytest.mark.parametrize(("x", "marks"), [(X, [-2, -1, 7]), (X[0, :32], [-1, 0]), (X[:, :32], [-2, 0])])
def test_padded_fp8_rowwise(x, marks):
    packed = np.array(ops.quantize_fp8_rowwise(x, row_dim=16))
    decoded = ops.dequantize_fp8_rowwise(packed, row_dim=16)
    np.testing.assert_allclose(decoded, x, rtol=2**-4, atol=1e-6)
    joined = np.concatenate([packed, packed], -1)
    decode = jax.jit(lambda y: ops.dequantize_fp8_rowwise(y, row_dim=16, dim=2 * x.shape[-1]))
    np.testing.assert_allclose(decode(joined), np.tile(decoded, 2), rtol=3e-7)
    assert (packed.view("i")[..., 5::6] == marks).all()
    packed.view("i")[..., 5::6] = 0
    assert_same_bits(packed, each_row(oracle.fp8_bytes, x, "e4m3", 16))


@pytest.mark.parametrize(
    ("format", "relative", "of_largest"), [("e4m3", 2**-4, 2**-17), ("e5m2", 2**-3, 2**-32)]
)
@given(x=arrays("f", (3, 7), elements=st.floats(-(2.0**125), 2.0**125, width=32)))
def test_an_fp8_value_keeps_its_first_bits(format, relative, of_largest, x):
    decoded = np.asarray(
        ops.dequantize_fp8_rowwise(ops.quantize_fp8_rowwise(x, format), format, dim=7), float
    )
    assert (abs(decoded - x) <= relative * abs(x) + of_largest * (abs(x).max(1, keepdims=True) + 1e-20)).all()


def test_fp8_keeps_what_is_not_finite_to_its_row():
    x = np.array([[0, 0], [1, np.nan], [1, -np.inf]], "f")
    decoded = ops.dequantize_fp8_rowwise(ops.quantize_fp8_rowwise(x), dim=2)
    np.testing.assert_array_equal(decoded, [[0, 0], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize("options", [(16, 3, 7, 20.0), (1, 1, 15, 1e9), (100, 7, 3, 240.0)])
def test_msfp(options):
    value, pullback = jax.vjp(lambda x: ops.fake_quantize_msfp(x, *options), X)
    np.testing.assert_array_equal(value, each_row(oracle.msfp_values, X, *options))
    assert_same_bits(pullback(X), [X])


def test_msfp_keeps_what_is_not_finite_to_its_box():
    value = ops.fake_quantize_msfp([1, np.nan, 2, 3, -np.inf, 1], 2, 3, 15, 100)
    np.testing.assert_array_equal(value, [np.nan, np.nan, 2, 3, np.nan, np.nan])


@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0)])
@pytest.mark.parametrize("row_dim", [None, 16])
def test_nothing_to_quantize(shape, row_dim):
    x = np.zeros(shape, "f")
    packed = ops.quantize_fp8_rowwise(x, row_dim=row_dim)
    assert_same_bits(ops.dequantize_fp8_rowwise(packed, row_dim=row_dim, dim=shape[-1]), x)
    assert_same_bits(
        [ops.fake_quantize_msfp(x, 4, 3, 7, 9.0), ops.dequantize_hfp8(ops.quantize_hfp8(x))], [x, x]
    )


BYTES = np.zeros((2, 34), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize_mx4(1.0), "`x` is a scalar"),
        (lambda: ops.quantize_mx4(X * 1j), "`x` has dtype complex64"),
        (lambda: ops.quantize_mx4(je.Jagged(X, [0, 6])), "pass its `values`"),
        (lambda: ops.quantize_mx4(X, 7), "`group_size` must be an even number from 8 to 128"),
        (lambda: ops.quantize_mx4(X, 256), "`group_size` must be an even number from 8 to 128"),
        (lambda: ops.quantize_mx4(X, rounding="up"), "`rounding` must be one of"),
        (lambda: ops.quantize_mx4(X, format="e1m2"), "`format` must be one of"),
        (lambda: ops.quantize_mx4(X, rounding="stochastic"), "needs a `key`"),
        (lambda: ops.quantize_mx4(X, key=3), "`key`"),
        (lambda: ops.quantize_mx4(X[:0], implementation="cuda"), "`implementation` must be"),
        (lambda: ops.dequantize_mx4(BYTES.view(np.int8)), "`packed` has dtype int8"),
        (lambda: ops.dequantize_mx4(BYTES, 16), "34 bytes, which is no multiple of the 9"),
        (lambda: ops.dequantize_mx4(BYTES, dim=32), "`dim` is 32, which takes 17 bytes"),
        (lambda: ops.dequantize_mx4(BYTES, dtype=int), "`dtype`"),
        (lambda: ops.quantize_rowwise(X, 3), r"`bits` must be one of \(8, 4, 2\)"),
        (lambda: jax.jit(ops.quantize_rowwise)(X, 4), "make it a static argument"),
        (lambda: ops.quantize_rowwise(X, scale_dtype="bfloat16"), "`scale_dtype`"),
        (lambda: ops.quantize_rowwise(X, min_max=[0, 1]), r"a pair for each row of `x`: \(6, 2\)"),
        (lambda: ops.quantize_rowwise(X[0], min_max=[1, 0]), "falling order"),
        (lambda: ops.dequantize_rowwise(BYTES[:, :7]), "7 bytes, but a row has 8"),
        (lambda: ops.dequantize_rowwise(BYTES, dim=[4, 4]), "takes 24 bytes"),
        (lambda: ops.quantize_hfp8(X, 7), "`exponent_bits` must be one of"),
        (lambda: ops.quantize_hfp8(X, max_value=500), "these floats end at 480"),
        (lambda: ops.quantize_hfp8(X, bias=121), "`bias` is 121"),
        (lambda: ops.quantize_fp8_rowwise(X, row_dim=6), "multiple of 4"),
        (lambda: ops.dequantize_fp8_rowwise(BYTES, row_dim=16), "no whole rows of 16"),
        (lambda: ops.dequantize_fp8_rowwise(BYTES[:, :24], row_dim=16, dim=9), "holds 16 values"),
        (
            lambda: jax.jit(lambda y: ops.dequantize_fp8_rowwise(y, row_dim=16))(BYTES[:, :24]),
            "`dim` is required",
        ),
        (lambda: ops.fake_quantize_msfp(X, 4, 3, 7, -1), "`max_value` must be a positive"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_scaled_fp8_has_the_same_bytes_with_64_bit_types_on():
    x = np.linspace(-3, 5, 20, dtype="f").reshape(2, 10)
    expected = np.asarray(jax.jit(ops.quantize_fp8_rowwise)(x))
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jax.jit(ops.quantize_fp8_rowwise)(x), expected)
