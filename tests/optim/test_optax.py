"""Where each common Optax transform goes. Every claim of the table in docs/training.md is tried."""

import functools
import re

import dense_twin as twin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dense_twin import RULE, as_dense, keyed, sparse_params
from helpers import ROOT, apply, assert_close

import jaxembed as je

# Every row occurs in this batch, so a rule that runs on the touched rows must agree with the dense one.
BATCH = {"a": np.arange(10).reshape(5, 2) % 6, "b": np.arange(10).reshape(5, 2) % 9}
IDS, GRADIENT = keyed(BATCH, 24), je.value_and_grad(twin.sparse_loss)


def chained(tx):
    return {
        "before": lambda ours: optax.chain(tx, ours),
        "inside": optax.chain(tx, RULE),
        "after": lambda ours: optax.chain(ours, tx),
    }


def wrapping(wrap):
    return {"before": wrap, "inside": wrap(RULE)}


def alone(tx):
    return chained(tx) | {"inside": tx}


USES = {
    "sgd": alone(optax.sgd(0.1, 0.9)),
    "adagrad": alone(RULE),
    "adam": alone(optax.adam(0.1)),
    "adamw": alone(optax.adamw(0.1)),
    "rmsprop": alone(optax.rmsprop(0.1)),
    "lion": alone(optax.lion(0.1)),
    "scale": chained(optax.scale(0.5)),
    "scale_by_schedule": chained(optax.scale_by_schedule(optax.linear_schedule(1.0, 0.1, 3))),
    "add_decayed_weights": chained(optax.add_decayed_weights(0.1)),
    "clip": chained(optax.clip(0.05)),
    "trace": chained(optax.trace(0.9)),
    "ema": chained(optax.ema(0.9)),
    "centralize": chained(optax.centralize()),
    "lamb": alone(optax.lamb(0.1)),
    "lars": alone(optax.lars(0.1)),
    "adafactor": alone(optax.adafactor(0.1)),
    "clip_by_global_norm": chained(optax.clip_by_global_norm(1.0)),
    "clip_by_block_rms": chained(optax.clip_by_block_rms(1.0)),
    "adaptive_grad_clip": chained(optax.adaptive_grad_clip(0.1)),
    "zero_nans": chained(optax.zero_nans()),
    "apply_if_finite": wrapping(lambda tx: optax.apply_if_finite(tx, 3)),
    "MultiSteps": wrapping(lambda tx: optax.MultiSteps(tx, 2)),
    "apply_every": chained(optax.apply_every(2)),
    "inject_hyperparams": wrapping(lambda tx: optax.inject_hyperparams(lambda lr: tx)(0.1)),
    "freeze": chained(optax.freeze({"head": False, "tables": True})) | {"after": None},
    "masked": chained(optax.masked(optax.scale(0.5), {"head": True, "tables": False})),
}
TEXT = (ROOT / "docs/training.md").read_text("utf-8").partition("## Where Optax transforms go")[2]
CLAIMS = {
    (name, place): cell.strip() == "Yes"
    for names, *cells in (x.split("|")[1:] for x in TEXT.partition("\n## ")[0].splitlines() if x[:3] == "| `")
    for name in re.findall(r"`(\w+)`", names)
    for place, cell in zip(("before", "inside"), cells, strict=False)
}


def placed(name, place):
    """Returns our optimizer with the transform in that place, and the same for a dense model."""
    use = USES[name][place]
    if place == "inside":
        return je.optimizer(use, use, implementation="xla"), use
    return use(twin.optimizer()), use(RULE)


@functools.cache
def gradient():
    return jax.jit(GRADIENT)(sparse_params(), IDS)[1]


def refused(function):
    """Checks that `function(params, grads)` raises our error, both outside and inside `jit`."""
    for run in (function, functools.partial(jax.eval_shape, function)):
        with jax.numpy_dtype_promotion("standard"), pytest.raises((TypeError, ValueError), match="jaxembed"):
            run(sparse_params(), gradient())


def update_with(name, place):
    def update(params, grads):
        tx, _ = placed(name, place)
        apply(tx, params, tx.init(params), grads)

    return update


def test_the_table_covers_the_transforms_in_the_docs_of_training():
    assert CLAIMS.keys() == {(name, place) for name in USES for place in ("before", "inside")}


@pytest.mark.parametrize(("name", "place"), [x for x, works in CLAIMS.items() if works])
def test_a_transform_in_its_place_matches_the_dense_model(name, place):
    ours, stock = placed(name, place)
    params, _ = twin.train(ours, GRADIENT, sparse_params(), [IDS] * 2)
    assert_close(as_dense(params), twin.train_twin(stock, [BATCH] * 2))


@pytest.mark.parametrize(("name", "place"), [x for x, works in CLAIMS.items() if not works])
def test_a_transform_out_of_place_raises(name, place):
    refused(update_with(name, place))


@pytest.mark.parametrize("name", [x for x in USES if USES[x].get("after") and x != "masked"])
def test_a_transform_after_the_optimizer_raises(name):
    refused(update_with(name, "after"))


UTILITIES = {
    "norm": optax.tree.norm,
    "sum": optax.tree.sum,
    "max": optax.tree.max,
    "add": lambda x: optax.tree.add(x, x),
    "scale": lambda x: optax.tree.scale(0.5, x),
    "scale by an array": lambda x: optax.tree.scale(jnp.array(2), x),
    "cast": lambda x: optax.tree.cast(x, jnp.bfloat16),
    "clip": lambda x: optax.tree.clip(x, 0, 1),
    "random_like": lambda x: optax.tree.random_like(jax.random.key(0), x),
    "isfinite": lambda x: jax.tree.map(jnp.isfinite, x),
    "mean": lambda x: jax.tree.map(lambda y: y.mean(), x),
}


@pytest.mark.filterwarnings("ignore:size requires ndarray")
@pytest.mark.parametrize("name", UTILITIES)
def test_tree_utilities_raise(name):
    tx = twin.optimizer()
    refused(lambda _, grads: UTILITIES[name](grads["tables"]))
    refused(lambda params, grads: UTILITIES[name](tx.update(grads, tx.init(params), params)[0]["tables"]))
