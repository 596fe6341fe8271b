"""Every likely mistake raises an error that names the fix."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import apply, assert_same_bits, column

import jaxembed as je

IDS = je.Jagged.from_lists([[0, 1], [1]])


def params():
    return {"t": column(1, 2, 3), "w": jnp.ones(1)}


def loss(p):
    return (je.lookup(p["t"], IDS) @ p["w"]).sum()


def train(tx, loss=loss, value_and_grad=je.value_and_grad):
    return jax.jit(lambda p: apply(tx, p, tx.init(p), value_and_grad(loss)(p)[1]))(params())


def ours():
    return je.optimizer(optax.sgd(0.1), optax.adam(0.1))


def grads():
    return je.value_and_grad(loss)(params())[1]


def on_floats(function, tree):
    return jax.tree.map(lambda x: function(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def behind_custom_vjp():
    @jax.custom_vjp
    def wrapped(p):
        return loss(p)

    wrapped.defvjp(lambda p: jax.vjp(loss, p), lambda pullback, cotangent: pullback(cotangent))
    return wrapped


def apply_to_other_tables():
    p = params()
    optax.apply_updates(params(), ours().update(grads(), ours().init(p), p)[0])


MISTAKES = {
    "jax.grad with fused": (
        lambda: train(ours(), value_and_grad=jax.value_and_grad),
        "jaxembed.value_and_grad",
    ),
    "fused on dense parameters": (lambda: train(je.fused(optax.sgd(0.1))), r"jaxembed.optimizer\(sparse"),
    "stock sgd": (lambda: train(optax.sgd(0.1)), r"jaxembed.optimizer\(sparse"),
    "stock adam": (lambda: train(optax.adam(0.1)), r"jaxembed.optimizer\(sparse"),
    "stock identity": (lambda: train(optax.identity()), r"jaxembed.optimizer\(sparse"),
    "stock clip": (lambda: train(optax.chain(optax.clip(1.0), ours())), "clip_by_global_norm"),
    "stock norm clip": (lambda: train(optax.chain(optax.clip_by_global_norm(1.0), ours())), "jaxembed.optim"),
    "stock apply_if_finite": (lambda: train(optax.apply_if_finite(ours(), 3)), "apply_if_finite"),
    "stock MultiSteps": (lambda: train(optax.MultiSteps(ours(), 2)), "accumulate"),
    "stock norm": (lambda: jax.jit(optax.tree.norm)(grads()), "global_norm"),
    "tree sum": (lambda: jax.tree.map(jnp.add, grads(), grads()), "accumulate"),
    "manual update": (
        lambda: jax.tree.map(lambda p, g: p - g, params(), grads()),
        r"jaxembed.optimizer\(sparse",
    ),
    "scale afterwards": (
        lambda: train(optax.chain(ours(), optax.scale(0.5))),
        "move later transforms inside",
    ),
    "clip afterwards": (lambda: train(optax.chain(ours(), optax.clip(0.5))), "move later transforms inside"),
    "update in its own jit": (
        lambda: jax.jit(ours().update)(grads(), ours().init(params()), params()),
        "same jit",
    ),
    "no params": (
        lambda: ours().update(grads(), ours().init(params())),
        r"tx.update\(grads, state, params\)",
    ),
    "other params": (apply_to_other_tables, "same `params`"),
    "other gradient": (
        lambda: ours().update(grads(), ours().init(params()), params() | {"t": column(1, 2)}),
        "not the gradient of",
    ),
    "other state": (
        lambda: apply(tx := je.fused(optax.adam(0.1)), column(1, 2, 3), tx.init(column(1)), grads()["t"]),
        "tx.init",
    ),
    "fused twice": (lambda: train(je.optimizer(je.fused(optax.sgd(0.1)), optax.sgd(0.1))), "already fused"),
    "reading a table": (
        lambda: train(ours(), lambda p: p["t"].to_arrays()["t"].sum()),
        "lookup_sequence only",
    ),
    "penalty on all leaves": (
        lambda: train(ours(), lambda p: sum(jnp.square(x).sum() for x in jax.tree.leaves(p))),
        "weight_decay",
    ),
    "penalty on matrices": (
        lambda: train(ours(), lambda p: sum((x**2).sum() for x in jax.tree.leaves(p) if x.ndim > 1)),
        "weight_decay",
    ),
    "norm of the parameters": (lambda: train(ours(), optax.tree.norm), "weight_decay"),
    "cast without astype": (lambda: train(ours(), lambda p: loss(jax.tree.map(jnp.bfloat16, p))), "astype"),
    "scale as a number": (lambda: je.value_and_grad(loss, dynamic_scale=1024), r"DynamicScale\(\)"),
    "lookup in a custom_vjp": (lambda: train(ours(), behind_custom_vjp()), "move it out"),
    "vector loss": (lambda: train(ours(), lambda p: p["w"]), "float scalar"),
    "missing aux": (lambda: je.value_and_grad(loss, has_aux=True)(params()), r"\(loss, aux\)"),
    "integer parameter": (lambda: je.value_and_grad(loss)(params() | {"n": 3}), r"params\['n'\]"),
    "wrong cotangent": (
        lambda: je.SparseGrad.from_cotangent(column(1, 2, 3), IDS, jnp.ones((3, 1))),
        r"\(2, 1\)",
    ),
    "decay mode": (lambda: je.optim.rowwise_adagrad(0.1, decay_mode="L2"), "'decoupled', 'l2'"),
    "uncalled rule": (lambda: je.fused(je.optim.sgd), "must be an Optax transform"),
    "rule by name": (lambda: je.optimizer("adam"), "`sparse` must be an Optax transform"),
    "uncalled dense": (lambda: je.optimizer(optax.sgd(0.1), optax.adam), "`dense` must be an Optax"),
    "no rate": (lambda: je.optim.sgd(None), "`lr` must be a number"),
    "rate as text": (lambda: je.optim.lars("1e-3"), "`lr` must be a number"),
    "parameters as the rate": (lambda: je.optim.adam(params()), "`lr` must be a number"),
    "weights in a dict": (lambda: je.lookup(column(1, 2), IDS, {"t": [1.0]}), "KeyedJagged.from_dict"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_gives_a_hint(name):
    mistake, hint = MISTAKES[name]
    # Under strict promotion, stock Optax can fail by itself before it meets our guards.
    with pytest.raises((TypeError, ValueError), match=hint), jax.numpy_dtype_promotion("standard"):
        mistake()


def test_misuse_unseen_while_tracing_gives_nan_and_no_table_update():
    def scaled(p):
        return loss(on_floats(lambda x: 2 * x, p))

    with pytest.raises(TypeError, match="did not reach"):
        je.value_and_grad(scaled)(params())
    assert jnp.isnan(jax.jit(je.value_and_grad(scaled))(params())[0])
    assert_same_bits(train(ours(), scaled)[0]["t"], params()["t"])


def test_a_users_error_in_the_backward_pass_still_surfaces():
    @jax.custom_vjp
    def broken(x):
        return x

    def backward(*_):
        raise ValueError("the user's own fault")

    broken.defvjp(lambda x: (x, None), backward)
    with pytest.raises(ValueError, match="the user's own fault"):
        train(ours(), lambda p: broken(loss(p)))
