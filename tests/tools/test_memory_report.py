"""`memory_report`, on shapes alone."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import apply

import jaxembed as je

SPECS = [je.TableSpec("user", 100_000, 16), je.TableSpec("item", 50_000, 16), je.TableSpec("tag", 10, 4)]
IDS = je.KeyedJagged.from_dict({"user": [1], "item": [2], "tag": [3]})
RULES = je.optim.per_table(
    {"user": je.optim.cowclip_adagrad(0.1, lower_bound=1.0), "tag": None}, je.optim.adam(0.1)
)
TX = je.optimizer(RULES, optax.sgd(0.1, momentum=0.9))
PARAMS = jax.eval_shape(lambda: {"tables": je.Tables.create(SPECS, jax.random.key(0)), "head": jnp.ones(36)})
STATE = jax.eval_shape(TX.init, PARAMS)


def loss(params):
    return jnp.square(je.lookup(params["tables"], IDS) @ params["head"]).sum()


def step(params, state):
    return apply(TX, params, state, je.value_and_grad(loss)(params)[1])


def report(function, donate, state=STATE):
    return je.memory_report(PARAMS, state, jax.jit(function, donate_argnums=donate).lower(PARAMS, state))


def test_every_byte_is_counted_once():
    found = report(step, (0, 1))
    assert found.tables == {"user": (6_400_000, 1_200_000), "item": (3_200_000, 6_400_000), "tag": (160, 0)}
    assert (found.weights, found.optimizer_state, found.other.weights) == (9_600_160, 7_600_000, 144)
    assert found.total - found.scratch == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves((PARAMS, STATE))
    )
    assert 0 < found.scratch < 2**20
    assert found.problems == ()
    assert str(found).splitlines()[1].split() == ["'item'", "3.1", "MiB", "6.1", "MiB"]


@pytest.mark.parametrize(
    ("donate", "named"),
    [
        ((1,), ["the tables ['user', 'item', 'tag']"]),
        ((0,), ["the optimizer state of ['user', 'item']"]),
        ((), ["tables", "state"]),
    ],
)
def test_a_missing_donation_is_named(donate, named):
    found = report(step, donate)
    for problem, what in zip(found.problems, named, strict=True):
        assert what in problem
        assert "donate_argnums" in problem
        assert problem in str(found)


def test_a_copy_despite_donation_is_found():
    def reads_old_rows_late(params, state):
        new, state = step(params, state)
        ids = je.KeyedJagged(IDS.keys, je.lookup(new["tables"], IDS)[0, :3].astype(jnp.int32), IDS.offsets)
        return new, state, je.lookup(params["tables"], ids)

    (problem,) = report(reads_old_rows_late, (0, 1)).problems
    assert "copies the tables ['user', 'item']" in problem


def test_a_dense_gradient_is_found_and_its_state_counted():
    state = jax.eval_shape((tx := optax.adam(0.1)).init, PARAMS)
    with jax.numpy_dtype_promotion("standard"):  # which Optax's bias correction needs
        found = report(lambda p, s: apply(tx, p, s, jax.grad(loss)(p)), (0, 1), state)
    assert found.optimizer_state == 2 * found.weights
    assert "dense gradient" in found.problems[0]


def test_a_step_that_only_reads_needs_no_donation_but_must_take_the_tables():
    assert report(lambda params, _: loss(params), ()).problems == ()
    tables = je.Tables.create(SPECS[2:], jax.random.key(0))
    (problem,) = je.memory_report(
        tables, step=jax.jit(lambda ids: je.lookup(tables, ids)).lower(IDS)
    ).problems
    assert "closes over" in problem


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_nnx(donate):
    model = je.nnx.EmbeddingBags(SPECS, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit(donate_argnums=donate)
    def train(model, optimizer):
        optimizer.update(model, je.nnx.value_and_grad(lambda model: model(IDS).sum())(model)[1])

    found = je.memory_report(model, optimizer, train.lower(model, optimizer))
    assert found.tables == je.memory_report(PARAMS, STATE).tables
    assert len(found.problems) == (0 if donate else 2)


def test_tables_of_one_name_are_told_apart():
    params = {"a": PARAMS["tables"], "b": PARAMS["tables"]}
    for tx, state_bytes in ((je.fused(je.optim.rowwise_adagrad(0.1)), 40), (optax.adam(0.1), 320)):
        found = je.memory_report(params, jax.eval_shape(tx.init, params)).tables
        assert (len(found), found["a/tag"], found["b/tag"]) == (6, (160, state_bytes), (160, state_bytes))


def test_a_train_states_weights_are_counted_once():
    state = TrainState(0, None, PARAMS, TX, STATE)
    assert je.memory_report(state.params, state) == je.memory_report(PARAMS, STATE)


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="holds no tables"):
        je.memory_report(STATE)
    with pytest.raises(TypeError, match=r"`step` must be lowered"):
        je.memory_report(PARAMS, STATE, jax.jit(step))
