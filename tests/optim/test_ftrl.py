"""What FTRL promises beyond its formula, which test_rules.py checks on every implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_close, assert_same_bits, column, explicit_step

import jaxembed as je
from jaxembed import optim


@pytest.mark.parametrize("power", [-0.5, -0.8, 0.0])
@pytest.mark.parametrize("wrap", [lambda x: x, optax.inject_hyperparams], ids=["plain", "injected"])
def test_from_zero_it_follows_the_formula_of_keras(power, wrap):
    lr, l1, l2, shrinkage, beta = 0.3, 1.0, 0.2, 0.05, 0.4
    rule = wrap(optim.ftrl)(lr, l1=l1, l2=l2, l2_shrinkage=shrinkage, beta=beta, lr_power=power)
    step, actual = jax.jit(lambda *args: apply(rule, *args)), jnp.zeros(50)
    state, w, z, n = rule.init(actual), np.zeros(50), np.zeros(50), np.full(50, 0.1)
    for g in np.random.default_rng(0).standard_normal((20, 50), "f"):
        actual, state = step(actual, state, g)
        z += g + 2 * shrinkage * w - ((n + g * g) ** -power - n**-power) / lr * w
        n += g * g
        w = np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + n**-power) / lr + 2 * l2))
    assert_close(actual, w)
    assert 0 < (w == 0).sum() < 50
    assert ((actual == 0) == (w == 0)).all()


def first_step(rule, tables, gradients, implementation=None):
    tx, ids = je.fused(rule, implementation=implementation), np.arange(len(gradients))[:, None]
    cotangent = jnp.array(gradients, jnp.float32)[:, None]
    return explicit_step(tx)(tables, tx.init(tables), je.Jagged.from_padded(ids), cotangent)[0]


@pytest.mark.parametrize(
    ("rule", "gradient"),
    [
        (optim.ftrl(0.1, l2=0.5), 0),
        (optim.ftrl(0.1, initial_accumulator_value=0), 0),
        (optim.ftrl(optax.linear_schedule(0, 1, 10), l1=0.5, initial_accumulator_value=0), 3),
    ],
)
def test_initial_values_survive_a_gradient_or_a_rate_of_zero(rule, gradient):
    assert_same_bits(first_step(rule, column(0, 2, -3), [gradient] * 3), column(0, 2, -3))


def test_zeros_are_exact_in_sixteen_bits(implementation):
    tables = je.Tables.from_arrays({"t": jnp.array([[0.013], [-0.007], [0]], jnp.bfloat16)})
    tables = first_step(optim.ftrl(0.1, l1=1.0), tables, [0.3, 0.1, -0.9], implementation)
    assert not tables.to_arrays()["t"].any()
