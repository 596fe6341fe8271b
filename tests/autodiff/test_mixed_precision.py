"""Casts of the parameters inside the loss, and dynamic loss scaling, against a dense model."""

import dense_twin as twin
import jax
import jax.numpy as jnp
import optax
import pytest
from dense_twin import RULE, as_dense, dense_loss, draw, keyed, sparse_loss, sparse_params, train, train_twin
from flax.training.dynamic_scale import DynamicScale
from helpers import apply, assert_close, assert_same_bits, densified

import jaxembed as je

BATCHES = [draw(seed) for seed in range(2)]


def on_floats(function):
    return lambda tree: jax.tree.map(
        lambda x: function(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def to_bfloat16(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


CASTS = {
    "astype": to_bfloat16,
    "optax": lambda tree: optax.tree.cast(tree, jnp.float16),
    "floats": on_floats(jnp.bfloat16),
    "float32": lambda tree: jax.tree.map(lambda x: x.astype(jnp.float16) if x.dtype == "f" else x, tree),
    "matrices": lambda tree: jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim > 1 else x, tree),
    "there and back": lambda tree: optax.tree.cast(to_bfloat16(tree), jnp.float32),
}


def with_cast_head(cast):
    return lambda params, batch: dense_loss(params | {"head": cast(params["head"])}, batch)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
@pytest.mark.parametrize("name", CASTS)
def test_a_cast_reaches_only_the_dense_parameters(name, wrap):
    gradient = je.value_and_grad(wrap(lambda params, ids: sparse_loss(CASTS[name](params), ids)))
    params, _ = train(twin.optimizer(), gradient, sparse_params(), map(keyed, BATCHES))
    assert_close(as_dense(params), train_twin(RULE, BATCHES, with_cast_head(CASTS[name])))


@pytest.mark.slow
def test_a_cast_spares_the_key_map():
    gradient = je.value_and_grad(lambda params, ids: sparse_loss(to_bfloat16(params), ids))
    params = sparse_params() | {"tables": twin.managed_tables()}
    params, _ = train(twin.optimizer(), gradient, params, map(keyed, BATCHES))
    assert_close(as_dense(params), train_twin(RULE, BATCHES, with_cast_head(to_bfloat16), factor=0))


CHANGES = {
    "scale": lambda x: 2 * x,
    "noise": lambda x: x + 0.01 * jax.random.normal(jax.random.key(0), x.shape),
    "clip": lambda x: x.clip(-1, 1),
    "prune": lambda x: jnp.where(abs(x) > 0.1, x, 0),
    "fake quantization": lambda x: jnp.round(x / abs(x).max() * 7) * abs(x).max() / 7,
    "by size": lambda x: 2 * x if x.size > 8 else x,
    "without a gradient": lambda x: jax.lax.stop_gradient(2 * x),
}


@pytest.mark.parametrize("name", CHANGES)
def test_more_than_a_cast_is_not_dropped_silently(name):
    cast = on_floats(lambda x: CHANGES[name](x).astype(jnp.bfloat16))
    gradient = jax.jit(je.value_and_grad(lambda params, ids: sparse_loss(cast(params), ids)))
    assert jnp.isnan(gradient(sparse_params(), keyed(BATCHES[0]))[0])


@pytest.mark.slow
def test_a_cast_keeps_a_stopped_gradient_stopped():
    def loss(params, ids):
        frozen = jax.tree.map(lambda x: jax.lax.stop_gradient(x.astype(jnp.float16)), params)
        return sparse_loss(params, ids) + sparse_loss(frozen, ids)

    grads = jax.jit(lambda *x: densified(je.value_and_grad(loss)(*x)[1]))(sparse_params(), keyed(BATCHES[0]))
    assert_close(as_dense(grads), jax.grad(dense_loss)(twin.dense_params(), BATCHES[0]))


def test_a_faulty_batch_spares_the_dense_parameters_beside_frozen_tables():
    tx = optax.chain(optax.freeze({"head": False, "tables": True}), twin.optimizer())
    params, _ = train(tx, je.value_and_grad(sparse_loss), sparse_params(), [twin.faulty(BATCHES[0])])
    assert_same_bits(params, sparse_params())


def half(params):
    return params | {"head": params["head"].astype(jnp.float16)}


def test_loss_scaling_follows_flax():
    tx, start = (
        twin.optimizer(),
        DynamicScale(growth_interval=1, scale=jnp.float32(2**20), fin_steps=jnp.int32(0)),
    )

    @jax.jit
    def step(params, state, scale, ids):
        gradient = je.value_and_grad(lambda x: sparse_loss(half(x), ids), dynamic_scale=scale)
        scale, is_finite, loss, grads = gradient(params)
        return *apply(tx, params, state, grads), scale, is_finite, loss

    @jax.jit
    def twin_step(params, state, scale, batch):
        scale, is_finite, loss, grads = scale.value_and_grad(lambda x: dense_loss(half(x), batch))(params)
        new = apply(RULE, params, state, grads)
        return *optax.tree.where(is_finite, new, (params, state)), scale, is_finite, loss

    ours = sparse_params(), tx.init(sparse_params()), start
    theirs, verdicts = (twin.dense_params(), RULE.init(twin.dense_params()), start), []
    for batch in BATCHES * 6:
        *after_fault, is_finite, loss = step(*ours, twin.faulty(batch))
        assert not is_finite and jnp.isnan(loss)
        assert_same_bits(after_fault, ours)
        before, (*ours, is_finite, loss) = ours, step(*ours, keyed(batch))
        *theirs, twin_is_finite, twin_loss = twin_step(*theirs, batch)
        assert_close((ours[2], is_finite, loss), (theirs[2], twin_is_finite, twin_loss))
        if not is_finite:
            assert_same_bits(ours[:2], before[:2])
        verdicts.append(bool(is_finite))
    assert not verdicts[0] and sum(verdicts) > 3
    assert_close(as_dense(ours[0]), theirs[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factors", "scale"), [([1, 1], 2048), ([1, 128], 512), ([jnp.nan, 1], 1024)], ids=str
)
def test_loss_scaling_over_microbatches(factors, scale):
    def loss(tables, factor):  # only the tables' gradient can overflow
        pooled = je.lookup(tables, keyed(BATCHES[0]), output_dtype=jnp.float16, implementation="xla")
        return pooled.astype(jnp.float32).sum() * factor

    gradient = je.value_and_grad(loss, dynamic_scale=DynamicScale(growth_interval=0, scale=1024.0))

    @jax.jit
    def run(tables):
        result = je.optim.accumulate(gradient)(tables, jnp.array(factors, jnp.float32))
        return (
            result.dynamic_scale.scale,
            result.finite,
            je.optim.global_norm(result.grad, implementation="xla"),
        )

    new_scale, is_finite, norm = run(sparse_params()["tables"])
    assert (new_scale, is_finite, jnp.isnan(norm)) == (scale, scale == 2048, scale != 2048)
    if is_finite:
        dense = jax.grad(lambda x: twin.pooled_densely(x, BATCHES[0]).sum())(twin.dense_params()["tables"])
        assert_close(norm, optax.tree.norm(dense))
