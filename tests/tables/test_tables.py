import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, random_arrays

import jaxembed as je
from jaxembed.tables import initializers

KEY = jax.random.key(0)
A, B, C = je.TableSpec("a", 300, 16), je.TableSpec("b", 5, 3), je.TableSpec("c", 41, 16)


def test_arrays_round_trip_with_mixed_dims_and_dtypes():
    arrays = random_arrays(np.random.default_rng(0))
    arrays["half"] = jnp.ones((2, 4), jnp.bfloat16)
    tables = je.Tables.from_arrays(arrays)
    assert list(tables.to_arrays()) == list(arrays)
    assert_same_bits(tables.to_arrays(), arrays)
    assert tables.output_dim == 18


def test_leaves_keep_the_paths_and_order_that_checkpoints_rely_on():
    tables = je.Tables.create([A, B, C], KEY)
    arrays = tables.to_arrays()
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tables)}
    assert list(leaves) == [".stacks[0]", ".stacks[1]"]
    assert_same_bits(list(leaves.values()), [np.concatenate([arrays["a"], arrays["c"]]), arrays["b"]])


def test_donating_tables_spares_the_users_arrays():
    array = jnp.ones((3, 2))
    tables = je.Tables.from_arrays({"t": array})
    saved = tables.to_arrays()["t"]
    jax.jit(lambda t: jax.tree.map(jnp.negative, t), donate_argnums=0)(tables)
    assert array.sum() == saved.sum() == 6


def test_values_depend_on_the_name_and_row_alone(monkeypatch):
    together = je.Tables.create([A, B, C], KEY).to_arrays()
    monkeypatch.setattr(initializers, "_BLOCK", 16 * 7)
    alone = je.Tables.create([je.TableSpec("c", 50, 16)], KEY).to_arrays()
    np.testing.assert_allclose(alone["c"][:41], together["c"], rtol=1e-6)
    assert not np.allclose(together["a"][:41], together["c"])
    assert np.std(together["a"]) == pytest.approx(0.25, rel=0.05)
    assert len(np.unique(alone["c"], axis=0)) == 50


def test_a_raw_key_gives_the_same_tables():
    assert_same_bits(je.Tables.create([B], jax.random.PRNGKey(0)), je.Tables.create([B], KEY))


def test_initializer_and_dtype():
    tables = je.Tables.create([B], KEY, dtype=jnp.float16, init=jax.nn.initializers.constant(2))
    assert_same_bits(tables.to_arrays(), {"b": np.full((5, 3), 2, np.float16)})


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_creation_needs_little_beyond_the_table(dtype):
    create = jax.jit(lambda key: je.Tables.create([je.TableSpec("t", 100_000_000, 128)], key, dtype=dtype))
    assert create.lower(KEY).compile().memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: je.TableSpec("t", 0, 4), "rows of 't'` must be at least 1"),
        (lambda: je.TableSpec("t", 1e6, 4), "must be an int"),
        (lambda: je.FeatureSpec("f", "t", "min"), "weighted_mean"),
        (lambda: je.FeatureSpec("f", A), "`table` must be a name"),
        (lambda: je.Tables.create([A, A], KEY), "'a' 2 times"),
        (lambda: je.Tables.create(A, KEY), "list of one or more TableSpec"),
        (lambda: je.Tables.create([A], 0), r"jax.random.key\(seed\)"),
        (lambda: je.Tables.create([A], np.int64(0)), "`key` must be"),
        (lambda: je.Tables.create([A], jnp.array(0)), "`key` must be"),
        (lambda: je.Tables.create([A], jax.random.split(KEY)), "`key` must be"),
        (lambda: je.Tables.create([A], KEY, init=np.ones((300, 16))), "(?s)`init` must be.*from_arrays"),
        (lambda: je.Tables.create([A], KEY, init=jax.nn.initializers.normal), "`init` must be"),
        (lambda: je.Tables.create([A], KEY, init=jax.nn.initializers.lecun_normal), "`init` must be"),
        (lambda: je.Tables.create([A], KEY, dtype=jnp.int8), "`dtype` must be float32"),
        (lambda: je.Tables.create([A], KEY, [je.FeatureSpec("f", "x")]), "reads table 'x'"),
        (lambda: je.Tables.create([je.TableSpec("t", 2**31, 1)], KEY), "past the limit"),
        (lambda: je.Tables.from_arrays({"t": np.ones(3)}), r"arrays\['t'\]` must be \[rows, dim\]"),
    ],
)
def test_bad_input_is_explained(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
