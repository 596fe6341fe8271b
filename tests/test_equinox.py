"""Equinox's filters and transformations on a module that holds `Tables`, against a dense model."""

import dense_twin as twin
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from dense_twin import RULE, as_dense, draw, keyed, train_twin
from helpers import assert_close, assert_same_bits

import jaxembed as je

BATCHES = [draw(seed) for seed in range(2)]


class Model(eqx.Module):
    tables: je.Tables
    head: jax.Array
    finish: object = twin.from_pooled  # a leaf that is no array

    def __call__(self, ids):
        return self.finish(je.lookup(self.tables, ids, implementation="xla"), self.head)


def model_of(is_managed=False):
    tables = twin.managed_tables() if is_managed else twin.sparse_params()["tables"]
    return Model(tables, jnp.array(twin.HEAD))


def step_of(tx, spec, loss=lambda params, static, ids: eqx.combine(params, static)(ids)):
    @eqx.filter_jit(donate="all-except-first")
    def step(ids, model, state):
        params, static = eqx.partition(model, spec)
        _, grads = je.value_and_grad(loss)(params, static, ids)
        updates, state = tx.update(grads, state, eqx.filter(model, spec))
        return eqx.apply_updates(model, updates), state

    return step


def train(model, spec, **options):
    tx = twin.optimizer()
    step, state = step_of(tx, spec, **options), tx.init(eqx.filter(model, spec))
    for batch in BATCHES:
        model, state = step(keyed(batch), model, state)
    return model


@pytest.mark.parametrize(
    ("spec", "is_managed"),
    [
        (eqx.is_array, False),
        (eqx.is_inexact_array, False),
        pytest.param(eqx.is_array, True, marks=pytest.mark.slow),
    ],
)
def test_training_matches_the_twin(spec, is_managed):
    model = model_of(is_managed)
    trained = train(model, spec)
    assert all(x.is_deleted() for x in model.tables.stacks)
    assert_close(as_dense(vars(trained)), train_twin(RULE, BATCHES, factor=int(not is_managed)))


@pytest.mark.slow
def test_filters_and_casts_inside_the_loss():
    def loss(params, static, ids):
        floats, rest = eqx.partition(eqx.combine(static, params), eqx.is_inexact_array)
        model = eqx.combine(jax.tree.map(lambda x: x.astype(jnp.float16), floats), rest)
        return eqx.filter_checkpoint(eqx.filter_jit(Model.__call__))(model, ids)

    def dense_loss(params, batch):
        return twin.dense_loss(params | {"head": params["head"].astype(jnp.float16)}, batch)

    trained = train(model_of(), eqx.is_array, loss=loss)
    assert_close(as_dense(vars(trained)), train_twin(RULE, BATCHES, dense_loss))


@pytest.mark.slow
def test_tables_that_a_filter_leaves_out_are_frozen():
    trained = train(model_of(), Model(False, True, False))
    assert_same_bits(trained.tables, model_of().tables)
    expected = train_twin(
        RULE, BATCHES, lambda x, batch: twin.dense_loss(twin.dense_params() | {"head": x["head"]}, batch)
    )
    assert_close(trained.head, expected["head"])


@pytest.mark.slow
def test_the_step_updates_the_tables_in_place():
    specs, tx = [je.TableSpec(x.name, 2**18, x.dim) for x in twin.SPECS], twin.optimizer()
    model = Model(je.Tables.create(specs, jax.random.key(0), twin.FEATURES), jnp.array(twin.HEAD))
    lowered = step_of(tx, eqx.is_array).lower(
        keyed(BATCHES[0]), model, tx.init(eqx.filter(model, eqx.is_array))
    )
    memory = lowered.lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 and memory.alias_size_in_bytes >= 2 * 2**18 * 6 * 4


def test_mistakes():
    tx, ids, model = twin.optimizer(), keyed(BATCHES[0]), eqx.filter_eval_shape(model_of, True)
    arrays, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def says(pattern, function):
        with pytest.raises(TypeError, match=pattern):
            jax.eval_shape(lambda x: function(eqx.combine(x, static)), arrays)

    def stock_gradient(model):
        params = eqx.filter(model, eqx.is_array)
        tx.update(eqx.filter_value_and_grad(Model.__call__)(model, ids)[1], tx.init(params), params)

    gradient = je.value_and_grad(Model.__call__)
    says(r"dense gradient.*jaxembed.value_and_grad.*equinox.filter_value_and_grad", stock_gradient)
    says(r"`params.finish` is <function.*equinox.partition", lambda x: gradient(x, ids))
    for use in (tx.init, lambda params: gradient(params, ids)):
        says(
            r"`params.tables` has lost its key map.*is_array",
            lambda x, use=use: use(eqx.filter(x, eqx.is_inexact_array)),
        )
    says(
        "has lost some of its arrays",
        lambda x: tx.init(eqx.filter(x, lambda y: getattr(y, "shape", ()) == (256, 2))),
    )
