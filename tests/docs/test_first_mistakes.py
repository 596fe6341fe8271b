"""The ten likeliest mistakes of someone who comes from PyTorch, FBGEMM or Flax, as they would type them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxembed as je
from jaxembed.backends import registry

SPECS = [je.TableSpec("user", rows=10, dim=4), je.TableSpec("item", rows=10, dim=4)]
BATCH = {"user": [7, 8], "item": [[1, 2, 3], [4]]}


@pytest.fixture
def tables():
    return je.Tables.from_arrays({"user": np.ones((10, 4)), "item": np.ones((10, 4))})


@pytest.fixture
def ids():
    return je.KeyedJagged.from_dict(BATCH)


def loss_fn(tables, ids):
    return je.lookup(tables, ids).sum()


def says(pattern):
    return pytest.raises((TypeError, ValueError), match=f"(?s){pattern}")


def test_ids_that_are_not_packed(tables):
    with says("`ids`.*got dict.*KeyedJagged.from_dict"):
        je.lookup(tables, BATCH)
    with says("`ids`.*got list.*Jagged.from_lists"):
        je.lookup(tables, [[1, 2, 3], [4]])
    with says("`ids`.*got ndarray.*Jagged.from_padded"):
        je.lookup(tables, np.array([[1, 2, 3], [4, 0, 0]]))
    with says(r"`ids`.*Jagged\(values, offsets\)"):
        je.lookup(tables, jnp.array([1, 2, 3]), jnp.array([0, 2, 3]))
    with says(r"`lengths`.*shape \(\).*padding_value="):
        je.Jagged.from_padded([[1, 2, 3], [4, 0, 0]], 0)


def test_a_misspelt_or_missing_feature(tables, ids):
    with says(r"`ids` has no key for the features \['user'\].*\['users', 'item'\].*Add them"):
        je.lookup(tables, je.KeyedJagged.from_dict({"users": [7], "item": [[1]]}))
    with says(r"`ids` has no key for the features \['user'\].*`features=`"):
        je.lookup(tables, je.KeyedJagged.from_dict({"item": [[1]]}))
    with says(r"`features` names \['items'\].*\['user', 'item'\]"):
        je.lookup(tables, ids, features=["items"])


def test_features_of_unequal_batch_sizes():
    with says("`features` has 1 rows for 'user' but 2 for 'item'.*one row per sample"):
        je.KeyedJagged.from_dict({"user": [7], "item": [[1, 2, 3], [4]]})


def test_float_string_or_wide_ids(tables):
    with says("`ids`.*float32.*as integers"):
        je.lookup(tables, je.KeyedJagged.from_dict({"user": [7.0], "item": [[1]]}))
    with says(r"features\['user'\].*'ada'.*hash_ids"):
        je.KeyedJagged.from_dict({"user": ["ada"], "item": [[1]]})
    with says(r"features\['item'\].*1099511627776.*hash_ids"):
        je.KeyedJagged.from_dict({"user": [7], "item": np.array([2**40])})


def test_a_stock_gradient_or_optimizer(tables, ids):
    tx, adam = je.optimizer(je.optim.sgd(0.1), optax.adam(1e-3)), optax.adam(1e-3)
    with says("dense gradient.*jaxembed.value_and_grad"):
        jax.jit(lambda t: tx.update(jax.grad(loss_fn)(t, ids), tx.init(t), t))(tables)
    with says(r"SparseGrad.*jaxembed.optimizer\(sparse="):
        jax.jit(lambda t: adam.update(je.value_and_grad(loss_fn)(t, ids)[1], adam.init(t), t))(tables)

    @nnx.jit
    def step(model, optimizer):
        _, grads = nnx.value_and_grad(lambda model: model(ids).sum())(model)
        optimizer.update(model, grads)

    model = je.nnx.EmbeddingBags.from_tables(tables)
    with says("dense gradient.*jaxembed.nnx.value_and_grad"):
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))


def test_using_donated_tables(tables, ids):
    step = jax.jit(lambda tables: jax.tree.map(lambda x: x + 1, tables), donate_argnums=0)
    step(tables)
    with says("`tables` has been donated.*what the step returned"):
        je.lookup(tables, ids)
    with says("`tables` has been donated"):
        tables.to_arrays()


def test_packing_inside_jit(tables):
    with says(r"features\['item'\]` holds traced values.*before jit"):
        jax.jit(lambda batch: je.lookup(tables, je.KeyedJagged.from_dict(batch)))(BATCH)
    with says(r"features\['user'\]` holds traced values.*before jit"):
        jax.jit(je.KeyedJagged.from_dict)({"user": [7, 8]})
    with says("`capacity` must be an int, but got None.*Pass the most"):
        jax.jit(je.lookup_variable_batch)(tables, je.Jagged.from_lists([[7], [1]]), jnp.array([1, 1]))


def test_making_tables_as_in_pytorch():
    with says(r"`key`.*got 0.*jax.random.key\(seed\)"):
        je.Tables.create(SPECS, 0)
    with says(r"`key`.*got \[TableSpec"):
        je.Tables.create(jax.random.key(0), SPECS)
    with says(r"`rngs`.*got 0.*nnx.Rngs\(seed\)"):
        je.nnx.EmbeddingBags(SPECS, rngs=0)
    with says(r"Tables.create\(specs, key\)"):
        je.Tables(SPECS, jax.random.key(0))
    with says(r"`name`.*got 1000.*rows=1000, dim=16"):
        je.TableSpec(1000, 16, "user")
    with says("`rows of 'user'`.*got 1000000.0; write 1_000_000"):
        je.TableSpec("user", 1e6, 16)


def test_argnums():
    with says(r"`argnums`, but got \(0, 1\).*first argument"):
        je.value_and_grad(loss_fn, argnums=(0, 1))
    with says("`argnums`, but got 0.*first argument"):
        je.value_and_grad(loss_fn, 0)
    with says("`argnums`.*`wrt`"):
        je.nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, nnx.Param))


def test_an_option_by_another_name(tables, ids):
    with says("`pooling`.*'mean'.*got 'avg'"):
        je.FeatureSpec("item", "item", "avg")
    with says("`output_dtype` must be float32, bfloat16 or float16, but got 'fp16'"):
        je.lookup(tables, ids, output_dtype="fp16")
    with says("`implementation`.*'triton'.*got 'cuda'"):
        je.lookup(tables, ids, implementation="cuda")
    if registry.obstacle("triton", registry.default_platform()):
        with pytest.raises(RuntimeError, match="implementation='triton' cannot run: "):
            je.lookup(tables, ids, implementation="triton")
