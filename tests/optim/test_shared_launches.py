"""Tables with different dims and hyperparameters share the update's kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import apply

import jaxembed as je
from jaxembed.ops import update

DIMS = [8, 24, 8, 40, 8, 100, 3, 8]
RATES = [0.1, 0.2, 0.3, 0.1, 0.5, 0.6, 0.7, None]


def draw(rng, counts, rows, batch):
    """Each table's ids, of which half are one row, and the bag of each."""
    ids = [np.where(rng.random(n) < 0.5, rng.integers(rows), rng.integers(0, rows, n)) for n in counts]
    return ids, [np.sort(rng.integers(0, batch, n)) for n in counts]


@pytest.mark.parametrize("scale", [1, pytest.param(300, marks=pytest.mark.gpu)])
def test_each_table_gets_its_own_rate_and_its_own_ids(implementation, scale):
    if implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("takes a minute in Pallas's interpreter")
    rng, rows, batch = np.random.default_rng(0), 20 * scale, 6
    arrays = {f"t{at}": rng.normal(size=(rows, dim)).astype("f") for at, dim in enumerate(DIMS)}
    ids, bags = draw(rng, np.array([1200, 70, 0, 40, 33, 70, 17, 9]) * scale, rows, batch)
    lengths = np.concatenate([np.bincount(x, minlength=batch) for x in bags])
    cotangent = rng.integers(-3, 4, (batch, sum(DIMS))).astype("f")  # so that every order gives one sum
    rules = {name: x and je.optim.rowwise_adagrad(x, x / 9) for name, x in zip(arrays, RATES, strict=True)}
    tables, tx = (
        je.Tables.from_arrays(arrays),
        je.fused(je.optim.per_table(rules), implementation=implementation),
    )

    @jax.jit
    def step(tables, ids):
        gradient = je.SparseGrad.from_cotangent(tables, ids, cotangent)
        norm = je.optim.global_norm(gradient, implementation=implementation)
        return apply(tx, tables, tx.init(tables), gradient)[0].to_arrays(), norm

    trained, norm = step(tables, je.Jagged.from_lengths(np.concatenate(ids), lengths))
    squares, blocks = 0.0, np.split(cotangent, np.cumsum(DIMS)[:-1], 1)
    for (name, old), own, bag, block, rate in zip(arrays.items(), ids, bags, blocks, RATES, strict=True):
        sums = np.zeros(old.shape)
        np.add.at(sums, own, block[bag])
        squares += (sums**2).sum()
        change = rate * sums / (np.sqrt((sums**2).mean(1, keepdims=True)) + rate / 9) if rate else 0
        np.testing.assert_allclose(trained[name], old - change, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(norm, squares**0.5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["plain", "nnx", "sharded"])
def test_a_clipped_step_has_one_update_for_all_tables(kind, monkeypatch):
    calls, update_rows = [], update.update_rows
    monkeypatch.setattr(
        update, "update_rows", lambda *x, **y: calls.append(len(y["ranges"])) or update_rows(*x, **y)
    )
    specs = [je.TableSpec(f"only_here_{dim}", 16, dim) for dim in (4, 12, 20)]
    tx = optax.chain(je.optim.clip_by_global_norm(1.0), je.optimizer(je.optim.sgd(0.1)))
    ids = je.Jagged.from_lengths(jnp.arange(3), [1] * 3)

    def step():
        if kind == "nnx":
            model = je.nnx.EmbeddingBags(specs, rngs=nnx.Rngs(0))
            _, grads = je.nnx.value_and_grad(lambda x: x(ids).sum())(model)
            nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
            return
        mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
        plan = je.plan_sharding(specs, mesh, placement="row") if kind == "sharded" else None
        tables = je.Tables.create(specs, jax.random.key(0), sharding=plan)
        apply(tx, tables, tx.init(tables), je.value_and_grad(lambda x: je.lookup(x, ids).sum())(tables)[1])

    jax.eval_shape(step)
    assert calls == [3, 3]  # the norm, and the rule


def test_clipping_and_the_update_share_one_sort():
    params = {"tables": je.Tables.from_arrays({"t": np.ones((9, 2), "f")}), "head": np.ones(2, "f")}
    rules = je.optim.sgd(0.1), optax.sgd(0.1)
    tx = optax.chain(je.optim.clip_by_global_norm(1.0), je.optimizer(*rules))

    def step(params, ids):
        _, grads = je.value_and_grad(lambda x: (je.lookup(x["tables"], ids) @ x["head"]).sum())(params)
        return apply(tx, params, tx.init(params), grads)[0]

    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(step).lower(
            jax.device_put(params, jax.devices("cpu")[0]), je.Packer(params["tables"].specs)({"t": [[1, 2]]})
        )
    assert lowered.compile({"xla_backend_optimization_level": 0}).as_text().count(" sort(") == 1
