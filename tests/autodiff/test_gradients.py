"""Arithmetic on sparse gradients: sums, clipping, accumulation, and skipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import (
    FEATURES,
    apply,
    assert_close,
    assert_same_bits,
    column,
    densified,
    pack,
    random_arrays,
    random_bags,
    random_weights,
)

import jaxembed as je

rng = np.random.default_rng(0)
ARRAYS = random_arrays(rng)
BAGS = [random_bags(rng, ARRAYS) for _ in range(3)]
WEIGHTS = [random_weights(rng, bags) for bags in BAGS]
COTANGENTS = rng.standard_normal((3, 3, 18)).astype("f")


def tables():
    return je.Tables.from_arrays(ARRAYS, FEATURES)


def batch(at):
    return pack(BAGS[at], 0), COTANGENTS[at], pack(WEIGHTS[at], np.nan)


def sparse(at):
    return je.SparseGrad.from_cotangent(tables(), *batch(at))


def dense(*factors):
    parts = [
        oracle.dense_gradient(ARRAYS, FEATURES, BAGS[at], COTANGENTS[at], WEIGHTS[at]) for at in range(3)
    ]
    return {name: sum(f * part[name] for f, part in zip(factors, parts, strict=False)) for name in ARRAYS}


def test_arithmetic(implementation):
    combined = sum([np.float32(2) * sparse(0), -sparse(1) / 4]) - jnp.array(3.0) * sparse(2)
    assert_close(combined.to_dense(implementation=implementation).to_arrays(), dense(2, -0.25, -3))


def test_scaling_the_float_leaves_scales_once():
    unscaled = jax.tree.map(lambda x: x / 2 if jnp.issubdtype(x.dtype, jnp.floating) else x, sparse(0))
    assert_close(unscaled.to_dense().to_arrays(), dense(0.5))


@pytest.mark.parametrize("max_norm", [0.5, 1000.0])
def test_clipping_uses_the_norm_of_summed_rows(implementation, max_norm):
    params, grads = (tables(), jnp.zeros(2)), (sparse(0) + sparse(1), jnp.array([3.0, 4.0]))
    norm = np.sqrt(25 + sum((g**2).sum() for g in dense(1, 1).values()))
    assert_close(je.optim.global_norm(grads, implementation=implementation), norm)
    clip = je.optim.clip_by_global_norm(max_norm, implementation=implementation)
    tx = optax.chain(clip, je.optimizer(optax.sgd(1.0), optax.sgd(1.0), implementation=implementation))
    (trained, bias), _ = jax.jit(lambda p, g: apply(tx, p, tx.init(p), g))(params, grads)
    factor = min(1, max_norm / norm)
    assert_close(trained.to_arrays(), {name: ARRAYS[name] - g for name, g in dense(factor, factor).items()})
    assert_close(bias, -factor * grads[1])


def test_accumulation_gives_the_mean_gradient(implementation):
    def loss(params, ids, cotangent, weights):
        output = je.lookup(params["tables"], ids, weights, implementation=implementation)
        return (output * cotangent).sum() + params["bias"] * cotangent.sum(), output

    params, value_and_grad = (
        {"tables": tables(), "bias": jnp.array(0.0)},
        je.value_and_grad(loss, has_aux=True),
    )
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *map(batch, range(3)))
    (mean_loss, outputs), scanned = jax.jit(je.optim.accumulate(value_and_grad))(params, *stacked)
    listed = je.optim.mean_gradient(jax.jit(value_and_grad)(params, *batch(at))[1] for at in range(3))
    assert_close(outputs[2], oracle.pooled(ARRAYS, FEATURES, BAGS[2], WEIGHTS[2]))
    assert_close(mean_loss, (outputs * COTANGENTS).sum() / 3)
    for grads in (scanned, listed):
        assert_close(
            grads["tables"].to_dense(implementation=implementation).to_arrays(), dense(1 / 3, 1 / 3, 1 / 3)
        )
        assert_close(densified(grads)["bias"], COTANGENTS.sum() / 3)


def test_accumulating_dense_table_gradients_is_refused():
    batches = jax.tree.map(lambda x: jnp.stack([x, x]), je.Jagged.from_lists([[0]]))
    with pytest.raises(TypeError, match="Tables"):
        je.optim.accumulate(jax.value_and_grad(lambda t, ids: je.lookup(t, ids).sum()))(column(1, 2), batches)


@pytest.mark.parametrize("fault", ["cotangent", "weight", "dense"])
def test_a_non_finite_step_changes_nothing(implementation, fault):
    inner = je.optimizer(je.optim.adam(0.1, weight_decay=0.1), optax.adam(0.1), implementation=implementation)
    clip = je.optim.clip_by_global_norm(1.0, implementation=implementation)
    tx = je.optim.apply_if_finite(optax.chain(clip, inner), 1, implementation=implementation)

    @jax.jit
    def step(params, state, bad):
        value = {
            name: jnp.where(bad & (name == fault), jnp.inf, 1.0) for name in ("cotangent", "weight", "dense")
        }
        # Only the first bag reaches a row: the second is empty, and the third has only padding.
        ids, cotangent = (
            je.Jagged([1, -1, 0], [0, 1, 1, 2], padded=True),
            jnp.array([[value["cotangent"]], [np.nan], [np.nan]]),
        )
        gradient = je.SparseGrad.from_cotangent(
            params[0], ids, cotangent, jnp.array([value["weight"], 1, np.nan])
        )
        return apply(tx, params, state, (gradient, value["dense"]))

    start = (column(1, 2), jnp.array(1.0))
    params, state = step(start, tx.init(start), False)
    assert params[0].stacks[0][1] < 2
    skipped, skipped_state = step(params, state, True)
    assert_same_bits((skipped, skipped_state.inner_state), (params, state.inner_state))
    assert (skipped_state.total_notfinite, skipped_state.last_finite) == (1, False)
    given_up, _ = step(skipped, skipped_state, True)
    assert not all(np.isfinite(x).all() for x in jax.tree.leaves(given_up))
