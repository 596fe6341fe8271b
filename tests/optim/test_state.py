"""Where optimizer state comes from: a starting accumulator, and `set_state_by_table`."""

import jax
import jax.numpy as jnp
import numpy as np
import offload_cases
import optax
import pytest
from flax import nnx
from helpers import ROOT, apply, assert_close, assert_same_bits, column
from sharding_cases import cpu_mesh, plan_for, tables_on

import jaxembed as je
from jaxembed import optim
from jaxembed.optim import set_state_by_table, state_by_table

TORCHREC = np.load(ROOT / "tests/fixtures/torchrec.npz")
TABLE_OF = {"user": "user", "item": "item", "seen": "item", "shop": "shop"}


def recorded(when, what):
    return {name: TORCHREC[f"{when}.{name}.{what}"] for name in TABLE_OF.values()}


def accumulators(when):
    return {name: {"sum_of_mean_squares": x} for name, x in recorded(when, "momentum1").items()}


@pytest.mark.parametrize("placement", [None, "row"])
def test_the_next_step_is_that_of_torchrec(placement):
    weights, features = recorded("before", "weight"), [je.FeatureSpec(*x) for x in TABLE_OF.items()]
    specs = [je.TableSpec(name, *x.shape) for name, x in weights.items()]
    plan = placement and je.plan_sharding(specs, cpu_mesh(2), features, placement=placement)
    tables = je.Tables.from_arrays(weights, features, sharding=plan)
    tx = je.optimizer(optim.rowwise_adagrad(TORCHREC["lr"].item(), TORCHREC["eps"].item()))
    ids = je.KeyedJagged(tuple(TABLE_OF), TORCHREC["ids"], np.cumsum([0, *TORCHREC["lengths"].ravel()]))

    @jax.jit
    def step(state):
        _, grads = je.value_and_grad(lambda x: ((je.lookup(x, ids) - TORCHREC["labels"]) ** 2).sum())(tables)
        return apply(tx, tables, state, grads)

    trained, state = step(set_state_by_table(tx.init(tables), accumulators("before")))
    assert_close(trained.to_arrays(), recorded("after", "weight"), 1e-6)
    assert_close(state_by_table(state), accumulators("after"), 1e-6)
    without = step(tx.init(tables))[0].to_arrays()
    assert abs(without["item"] - TORCHREC["after.item.weight"]).max() > 0.01


@pytest.mark.parametrize("where", ["device", "host", "mesh"])
def test_given_state_is_set_and_the_rest_is_kept(where):
    rule = optim.with_state_dtype(optim.partial_rowwise_adam(0.1))
    state = {"any": [je.optimizer(rule).init(tables_on(plan_for() if where == "mesh" else None))]}
    state, rng = jax.device_get(state) if where == "host" else state, np.random.default_rng(0)
    before = jax.device_get(state_by_table(state))
    values = {
        name: {field: rng.integers(1, 99, x.shape) if x.ndim else 7 for field, x in fields.items()}
        for name, fields in before.items()
    }
    full = set_state_by_table(state, values)
    values["c"]["mu"] = -values["c"]["mu"]
    new = set_state_by_table(full, {"c": {"mu": values["c"]["mu"], "step": 7}, "a": {}})
    assert_same_bits(state_by_table(new), jax.tree.map(lambda x, y: np.asarray(x, y.dtype), values, before))
    assert_same_bits(state_by_table(state), before)
    for kind in ("sharding", "committed"):
        old, now = ([getattr(x, kind, None) for x in jax.tree.leaves(tree)] for tree in (state, new))
        assert old == now


def test_an_nnx_optimizer_takes_state():
    model = je.nnx.EmbeddingBags.from_tables(column(1, 1))
    optimizer = nnx.Optimizer(model, je.optimizer(optim.rowwise_adagrad(1.0)), wrt=nnx.Param)
    values = {"t": {"sum_of_mean_squares": [3, 15]}}
    nnx.update(optimizer, nnx.state(set_state_by_table(optimizer, values)))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, je.nnx.value_and_grad(lambda x: x(je.Jagged([0, 1], [0, 2])).sum())(model)[1])

    step(model, optimizer)
    assert_close(model.tables, column(1 - 1 / 2, 1 - 1 / 4))


def test_a_random_key_in_the_state_is_set():
    rule = optax.GradientTransformation(lambda _: {"key": jax.random.key(0)}, lambda g, s, _: (g, s))
    state = set_state_by_table(je.fused(rule).init(column(1)), {"t": {"key": jax.random.key(5)}})
    assert state_by_table(state)["t"]["key"] == jax.random.key(5)


@pytest.fixture(scope="module")
def adam_state():
    rule = optim.with_state_dtype(optim.adam(0.1), jnp.float16, ["mu"])
    tables = je.Tables.from_arrays(dict.fromkeys(["a", "b", "frozen"], np.ones((2, 1))))
    return je.fused(optim.per_table({"frozen": None}, rule)).init(tables)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": np.ones(2)}, "must be a dict like"),
        ({"frozen": {}}, "names 'frozen', but the tables that `state` trains are.*'a', 'b'"),
        ({"a": {"momentum1": 0}}, r"names \['momentum1'\].*'step', 'mu', 'nu'"),
        ({"a": {"mu": np.ones(2)}}, r"`values\['a'\]\['mu'\]` has shape \(2,\).*\(2, 1\)"),
        ({"a": {"mu": [[1], [1e6]]}}, "holds 1000000.0, which that state's float16 cannot hold"),
        ({"a": {"mu": [[1], [1j]]}}, "has dtype complex128"),
        ({"a": {"mu": [[1], []]}}, "is not an array"),
        ({"a": {"step": 1.5}}, "holds 1.5, which that state's int32 cannot hold"),
        ({"a": {"step": 2**31}}, "holds 2147483648"),
        ({"a": {"step": 3}}, "'b' shares that field, and would keep 0"),
        ({"a": {"step": 3}, "b": {"step": 4}}, "'b' shares that field, and is given 4"),
    ],
)
def test_bad_values_are_explained(adam_state, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        set_state_by_table(adam_state, values)


def test_state_that_cannot_be_set_is_explained(adam_state):
    cache, offloaded = offload_cases.tiny()
    cache.close()
    values = {"a": {"mu": np.ones((2, 1))}}
    for mistake, message in [
        (lambda: set_state_by_table(offloaded, {"t": {"step": 1}}), "Offloaded tables.*checkpoint"),
        (lambda: set_state_by_table(column(1), values), "holds no table's optimizer state"),
        (lambda: set_state_by_table([adam_state] * 2, values), "two tables named 'a'"),
        (lambda: set_state_by_table(jax.eval_shape(lambda: adam_state), values), "only a shape"),
        (lambda: jax.jit(set_state_by_table)(adam_state, values), "outside jit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


STARTING = optim.per_table(
    {"a": optim.rowwise_adagrad(0.1, initial_accumulator_value=0.25)},
    optim.adagrad(0.1, initial_accumulator_value=0.25),
)


def test_sharded_and_reset_rows_get_the_starting_accumulator():
    tx, tables = je.fused(STARTING), tables_on(plan_for())
    fresh = state_by_table(state := tx.init(tables))
    assert all((x == 0.25).all() for x in jax.tree.leaves(fresh))
    state = set_state_by_table(state, jax.tree.map(np.ones_like, fresh))
    reset = state_by_table(optim.reset_rows(tx, tables, state, {"a": [1], "e": [1]})[1])
    assert reset["a"]["sum_of_mean_squares"][:3].tolist() == [1, 0.25, 1]
    assert reset["e"]["sum_of_squares"][:3, -1].tolist() == [1, 0.25, 1]


@pytest.mark.parametrize(("rule", "on_disk"), [(optim.adagrad, False), (optim.rowwise_adagrad, True)])
def test_offloaded_rows_get_the_starting_accumulator(tmp_path, rule, on_disk):
    rule = rule(0.1, initial_accumulator_value=0.25)
    cache, run = offload_cases.tiny(rule, directory=tmp_path / "store" if on_disk else None)
    tx = offload_cases.tiny_optimizer(rule)
    with cache:
        run, ids = cache.load(run, je.KeyedJagged.from_dict({"t": [[1, 2]]}))
        run = jax.jit(
            lambda x, s: apply(tx, x, s, je.value_and_grad(lambda x: je.lookup(x, ids).sum())(x)[1])
        )(*run)
        cache.reset_rows(run, {"t": [2]})
        je.checkpoint.save(tmp_path / "saved", 0, run, cache=cache)
    tables = je.Tables.from_arrays({"t": np.zeros((40, 2))})
    (sums,) = state_by_table(je.checkpoint.restore(tmp_path / "saved", (tables, tx.init(tables))))[
        "t"
    ].values()
    assert sums.reshape(40, -1)[:, -1].tolist() == [0.25, 1.25] + [0.25] * 38
