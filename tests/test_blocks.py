"""The HSTU and SASRec blocks, against their formulas on one unpadded sequence at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

import jaxembed as je

DIM, HEADS, N, OFFSETS = 8, 2, 9, [0, 9, 9, 10, 14]
RNG = np.random.default_rng(0)
VALUES, TIMES = RNG.normal(size=(16, DIM)).astype("f"), np.cumsum(RNG.integers(1, 900, 16), dtype=np.int32)
VALUES[14:] = np.nan


def standardized(x):
    return (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1e-6)


def by_head(x, parts):
    return x.reshape(len(x), parts, HEADS, -1).transpose(1, 2, 0, 3)


def joined(x):
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def hstu(block, x, times):
    gate, v, q, k = by_head(jax.nn.silu(standardized(x) @ block.project.kernel[...]), 4)
    i, j = np.indices((len(x), len(x)))
    seconds = abs(np.append(times[1:], times[-1])[i] - times[j])
    bias = (
        block.position_bias[N - 1 + j - i]
        + block.time_bias[(np.log(np.maximum(seconds, 1)) / 0.301).astype(int)]
    )
    seen = (jax.nn.silu(q @ k.swapaxes(1, 2) + bias[None]) * np.float32(j <= i)[None] / N) @ v
    return x + block.output(joined(gate) * standardized(joined(seen)))


def sasrec(block, x, _):
    q, k, v = by_head(block.project(block.before(x)), 3)
    weights = jax.nn.softmax(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5, where=np.tri(len(x), dtype=bool))
    x += block.output(joined(weights @ v))
    return x + block.narrow(jax.nn.relu(block.widen(block.between(x))))


def make(formula, **options):
    """Returns a block, and a function that runs it on the batch."""
    x, times = (je.Jagged(jnp.asarray(y), jnp.array(OFFSETS)) for y in (VALUES, TIMES))
    if formula is sasrec:
        return je.nnx.SasRecBlock(DIM, HEADS, rngs=nnx.Rngs(0), **options), lambda block, **kw: block(x, **kw)
    block = je.nnx.HstuBlock(DIM, HEADS, N, time_buckets=129, rngs=nnx.Rngs(0), **options)
    block.project.kernel[...] *= 20  # so that the attention matters
    return block, lambda block, **kw: block(x, times, **kw)


@pytest.mark.parametrize("formula", [hstu, sasrec])
def test_values_and_gradients_ignore_the_padding(formula):
    block, run = make(formula, head_dim=3)

    def expected(block):
        rows = [formula(block, VALUES[a:b], TIMES[a:b]) for a, b in itertools.pairwise(OFFSETS) if a < b]
        return jnp.concatenate([*rows, jnp.zeros((2, DIM))])

    def results(function):
        return nnx.jit(nnx.value_and_grad(lambda x: (jnp.sin(y := function(x)).mean(), y), has_aux=True))(
            block
        )

    assert_close(*map(jax.tree.leaves, (results(lambda x: run(x).values), results(expected))), 1e-4)


@pytest.mark.parametrize("formula", [hstu, sasrec])
def test_dropout_changes_each_step_and_stops_in_evaluation(formula):
    block, run = make(formula, dropout=0.5)
    run = nnx.jit(run)
    assert not np.allclose(run(block).values, run(block).values)
    block.eval()
    plain = make(formula)[0]
    nnx.update(plain, nnx.state(block, nnx.Param))
    assert_close(run(block).values, run(plain).values)


@pytest.mark.parametrize("formula", [hstu, sasrec])
def test_a_fault_makes_every_value_nan(formula):
    block, run = make(formula)
    output = nnx.jit(lambda block, counts: run(block, num_targets=counts))(block, jnp.ones(4, int))
    assert np.isnan(output.values).all()


def test_mistakes_are_named():
    x, rngs = je.Jagged(jnp.ones((3, DIM)), [0, 3]), nnx.Rngs(0)
    with pytest.raises(ValueError, match="does not divide"):
        je.nnx.SasRecBlock(DIM, 3, rngs=rngs)
    with pytest.raises(ValueError, match="both or neither"):
        je.nnx.HstuBlock(DIM, HEADS, N, time_buckets=5, rngs=rngs)(x)
    with pytest.raises(ValueError, match="has a length of 3, but `max_length` is 2"):
        je.nnx.HstuBlock(DIM, HEADS, 2, rngs=rngs)(x)
