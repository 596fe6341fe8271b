"""The ops around a lookup, against FBGEMM's recorded results and NumPy."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, column
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed import ops

RECORDED = json.loads((ROOT / "tests/fixtures/fbgemm_ops.json").read_text())
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def lists(arrays):
    return [x.tolist() for x in arrays]


@both_ways
def test_bounds_check_matches_fbgemm(wrap):
    check = wrap(functools.partial(ops.bounds_check_indices, replacement=0, padded=False))
    for case in RECORDED["bounds_check"]:
        given = list(map(np.array, case["given"]))
        ids, offsets, *faults = check(*given)
        assert lists([ids, offsets, sum(faults)]) == case["result"]
        assert lists(given) == case["given"]


@given(*(st.lists(st.integers(-3, 9), min_size=size, max_size=size) for size in (6, 5)))
def test_repaired_inputs_are_valid_and_stay_as_they_are(ids, offsets):
    repaired = ops.bounds_check_indices([3, 6], ids, offsets)
    bags = je.Jagged(repaired.indices, repaired.offsets).to_lists()
    assert all(-1 <= row < rows for bag, rows in zip(bags, (3, 3, 6, 6), strict=True) for row in bag)
    assert repaired.bad_indices == (repaired.indices != np.array(ids)).sum()
    assert lists(ops.bounds_check_indices([3, 6], *repaired[:2])) == [*lists(repaired[:2]), 0, 0]


def test_bounds_check_with_padding_wide_ids_and_variable_batches():
    ids = np.array([2**32 + 1, 2, 2, -(2**40), 99])
    result = ops.bounds_check_indices([2, 3], ids, [0, 2, 3, 4], batch_sizes=[[1, 0], [1, 1]])
    assert lists(result) == [[-1, -1, 2, -1, 99], [0, 2, 3, 4], 3, 0]
    assert lists(ops.bounds_check_indices([2], [], [0])) == [[], [0], 0, 0]
    assert lists(ops.bounds_check_indices([300], np.array([255], np.uint8), [0, 1])) == [[255], [0, 1], 0, 0]


@both_ways
@pytest.mark.parametrize(("batch_size", "suffix"), [(None, ""), (3, "padded_to_3")])
def test_combining_matches_fbgemm(wrap, batch_size, suffix):
    recorded = RECORDED["combine"]
    ids, offsets, lengths = (
        [np.array(x, int) for x in recorded["given"][key]] for key in ("ids", "offsets", "lengths")
    )
    weights, closed = list(map(np.array, recorded["given"]["weights"])), recorded["given"]["closed"]
    by_offsets = functools.partial(ops.tbe_input_combine, include_last_offsets=closed, batch_size=batch_size)
    by_lengths = functools.partial(ops.tbe_input_combine_with_length, batch_size=batch_size)
    assert lists(wrap(by_offsets)(ids, offsets, weights)) == recorded[suffix or "plain"]
    assert lists(wrap(by_lengths)(ids, lengths, weights)) == recorded[f"with_length_{suffix}".rstrip("_")]


def test_combining_closes_gaps_and_differentiates_weights():
    ids, offsets = [np.array([4, 99]), np.array([99, 5, 6])], [np.array([0, 1]), np.array([1, 3])]
    combine = functools.partial(ops.tbe_input_combine, padded=True)
    assert combine(ids, offsets)[2] is None
    assert lists(combine(ids, offsets, capacity=4)[:2]) == [[4, 5, 6, 0], [0, 1, 3]]
    assert jax.jit(functools.partial(combine, capacity=2))(ids, offsets)[1][-1] > 2
    gradient = jax.grad(lambda w: combine(ids, offsets, [None, w])[2] @ jnp.arange(5.0))
    assert gradient(jnp.array([np.nan, 1, 1])).tolist() == [0, 1, 2]


def test_unary_embeddings_match_fbgemm(implementation):
    weight, table_offsets, offsets, ids = RECORDED["unary"]["given"]
    output = ops.batched_unary_embeddings(
        weight, table_offsets, je.Jagged(ids, offsets), implementation=implementation
    )
    assert output.tolist() == RECORDED["unary"]["result"]


@pytest.mark.parametrize("tasks", [1, 3])
def test_unary_embeddings_and_their_gradient(implementation, tasks):
    rng, edges = np.random.default_rng(0), np.array([0, 3, 8])
    weight, cotangent = rng.standard_normal((tasks, 8), "f"), rng.standard_normal((tasks, 4, 2), "f")
    bags = [rng.integers(-1, rows, rng.integers(5)).tolist() for rows in np.diff(edges).repeat(4)]
    expected, gradient = np.zeros(cotangent.shape), np.zeros(weight.shape)
    for at, bag in enumerate(bags):
        table, sample = divmod(at, 4)
        for row in (edges[table] + x for x in bag if x != -1):
            expected[:, sample, table] += weight[:, row]
            gradient[:, row] += cotangent[:, sample, table]

    @jax.jit
    def run(weight, edges, ids):
        output, pullback = jax.vjp(
            lambda w: ops.batched_unary_embeddings(w, edges, ids, implementation=implementation), weight
        )
        return output, *pullback(cotangent)

    assert_close(run(weight, edges, je.Jagged.from_lists(bags, 40)), (expected, gradient))
    assert (
        ops.batched_unary_embeddings(weight, edges, je.Jagged.from_lists([[], []])).tolist()
        == [[[0, 0]]] * tasks
    )


def test_clipping_comes_before_weights_and_duplicates(implementation):
    def loss(params):
        rows = je.lookup_sequence(
            params[0], je.Jagged.from_lists([[1, 1]]), params[1], implementation=implementation
        )
        return ops.clip_gradient(rows, 2.0).values.ravel() @ jnp.array([9.0, 1.0])

    value, (for_tables, for_weights) = je.value_and_grad(loss)((column(0, 5), jnp.array([3.0, 1.0])))
    assert (value, for_tables.to_dense().stacks[0][1], for_weights.tolist()) == (140, 7, [10, 5])


def test_constants_and_lists_under_jit():
    bound, offsets, ids = jnp.array(0.5), jnp.array([0, 2]), jnp.array([1, 7])
    assert jax.jit(jax.grad(lambda x: ops.clip_gradient(x, bound)))(1.0) == 0.5
    assert jax.jit(lambda x: ops.tbe_input_combine([x], [offsets], capacity=3))(ids)[0].tolist() == [1, 7, 0]
    assert jax.jit(ops.bounds_check_indices)([5], ids, [0, 2]).indices.tolist() == [1, -1]
    assert jax.jit(ops.batched_unary_embeddings)(jnp.ones((1, 2)), [0, 2], je.Jagged(ids % 2, offsets)) == 2
    assert jax.jit(lambda t, rows: t.assign("t", rows, [[5]]))(column(1, 2), [1]).stacks[0][1] == 5


IDS = je.Jagged.from_lists([[0]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.bounds_check_indices([3, 3], [0], [0, 1]), "2 entries for the 2 features"),
        (
            lambda: ops.bounds_check_indices([3, 3], [0], [0, 1], batch_sizes=[-1, 1]),
            "Sizes must be 0 or more",
        ),
        (lambda: ops.bounds_check_indices([3], [0.5], [0, 1]), "`indices` must be integers"),
        (lambda: ops.bounds_check_indices([3], [0], [0, 1], replacement=2), "-1 or 0"),
        (lambda: ops.tbe_input_combine([[0], [2**32 + 5]], [[0, 1]] * 2), "input 1.*does not fit in 32 bits"),
        (lambda: ops.tbe_input_combine([[0]], [[0, 1]] * 2), "`offsets` has 2 entries"),
        (lambda: ops.tbe_input_combine([[0]], [[0, 1]], [[1.0, 2.0]]), "one weight per id"),
        (lambda: ops.tbe_input_combine([[0, 1]], [[0, 2]], capacity=1), "capacity=2 or more"),
        (lambda: ops.tbe_input_combine_with_length([[0]], [[0, 1]], batch_size=1), "input 0 has 2 bags"),
        (lambda: ops.batched_unary_embeddings(jnp.ones((1, 3)), [0, 2], IDS), "to 3, the rows of `weight`"),
        (lambda: ops.batched_unary_embeddings(jnp.ones((1, 3)), [0, 2, 3], IDS), "1 bags for 2 tables"),
        (lambda: ops.batched_unary_embeddings(jnp.ones((1, 3, 2)), [0, 3], IDS), r"\[tasks, rows\]"),
        (lambda: ops.clip_gradient(1.0, 0), "`max_gradient` must be one positive number"),
    ],
)
def test_bad_input_is_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
