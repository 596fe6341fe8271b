"""An initializer gives the distribution that it would give the whole table, wherever the table lies."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits
from jax import random
from jax.nn import initializers

import jaxembed as je
from jaxembed.tables.initializers import RowInitializer, initial_rows

KEY = random.key(0)
GLOROT = initializers.glorot_uniform()


def torchrec(key, shape, dtype):
    return random.uniform(key, shape, dtype, -(shape[0] ** -0.5), shape[0] ** -0.5)


def create(init, rows=300, dim=6):
    return je.Tables.create([je.TableSpec("t", rows, dim)], KEY, init=init).to_arrays()["t"]


@pytest.mark.parametrize(
    "init",
    [
        GLOROT,
        initializers.he_normal(),
        torchrec,
        lambda key, shape, _: (x := random.normal(key, shape)) / jnp.linalg.norm(x, axis=1, keepdims=True),
        lambda key, shape, dtype: random.normal(key, shape[::-1]).T / jnp.sqrt(shape[0]),
        lambda key, shape, dtype: random.normal(key, (shape[0] * shape[1],)) * (1 if shape[0] > 99 else 9),
        lambda key, shape, dtype: jnp.hstack([torchrec(x, (shape[0], 8), dtype) for x in random.split(key)]),
    ],
)
def test_rows_have_the_distribution_of_the_whole_table(init):
    """With tables of several sizes in one stack, one of them square."""
    specs = [je.TableSpec("tall", 3000, 16), je.TableSpec("square", 16, 16), je.TableSpec("low", 200, 16)]
    levels = np.linspace(0.1, 0.9, 9)
    for name, ours in je.Tables.create(specs, KEY, init=init).to_arrays().items():
        theirs = np.asarray(init(random.key(1), ours.shape, jnp.float32))
        below = (np.asarray(ours).reshape(-1, 1) < np.quantile(theirs, levels)).mean(0)
        assert np.abs(below - levels).max() < 2.5 / ours.size**0.5, name
        assert len(np.unique(ours, axis=0)) == len(ours)


def test_an_initializer_that_ignores_the_row_count_keeps_its_bits():
    names = RowInitializer.of(KEY, [je.TableSpec("t", 300, 6)], initializers.zeros).names
    keys = jax.vmap(random.fold_in, (None, 0))(KEY, names)[np.zeros(300, int)]
    for init in (initializers.normal(0.01), lambda key, shape, _: random.uniform(key, shape[1:])):
        assert_same_bits(
            create(init), jax.jit(initial_rows, static_argnums=(2, 3))(keys, np.arange(300), 6, init)
        )


def test_values_that_depend_on_the_position_are_right():
    def positions(key, shape, dtype):
        x = jnp.eye(*shape) + jnp.arange(shape[0] * shape[1]).reshape(shape) / shape[0] + np.ones(shape)
        x = jnp.stack([jnp.sort(-x, 1).cumsum(1).sum(1), x[:, 1]], 1) @ jnp.arange(8.0).reshape(2, 4)
        return jnp.pad(x, ((0, 0), (1, 1)))

    assert_close(create(positions), positions(KEY, (300, 6), jnp.float32))


@pytest.mark.parametrize(
    "init",
    [
        initializers.orthogonal(),
        initializers.constant(np.arange(1800.0).reshape(300, 6)),
        lambda key, shape, _: (x := random.normal(key, shape)) - x.mean(0, keepdims=True),
        lambda key, shape, _: random.normal(key, shape).cumsum(0),
        lambda key, shape, _: random.normal(key, shape).at[0].set(0),
        lambda key, shape, _: random.normal(key, shape) * random.normal(key, ()),
        lambda key, shape, _: random.normal(key, shape[::-1]).reshape(shape),
        lambda key, shape, _: random.normal(KEY, shape),
    ],
)
def test_an_initializer_that_cannot_make_a_row_alone_is_refused(init):
    with pytest.raises(ValueError, match=r"`init` of table 't'.*init\(key, \(300, 6\).*Tables\.from_arrays"):
        create(init)


def own_specs():
    return [
        je.TableSpec("a", 64, 8),
        je.TableSpec("b", 48, 8, init=initializers.uniform(0.1)),
        je.TableSpec("c", 40, 8, init=torchrec, dtype=jnp.bfloat16),
        je.TableSpec("d", 56, 8, init=initializers.constant(3)),
    ]


def test_a_table_has_its_own_init_and_dtype_wherever_it_lies():
    specs = own_specs()
    plain = je.Tables.create(specs, KEY, init=GLOROT).to_arrays()
    assert [str(x.dtype) for x in plain.values()] == ["float32", "float32", "bfloat16", "float32"]
    assert_close([abs(x).max() for x in plain.values()], [(6 / 72) ** 0.5, 0.1, 40**-0.5, 3], 0.01)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "data")
    plan = je.plan_sharding(specs, mesh, placement={"a": "row", "b": "row", "c": "column", "d": "row"})
    with jax.default_device(jax.devices("cpu")[0]):
        sharded = je.Tables.create(own_specs(), random.key(0), init=GLOROT, sharding=plan)
    assert plan.bytes_per_device == je.memory_report(sharded).weights == (168 * 32 + 40 * 16) // 4
    assert_close(sharded.to_arrays(), plain, 1e-6)


@pytest.mark.parametrize("pin_memory", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_offloaded_table_has_its_own_init_and_dtype(pin_memory):
    options = {"rule": None, "fraction": 0.2, "resident": ["b"], "pin_memory": pin_memory}
    with je.TableCache(own_specs(), KEY, init=GLOROT, **options) as cache:
        cached = cache.to_arrays(cache.create_tables())
    plain = je.Tables.create(own_specs(), KEY, init=GLOROT).to_arrays()
    (assert_same_bits if jax.default_backend() == "cpu" else assert_close)(cached, plain)


def test_tables_match_however_they_were_made():
    first, second = (je.nnx.EmbeddingBags(own_specs(), rngs=nnx.Rngs(0)).tables for _ in range(2))
    assert (first.to_arrays()["d"] == 3).all()
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert jax.tree.structure(first) == jax.tree.structure(je.Tables.from_arrays(first.to_arrays()))
    assert own_specs()[1] != own_specs()[1]  # or `jit` would take one static argument for the other
    assert pickle.loads(pickle.dumps(je.Packer(own_specs())))({x: [1] for x in "abcd"}).keys == tuple("abcd")


def test_many_tables_share_one_program_and_take_little_memory():
    specs = [je.TableSpec(f"t{at}", 10**6 + at, 64, init=initializers.uniform(1 / at)) for at in range(1, 20)]
    specs += [je.TableSpec(f"u{at}", 10**6 + at, 64) for at in range(20)]
    assert len(RowInitializer.of(KEY, specs, GLOROT).ways) == 2
    lowered = jax.jit(lambda key: je.Tables.create(specs, key, init=GLOROT)).lower(KEY)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**30


def test_an_initializer_may_hold_traced_numbers():
    assert_close(jax.jit(lambda x: create(initializers.uniform(x)))(0.5), create(initializers.uniform(0.5)))


@pytest.mark.parametrize(
    ("options", "message"), [({"init": 0.1}, "`init` must"), ({"dtype": "int8"}, "of 't'")]
)
def test_bad_specs_are_explained(options, message):
    with pytest.raises(TypeError, match=message):
        je.TableSpec("t", 1, 1, **options)


def test_linen_and_reset_rows_see_the_whole_table_too():
    module = je.linen.EmbeddingBags(own_specs(), embedding_init=GLOROT)
    tables = module.init(KEY, je.KeyedJagged.from_dict({x: [1] for x in "abcd"}))["params"]["tables"]
    assert (tables.to_arrays()["d"] == 3).all()
    assert tables.to_arrays()["c"].dtype == jnp.bfloat16
    tables, tx = je.Tables.from_arrays({"t": np.zeros((300, 6))}), je.fused(je.optim.sgd(0.1))
    tables, _ = je.optim.reset_rows(tx, tables, tx.init(tables), {"t": np.arange(300)}, KEY, init=GLOROT)
    assert_close(tables.to_arrays()["t"], create(GLOROT))
