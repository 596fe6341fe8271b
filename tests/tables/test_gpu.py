"""Sizes, speeds and races that only a real GPU shows. Run these with the card to themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_close, assert_same_bits, explicit_step, run_python, with_kernels

import jaxembed as je
from jaxembed.backends import registry
from jaxembed.tools.bench.timing import measure_jax

pytestmark = pytest.mark.gpu


def skewed_ids(rng, rows, bags, longest):
    lengths = rng.integers(0, longest + 1, bags)
    return je.Jagged.from_lengths(
        (rows * rng.random(lengths.sum()) ** 6).astype(int), lengths, bags * longest
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_two_runs_give_the_same_bits(implementation, dtype):
    specs = [je.TableSpec("a", 5000, 128), je.TableSpec("b", 5000, 24)]
    features = [je.FeatureSpec("a", "a", "weighted_mean"), je.FeatureSpec("b", "b", "mean")]

    def train():
        rng = np.random.default_rng(0)
        clip = je.optim.clip_by_global_norm(1.0, implementation=implementation)
        tx = optax.chain(
            clip, je.optimizer(je.optim.adam(0.01), optax.adam(0.01), implementation=implementation)
        )

        def loss(params, ids):
            return jnp.sin(je.lookup(params[0], ids, params[1], implementation=implementation)).sum()

        step = jax.jit(
            lambda p, s, ids: apply(tx, p, s, je.value_and_grad(loss)(p, ids)[1]), donate_argnums=(0, 1)
        )
        params = (je.Tables.create(specs, jax.random.key(0), features, dtype), jnp.ones(8192 * 20))
        state = tx.init(params)
        for _ in range(5):
            params, state = step(params, state, skewed_ids(rng, 5000, 8192, 20))
        return params, state

    assert_same_bits(train(), train())


@pytest.mark.parametrize(
    ("dim", "batch", "longest"),
    [(8, 300_000, 8), (128, 140_000, 16), (64, 70_000, 1), (1280, 4096, 8), (5000, 512, 4)],
)
def test_large_batches(implementation, dim, batch, longest):
    """Whole numbers keep every sum exact, in any order."""
    import scipy.sparse

    rng = np.random.default_rng(0)
    array, cotangent = (
        rng.integers(-2, 3, (rows, dim)).astype("f") for rows in (min(20_000, 2**23 // dim), batch)
    )
    ids = skewed_ids(rng, len(array), batch, longest)
    count = int(ids.offsets[-1])
    matrix = scipy.sparse.csr_array(
        (np.ones(count), np.array(ids.values)[:count], np.array(ids.offsets)), (batch, len(array))
    )
    tables = je.Tables.from_arrays({"t": array})
    assert_close(je.lookup(tables, ids, implementation=implementation), matrix @ array, 0)

    # The per-row count would show a row updated twice, or a race between the warps that share a row.
    def update(g, counts, params):
        return g * (counts[:, None] + 1), counts + 1

    tx = je.fused(
        optax.GradientTransformation(lambda w: jnp.zeros(len(w)), update), implementation=implementation
    )
    tables, state = explicit_step(tx)(tables, tx.init(tables), ids, cotangent)
    assert_close((tables.stacks[0], state.inner[0]), (array + matrix.T @ cotangent, matrix.sum(0) > 0), 0)


@pytest.mark.parametrize("dim", [8, 128])
def test_a_rule_whose_tables_have_nearly_all_ids(implementation, dim):
    """Its share of the grid is then too small, so its chunks grow, and the lookup takes more turns."""
    rng, sizes = np.random.default_rng(0), [5, 2_000_000, 3]
    tables = je.Tables.from_arrays({name: np.zeros((100_000, dim), "f") for name in "abc"})
    rules = {name: je.optim.sgd(-rate) for name, rate in zip("abc", (1, 2, 3), strict=True)}
    tx = je.fused(je.optim.per_table(rules), implementation=implementation)
    rows = (100_000 * rng.random(sum(sizes)) ** 4).astype(int)
    ids = je.Jagged.from_padded(rows[:, None])

    def lookup(tables, ids):
        return je.lookup_variable_batch(tables, ids, sizes, implementation=implementation).values

    @jax.jit
    def step(tables, ids):
        _, grads = je.value_and_grad(lambda t: lookup(t, ids).sum())(tables)
        tables, _ = apply(tx, tables, tx.init(tables), grads)
        return tables.stacks[0], lookup(tables, ids).reshape(-1, dim).min(1)

    keys = rows + np.repeat([0, 100_000, 200_000], sizes)
    expected = np.bincount(keys, minlength=300_000) * np.repeat([1, 2, 3], 100_000)
    stack, output = step(tables, ids)
    assert_close((stack.min(1), stack.max(1), output), (expected, expected, expected[keys]), 0)


@with_kernels
def test_hot_rows_are_no_slower_than_uniform_ids(implementation):
    rng, rows, batch = np.random.default_rng(0), 2_000_000, 32768
    tx, cotangent = (
        je.fused(je.optim.rowwise_adagrad(0.1), implementation=implementation),
        jax.random.normal(jax.random.key(0), (batch, 128)),
    )
    step = jax.jit(explicit_step(tx), donate_argnums=(0, 1))

    def milliseconds(rows, distinct):
        tables = je.Tables.create([je.TableSpec("t", rows, 128)], jax.random.key(0))
        carry, ids = [tables, tx.init(tables)], je.Jagged.from_padded(rng.integers(0, distinct, (batch, 64)))

        def call(_):
            carry[:] = step(*carry, ids, cotangent)
            return carry

        return measure_jax(call, 10)["device_ms"]

    assert max(milliseconds(rows, 1), milliseconds(3, 3)) <= milliseconds(rows, rows)


def far_end_of_a_50_gb_table():
    rows = 50 * 10**9 // 512
    tables = jax.block_until_ready(je.Tables.create([je.TableSpec("t", rows, 128)], jax.random.key(0)))
    assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] < 51 * 10**9
    chosen = [2**24 + 1, 2**25 + 1, rows - 1]  # past element 2**31, past element 2**32, and the last
    ids = je.Jagged.from_lists([[row] for row in chosen])

    def read():
        return np.concatenate([jax.lax.dynamic_slice_in_dim(tables.stacks[0], row, 1) for row in chosen])

    for implementation in [x for x in registry.NAMES if not registry.obstacle(x, "cuda")]:
        before = read()
        assert len(np.unique(before)) > 300
        assert_close(je.lookup(tables, ids, implementation=implementation), before, 0)
        assert_close(je.lookup_sequence(tables, ids, implementation=implementation).values, before, 0)
        lookup = functools.partial(je.lookup, implementation=implementation)
        _, (_, dots) = jax.jit(je.value_and_grad(lambda p, f=lookup: f(p[0], ids, p[1]).sum()))(
            (tables, jnp.ones(3))
        )
        assert_close(dots, before.sum(1))
        tx = je.fused(je.optim.rowwise_adagrad(1.0), implementation=implementation)
        tables, _ = jax.jit(explicit_step(tx), donate_argnums=(0, 1))(
            tables, tx.init(tables), ids, jnp.ones((3, 128))
        )
        assert_close(read(), before - 1)
    print("right")


def test_a_50_gb_table():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 55 * 10**9:
        pytest.skip("needs a GPU with 80 GB")
    code = f"import runpy; runpy.run_path({__file__!r})['far_end_of_a_50_gb_table']()"
    result = run_python(
        "-c", code, XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.63"
    )
    assert result.stdout == "right\n"
