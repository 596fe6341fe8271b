"""On a CPU, the XLA lookup and update take long lists of ids a chunk at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FEATURES, apply, assert_same_bits, pack, random_arrays, random_bags, random_weights

import jaxembed as je

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a host without a GPU")


def train(dtype, rule):
    rng, tx = np.random.default_rng(0), je.fused(rule)
    arrays = random_arrays(rng, dtype=dtype)

    @jax.jit
    def step(tables, state, ids, weights):
        def loss(tables):
            output = je.lookup(tables, ids, weights)
            return jnp.sin(output).sum(), output

        (_, output), gradient = je.value_and_grad(loss, has_aux=True)(tables)
        return *apply(tx, tables, state, gradient), output

    tables = je.Tables.from_arrays(arrays, FEATURES)
    state, results = tx.init(tables), []
    for _ in range(6):
        bags = random_bags(rng, arrays, batch=5, longest=9)
        inputs = pack(bags, 1, 181), pack(random_weights(rng, bags), np.nan, 181)
        tables, state, output = step(tables, state, *inputs)
        results.append((tables, state, output))
    return results


@pytest.mark.parametrize(
    ("numbers", "dtype", "rule"),
    [
        (1, np.float32, je.optim.adam(0.1)),
        (30, jnp.bfloat16, je.optim.per_table({"c": je.optim.sgd(0.1)}, je.optim.rowwise_adagrad(0.1))),
    ],
)
def test_rows_and_bags_that_cross_chunks_get_the_same_bits(numbers, dtype, rule, monkeypatch):
    whole = train(dtype, rule)
    monkeypatch.setattr("jaxembed.ops.segments._CHUNK", numbers)
    assert_same_bits(train(dtype, rule), whole)


def test_a_step_holds_no_row_for_each_id():
    tx, count, dim = je.fused(je.optim.adam(0.1)), 2**18, 128
    tables = jax.eval_shape(lambda: je.Tables.create([je.TableSpec("t", count, dim)], jax.random.key(0)))
    ids = je.Jagged.from_lengths(np.arange(count), [count // 64] * 64)

    @jax.jit(donate_argnums=(0, 1))
    def step(tables, state, ids):
        return apply(
            tx, tables, state, je.value_and_grad(lambda x: (je.lookup(x, ids) ** 2).sum())(tables)[1]
        )

    memory = step.lower(tables, jax.eval_shape(tx.init, tables), ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < count * dim * 4 / 10
