"""A compiled step never holds anything the size of a table. Nothing is allocated here: only compiled."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState
from helpers import apply

import jaxembed as je
from jaxembed.backends import in_place

KEY, SGD = jax.random.key(0), optax.sgd(0.1)
IDS = je.KeyedJagged.from_dict({"a": [[1, 2]] * 64, "b": [[3]] * 64, "c": [[]] * 64})


def specs(rows):
    return [je.TableSpec("a", rows, 32), je.TableSpec("b", rows, 16), je.TableSpec("c", rows, 32)]


def guarded():
    inner = je.optimizer(je.optim.adam(optax.cosine_decay_schedule(0.1, 9)), optax.adam(0.1))
    return je.optim.apply_if_finite(optax.chain(je.optim.clip_by_global_norm(1.0), inner), 3)


def squares(p, ids):
    return (je.lookup(p["tables"], ids, p["weights"]) ** 2).mean()


def pure(value_and_grad, tx=None, dtype=jnp.float32):
    tx = tx or je.optimizer(je.optim.rowwise_adagrad(0.1), SGD)

    def build(rows):
        params = {
            "tables": je.Tables.create(specs(rows), KEY, dtype=dtype),
            "weights": jnp.ones(IDS.capacity),
        }
        return params, tx.init(params)

    def step(carry, ids):
        value, grads = value_and_grad(carry[0], ids)
        return apply(tx, *carry, grads), value

    return build, step


def explicit(p, ids):
    output = je.lookup(p["tables"], ids)
    gradient = je.SparseGrad.from_cotangent(p["tables"], ids, 2 * output)
    return output, {"tables": gradient, "weights": p["weights"]}


def accumulated(p, ids):
    return je.optim.accumulate(je.value_and_grad(squares))(p, jax.tree.map(lambda x: jnp.stack([x, x]), ids))


def in_mixed_precision(p, ids):
    def loss(p):
        return squares(optax.tree.cast(p, jnp.float16), ids)

    return je.value_and_grad(loss, dynamic_scale=DynamicScale())(p)[2:]


def in_successive_steps():
    gradient = je.value_and_grad(squares)

    def tx_for(params):
        return je.optim.MultiSteps(guarded(), 3, like=jax.eval_shape(gradient, params, IDS)[1])

    def build(rows):
        params = pure(None)[0](rows)[0]
        return params, tx_for(params).init(params)

    return build, lambda carry, ids: pure(gradient, tx_for(carry[0]))[1](carry, ids)


def with_nnx(accumulates=False):
    tx = guarded()

    def build(rows):
        model = nnx.Sequential(
            je.nnx.EmbeddingBags(specs(rows), rngs=nnx.Rngs(0)), nnx.Linear(80, 1, rngs=nnx.Rngs(0))
        )
        return nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(carry, ids):
        model, optimizer = nnx.merge(*carry)
        gradient = je.nnx.value_and_grad(lambda model, ids: (model(ids) ** 2).mean())
        if accumulates:
            gradient, ids = je.nnx.accumulate(gradient), jax.tree.map(lambda x: jnp.stack([x, x]), ids)
        loss, grads = gradient(model, ids)
        optimizer.update(model, grads)
        return nnx.split((model, optimizer)), loss

    return build, step


def with_linen():
    def build(rows):
        model = nn.Sequential([je.linen.EmbeddingBags(specs(rows)), nn.Dense(1)])
        return TrainState.create(apply_fn=model.apply, params=model.init(KEY, IDS)["params"], tx=guarded())

    def step(state, ids):
        loss, grads = je.value_and_grad(lambda p: (state.apply_fn({"params": p}, ids) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    return build, step


def with_lazy_decay():
    tx = je.optimizer(je.optim.with_lazy_decay(je.optim.rowwise_adagrad(0.1), 0.1, 0.1), SGD)

    def step(carry, ids):
        decay = je.optim.pending_decay(carry[1])
        value, grads = je.value_and_grad(lambda p: (je.lookup(p["tables"], ids, decay=decay) ** 2).sum())(
            carry[0]
        )
        return apply(tx, *carry, grads), value

    return pure(None, tx)[0], step


def writing_rows():
    tx = je.optimizer(optax.adagrad(0.1), SGD)

    def step(carry, ids):
        params, state = je.optim.reset_rows(tx, *carry, {"a": ids.values, "c": ids.values}, KEY)
        return params | {
            "tables": params["tables"].assign("b", ids.values, jnp.ones((ids.capacity, 16)))
        }, state

    return pure(None, tx)[0], step


BY_TABLE = je.optim.per_table(
    {
        "a": je.optim.with_state_dtype(je.optim.lamb(0.1)),
        "b": None,
        "c": je.optim.counter_adagrad(0.1, rate_mode="tail_increase"),
    }
)
STEPS = {
    "mixed precision": pure(in_mixed_precision),
    "MultiSteps": in_successive_steps(),
    "nnx.accumulate": with_nnx(accumulates=True),
    "pure": pure(je.value_and_grad(squares)),
    "bfloat16": pure(je.value_and_grad(squares), dtype=jnp.bfloat16),
    "float16": pure(je.value_and_grad(squares), dtype=jnp.float16),
    "clipped and checked": pure(je.value_and_grad(squares), guarded()),
    "untranslated rule": pure(
        je.value_and_grad(squares), je.optimizer(optax.stateless(lambda g, _: jax.tree.map(jnp.tanh, g)), SGD)
    ),
    "linear loss": pure(je.value_and_grad(lambda p, ids: je.lookup(p["tables"], ids).sum())),
    "lookup in aux": pure(
        je.value_and_grad(
            lambda p, ids: (squares(p, ids), je.lookup_sequence(p["tables"], ids)), has_aux=True
        )
    ),
    "checkpoint": pure(je.value_and_grad(jax.checkpoint(squares))),
    "accumulated": pure(accumulated),
    "explicit": pure(explicit),
    "rules by table": pure(je.value_and_grad(squares), je.optimizer(BY_TABLE, SGD)),
    "lazy decay": with_lazy_decay(),
    "writing rows": writing_rows(),
    "nnx": with_nnx(),
    "linen": with_linen(),
}


def scratch(build, step, rows):
    carry = jax.eval_shape(lambda: build(rows))
    return jax.jit(step, donate_argnums=0).lower(carry, IDS).compile().memory_analysis().temp_size_in_bytes


QUICK = ("pure", "bfloat16", "accumulated", "rules by table", "nnx", "linen")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else pytest.mark.slow) for x in STEPS]
)
def test_scratch_does_not_grow_with_height(monkeypatch, name):
    monkeypatch.setattr(in_place, "LARGE", 0)  # the loop around a large update has a few buffers of its own
    small, large = (scratch(*STEPS[name], rows) for rows in (100_000, 10_000_000))
    assert large <= small + 4096
    assert large < 2**20


def test_the_measure_does_see_a_dense_gradient():
    assert scratch(*pure(jax.value_and_grad(squares), optax.adagrad(0.1)), 100_000) > 100_000 * 32 * 4
