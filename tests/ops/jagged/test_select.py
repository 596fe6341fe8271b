"""Choosing, joining and deduplicating rows, against Python lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed import ops

ROWS = st.lists(st.lists(st.integers(-3, 6), max_size=5), min_size=4, max_size=4)
GROUPS = ["b", "a", "b", "c"]


def padded(rows):
    """With padding on both sides."""
    values = np.full(24, 99)
    values[2 : 2 + sum(map(len, rows))] = [x for row in rows for x in row]
    return je.Jagged(values, 2 + np.cumsum([0, *map(len, rows)]), padded=True)


def everything(x, y, numbers, capacity):
    keyed = je.KeyedJagged(["p", "q"], x.values, x.offsets)
    chosen, weights = ops.keyed_jagged_index_select_dim1(keyed, numbers % 2, x.values * 2, capacity)
    unique, inverse = ops.jagged_unique_indices(x, GROUPS)
    return {
        "select": ops.jagged_index_select(x, numbers % 4, capacity),
        "keyed": je.Jagged(chosen.values, chosen.offsets),
        "weights": je.Jagged(weights, chosen.offsets),
        "slice": ops.jagged_slice(x, numbers, 3),
        "masked": ops.masked_select_jagged_1d(x, x.values > 1),
        "stacked": ops.jagged_concatenate([x, y], 0),
        "joined": ops.jagged_concatenate([x, y], 1),
        "arange": ops.repeat_arange(x.lengths, capacity),
        "sources": ops.get_source_mask(x.lengths, y.lengths, capacity),
        "unique": unique,
        "restored": je.Jagged(jnp.where(x.values == 99, 0, unique.values[inverse]), x.offsets),
    }


def check_everything(results, a, b, numbers):
    keyed = [a[2 * key + n % 2] for key in (0, 1) for n in numbers]
    assert {name: x.to_lists() for name, x in results.items()} == {
        "select": [a[n % 4] for n in numbers],
        "keyed": keyed,
        "weights": [[2 * x for x in row] for row in keyed],
        "slice": [row[n:][:3] for row, n in zip(a, numbers, strict=True)],
        "masked": [[x for x in row if x > 1] for row in a],
        "stacked": a + b,
        "joined": [x + y for x, y in zip(a, b, strict=True)],
        "arange": [list(range(len(row))) for row in a],
        "sources": [[True] * len(x) + [False] * len(y) for x, y in zip(a, b, strict=True)],
        "unique": [sorted({*a[0], *a[2]}), sorted(set(a[1])), sorted(set(a[3]))],
        "restored": a,
    }
    assert not any(np.asarray(x.values)[int(x.offsets[-1]) :].any() for x in results.values())


JITTED = jax.jit(everything, static_argnums=3)


@given(a=ROWS, b=ROWS, numbers=st.lists(st.integers(-7, 7), min_size=4, max_size=4))
def test_under_jit(a, b, numbers):
    check_everything(JITTED(padded(a), padded(b), np.array(numbers), 48), a, b, numbers)


@pytest.mark.filterwarnings("error")
def test_outside_jit_the_capacity_fits_exactly():
    a, b, numbers = [[3, 1, 3], [], [1, 5], [2]], [[4], [], [], [6, 7]], [2, -1, -4, 0]
    results = everything(padded(a), padded(b), np.array(numbers), None)
    check_everything(results, a, b, numbers)
    assert all(x.capacity == x.offsets[-1] for name, x in results.items() if name != "restored")


def test_an_overflow_is_an_error_or_under_jit_is_reported():
    x = je.Jagged.from_lists([[1, 2, 3], [4]])
    with pytest.raises(ValueError, match="`capacity` is 4, but there are 6 values"):
        ops.jagged_index_select(x, [0, 0], 4)
    cut = jax.jit(lambda x: ops.jagged_index_select(x, [0, 0], 4))(x)
    assert (cut.values.tolist(), cut.offsets.tolist()) == ([1, 2, 3, 1], [0, 3, 6])
    later = jax.jit(lambda x: ops.jagged_slice(x, 0, 1, 9))(cut)
    assert later.offsets[-1] > later.capacity
    with pytest.raises(ValueError, match="`x` overflowed when it was made"):
        ops.jagged_sum(cut)
    assert jax.jit(lambda n: ops.get_source_mask(n, n, 4))(jnp.array([2**30, 1])).offsets[-1] > 4


def test_gradients_of_repeated_rows_add_in_float32(implementation):
    def total(values):
        x = je.Jagged(values, [0, 1, 2], padded=True)
        return ops.jagged_index_select(x, np.zeros(320, int), 330, implementation=implementation).values.sum()

    assert jax.jit(jax.grad(total))(jnp.array([1, 2, np.nan], jnp.bfloat16)).tolist() == [320, 0, 0]


def test_padding_is_not_counted_among_the_weights():
    weights = je.Jagged(np.array([np.nan, 1, 2, np.nan], "f"), [1, 3], padded=True)
    assert ops.jagged_acc_weights_and_counts(weights, [0, 1, 1, 0], 2).tolist() == [[0, 0], [3, 2]]


@pytest.mark.parametrize("rows", [[], [[], []]])
def test_empty_inputs(rows):
    x = je.Jagged.from_lists(rows)
    assert ops.jagged_index_select(x, []).to_lists() == []
    assert (
        ops.jagged_unique_indices(x).unique.to_lists() == ops.repeat_arange(x.lengths, 2).to_lists() == rows
    )
    assert (
        ops.get_source_mask(x.lengths, x.lengths, 2).to_lists()
        == ops.jagged_slice(x, 0, 2, 2).to_lists()
        == rows
    )


def test_values_put_in_front_under_vmap_and_shard_map(implementation):
    rng = np.random.default_rng(0)
    firsts, values = rng.standard_normal(40, "f"), rng.standard_normal(600, "f")
    fitting = np.sort(rng.integers(5, 400, 41))
    garbage = rng.choice([-(2**31), -1, 7, 600, 2**31 - 1], 41)
    offsets = np.int32([fitting, np.full(41, 9), np.arange(41) * 15, garbage])  # the third overflows

    def run(offsets):
        x = je.Jagged(values, offsets)
        return ops.dense_jagged_cat_jagged_out(firsts, x, 520, implementation=implementation).values

    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    results = jax.jit(jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")))(
        offsets
    )
    for result, edges in zip(np.asarray(results[:2]), offsets, strict=False):
        expected = np.insert(values[edges[0] : edges[-1]], edges[:-1] - edges[0], firsts)
        np.testing.assert_array_equal(result, np.pad(expected, (0, 520 - len(expected))))
    assert np.isnan(results[2:]).all()


def test_wide_values_put_in_front_take_the_joint_dtype():
    x = je.Jagged(np.int8([[1, 2], [3, 4]]), [0, 0, 2], key="k")
    result = ops.dense_jagged_cat_jagged_out([[0.5, 0], [1.5, 0]], x)
    assert (result.to_lists(), result.key) == ([[[0.5, 0]], [[1.5, 0], [1, 2], [3, 4]]], "k")


def test_a_traced_start_beyond_int32_is_past_the_end():
    x = je.Jagged.from_lists([[1, 2, 3], [4, 5]])
    sliced = jax.jit(lambda start: ops.jagged_slice(x, start, None))(np.uint32([2**32 - 1, 1]))
    assert sliced.to_lists() == [[], [5]]
