import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import (
    FEATURES,
    assert_close,
    column,
    explicit_step,
    pack,
    random_arrays,
    random_bags,
    random_weights,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed.ops.segments import sum_without_atomics


@pytest.fixture
def lookup(implementation):
    return functools.partial(je.lookup, implementation=implementation)


@functools.partial(jax.jit, static_argnums=(0, 5))
def output_and_gradients(implementation, tables, ids, weights, cotangent, bad_ids=None):
    def loss(params):
        output = je.lookup(params[0], ids, params[1], bad_ids=bad_ids, implementation=implementation)
        return (output * cotangent).sum(), output

    (_, output), (sparse, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights))
    return output, sparse.to_dense(implementation=implementation).to_arrays(), for_weights


def check_against_oracle(implementation, rng, arrays, features, bags, weighted, capacity=56):
    weights = random_weights(rng, bags) if weighted else None
    expected = oracle.pooled(arrays, features, bags, weights)
    cotangent = rng.standard_normal(expected.shape).astype("f")
    output, for_tables, for_weights = output_and_gradients(
        implementation,
        je.Tables.from_arrays(arrays, features),
        pack(bags, 1, capacity),
        pack(weights, np.nan, capacity).values if weighted else None,
        cotangent,
    )
    assert_close(output, expected)
    assert_close(for_tables, oracle.dense_gradient(arrays, features, bags, cotangent, weights), 1e-4)
    if weighted:
        expected = oracle.weight_gradient(arrays, features, bags, cotangent, weights)
        assert_close(for_weights[: len(expected)], expected, 1e-4)
        assert not for_weights[len(expected) :].any()


@pytest.mark.parametrize("weighted", [False, True])
@given(seed=st.integers(0, 2**32))
def test_values_and_gradients(implementation, weighted, seed):
    rng = np.random.default_rng(seed)
    arrays = random_arrays(rng)
    check_against_oracle(implementation, rng, arrays, FEATURES, random_bags(rng, arrays), weighted)


@pytest.mark.parametrize("dim", [1, 2, 5, 32, 64, 100, 1280])
def test_every_column_of_any_dim(implementation, dim):
    rng = np.random.default_rng(dim)
    arrays, features = random_arrays(rng, {"t": (9, dim)}), [je.FeatureSpec("f", "t", "mean")]
    check_against_oracle(
        implementation, rng, arrays, features, random_bags(rng, arrays, features, 5, 9), True, 45
    )


@pytest.mark.parametrize("dims", [(8, 40, 12, 128, 6, 32), (768, 1024, 3, 5)], ids=str)
def test_stacks_that_share_a_launch(implementation, dims):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, {str(at): (3 + at, dim) for at, dim in enumerate(dims)})
    features = [je.FeatureSpec(name, name) for name in reversed(arrays)]
    bags = random_bags(rng, arrays, features, 2)
    check_against_oracle(implementation, rng, arrays, features, bags, True)
    tables, ids = je.Tables.from_arrays(arrays, features), pack(bags, 1)
    expected = np.zeros((56, max(dims)))
    for at, (name, row) in enumerate((key, x) for key in bags for bag in bags[key] for x in bag):
        expected[at, : arrays[name].shape[1]] = arrays[name][row] * (row >= 0)
    assert_close(je.lookup_sequence(tables, ids, implementation=implementation).values, expected, 0)


@pytest.mark.parametrize(("batch", "longest"), [(70, 1), (2, 90), (1100, 1)])
def test_short_and_long_bags(implementation, batch, longest):
    rng = np.random.default_rng(0)
    arrays, features = (
        random_arrays(rng, {"t": (50, 8)}),
        [je.FeatureSpec("f", "t"), je.FeatureSpec("g", "t", "mean")],
    )
    bags = random_bags(rng, arrays, features, batch, longest)
    capacity = sum(len(bag) for rows in bags.values() for bag in rows)
    check_against_oracle(implementation, rng, arrays, features, bags, False, capacity)


@pytest.mark.parametrize("table_dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("output_dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_sixteen_bit_tables_and_outputs(lookup, table_dtype, output_dtype):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, dtype=table_dtype)
    bags = random_bags(rng, arrays)
    output = lookup(je.Tables.from_arrays(arrays, FEATURES), pack(bags, 0), output_dtype=output_dtype)
    assert output.dtype == output_dtype
    assert_close(output, oracle.pooled(arrays, FEATURES, bags), max(float(jnp.finfo(output_dtype).eps), 1e-5))


def test_sums_are_taken_in_float32(lookup):
    tables = je.Tables.from_arrays({"t": jnp.ones((1, 128), jnp.bfloat16)})
    assert (lookup(tables, je.Jagged.from_lists([[0] * 1000]), output_dtype=jnp.bfloat16) == 1000).all()


@pytest.mark.parametrize(("pooling", "expected"), [("sum", 6), ("mean", 3)])
def test_a_trailing_id_is_padding(implementation, lookup, pooling, expected):
    tables = je.Tables.from_arrays({"t": np.array([[1.0], [5], [9]])}, [je.FeatureSpec("f", "t", pooling)])
    ids = je.Jagged([0, 1, 2], [0, 2], padded=True)
    assert lookup(tables, ids).item() == expected
    tx = je.fused(je.optim.adam(0.1, weight_decay=1.0), implementation=implementation)
    trained, _ = explicit_step(tx)(tables, tx.init(tables), ids, jnp.ones((1, 1)))
    assert (trained.to_arrays()["t"] == tables.to_arrays()["t"]).ravel().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("pooling", "weights", "expected"),
    [
        ("mean", [1, 3], 3.5),
        ("weighted_mean", [1, 3], 1.75),
        ("sqrtn", [3, 4], 2.2),
        ("weighted_mean", [1, -1], 0),
        ("sqrtn", [0, 0], 0),
    ],
)
def test_divisors_with_weights_and_empty_bags(implementation, pooling, weights, expected):
    tables = je.Tables.from_arrays({"t": np.array([[1.0], [2]])}, [je.FeatureSpec("f", "t", pooling)])
    ids = je.Jagged.from_lists([[], [0, 1], []])
    output, *gradients = output_and_gradients(
        implementation, tables, ids, jnp.array(weights, float), jnp.ones((3, 1))
    )
    assert_close(output, np.array([[0], [expected], [0]]))
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))


@pytest.mark.parametrize("ids", [([], [0]), ([], [0, 0, 0]), ([1, 2], [0, 0, 0]), ([1, 2], [0])])
def test_nothing_to_look_up(implementation, ids):
    tables, ids = je.Tables.from_arrays({"t": np.ones((3, 5))}), je.Jagged(*ids, padded=True)
    zeros = np.zeros((len(ids.offsets) - 1, 5))
    results = output_and_gradients(implementation, tables, ids, jnp.ones(ids.capacity), zeros + 1)
    assert_close(results, (zeros, {"t": np.zeros((3, 5))}, np.zeros(ids.capacity)), 0)
    rows = je.lookup_sequence(tables, ids, output_dtype=jnp.float16, implementation=implementation).values
    assert (rows.shape, rows.dtype, rows.any()) == ((ids.capacity, 5), jnp.float16, False)


@pytest.mark.parametrize("bad", [10, -2, 2**31 - 1, -(2**31)])
def test_skipped_ids_never_reach_a_neighbour(implementation, bad):
    features = [je.FeatureSpec("a", "a", "mean"), je.FeatureSpec("b", "b")]
    tables = je.Tables.from_arrays({"a": np.full((10, 1), 4.0), "b": np.full((10, 1), np.nan)}, features)
    ids = je.KeyedJagged.from_dict({"a": [[bad, 3]], "b": [[bad]]})
    results = output_and_gradients(implementation, tables, ids, jnp.ones(3), jnp.ones((1, 2)), "skip")
    for_tables = {"a": np.eye(10)[:, 3:4] / 2, "b": np.zeros((10, 1))}
    assert_close(results, (np.array([[2, 0]]), for_tables, np.array([0, 2, 0])))


@pytest.mark.parametrize("wide", [np.int64(2**32 + 3), np.int64(2**32 - 1), np.uint32(2**32 - 1)])
def test_wide_ids_under_x64_are_bad_ids(lookup, wide):
    with jax.enable_x64():
        ids = je.Jagged.from_padded(np.array([[wide, 1]], wide.dtype))
        assert lookup(column(1, 2, 3, 4), ids, bad_ids="skip").item() == 2
        with pytest.raises(ValueError, match="1 outside"):
            lookup(column(1, 2, 3, 4), ids)


@given(offsets=st.lists(st.integers(-3, 9) | st.sampled_from([2**31 - 1, -(2**31)]), min_size=4, max_size=4))
def test_any_offsets_are_safe_under_jit(implementation, offsets):
    for given_now in ([0, 3, 2, 5], [0, 1, 4, 6], offsets):
        values = np.array([0, 1, 2, 1, 0])
        ids = jax.jit(je.Jagged)(values, jnp.array(given_now))
        output, gradient, _ = output_and_gradients(
            implementation, column(1, 10, 100), ids, jnp.ones(5), jnp.ones((3, 1))
        )
        in_order = given_now == sorted(given_now) and given_now[0] >= 0
        expected = [
            (10 ** values[start:end]).sum() if in_order and end <= 5 else np.nan
            for start, end in itertools.pairwise(given_now)
        ]
        np.testing.assert_array_equal(output.ravel(), expected)
        assert np.isnan(gradient["t"]).all() == np.isnan(expected).any()


def test_keys_are_matched_by_name(implementation, lookup):
    rng = np.random.default_rng(1)
    arrays = random_arrays(rng)
    bags = random_bags(rng, arrays)
    shuffled = {"c": bags["c"], "other": [[0], [1], [2]], **bags}
    check_against_oracle(implementation, rng, arrays, FEATURES, shuffled, False)
    tables = je.Tables.from_arrays(arrays, FEATURES)
    plain = je.Jagged.from_lists([bag for rows in bags.values() for bag in rows])
    assert_close(lookup(tables, plain), oracle.pooled(arrays, FEATURES, bags))
    chosen = lookup(tables, pack(shuffled, 0), features=["c", "b"])
    assert_close(chosen, oracle.pooled(arrays, [FEATURES[3], FEATURES[1]], bags))


@pytest.mark.slow
def test_a_thousand_features(lookup):
    tables = je.Tables.from_arrays({str(at): np.array([[at], [-at]], "f") for at in range(1000)})
    ids = je.KeyedJagged.from_dict({str(at): [at % 2] for at in range(1000)})
    assert lookup(tables, ids)[0].tolist() == [at * (-1) ** at for at in range(1000)]


@pytest.mark.parametrize("weighted", [False, True])
def test_sequence_values_and_gradients(implementation, weighted):
    rng = np.random.default_rng(2)
    arrays = random_arrays(rng)
    bags = random_bags(rng, arrays, FEATURES[::-1])
    ids, tables = pack(bags, 1), je.Tables.from_arrays(arrays, FEATURES)
    weights = pack(random_weights(rng, bags), np.nan) if weighted else None
    cotangent = np.where(
        np.arange(56)[:, None] < ids.offsets[-1], rng.standard_normal((56, 6)), np.nan
    ).astype("f")

    expected, for_weights = np.zeros((56, 6)), np.zeros(56)
    for_tables = {name: np.zeros(array.shape) for name, array in arrays.items()}
    flat = [(f.table, row) for f in FEATURES[::-1] for bag in bags[f.name] for row in bag]
    for at, (table, row) in enumerate(flat):
        if 0 <= row < len(arrays[table]):
            dim, weight = arrays[table].shape[1], float(weights.values[at]) if weighted else 1
            expected[at, :dim] = weight * arrays[table][row]
            for_tables[table][row] += weight * cotangent[at, :dim]
            for_weights[at] = arrays[table][row] @ cotangent[at, :dim]

    def loss(params):
        rows = je.lookup_sequence(params[0], ids, params[1], implementation=implementation)
        return (rows.values * np.nan_to_num(cotangent, nan=1e9)).sum(), rows

    params = (tables, weights.values if weighted else None)
    (_, rows), grads = jax.jit(je.value_and_grad(loss, has_aux=True))(params)
    assert (rows.keys, rows.offsets.tolist()) == (ids.keys, ids.offsets.tolist())
    assert_close(rows.values, expected)
    explicit = je.SparseGrad.from_cotangent(
        tables, ids, je.KeyedJagged(ids.keys, cotangent, ids.offsets), weights
    )
    for sparse in (grads[0], explicit):
        assert_close(sparse.to_dense(implementation=implementation).to_arrays(), for_tables)
    if weighted:
        assert_close(grads[1], for_weights)


@pytest.mark.parametrize("lengths", [[1], [16, 16], [0, 15, 2, 0, 40, 1], [700, 3, 130]], ids=str)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_segment_sum_of_gpus(lengths, shape):
    owners = np.repeat(np.arange(len(lengths)), lengths)
    values = np.random.default_rng(0).integers(-9, 9, (len(owners), *shape)).astype("f")
    expected = np.array([values[owners == at].sum(0) for at in range(len(lengths))])
    for padding in (0, 5):
        padded = np.pad(values, [(padding, padding)] + [(0, 0)] * len(shape), constant_values=np.nan)
        segments = np.pad(owners, padding, constant_values=len(lengths))
        assert_close(
            jax.jit(sum_without_atomics, static_argnums=2)(padded, segments, len(lengths)), expected, 0
        )


def test_sequence_of_wide_rows(implementation):
    array = np.random.default_rng(0).standard_normal((4, 300)).astype(jnp.bfloat16)
    rows = je.lookup_sequence(
        je.Tables.from_arrays({"t": array}), je.Jagged([3, 0, 3], [0, 3]), implementation=implementation
    )
    assert_close(rows.values, array[[3, 0, 3]], 0)


@pytest.mark.parametrize(("bad_ids", "spoilt"), [(None, [290]), ("skip", [])])
def test_a_sequence_is_nan_only_at_the_bad_ids_that_it_reads(implementation, bad_ids, spoilt):
    values = np.zeros(300, np.int32)
    values[[0, 5, 290, 299]] = 7  # before the first bag, in "other", in "t", and in the padding
    ids = jax.jit(lambda *x: je.KeyedJagged(["other", "t"], *x))(values, jnp.array([1, 270, 295]))
    look_up = functools.partial(
        je.lookup_sequence, features=["t"], bad_ids=bad_ids, implementation=implementation
    )
    assert np.flatnonzero(np.isnan(jax.jit(look_up)(column(1, 2), ids).values)).tolist() == spoilt


@pytest.mark.parametrize("function", [je.lookup, je.lookup_sequence])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_bad_id_policies(implementation, function, wrap):
    tables = je.Tables.from_arrays({"a": np.ones((3, 1)), "b": np.ones((5, 1))})

    def run(policy, bags):
        call = functools.partial(function, features=["a", "b"], bad_ids=policy, implementation=implementation)
        jax.block_until_ready(wrap(call)(tables, pack({"other": [[99]], **bags}, 99)))
        jax.effects_barrier()

    run("error", {"a": [[2]], "b": [[4]]})
    bad, message = {"a": [[2]], "b": [[5, 4, -1, -2]]}, r"Bad ids: feature 'b' has 2 outside \[0, 5\)\."
    with pytest.warns(RuntimeWarning, match=message):
        run("warn", bad)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        run("error", bad)
    run("error", {"a": [[2]], "b": [[4]]})


IDS = je.Jagged.from_lists([[0], [1]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": np.ones((2, 2))}, "Tables.from_arrays"),
        ({"ids": np.array([[0], [1]])}, "from_padded"),
        ({"ids": je.Jagged.from_lists([[0.0], [1.0]])}, "`ids` must hold integers"),
        ({"ids": je.Jagged.from_lists([[0]])}, "1 bags.*2 features"),
        ({"ids": je.KeyedJagged.from_dict({"a": [0], "B": [0]})}, r"no key for the features \['b'\]"),
        ({"weights": np.ones(3)}, "one weight per id"),
        ({"weights": je.Jagged.from_lists([[1, 1], []])}, "row lengths of `ids`"),
        ({"features": ["c"]}, r"`features` names \['c'\]"),
        ({"features": "a"}, "`features` must be a list"),
        ({"output_dtype": jnp.int32}, "`output_dtype` must be"),
        ({"bad_ids": "ignore"}, "'skip'"),
        ({"implementation": "cuda"}, "`implementation` must be"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    tables = je.Tables.from_arrays({"a": np.ones((2, 2)), "b": np.ones((2, 2))})
    with pytest.raises((ValueError, TypeError), match=message):
        je.lookup(**{"tables": tables, "ids": IDS} | arguments)
