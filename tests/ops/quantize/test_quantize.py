"""MX4 and row-wise integers on every implementation, against NumPy loops."""

import functools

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

from jaxembed import ops
from jaxembed.ops.quantize.bits import divide

KEY = jax.random.key(0)
LARGEST = np.finfo(np.float32).max


def draw(shape, dtype="float32", exponents=(-12, 8)):
    """Rows of very different sizes."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * 2.0 ** rng.uniform(*exponents, (*shape[:-1], 1))).astype(dtype)


def mx4_trip(x, implementation, size=32, format="e2m1", dtype="float32", **options):
    both = {"format": format, "implementation": implementation}
    packed = ops.quantize_mx4(x, size, **both, **options)
    return np.asarray(ops.dequantize_mx4(packed, size, dtype, dim=np.shape(x)[-1], **both))


def rowwise_trip(x, implementation, bits, dtype="float32", **options):
    options["implementation"] = implementation
    packed = ops.quantize_rowwise(x, bits, **options)
    return np.asarray(ops.dequantize_rowwise(packed, bits, dtype, dim=np.shape(x)[-1], **options))


@pytest.mark.parametrize(
    ("shape", "size", "rounding", "format", "dtype"),
    [
        ((33,), 32, "even", "e2m1", "float32"),
        ((70, 64), 32, "even", "e2m1", "bfloat16"),
        ((3, 5, 1), 8, "ceil", "e2m1", "float16"),
        ((9, 100), 10, "floor", "e2m1", "float32"),
        ((9, 100), 24, "nearest", "e2m1", "float32"),
        ((5, 1280), 128, "even", "e3m0", "float16"),
        ((40, 5), 16, "nearest", "e3m0", "bfloat16"),
    ],
)
def test_mx4(implementation, shape, size, rounding, format, dtype):
    x = draw(shape, dtype, (-12, 8) if dtype == "float16" else (-110, 120))
    packed = ops.quantize_mx4(x, size, rounding, format=format, implementation=implementation)
    assert_same_bits(packed, each_row(oracle.mx4_bytes, x, size, rounding, format))
    decoded = ops.dequantize_mx4(packed, size, dtype, format=format, implementation=implementation)
    assert_same_bits(decoded, each_row(oracle.mx4_values, packed, size, format).astype(dtype))
    assert mx4_trip(x, implementation, size, format, dtype, rounding=rounding).shape == shape


@pytest.mark.parametrize("format", oracle.GRIDS)
def test_mx4_at_and_beside_every_tie(implementation, format):
    grid = oracle.GRIDS[format]
    points = np.r_[grid, (grid[1:] + grid[:-1]) / 2, 4 * 2**0.5, 7, 12].astype("f")
    points = np.r_[points, np.nextafter(points, np.float32(99)), np.nextafter(points, np.float32(0))]
    x = np.zeros((2, len(points), 8), "f")
    x[..., 0], x[..., 1], x[0, :, 2] = points, -points, grid[-2]  # in the second half, they set the scale
    x = np.concatenate([x, x * np.float32(2.0**-127)])
    for rounding in ("even", "nearest", "floor", "ceil"):
        packed = ops.quantize_mx4(x, 8, rounding, format=format, implementation=implementation)
        assert_same_bits(packed, each_row(oracle.mx4_bytes, x, 8, rounding, format))


@pytest.mark.parametrize("format", oracle.GRIDS)
def test_mx4_decodes_every_code_at_every_scale(implementation, format):
    packed = np.array([[*bytes.fromhex("1032547698badcfe"), scale] for scale in range(256)], np.uint8)
    expected = each_row(oracle.mx4_values, packed[:255], 16, format)
    for dtype in ("float32", "float16"):
        how = {"dtype": dtype, "format": format, "implementation": implementation}
        decoded = jax.jit(functools.partial(ops.dequantize_mx4, group_size=16, **how))(packed)
        most = float(jnp.finfo(dtype).max)
        lost = (abs(expected) > 2**16) & (dtype == "float16")  # 65,504 itself may be rounded up to that
        assert (np.isnan(decoded[:255]) == lost).all()
        assert_same_bits(np.asarray(decoded)[:255][~lost], expected.clip(-most, most).astype(dtype)[~lost])
        assert np.isnan(decoded[255]).all()


def test_mx4_keeps_what_is_not_finite_to_its_group(implementation):
    x = np.ones((4, 64), "f")
    x[:, 40] = np.nan, np.inf, -np.inf, -np.nan
    for options in ({}, {"key": KEY, "rounding": "stochastic"}):
        decoded = mx4_trip(x, implementation, **options)
        assert (decoded[:, :32] == 1).all()
        assert np.isnan(decoded[:, 32:]).all()


def test_mx4_at_the_ends_of_float32(implementation):
    x = np.repeat(np.array([[2.0**-126], [2.0**-128], [0], [LARGEST]], "f"), 32, 1)
    assert_same_bits(mx4_trip(x, implementation), np.minimum(x, np.float32(6 * 2.0**125)))


@pytest.mark.parametrize(
    ("format", "rounding"), [("e2m1", "floor"), ("e2m1", "stochastic"), ("e3m0", "even")]
)
def test_mx4_with_a_key_is_unbiased(implementation, format, rounding):
    row = np.array([1, 2, 4, 0.1, -0.3, 2.2, -5.9, 7.7], "f")
    x, options = np.tile(row, (4096, 1)), {"format": format, "rounding": rounding, "key": KEY}
    decoded = mx4_trip(x, implementation, 8, **options)
    assert (decoded[:, :3] == row[:3]).all()
    assert (abs(decoded.mean(0, dtype=float) - row) <= 4 * decoded.std(0) / 64).all()
    assert abs(np.corrcoef(decoded[:, 3:].T) - np.eye(5)).max() < 0.06
    assert_same_bits(decoded, mx4_trip(x, "xla", 8, **options))
    assert (decoded != mx4_trip(x, implementation, 8, **options | {"key": jax.random.key(1)})).any()


@pytest.mark.parametrize(
    ("format", "largest", "share"), [("e2m1", 1.4, 0), ("e2m1", 1.9, 0.8), ("e3m0", 1.3, 0.3)]
)
def test_a_stochastic_mx4_scale_goes_up_as_often_as_in_fbgemm(implementation, format, largest, share):
    options = {"format": format, "key": KEY, "stochastic_casting": False, "implementation": implementation}
    scales = ops.quantize_mx4(np.full((4096, 8), largest), 8, "stochastic", **options)[:, -1]
    assert (scales.astype(int) - 127 + int(format[1])).mean() == pytest.approx(share, abs=0.03)


@given(arrays("f", (3, 20), elements=st.floats(-(2.0**126), 2.0**126, width=32)))
def test_an_mx4_value_is_within_a_quarter_of_its_groups_largest(implementation, x):
    error = abs(mx4_trip(x, implementation, 20).astype(float) - x)
    assert (error <= np.maximum(abs(x).max(1, keepdims=True) / 4, 2.0**-129)).all()


def test_fake_quantizing_passes_gradients_straight_through(implementation):
    x, cotangent = draw((2, 3, 33), "bfloat16")
    fake = functools.partial(ops.fake_quantize_mx4, implementation=implementation)
    value, pullback = jax.vjp(jax.jit(fake), x)
    assert_same_bits((value, *pullback(cotangent)), (mx4_trip(x, "xla", dtype="bfloat16"), cotangent))


@pytest.mark.parametrize(
    ("shape", "bits", "scale_dtype", "dtype", "options"),
    [
        ((70, 128), 8, "float32", "float32", {}),
        ((70, 128), 4, "float16", "bfloat16", {}),
        ((5,), 8, "float32", "float16", {"alignment": 4}),
        ((2, 3, 5), 8, "float16", "float32", {"scale_first": True}),
        ((9, 1), 2, "float16", "float32", {}),
        ((9, 2), 4, "float32", "float32", {"alignment": 16, "scale_first": True}),
        ((9, 101), 2, "float16", "float16", {}),
        ((3, 1280), 4, "float16", "float32", {}),
        ((2, 8195), 4, "float16", "float32", {}),
    ],
)
def test_rowwise(implementation, shape, bits, scale_dtype, dtype, options):
    x, options = draw(shape, dtype), options | {"scale_dtype": scale_dtype}
    packed = ops.quantize_rowwise(x, bits, implementation=implementation, **options)
    assert_same_bits(packed, each_row(oracle.rowwise_bytes, x, bits, **options))
    decoded = rowwise_trip(x, implementation, bits, dtype, **options)
    expected = each_row(oracle.rowwise_values, packed, shape[-1], bits, **options)
    assert decoded.dtype == dtype
    bound = float(jnp.finfo(dtype).eps) * 2 * abs(expected).max(-1, keepdims=True) + 2.0**-25 * (
        dtype == "float16"
    )
    assert (abs(decoded.astype(float) - expected) <= bound).all()


@pytest.mark.parametrize("implementation", ["xla", "triton"], indirect=True)  # Pallas has no such kernel
@pytest.mark.parametrize("bits", [8, 4, 2])
@given(x=arrays("f", (3, 7), elements=st.floats(-30_000, 30_000, width=32)))
def test_a_rowwise_value_is_within_half_a_step(implementation, bits, x):
    half_step = np.ptp(x, axis=1, keepdims=True) / (2**bits - 1) / 2
    largest = abs(x).max(1, keepdims=True)
    rounding = largest * 2.0**-21 + 2.0**-100 if bits == 8 else largest * 2.0**-9 + 2.0**-21  # of the fields
    assert (abs(rowwise_trip(x, implementation, bits) - x) <= half_step + rounding).all()


def traced_rowwise_trip(x, implementation, bits, dtype="float32", min_max=None):
    @jax.jit
    def run(x, min_max):
        packed = ops.quantize_rowwise(x, bits, min_max=min_max, implementation=implementation)
        return ops.dequantize_rowwise(packed, bits, dtype, implementation=implementation)

    return np.asarray(run(x, min_max))


def test_rowwise_rows_of_extreme_ranges(implementation):
    x = np.array([[-70_000, 0, 1, 2], [0, 2e9, 3e9, 4e9], [0.375] * 4, [0, 1e-8, 2e-8, 3e-8]], "f")
    narrow, wide = (traced_rowwise_trip(x, implementation, bits) for bits in (4, 8))
    assert np.isnan(narrow).tolist() == [[lost] * 4 for lost in (True, True, False, False)]
    assert (*narrow[2], *wide[2]) == (0.375,) * 8
    assert (abs(wide - x) <= np.ptp(x, axis=1, keepdims=True) / 500).all()
    assert (np.isnan(traced_rowwise_trip(x, implementation, 8, "float16")) == (abs(x) > 65_504)).all()
    ends = np.float16([[-65_504, 65_504]])
    assert_same_bits(rowwise_trip(ends, implementation, 4, "float16"), ends)
    assert np.isnan(traced_rowwise_trip(x[2:3], implementation, 4, min_max=np.float32([[1, 0]]))).all()


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning", "ignore:invalid value:RuntimeWarning")
def test_a_row_whose_range_overflows_float32_decodes_as_nan(implementation):
    x = np.array([[-1e38, 0, 1e38, 2e38], [-LARGEST, 0, 1e38, LARGEST]], "f")
    widest, too_wide = traced_rowwise_trip(x, implementation, 8)
    np.testing.assert_allclose(widest, x[0], atol=3e38 / 500)
    assert np.isnan(too_wide).all()


@pytest.mark.filterwarnings("ignore:All-NaN slice:RuntimeWarning")  # from the interpreter
@pytest.mark.parametrize(("bits", "dim"), [(8, 6), (4, 16), (8, 8200)])
def test_rowwise_keeps_what_is_not_finite_to_its_row(implementation, bits, dim):
    x = np.ones((5, dim), "f")
    x[1:4, -1], x[4] = (np.nan, np.inf, -np.inf), np.nan
    for min_max in (None, np.tile([1, 2], (5, 1))):
        packed = ops.quantize_rowwise(x, bits, min_max=min_max, implementation=implementation)
        assert_same_bits(packed, ops.quantize_rowwise(x, bits, min_max=min_max, implementation="xla"))
        decoded = ops.dequantize_rowwise(packed, bits, "float16", implementation=implementation)
        assert (decoded[0] == 1).all()
        assert np.isnan(decoded[1:]).all()


def test_rowwise_parts_of_different_dims(implementation):
    parts = [draw((3, dim)) for dim in (8, 3, 12)]
    joined = np.hstack([ops.quantize_rowwise(x, 4) for x in parts])
    decoded = ops.dequantize_rowwise(joined, 4, dim=[8, 3, 12], implementation=implementation)
    assert_same_bits(decoded, np.hstack([rowwise_trip(x, "xla", 4) for x in parts]))


@pytest.mark.parametrize("shape", [(0,), (0, 40), (3, 0), (2, 0, 8)])
def test_nothing_to_quantize(implementation, shape):
    x = np.zeros(shape, "f")
    assert_same_bits([mx4_trip(x, implementation), rowwise_trip(x, implementation, 4)], [x, x])


@pytest.mark.parametrize("transform", ["vmap", "scan of checkpoint", "shard_map"])
def test_transformations(implementation, transform):
    def one(x):
        how = {"implementation": implementation}
        rounded = ops.dequantize_rowwise(ops.quantize_rowwise(x, 4, **how), 4, **how)
        return (ops.fake_quantize_mx4(x, 8, key=KEY, **how) * rounded).sum(-1)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    mapped = {
        "vmap": jax.vmap(one),
        "scan of checkpoint": functools.partial(jax.lax.map, jax.checkpoint(one)),
        "shard_map": jax.shard_map(one, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")),
    }[transform]
    x = draw((2, 3, 8))
    assert_same_bits(jax.jit(jax.grad(lambda x: mapped(x).sum()))(x), rowwise_trip(x, "xla", 4))


def test_division_is_correctly_rounded():
    a, b = draw((2, 200_000, 1), exponents=(-50, 50))
    assert_same_bits(jax.jit(divide)(a, abs(b)), a / abs(b))
    assert_same_bits(jax.jit(lambda a: divide(a, 255))(a), a / np.float32(255))
