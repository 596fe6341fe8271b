"""The communication codec, and the collectives around it on four CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits

from jaxembed import ops

# The error of a value, as a share of the largest that shares its scale.
ERRORS = {
    "float32": 0,
    "bfloat16": 2**-8,
    "float16": 2**-11,
    "fp8": 2**-4,
    "fp8_e5m2": 2**-3,
    "int8": 2**-7,
    "mx4": 0.25,
}
X = np.random.default_rng(0).standard_normal((4, 8, 12), "f")  # an array for each device


@pytest.mark.parametrize("format", ERRORS)
def test_any_last_dim_comes_back(format):
    codec = ops.Codec(format)
    trip = jax.jit(lambda x: (encoded := codec.encode(x), codec.decode(encoded, x.shape[-1])))
    for x in (X.reshape(3, -1)[:, :45], X[:0], X[..., :0]):
        encoded, decoded = trip(x)
        assert (encoded.dtype, encoded.shape) == (
            codec.dtype,
            (*x.shape[:-1], codec.encoded_size(x.shape[-1])),
        )
        assert_close(decoded, x, ERRORS[format] * abs(X).max())
    x = np.zeros((3, 45), "f")
    x[:, 40] = 3e38, np.nan, -np.inf
    assert np.isfinite(trip(x)[1][:, 40]).tolist() == [
        format not in ("float16", "fp8", "fp8_e5m2"),
        False,
        False,
    ]


def test_a_loss_scale_keeps_small_gradients():
    plain, scaled = ops.Codec(jnp.float16), ops.Codec("float16", loss_scale=2**20)
    assert not plain.decode(plain.encode(X * 1e-9), 12).any()
    np.testing.assert_allclose(scaled.decode(scaled.encode(X * 1e-9), 12), X * 1e-9, rtol=1e-3, atol=1e-13)


def sent(format, x):
    """`x` after it has travelled alone."""
    codec = ops.Codec(format)
    return np.asarray(codec.decode(codec.encode(x.ravel()), x.size)).reshape(x.shape)


def all_to_all(format, x, split, concat):
    parts = [[sent(format, part) for part in np.split(local, 4, split)] for local in x]
    return np.stack([np.concatenate([parts[i][j] for i in range(4)], concat) for j in range(4)])


def all_gather(format, x, axis):
    return np.stack([np.concatenate([sent(format, local) for local in x], axis)] * 4)


def psum_scatter(format, x, axis):
    return np.sum([[sent(format, part) for part in np.split(local, 4, axis)] for local in x], axis=0)


def on_devices(function, names="x", **options):
    """Maps over the first axis, with a device for each entry."""
    devices = np.array(jax.devices("cpu")[:4])
    mesh = (
        jax.sharding.Mesh(devices, (names,))
        if names == "x"
        else jax.sharding.Mesh(devices.reshape(2, 2), names)
    )
    spec = jax.P(names)
    return jax.jit(
        jax.shard_map(lambda x: function(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec, **options)
    )


COLLECTIVES = {
    "all_to_all": (ops.quantized_all_to_all, (0, 1), all_to_all, lambda f, x: all_to_all(f, x, 1, 0)),
    "all_to_all on one axis": (
        ops.quantized_all_to_all,
        (-1, -1),
        all_to_all,
        lambda f, x: all_to_all(f, x, 1, 1),
    ),
    "all_gather": (ops.quantized_all_gather, (1,), all_gather, lambda f, x: psum_scatter(f, x, 1)),
    "psum_scatter": (ops.quantized_psum_scatter, (0,), psum_scatter, lambda f, x: all_gather(f, x, 0)),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize(
    ("forward", "backward", "names"), [("mx4", "int8", "x"), ("bfloat16", None, ("x", "y"))]
)
def test_values_and_gradients_travel_in_their_own_formats(name, forward, backward, names):
    collective, axes, there, back = COLLECTIVES[name]
    run = on_devices(lambda x: collective(x, names, *axes, forward=forward, backward=backward), names)
    value, pullback = jax.vjp(run, X)
    cotangent = np.random.default_rng(1).standard_normal(value.shape, "f")
    assert_close(value, there(forward, X, *axes), 1e-6)
    assert_close(pullback(cotangent)[0], back(backward or forward, cotangent), 1e-6)


@pytest.mark.parametrize("options", [{}, {"check_vma": False}])
def test_float32_gives_what_jax_does(options):
    def ours(x):
        x = ops.quantized_all_to_all(x, "x", 1, 0, forward="float32")
        x = ops.quantized_psum_scatter(x, "x", forward=ops.Codec("float32"))
        return ops.quantized_all_gather(x, "x", 1, forward=jnp.float32)

    def stock(x):
        x = jax.lax.psum_scatter(jax.lax.all_to_all(x, "x", 1, 0, tiled=True), "x", tiled=True)
        return jax.lax.all_gather(x, "x", axis=1, tiled=True)

    assert_close(*(on_devices(function, **options)(X) for function in (ours, stock)), 1e-6)


def test_only_encoded_bytes_cross():
    run = on_devices(lambda x: ops.quantized_all_to_all(x, "x", 0, 0, forward="mx4", backward="int8"))
    text = jax.jit(jax.value_and_grad(lambda x: (run(x) ** 2).sum())).lower(X).as_text()
    crossings = [line.rpartition("-> ")[2] for line in text.splitlines() if "stablehlo.all_to_all" in line]
    assert [x.split()[0] for x in crossings] == ["tensor<4x17xui8>", "tensor<4x40xui8>"]


def test_a_value_that_all_devices_share_gets_the_sum_of_their_gradients():
    def loss(shared):
        return on_devices(lambda x: ops.quantized_all_gather(shared, "x", forward="float16"))(X).sum()

    assert_same_bits(jax.grad(loss)(X[0].astype(jnp.bfloat16)), np.full((8, 12), 16, jnp.bfloat16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Codec("int4"), "`format` must be one of"),
        (lambda: ops.Codec("mx4", row_dim=7), "`row_dim` must be an even number"),
        (lambda: ops.Codec("int8", row_dim=None), "`row_dim`"),
        (lambda: ops.Codec("int8", loss_scale=2), "`loss_scale` is for float16 and bfloat16"),
        (lambda: ops.Codec("mx4").decode(np.zeros(17, np.uint8), 33), "33 values are 34 of uint8"),
        (
            lambda: on_devices(lambda x: ops.quantized_psum_scatter(x[1:], "x", forward="fp8"))(X),
            "among 4 devices",
        ),
        (
            lambda: on_devices(lambda x: ops.quantized_all_gather(x, "x", 2, forward="fp8"))(X),
            "`axis` must be",
        ),
        (
            lambda: on_devices(lambda x: ops.quantized_all_gather(x, "x", forward="e4"))(X),
            "`forward` must be",
        ),
        (lambda: ops.quantized_all_gather(np.arange(3), "x", forward="float32"), "`x` has dtype int"),
        (lambda: ops.quantized_all_gather(X, "x", forward="fp8"), "inside jax.shard_map"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
