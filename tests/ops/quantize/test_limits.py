"""Values that a format cannot hold: an error with concrete inputs, and NaN under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxembed as je
from jaxembed import ops

NORMAL = np.random.default_rng(0).standard_normal((40, 18), "f")


def table(values):
    return je.Tables.from_arrays({"t": values})


def lost_rows(tables):
    lost = np.isnan(tables.to_arrays()["t"])
    assert (lost.any(1) == lost.all(1)).all()
    return np.flatnonzero(lost.any(1)).tolist()


@pytest.mark.parametrize("format", ["int8", "fp8", "float16", "int4"])
def test_rows_that_do_not_fit_are_looked_up_as_nan(implementation, format):
    values = NORMAL[:6].copy()
    values[1:4, 5] = -1e6, np.nan, np.inf

    @jax.jit
    def run(values):
        tables = table(values).quantize(format).assign("t", [4], values[1:2])
        return tables, je.lookup(tables, je.Jagged.from_lists(np.c_[:6]), implementation=implementation)

    tables, pooled = run(values)
    assert lost_rows(tables) == [1, 2, 3, 4]
    np.testing.assert_allclose(pooled, tables.to_arrays()["t"], atol=1e-6)
    with jax.disable_jit(), pytest.raises(ValueError, match=r"Row 1 of table 't' holds -1e\+06"):
        run(values)


def test_fbgemm_is_not_given_fp8_rows_of_nan():
    with pytest.raises(ValueError, match="Table 't' has rows of NaN"):
        jax.jit(lambda x: table(x).quantize("fp8"))(NORMAL * 1e3).to_fbgemm()


@pytest.mark.parametrize(
    ("format", "scale"), [("fp8", 1e-3), ("int8", 1e-7), ("int4", 1e-6), ("float16", 1e-7)]
)
def test_a_table_of_small_values_is_refused_but_not_a_few_small_rows(format, scale):
    quantize = jax.jit(lambda x: table(x).quantize(format))
    small, few = NORMAL * np.float32(scale), np.where(np.c_[:40] < 8, NORMAL * np.float32(1e-12), NORMAL)
    sparse = small * (np.c_[:40] < 3)
    assert [lost_rows(quantize(x)) for x in (small, few, sparse, 0 * small)] == [
        [*range(40)],
        [],
        [0, 1, 2],
        [],
    ]
    with pytest.raises(ValueError, match=r'Most rows of table .t.*"bfloat16"'):
        table(small).quantize(format)


def test_what_is_not_refused_is_precise():
    """At every scale, the typical row is within its format's error of its largest value, or is NaN."""
    for format, error in {"fp8": 2**-4, "int8": 2**-7, "int4": 2**-3, "float16": 2**-8}.items():
        trip = jax.jit(lambda x, format=format: table(x).quantize(format).to_arrays()["t"])
        for exponent in range(-30, 4):
            values = NORMAL * np.float32(2.0**exponent)
            errors = abs(np.asarray(trip(values)) - values).max(1) / abs(values).max(1)
            assert not np.median(errors) > error, (format, exponent)
            assert exponent < (-6 if format == "fp8" else -17) or np.isfinite(errors).all()


def test_small_values_may_keep_their_dtype():
    tables = table((NORMAL * 1e-7).astype("float16"))
    assert (tables.quantize("float16").to_arrays()["t"] == tables.to_arrays()["t"].astype("f")).all()


def test_small_rows_are_assigned_among_ordinary_ones_but_cannot_make_up_a_table():
    assign = jax.jit(lambda tables, ids: tables.assign("t", ids, NORMAL[:30] * 1e-3))
    ordinary, empty = table(NORMAL).quantize("fp8"), table(0 * NORMAL).quantize("fp8")
    few, most = np.where(np.arange(30) < 3, np.arange(30), -1), np.arange(30)
    assert lost_rows(assign(ordinary, few)) == []
    assert lost_rows(assign(ordinary, most)) == most.tolist()
    assert lost_rows(assign(empty, few)) == [0, 1, 2]
    with jax.disable_jit(), pytest.raises(ValueError, match=r"`rows\[0\]` reaches only"):
        assign(empty, few)


def through(codec, dtype="float32"):
    return lambda x: codec.decode(codec.encode(x), x.shape[-1], dtype)


TRIPS = {
    "hfp8": (lambda x: ops.dequantize_hfp8(ops.quantize_hfp8(x)), 241, "these floats end at 240"),
    "fp8 rows": (lambda x: ops.dequantize_fp8_rowwise(ops.quantize_fp8_rowwise(x)), 1e38, r"end at 2\*\*125"),
    "int4": (lambda x: ops.dequantize_rowwise(ops.quantize_rowwise(x, 4), 4), -7e4, r"`x\[1, 0\]` is -70000"),
    "float16": (through(ops.Codec("float16", loss_scale=128)), 512, "ends at 511.75"),
    "unscaled": (through(ops.Codec("fp8", row_dim=None)), 1, "end at 0.9375"),
    **{
        f"{x} to float16": (through(ops.Codec(x), "float16"), 1e6, "where float16 ends")
        for x in ("bfloat16", "fp8", "int8", "mx4")
    },
}


@pytest.mark.parametrize("name", TRIPS)
def test_a_value_that_is_too_large(name):
    trip, value, message = TRIPS[name]
    x = np.full((3, 4), 0.5, "f")
    x[1:, 0] = value, np.nan
    decoded = jax.jit(trip)(x)
    np.testing.assert_allclose(decoded[0], 0.5, 0.01)
    assert np.isnan(decoded[1:, 0]).all()
    with jax.disable_jit(), pytest.raises(ValueError, match=message):
        jax.jit(trip)(x)


def test_a_gradient_that_is_too_large_to_send():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def exchange(x):
        return ops.quantized_all_to_all(x, "x", 0, 0, forward=ops.Codec("float16", loss_scale=128))

    gradient = jax.jit(jax.grad(lambda x: exchange(x) @ jnp.float32([1, 1000, 1, 1])))
    np.testing.assert_array_equal(gradient(np.ones(4, "f")), [1, 1, np.nan, 1])
    with jax.disable_jit(), pytest.raises(Exception, match=r"this codec ends at 511\.75"):
        jax.block_until_ready(gradient(np.ones(4, "f")))


def test_padded_fp8_rows_of_another_dim():
    packed = ops.quantize_fp8_rowwise(np.ones(7), row_dim=4)
    assert np.isnan(jax.jit(lambda x: ops.dequantize_fp8_rowwise(x, row_dim=4, dim=8))(packed)).all()
