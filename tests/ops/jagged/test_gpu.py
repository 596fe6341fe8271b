"""The jagged kernels at the tile shapes, precisions and sizes that only a real GPU shows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, with_kernels
from jagged_cases import CASES, WITH_KERNELS, Sizes, call, check, draw, value_and_gradients

import jaxembed as je
from jaxembed import ops

pytestmark = pytest.mark.gpu
LARGE = Sizes(x=(0, 1, 300, 64, 129, 257), y=(70, 0, 190, 64, 260, 1), n=280, k=128, m=64)
PRODUCTS = ["times dense", "outer sums", "to blocks", "attention", "causal attention"]


@with_kernels
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_full_tiles_in_bfloat16(implementation, name):
    check(CASES[name], implementation, LARGE, "bfloat16", 3e-2)


@with_kernels
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(
    ("dtype", "k", "m"), [("float16", 256, 200), ("bfloat16", 1, 37), ("float32", 128, 100)]
)
def test_other_dims_at_default_precision(implementation, name, dtype, k, m):
    with jax.default_matmul_precision("default"):
        check(
            CASES[name],
            implementation,
            dataclasses.replace(LARGE, k=k, m=m),
            dtype,
            3e-2 if dtype == "bfloat16" else 1e-2,
        )


@pytest.mark.parametrize("name", [*PRODUCTS, "dense attention"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_tiles_for_short_rows(name, dtype):
    with jax.default_matmul_precision("default"):
        check(CASES[name], "triton", Sizes(n=32, k=64, m=32), dtype, 3e-2 if dtype == "bfloat16" else 1e-2)


@pytest.mark.parametrize(
    ("precision", "exact"), [("default", False), ("highest", True), ("TF32_TF32_F32_X3", True)]
)
def test_precision_chooses_the_arithmetic(precision, exact):
    x = je.Jagged(jnp.full((16, 16), 1 + 2**-15), [0, 16])
    result = ops.jagged_dense_bmm(x, jnp.eye(16)[None], precision=precision, implementation="triton")
    assert result.values[0, 0] == (1 + 2**-15 if exact else 1)


@pytest.mark.parametrize("name", ["outer sums", "to blocks", "causal attention", "softmax"])
def test_two_runs_give_the_same_bits(implementation, name):
    sizes = dataclasses.replace(LARGE, x=LARGE.x * 30, y=LARGE.y * 30)
    values, offsets = draw(CASES[name], sizes, "bfloat16", np.random.default_rng(0))
    output = jax.eval_shape(lambda *x: call(CASES[name], sizes, None, *x), values, offsets)[0]
    run = jax.jit(value_and_gradients(CASES[name], sizes, implementation))
    arguments = values, offsets, jax.random.normal(jax.random.key(0), output.shape, output.dtype)
    assert_same_bits(run(*arguments), run(*arguments))


def test_a_batch_of_70000_rows():
    lengths = np.arange(70_000) % 4
    x = je.Jagged.from_lengths(jnp.arange(lengths.sum(), dtype="float32")[:, None], lengths)
    zeros = je.Jagged(0 * x.values, x.offsets)
    means = np.repeat(np.asarray(x.offsets[:-1]) + (lengths - 1) / 2, lengths)
    np.testing.assert_allclose(
        ops.jagged_attention(zeros, zeros, x, None, implementation="triton").values[:, 0], means, 1e-6
    )
    padded = ops.jagged_to_padded_dense(x, 3, implementation="triton")
    assert_same_bits(ops.dense_to_jagged(padded, x.offsets, implementation="triton").values, x.values)


@with_kernels
def test_values_past_element_two_to_the_31(implementation):
    capacity, dim = 2**24 + 64, 128

    @jax.jit
    def far_ends(offsets, last):
        x = je.Jagged(jnp.zeros((capacity, dim), jnp.bfloat16).at[-2:].set(last), offsets)
        return [
            ops.jagged_to_padded_dense(x, 2)[-1],
            ops.jagged_dense_bmm(
                x, jnp.eye(dim, dtype=jnp.bfloat16)[None], implementation=implementation
            ).values[-2:],
            ops.jagged_attention(x, x, x, None).values[-2:],
            ops.jagged_softmax(x).values[-2:] * 2 * last,
            ops.jagged_jagged_bmm(x, x, implementation=implementation)[0, 1:2].repeat(2, 0) / 2,
        ]

    last = jnp.arange(dim, dtype=jnp.bfloat16)[None]
    assert all((x == last).all() for x in far_ends(jnp.array([capacity - 2, capacity]), last))


def test_a_declined_head_dim_moves_on_unless_named():
    x = je.Jagged(jnp.ones((2, 300)), [0, 2])
    with pytest.raises(NotImplementedError, match="dim up to 256"):
        ops.jagged_attention(x, x, x, None, implementation="triton")
    with pytest.warns(RuntimeWarning, match="dim up to 256"):
        assert (ops.jagged_attention(x, x, x, None).values == 1).all()
