"""Writing rows: by a first-occurrence gradient, by assignment, and by reset."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from helpers import (
    ROOT,
    apply,
    assert_close,
    assert_same_bits,
    column,
    explicit_step,
    random_arrays,
    random_bags,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je

RECORDED = json.loads((ROOT / "tests/fixtures/fbgemm_ops.json").read_text())["writeback"]
SPECS = [je.TableSpec("a", 3, 2), je.TableSpec("b", 4, 2), je.TableSpec("c", 2, 5)]
KEY = jax.random.key(0)


def writeback(implementation, features=None):
    first = je.optim.first_occurrence(features, implementation=implementation)
    return optax.chain(first, je.fused(je.optim.sgd(1.0), implementation=implementation))


@pytest.mark.parametrize(("recorded", "features"), [(RECORDED[0], None), (RECORDED[1], ["a"])])
def test_writeback_matches_fbgemm(implementation, recorded, features):
    tables, tx = (
        je.Tables.from_arrays(dict.fromkeys("ab", np.zeros((4, 4)))),
        writeback(implementation, features),
    )
    ids, cotangent = (je.Jagged(recorded[x], np.arange(7)) for x in ("ids", "cotangent"))
    tables, _ = explicit_step(tx)(tables, tx.init(tables), ids, cotangent)
    assert [x.tolist() for x in tables.to_arrays().values()] == recorded["result"]


@pytest.mark.parametrize("writers", [None, ["a2", "b"]])
@pytest.mark.parametrize("seed", range(2))
def test_the_first_occurrence_of_a_row_wins_across_bags_features_and_lookups(implementation, writers, seed):
    rng = np.random.default_rng(seed)
    arrays = random_arrays(rng, {"a": (7, 4), "b": (7, 6)})
    features = [je.FeatureSpec("a1", "a"), je.FeatureSpec("b", "b", "mean"), je.FeatureSpec("a2", "a")]
    lookups = [(random_bags(rng, arrays, features), rng.standard_normal((3, 14), "f")) for _ in range(2)]
    expected, seen = dict(arrays), set()
    for bags, cotangent in lookups:
        firsts = {f.name: [list(bag) for bag in bags[f.name]] for f in features}
        places = [(f, bag, at) for f in features for bag in firsts[f.name] for at in range(len(bag))]
        for f, bag, at in places:
            if bag[at] != -1 and ((f.table, bag[at]) in seen or f.name not in (writers or firsts)):
                bag[at] = 99  # which the oracle skips, though it counts in a mean
            seen.add((f.table, bag[at]))
        expected = jax.tree.map(
            np.subtract, expected, oracle.dense_gradient(arrays, features, firsts, cotangent)
        )

    def loss(tables):
        return sum(
            (je.lookup(tables, je.KeyedJagged.from_dict(bags)) * cotangent).sum()
            for bags, cotangent in lookups
        )

    tables, tx = je.Tables.from_arrays(arrays, features), writeback(implementation, writers)
    tables, _ = jax.jit(lambda t: apply(tx, t, tx.init(t), je.value_and_grad(loss)(t)[1]))(tables)
    assert_close(tables.to_arrays(), expected)


def test_a_later_occurrence_may_hold_nan(implementation):
    tx, ids = writeback(implementation), je.Jagged.from_lists([[], [1], [1]])
    tables, _ = explicit_step(tx)(column(1, 2), tx.init(column(1, 2)), ids, jnp.array([[0], [-5], [jnp.nan]]))
    assert_close(tables, column(1, 7))


ASSIGN = jax.jit(lambda tables, ids, rows: tables.assign("b", ids, rows))


@given(ids=st.lists(st.integers(-3, 6), min_size=5, max_size=5))
def test_assignment(ids):
    tables, rows = je.Tables.create(SPECS, KEY, dtype=jnp.bfloat16), np.arange(10.0).reshape(5, 2)
    expected = jax.tree.map(np.array, tables.to_arrays())
    for row, values in reversed(list(zip(ids, rows, strict=True))):
        if 0 <= row < 4:
            expected["b"][row] = values
    assert_same_bits(ASSIGN(tables, np.array(ids), rows).to_arrays(), expected)


def trained(tx, value_and_grad=je.value_and_grad):
    params, ids = (
        {"tables": je.Tables.create(SPECS, KEY), "bias": 1.0},
        je.Jagged.from_lists([range(x.rows) for x in SPECS]),
    )
    _, grads = value_and_grad(lambda p: je.lookup(p["tables"], ids).sum() * p["bias"])(params)
    return apply(tx, params, tx.init(params), grads)


@pytest.mark.parametrize(("key", "wrap"), [(None, jax.jit), (KEY, jax.jit), (KEY, lambda f: f)])
def test_reset_rows_are_as_new_and_the_rest_keep_their_bits(key, wrap):
    tx = je.optimizer(je.optim.per_table({"a": je.optim.adam(0.1)}, optax.adagrad(0.1)), optax.sgd(0.1))
    params, state = trained(tx)
    fresh = je.Tables.create(SPECS, KEY).to_arrays()
    weights, states = jax.tree.map(np.array, (params["tables"].to_arrays(), je.optim.state_by_table(state)))
    for name, rows in (("a", [1]), ("b", [0, 3])):
        weights[name][rows] = 0 if key is None else fresh[name][np.array(rows)]
    states["a"]["mu"][1] = states["a"]["nu"][1] = 0
    states["b"]["sum_of_squares"][[0, 3]] = 0.1
    reset = wrap(lambda p, s, ids: je.optim.reset_rows(tx, p, s, ids, key))
    params, state = reset(params, state, {"a": np.array([1, -1]), "b": np.array([3, 0, 3, -1])})
    assert_close(params["tables"].to_arrays(), weights, 1e-7)
    assert_same_bits(je.optim.state_by_table(state), states)


def test_resetting_under_a_dense_optimizer():
    tx = optax.adam(0.1)
    with jax.numpy_dtype_promotion("standard"):  # as stock Optax needs
        params, state = trained(tx, jax.value_and_grad)
    _, state = je.optim.reset_rows(tx, params, state, {"b": [2], "c": []})
    assert (state[0].mu["tables"].to_arrays()["b"] == 0).all(1).tolist() == [False, False, True, False]


def test_nnx_modules_change_in_place():
    bags = je.nnx.EmbeddingBags(SPECS, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(bags, je.optimizer(je.optim.rowwise_adagrad(0.1)), wrt=nnx.Param)
    optimizer.update(
        bags, je.nnx.value_and_grad(lambda m: m(je.Jagged.from_lists([[0, 1]] * 3)).sum())(bags)[1]
    )

    @nnx.jit(donate_argnums=(0, 1))
    def change(bags, optimizer):
        je.nnx.reset_rows(bags, optimizer, {"b": [1]})
        bags.assign("b", [0], [[7, 8]])

    change(bags, optimizer)
    assert bags.tables.to_arrays()["b"][:2].tolist() == [[7, 8], [0, 0]]
    assert je.optim.state_by_table(optimizer)["b"]["sum_of_mean_squares"].tolist() == [1, 0, 0, 0]


def reset(ids, state=None):
    tx = je.fused(je.optim.adam(0.1))
    return je.optim.reset_rows(tx, column(1), state or tx.init(column(1)), ids)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: column(1).assign("u", [0], [[1]]), r"`table` names 'u', but the tables are \['t'\]"),
        (lambda: column(1).assign("t", [1], [[1]]), "holds 1, but table 't' has 1 rows"),
        (lambda: column(1).assign("t", np.array([2**32]), [[1]]), "holds 4294967296"),
        (lambda: column(1).assign("t", [0.0], [[1]]), "`ids` must be integers"),
        (lambda: column(1).assign("t", [0], [[1, 2]]), r"shape \(1, 2\).*\(1, 1\)"),
        (lambda: reset([0]), "`ids` must be a dict"),
        (lambda: reset({"u": [0]}), "names 'u'"),
        (lambda: reset({"t": [0]}, je.fused(optax.sgd(1)).init(column(1))), "`state` is not that of `tx`"),
        (lambda: je.optim.first_occurrence("t"), r"pass \['t'\]"),
        (lambda: trained(optax.chain(je.optim.first_occurrence(["z"]))), r"`features` names \['z'\]"),
        (lambda: trained(je.optim.first_occurrence(), jax.value_and_grad), "jaxembed.value_and_grad"),
    ],
)
def test_bad_input_is_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
