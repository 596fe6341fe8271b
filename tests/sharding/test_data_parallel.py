"""Plain data parallelism: every device has the whole tables, and the batch's arrays are sharded by sample."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_close
from sharding_cases import cpu_mesh

import jaxembed as je

RNG = np.random.default_rng(0)
BATCH = {
    "user": RNG.integers(9, size=4),
    "item": RNG.integers(-1, 64, (4, 3)),
    "dense": RNG.random((4, 3), "f"),
}
FEATURES = [
    je.FeatureSpec("user", "user"),
    je.FeatureSpec("item", "item", "mean"),
    je.FeatureSpec("best", "item", "max", key="item"),
]
FORMS = {
    "packed": lambda tables, ids, _: je.lookup(tables, ids),
    "from_dict": lambda tables, _, x: je.lookup(
        tables,
        je.KeyedJagged.from_dict(
            {"user": x["user"], "item": je.Jagged.from_padded(x["item"], padding_value=-1)}
        ),
    ),
    "inverse": lambda tables, ids, x: je.lookup(tables, ids, inverse_indices={"item": x["user"] % 4}),
    "sequence": lambda tables, _, x: je.lookup_sequence(tables, x["item"], features=["item"]).sum(1),
}


@functools.cache
def model(is_managed):
    specs = [
        je.TableSpec("user", 128, 4, ids=je.Managed() if is_managed else None),
        je.TableSpec("item", 64, 4),
    ]
    tables = je.Tables.create(specs, jax.random.key(0), FEATURES)
    return tables.assign("user", np.arange(5), RNG.random((5, 4))), je.Packer(specs, FEATURES)(BATCH)


def on_one_device_and_on_a_mesh(function, is_set, tables, ids):
    mesh = cpu_mesh(2, axis_types=(jax.sharding.AxisType.Explicit,))
    wanted = jax.jit(function)(tables, ids, BATCH)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        whole, by_sample = (jax.NamedSharding(mesh, x) for x in (jax.P(), jax.P("data")))
        got = jax.jit(function)(jax.device_put(tables, whole), ids, jax.device_put(BATCH, by_sample))
    assert_close(got, wanted)
    return got


@pytest.mark.parametrize("is_managed", [False, True], ids=["plain", "managed"])
@pytest.mark.parametrize("is_set", [False, True], ids=["bare", "set_mesh"])
@pytest.mark.parametrize("form", FORMS)
def test_a_step_on_an_explicit_mesh_is_the_step_of_one_device(form, is_set, is_managed):
    tx = optax.chain(je.optim.clip_by_global_norm(0.1), je.optimizer(je.optim.rowwise_adagrad(0.1)))

    def step(tables, ids, batch):
        def loss(tables):
            joined = jnp.concatenate([FORMS[form](tables, ids, batch), batch["dense"]], 1)
            return jnp.mean((joined.sum(1) - 1) ** 2)

        value, grads = je.value_and_grad(loss)(tables)
        return value, apply(tx, tables, tx.init(tables), grads)[0]

    on_one_device_and_on_a_mesh(step, is_set, *model(is_managed))


@pytest.mark.slow
def test_gradients_accumulate_on_an_explicit_mesh():
    gradient = je.value_and_grad(
        lambda tables, ids, x: (je.lookup(tables, ids).sum(1) * x["dense"][:, 0]).sum()
    )
    tables, ids = model(False)
    tx = je.optim.MultiSteps(
        je.optimizer(je.optim.sgd(1.0)), 2, like=jax.eval_shape(gradient, tables, ids, BATCH)[1]
    )

    def two_steps(tables, ids, batch):
        state = tx.init(tables)
        for _ in range(2):
            tables, state = apply(tx, tables, state, gradient(tables, ids, batch)[1])
        return tables

    on_one_device_and_on_a_mesh(two_steps, False, tables, ids)


@pytest.mark.parametrize("is_set", [False, True], ids=["bare", "set_mesh"])
def test_retrieval_on_an_explicit_mesh_keeps_the_samples_sharded(is_set):
    def retrieve(tables, ids, batch):
        queries, seen = tables.read("item", batch["user"]), je.Jagged.from_padded(batch["item"])
        losses = je.sampled_softmax(tables, "item", queries, batch["user"], "batch")
        return (
            je.top_k(tables, "item", queries, 3, exclude=seen),
            je.top_k(tables, "user", queries, 2),
            losses,
        )

    *found, _ = on_one_device_and_on_a_mesh(retrieve, is_set, *model(True))
    assert {x.sharding.spec[0] for x in jax.tree.leaves(found)} == {"data"}
