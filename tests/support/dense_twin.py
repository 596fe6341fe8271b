"""A small model on `Tables`, and its twin on plain arrays, which `jax.grad` and stock Optax train."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxembed as je

_rng = np.random.default_rng(0)
ARRAYS = {"a": _rng.normal(size=(6, 4)).astype("f"), "b": _rng.normal(size=(9, 2)).astype("f")}
FEATURES = [je.FeatureSpec("a", "a"), je.FeatureSpec("b", "b", "mean")]
SPECS = [je.TableSpec(name, *array.shape) for name, array in ARRAYS.items()]
MANAGED_SPECS = [je.TableSpec(x.name, 256, x.dim, ids=je.Managed()) for x in SPECS]
HEAD = _rng.normal(size=6).astype("f") / 4
# Adagrad leaves a row with no gradient alone, so its sparse and dense forms agree.
RULE = optax.adagrad(0.1)


def draw(seed, samples=4):
    """A batch with two ids in each bag."""
    rng = np.random.default_rng(seed)
    return {name: rng.integers(0, len(array), (samples, 2)) for name, array in ARRAYS.items()}


def keyed(batch, capacity=16):
    return je.KeyedJagged.from_dict({name: x.tolist() for name, x in batch.items()}, capacity)


def faulty(batch):
    return keyed(batch | {"a": batch["a"] + 100})


def sparse_params(**options):
    return {"head": jnp.array(HEAD), "tables": je.Tables.from_arrays(ARRAYS, FEATURES, **options)}


def managed_tables(**options):
    """Tables without keys, whose new rows are zeros."""
    return je.Tables.create(
        MANAGED_SPECS, jax.random.key(0), FEATURES, init=jax.nn.initializers.zeros, **options
    )


def dense_params(factor=1):
    return {"head": jnp.array(HEAD), "tables": {name: factor * jnp.array(x) for name, x in ARRAYS.items()}}


def as_dense(params):
    tables = params["tables"]
    rows = {name: tables.read(name, np.arange(len(x))) for name, x in ARRAYS.items()}
    return {"head": params["head"], "tables": rows}


def from_pooled(pooled, head):
    return (((pooled.astype(head.dtype) * head[None]).astype(jnp.float32).sum(1) - 1) ** 2).mean()


def pooled_densely(tables, batch):
    return jnp.concatenate([tables["a"][batch["a"]].sum(1), tables["b"][batch["b"]].mean(1)], 1)


def sparse_loss(params, ids, implementation="xla"):
    return from_pooled(je.lookup(params["tables"], ids, implementation=implementation), params["head"])


def dense_loss(params, batch):
    return from_pooled(pooled_densely(params["tables"], batch), params["head"])


def optimizer(implementation="xla"):
    return je.optimizer(RULE, RULE, implementation=implementation)


def step_of(tx, value_and_grad):
    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(value_and_grad(params, batch)[-1], state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, value_and_grad, params, batches):
    step, state = step_of(tx, value_and_grad), tx.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def train_twin(tx, batches, loss=dense_loss, factor=1):
    with jax.numpy_dtype_promotion("standard"):  # as stock Optax needs
        return train(tx, jax.value_and_grad(loss), dense_params(factor), batches)[0]
