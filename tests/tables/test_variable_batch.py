"""Lookups in which each feature and rank has its own batch size, and merging their outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import FEATURES, assert_close, column, random_arrays, random_bags, random_weights
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je

ARRAYS = random_arrays(np.random.default_rng(0))
CAPACITY = 109  # more than any sizes here need, and no multiple of a dim


def tables():
    return je.Tables.from_arrays(ARRAYS, FEATURES)


def draw(sizes):
    """The bags and weights of each feature, and both packed, with padding bags that hold ids."""
    rng = np.random.default_rng(np.ravel(sizes))
    bags = {
        f.name: random_bags(rng, ARRAYS, [f], sum(n))[f.name] for f, n in zip(FEATURES, sizes, strict=True)
    }
    weights, extra = random_weights(rng, bags), 26 - np.sum(sizes)
    ids = je.Jagged.from_lists([bag for rows in bags.values() for bag in rows] + [[0]] * extra, 100)
    flat = [a for rows in weights.values() for bag in rows for a in bag]
    return bags, weights, ids, np.pad(np.array(flat, "f"), (0, 100 - len(flat)), constant_values=np.nan)


@jax.jit(static_argnums=0)
def run(implementation, ids, sizes, weights, cotangent):
    def loss(params):
        options = {"capacity": CAPACITY, "implementation": implementation}
        output = je.lookup_variable_batch(params[0], ids, sizes, params[1], **options)
        return output.values @ cotangent, output

    (_, output), grads = je.value_and_grad(loss, has_aux=True)((tables(), weights))
    explicit = je.SparseGrad.from_cotangent(tables(), ids, cotangent, weights, batch_sizes=sizes)
    return (
        output,
        grads[1],
        [g.to_dense(implementation=implementation).to_arrays() for g in (grads[0], explicit)],
    )


@pytest.mark.parametrize("weighted", [False, True])
@given(sizes=st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=4, max_size=4))
def test_one_compiled_step_serves_any_sizes(implementation, weighted, sizes):
    bags, weights, ids, flat_weights = draw(sizes)
    weights, cotangent = (
        weights if weighted else None,
        np.random.default_rng(0).standard_normal(CAPACITY, "f"),
    )
    output, for_weights, gradients = run(
        implementation, ids, np.array(sizes), flat_weights if weighted else None, cotangent
    )
    blocks = oracle.variable_batch(ARRAYS, FEATURES, bags, sizes, weights)
    assert output.lengths.tolist() == list(map(len, blocks))
    assert_close(output.values, np.pad(np.concatenate(blocks), (0, CAPACITY - output.offsets[-1])))

    pieces = np.split(cotangent, np.asarray(output.offsets)[1:])[:-1]
    expected, by_weight = jax.tree.map(np.zeros_like, ARRAYS), []
    for at, f in enumerate(FEATURES):
        mine = np.concatenate(pieces[at::4]).reshape(-1, ARRAYS[f.table].shape[1])
        expected[f.table] += oracle.dense_gradient(ARRAYS, [f], bags, mine, weights)[f.table]
        by_weight += (
            list(oracle.weight_gradient(ARRAYS, [f], bags, mine, {f.name: weights[f.name]}))
            if weighted
            else []
        )
    assert_close(gradients, [expected] * 2)
    if weighted:
        assert_close(for_weights, np.pad(by_weight, (0, 100 - len(by_weight))))


def test_the_order_is_fbgemms(implementation):
    two = je.Tables.from_arrays({"a": np.ones((1, 4)), "b": np.ones((1, 8))})
    ids = je.Jagged.from_lists([[0] * length for length in range(1, 7)])
    output = je.lookup_variable_batch(
        two, ids, [[1, 2], [2, 1]], output_dtype=jnp.bfloat16, implementation=implementation
    )
    assert (output.offsets.tolist(), output.values.dtype) == ([0, 4, 20, 28, 36], jnp.bfloat16)
    assert output.values[::4].tolist() == [1, 4, 4, 5, 5, 2, 3, 6, 6]


@pytest.mark.parametrize("dim", [2, 128])
def test_one_feature_may_have_nearly_all_bags(implementation, dim):
    arrays = random_arrays(np.random.default_rng(0), {"a": (50, dim), "b": (50, dim), "c": (50, dim)})
    ids = je.Jagged.from_padded(np.arange(50)[:, None].repeat(2, 1))
    output = je.lookup_variable_batch(
        je.Tables.from_arrays(arrays), ids, [1, 49, 0], implementation=implementation
    )
    assert_close(output.values, 2 * np.concatenate([arrays["a"][:1], arrays["b"][1:]]).ravel())


@pytest.mark.parametrize("fill", [26, 2**31 - 1, 2**29, -5])
def test_wrong_sizes_under_jit_stay_inside_the_buffers(implementation, fill):
    _, _, ids, _ = draw([[3, 3]] * 4)
    output, _, gradients = run(
        implementation, ids, np.array([[1, 0], [fill, 2], [fill, fill], [0, 1]]), None, np.ones(CAPACITY, "f")
    )
    assert output.offsets[-1] > CAPACITY
    assert np.isnan(output.values[0])
    assert all(np.isnan(x).all() for x in jax.tree.leaves(gradients))


def test_empty_inputs_and_bad_ids(implementation):
    def lookup(rows, sizes, **options):
        return je.lookup_variable_batch(
            column(1, 2), je.Jagged.from_lists(rows), sizes, **options, implementation=implementation
        )

    assert lookup([], [0]).to_lists() == lookup([[1]], [0]).to_lists() == [[]]
    assert lookup([[], []], [[1, 1]]).to_lists() == [[0], [0]]
    with pytest.raises(ValueError, match="feature 't' has 1 outside"):
        lookup([[2], [7]], [1], bad_ids="error")


def test_under_scan_and_vmap(implementation):
    ids, sizes = je.Jagged.from_lists([[0], [1], [1]]), jnp.array([[1], [3]])

    def total(tables, sizes):
        return je.lookup_variable_batch(
            tables, ids, sizes, capacity=3, implementation=implementation
        ).values.sum()

    for loss in (
        lambda t: jax.vmap(total, (None, 0))(t, sizes).sum(),
        lambda t: jax.lax.map(lambda n: total(t, n), sizes).sum(),
    ):
        value, gradient = jax.jit(je.value_and_grad(loss))(column(1, 10))
        assert (value, gradient.to_dense().stacks[0].ravel().tolist()) == (22, [2, 2])


@pytest.mark.parametrize("traced", [False, True])
def test_several_lookups_fill_one_output(implementation, traced):
    params = (column(1, 2), je.Tables.from_arrays({"wide": [[10, 20], [30, 40]]}), jnp.full(9, -1.0))
    ids = je.Jagged.from_lists([[0], [1], [0, 1]])

    def loss(params, starts):
        merged = params[2]
        for tables, sizes, first in zip(params[:2], ([[1, 2]], [[2, 0]]), starts, strict=True):
            blocks = je.lookup_variable_batch(tables, ids, sizes, capacity=6, implementation=implementation)
            merged = je.ops.write_blocks(merged, blocks, first)
        return merged @ jnp.arange(9.0), merged

    function = je.value_and_grad(loss, has_aux=True)
    (_, merged), grads = (jax.jit(function) if traced else function)(
        params, np.array([[[8], [5]], [[1], [6]]])
    )
    assert merged.tolist() == [-1, 10, 20, 30, 40, 2, 3, -1, 1]
    assert [g.to_dense().stacks[0].tolist() for g in grads[:2]] == [[[14], [11]], [[1, 2], [3, 4]]]
    assert grads[2].tolist() == [0, 0, 0, 0, 0, 0, 0, 7, 0]


IDS, BLOCKS = je.Jagged.from_lists([[0], [0]]), je.Jagged.from_lists([[1.0, 2.0], [3.0]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: je.lookup_variable_batch(column(1), IDS, [[2, 1]]), r"\[\[2, 1\]\], but there are 2 bags"),
        (lambda: je.lookup_variable_batch(column(1), IDS, [-1]), "Sizes must be 0 or more"),
        (lambda: je.lookup_variable_batch(column(1), IDS, [1, 1]), "there are 1 features"),
        (lambda: je.lookup_variable_batch(tables(), IDS, [[1], [1, 0], [0], [0]]), "a size for every rank"),
        (lambda: je.lookup_variable_batch(column(1), IDS, [2.0]), "must be integers"),
        (lambda: je.lookup_variable_batch(column(1), IDS, [2], capacity=1), "capacity=2 or more"),
        (lambda: jax.jit(je.lookup_variable_batch)(column(1), IDS, [2]), "`capacity` must be an int"),
        (
            lambda: je.lookup_variable_batch(column(1), je.KeyedJagged.from_dict({"t": [0]}), [1]),
            "its own `batch_sizes`",
        ),
        (lambda: je.ops.write_blocks(jnp.zeros(4), BLOCKS, [0, 1]), r"row 1 at 1, inside row 0"),
        (lambda: je.ops.write_blocks(jnp.zeros(4), BLOCKS, [3, 0]), r"row 0 at \[3, 5\)"),
        (lambda: je.ops.write_blocks(jnp.zeros(4), BLOCKS, [0]), "one per row"),
        (lambda: je.ops.write_blocks(jnp.zeros(4, jnp.float16), BLOCKS, [0, 2]), "of one dtype"),
    ],
)
def test_bad_input_is_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x["a"],
        lambda x: x.lengths,
        lambda x: x.to_dict(),
        lambda x: x.select(["b"]),
        lambda x: x.split([1, 1]),
        lambda x: x.take([0]),
        lambda x: je.KeyedJagged.concatenate([x, x], 1),
        lambda x: je.KeyedJagged.concatenate([x], 0),
        lambda x: je.ops.jagged_to_padded_dense(x, 2),
        lambda x: je.lookup(je.Tables.from_arrays({"a": np.ones((4, 1), "f"), "b": np.ones((4, 1), "f")}), x),
    ],
)
def test_what_needs_one_batch_size_is_refused(use):
    with pytest.raises((TypeError, ValueError), match="batch_sizes"):
        use(je.KeyedJagged(["a", "b"], np.arange(4), np.arange(5), batch_sizes=[1, 3]))


def test_the_gradient_of_blocks_from_a_batch_of_one_size():
    ones, ids = je.Tables.from_arrays({"a": np.ones((3, 2), "f")}), je.KeyedJagged.from_dict({"a": [2, 2]})
    gradient = je.SparseGrad.from_cotangent(ones, ids, je.lookup_variable_batch(ones, ids))
    assert gradient.to_dense().to_arrays()["a"].tolist() == [[0, 0], [0, 0], [2, 2]]
