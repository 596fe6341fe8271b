"""Transforms that `fused` would give another meaning are refused, and their harmless neighbours are not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from helpers import apply, assert_close, explicit_step

import jaxembed as je
from jaxembed import optim

ARRAYS = {"user": np.ones((4, 2), "f"), "item": np.ones((5, 2), "f")}
IDS = je.KeyedJagged.from_dict({"user": [0, 1], "item": [2, 3]})
SGD = optax.sgd(1.0)


def accumulating(next_count):
    def update(g, state, params=None):
        count, total = state
        is_last = count == 1
        return -jnp.where(is_last, total + g, 0), (next_count(count), (1.0 - is_last) * (total + g))

    return optax.GradientTransformation(lambda w: (jnp.int32(0), jnp.zeros_like(w)), update)


def by_name(test):
    return lambda params: jax.tree.map_with_path(lambda path, _: test(path), params)


def containing(word):
    return by_name(lambda path: word in jax.tree_util.keystr(path))


REFUSED = {
    "MultiSteps": (optax.MultiSteps(SGD, 2).gradient_transformation(), "optim.accumulate"),
    "scheduled": (optax.MultiSteps(optax.adam(0.1), lambda n: n + 2).gradient_transformation(), "nth step"),
    "apply_every": (optax.chain(optax.apply_every(3), optax.adam(0.1)), "nth step"),
    "wrapped": (optim.with_max_norm(optax.apply_every(3), 1.0), "nth step"),
    "sam": (optax.contrib.sam(SGD, SGD), "nth step"),
    "by remainder": (accumulating(lambda n: (n + 1) % 2), "nth step"),
    "by reset": (accumulating(lambda n: jnp.where(n == 1, 0, n + 1)), "nth step"),
    "height": (optax.stateless(lambda g, _: g / g.shape[0]), "number of rows"),
    "size": (optax.stateless(lambda g, _: g * g.size**-0.5), "number of rows"),
    "branch": (optax.stateless(lambda g, _: g if len(g) > 100 else -g), "number of rows"),
    "position": (optax.stateless(lambda g, _: g * (jnp.arange(len(g)) > 0)[:, None]), "position"),
    "first state": (optax.GradientTransformation(lambda w: w / len(w), lambda g, s, _: (g * s, s)), "number"),
    "table's name": (optax.adamw(0.1, mask=containing("item")), "'embed/stacks/0/item'.*per_table"),
    "model's name": (optax.masked(SGD, containing("embed")), "per_table"),
    "last name": (optax.adamw(0.1, mask=by_name(lambda path: path[-1].key != "bias")), "per_table"),
    "dict": (optax.adamw(0.1, mask={"user": True, "item": False}), "per_table"),
    "labels": (
        optax.partition(
            {"True": SGD, "False": optax.set_to_zero()}, lambda x: jax.tree.map(str, containing("user")(x))
        ),
        "per_table",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_change_its_meaning_is_refused(name):
    rule, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        je.optimizer(rule).init({"embed": je.Tables.from_arrays(ARRAYS)})


def sawtooth(step):
    return jnp.where(step % 4 < 2, 0.1, 0.01 * (step % 4))


HARMLESS = {
    "mask by shape": optax.adamw(0.1, weight_decay=0.5, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "other name": optax.masked(SGD, by_name(lambda path: "bias" not in jax.tree_util.keystr(path))),
    "repeating schedule": optim.lars(sawtooth),
    "warm-up": optax.adam(optax.linear_schedule(0, 0.1, 2)),
    "late start": optax.conditionally_mask(optax.adam(0.1), lambda step: step >= 1),
    "row's width": optax.stateless(lambda g, _: -g / g.shape[1]),
    "float16 momentum": optim.with_state_dtype(optim.lamb(0.1), jnp.float16, ["mu"]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_keeps_its_meaning_trains_like_optax(name):
    """Every row is touched on every step, so the dense optimizer is an oracle."""
    rule, rng = HARMLESS[name], np.random.default_rng(0)
    dense = jnp.asarray(rng.standard_normal((2, 3), "f"))
    tables, tx = je.Tables.from_arrays({"t": dense}), je.fused(rule, stochastic_rounding=False)
    state, dense_state, step = tx.init(tables), rule.init(dense), explicit_step(tx)
    for gradient in rng.standard_normal((3, 2, 3), "f"):
        tables, state = step(tables, state, je.Jagged.from_lists([[0], [1]]), gradient)
        with jax.numpy_dtype_promotion("standard"):  # as stock Optax needs
            dense, dense_state = apply(rule, dense, dense_state, jnp.asarray(gradient))
    assert_close(tables.to_arrays()["t"], dense, 1e-3)


def test_a_rule_with_extra_arguments_is_checked_when_it_gets_them():
    def update(g, state, params, *, rate):
        return -rate * g / len(g), state

    tx = je.fused(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    tables = je.Tables.from_arrays(ARRAYS)
    grads = je.SparseGrad.from_cotangent(tables, IDS, jnp.ones((2, 4)))
    with pytest.raises(ValueError, match="number of rows"):
        tx.update(grads, tx.init(tables), tables, rate=0.1)


@pytest.mark.parametrize(
    "rule", [optim.adam(0.1), optim.adagrad(0.1), optim.lamb(0.1), optax.rmsprop(0.1), optax.adamax(0.1)]
)
def test_float16_is_refused_for_state_that_the_update_divides_by(rule):
    with pytest.raises(ValueError, match=r"in float16.*jnp\.bfloat16"):
        optim.with_state_dtype(rule, jnp.float16)


def test_float16_state_of_a_rule_of_ones_own_is_refused_too():
    def update(g, total, params):
        return -g / (jnp.sqrt(total + g * g) + 1e-8), total + g * g

    rule = optax.GradientTransformation(lambda w: jnp.zeros_like(w, jnp.float16), update)
    with pytest.raises(ValueError, match="in float16"):
        je.fused(rule).init(je.Tables.from_arrays(ARRAYS))


def test_hyperparameters_are_not_rounded_to_the_dtype_of_tables():
    tables = je.Tables.from_arrays({name: x.astype(jnp.bfloat16) for name, x in ARRAYS.items()})

    def first_step(**options):
        tx = optax.inject_hyperparams(lambda b2: je.optimizer(optim.adam(0.5, b2=b2)), **options)(0.999)
        return explicit_step(tx)(tables, tx.init(tables), IDS, jnp.ones((2, 4)))[0].to_arrays()["user"][0]

    with pytest.raises(ValueError, match=r"bfloat16 hyperparameter.*hyperparam_dtype"):
        first_step()
    assert_close(first_step(hyperparam_dtype=jnp.float32), np.full(2, 0.5), 0.01)
