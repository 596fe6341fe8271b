"""Permuting, bucketizing and selecting, against Python loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sparse_oracle
from helpers import assert_close
from hypothesis import example, given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed import ops
from jaxembed.ops.jagged import layout

CAPACITY = 32
EVERYTHING = {"return_positions": True, "return_permute": True, "return_buckets": True}


def lists(items, size):
    return st.lists(items, min_size=size, max_size=size)


BAGS = lists(st.lists(st.integers(-2, 40) | st.integers(-(2**31), 2**31 - 1), max_size=5), 6)


def flat(bags, capacity=CAPACITY):
    """Lengths, and values with junk for padding."""
    values = [x for bag in bags for x in bag]
    return np.array([len(bag) for bag in bags]), np.array(values + [77] * (capacity - len(values)), np.int32)


def unpacked(lengths, values):
    assert not np.asarray(values)[int(lengths.sum()) :].any()
    return je.Jagged.from_lengths(values, lengths.ravel()).to_lists()


@jax.jit(static_argnums=0)
def permutations(implementation, chosen, shuffle, lengths, values):
    how = {"implementation": implementation}
    one, two = (functools.partial(f, **how) for f in (ops.permute_1d_sparse_data, ops.permute_2d_sparse_data))
    wide = jnp.stack([-values] * 2, 1)
    by_bag = ops.expand_into_jagged_permute(chosen, np.array([0, 1, 4, 6]), 12)
    return {
        "rows": one(chosen, lengths, values, -values, 64),
        "features": two(chosen, lengths.reshape(3, 2), values, wide, 128),
        "restored": one(
            ops.invert_permute(shuffle), *one(shuffle, lengths, values, -values, CAPACITY), CAPACITY
        ),
    }, by_bag


@example(bags=[[]] * 6, chosen=[0, 1, 2, 0], shuffle=range(6))
@given(bags=BAGS, chosen=lists(st.integers(0, 2), 4), shuffle=st.permutations(range(6)))
def test_permutes_and_their_inverses(implementation, bags, chosen, shuffle):
    results, by_bag = permutations(implementation, np.array(chosen), np.array(shuffle), *flat(bags))
    assert {name: unpacked(*x[:2]) for name, x in results.items()} == {
        "rows": [bags[at] for at in chosen],
        "features": [bags[2 * at + b] for at in chosen for b in (0, 1)],
        "restored": bags,
    }
    for _, values, weights in results.values():
        assert (-np.asarray(values) == np.asarray(weights).T).all()
    assert by_bag.to_lists() == [[[0], [1, 2, 3], [4, 5]][at] for at in chosen]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "bool"])
def test_rows_longer_and_more_than_a_block(implementation, dtype):
    rng = np.random.default_rng(0)
    lengths = np.concatenate([[1300], rng.integers(0, 2, 1100), [0] * 40, [600]])
    x = je.Jagged.from_lengths(rng.integers(0, 100, lengths.sum()).astype(dtype), lengths)
    order = rng.permutation(len(lengths))
    permute = functools.partial(ops.permute_1d_sparse_data, capacity=3100, implementation=implementation)
    result = jax.jit(permute)(order, lengths, x.values)
    rows = x.to_lists()
    assert (unpacked(*result[:2]), result[1].dtype, result[2]) == ([rows[at] for at in order], dtype, None)


def test_gradients_add_over_repeats_in_float32_and_skip_the_rest(implementation):
    def total(values, weights):
        _, *moved = ops.permute_2d_sparse_data(
            [2] + [0] * 320, [[1, 0], [0, 1], [1, 1]], values, weights, 330, implementation=implementation
        )
        return sum(x.astype("float32").sum() for x in moved)

    values = jnp.array([1, 2, 3, 4, np.nan], jnp.bfloat16)
    result, gradients = jax.jit(jax.value_and_grad(total, (0, 1)))(values, jnp.stack([values] * 2, 1))
    assert result == 3 * (320 + 7)
    assert [x.tolist() for x in gradients] == [[320, 0, 1, 1, 0], [[n, n] for n in (320, 0, 1, 1, 0)]]


def test_the_capacity_is_inferred_bounded_or_required():
    lengths, values = np.array([[3], [1]]), np.arange(1, 7)
    assert ops.permute_2d_sparse_data([0, 0], lengths, values)[1].tolist() == [1, 2, 3] * 2
    swapped = jax.jit(lambda *x: ops.permute_2d_sparse_data([1, 0], *x))(lengths, values)
    assert swapped[1].tolist() == [4, 1, 2, 3, 0, 0]
    with pytest.raises(ValueError, match="`capacity` is None, but under jit"):
        jax.jit(lambda *x: ops.permute_2d_sparse_data([0, 0], *x))(lengths, values)
    with pytest.raises(ValueError, match="`capacity` is 4, but there are 6 values"):
        ops.permute_2d_sparse_data([0, 0], lengths, values, None, 4)


def test_an_overflow_under_jit_stays_reported(implementation):
    @jax.jit
    def run(lengths, values):
        how = {"implementation": implementation}
        cut = ops.permute_2d_sparse_data([0, 0], lengths, values, None, 4, **how)[:2]
        later = ops.permute_2d_sparse_data([1], *cut, None, 50, **how)[0]
        return cut, later, ops.block_bucketize_sparse_features(*cut, [2, 2], 2, **how).lengths

    (lengths, values), later, bucketized = run(np.array([[3, 0], [1, 0]]), np.arange(1, 5))
    assert (lengths.tolist(), values.tolist()) == ([[3, 0], [3, 0]], [1, 2, 3, 1])
    assert later.sum() > 50
    assert bucketized.sum() > 4
    for junk in ([[2**31 - 1, 2**31 - 1], [5, -9]], [[-(2**31), 2**30], [2**30, 2**30]]):
        (lengths, _), *_ = run(np.array(junk, np.int32), np.arange(1, 5))
        assert np.sum(lengths.tolist()) > 4


@jax.jit(static_argnums=(0, 1, 2))
def bucketize(implementation, count, wrap, lengths, ids, sizes, **options):
    weights = jnp.where(jnp.arange(len(ids)) < lengths.sum(), jnp.arange(len(ids), dtype="f"), np.nan)
    return ops.block_bucketize_sparse_features(
        lengths,
        ids,
        sizes,
        count,
        weights,
        wrap_ids=wrap,
        **options,
        **EVERYTHING,
        implementation=implementation,
    )


def check_bucketize(
    implementation, bags, batch_sizes, sizes, count, capacity=CAPACITY, wrap=False, **options
):
    arrays = {name: np.array(x) for name, x in options.items()}
    result = bucketize(
        implementation,
        count,
        wrap,
        *flat(bags, capacity),
        np.array(sizes),
        batch_sizes=np.array(batch_sizes),
        **arrays,
    )
    features = np.repeat(range(len(sizes)), batch_sizes).tolist()
    lengths, *others = sparse_oracle.bucketize(bags, features, sizes, count, wrap, **options)
    assert [x.tolist() for x in result] == [lengths, *(x + [0] * (capacity - len(x)) for x in others)]


SIZES = lists(st.integers(0, 9) | st.just(2**31 - 1), 3)
BATCHES = st.sampled_from([[2, 2, 2], [0, 5, 1], [6, 0, 0]])
BLOCKS = lists(st.sampled_from([3, 6, 15]), 3)


@example(bags=[[]] * 6, batches=[2, 2, 2], sizes=[1, 1, 1], blocks=[3, 3, 3], keep=[False] * 3)
@given(bags=BAGS, batches=BATCHES, sizes=SIZES, blocks=BLOCKS, keep=lists(st.booleans(), 3))
def test_bucketize_in_blocks(implementation, bags, batches, sizes, blocks, keep):
    check_bucketize(implementation, bags, batches, sizes, 3, total_num_blocks=blocks, keep_ids=keep)


EDGES = lists(lists(st.integers(0, 40) | st.just(2**31 - 1), 4).map(sorted), 3)


@given(bags=BAGS, batches=BATCHES, sizes=SIZES, blocks=BLOCKS, edges=EDGES)
def test_bucketize_between_boundaries(bags, batches, sizes, blocks, edges):
    for wrap in (False, True):
        check_bucketize(None, bags, batches, sizes, 3, wrap=wrap, total_num_blocks=blocks, boundaries=edges)


@pytest.mark.parametrize(("count", "capacity"), [(8, 2048), (256, 1030)])
def test_bucketize_across_chunks(implementation, count, capacity):
    rng = np.random.default_rng(count)
    longest = 1100 if capacity >= 2048 else 76  # so that bags end at the edge of a chunk
    bags = [[5] * longest, [], *(rng.integers(0, 600, n).tolist() for n in (436, 0, 511, 1)), [], []]
    check_bucketize(implementation, bags, [4, 4], [40, 3], count, capacity)


def test_bucketize_more_bags_than_a_program_measures(implementation):
    rng = np.random.default_rng(0)
    bags = [rng.integers(-1, 99, n).tolist() for n in rng.permutation([0, 1, 8] * 170 + [6])]
    options = {"total_num_blocks": [4, 8], "keep_ids": [False, True]}
    check_bucketize(implementation, bags, [300, 211], [20, 0], 4, 1536, wrap=True, **options)


@pytest.mark.parametrize("count", [1, 2048, 4099, pytest.param(2**21 + 5, marks=pytest.mark.slow)])
def test_offsets_of_many_rows_and_of_too_many_values(implementation, count):
    offsets_of = jax.jit(lambda lengths: layout.lay_out(lengths, 9, None, implementation)[0])
    lengths = np.random.default_rng(0).integers(0, 1000, count, np.int32)
    np.testing.assert_array_equal(offsets_of(lengths), np.append(0, np.cumsum(lengths)))
    lengths[[0, -1]] = 2**31 - 1
    np.testing.assert_array_equal(offsets_of(lengths), [0] + [2**31 - 1] * count)


def test_lookups_in_shards_are_unbucketized_into_one_in_the_whole_table():
    rng = np.random.default_rng(0)
    table, lengths = rng.standard_normal((10, 2), "f"), np.array([3, 0, 5, 4])
    ids, weights = rng.integers(0, 10, 12), rng.standard_normal((12, 2), "f")

    def rows(weights):
        routed = ops.block_bucketize_sparse_features(lengths, ids, [4], 3, weights, return_permute=True)
        shard = jnp.repeat(np.arange(3), routed.lengths.reshape(3, -1).sum(1), total_repeat_length=12)
        return (jnp.asarray(table)[4 * shard + routed.indices] * routed.weights)[routed.unbucketize_permute]

    assert_close(
        jax.jit(lambda x: jax.jvp(rows, [x], [x**2]))(weights),
        (table[ids] * weights, table[ids] * weights**2),
    )


def test_wide_ids_keep_their_bits():
    with jax.enable_x64():
        ids = np.array([2**40 + 3, 5, -1])
        result = ops.block_bucketize_sparse_features([2, 1], ids, [2**40], 2, **EVERYTHING)
        assert (result.lengths.tolist(), result.indices.tolist()) == ([1, 0, 1, 1], [5, 3, -1])
        permuted = jax.jit(lambda *x: ops.permute_1d_sparse_data([1, 0], *x))(np.array([2, 1]), ids)
        assert permuted[1].tolist() == [-1, 2**40 + 3, 5]
        assert {x.dtype.name for x in (permuted[0], result.lengths, *result[3:])} == {"int32"}


def test_too_many_buckets_for_the_kernels_are_declined():
    pytest.importorskip("jax_triton")
    with pytest.raises(NotImplementedError, match="up to 1024 buckets"):
        ops.block_bucketize_sparse_features([1], [1], [1], 1025, implementation="triton")


@jax.jit(static_argnums=0)
def reorder(broadcast, x, offsets):
    return ops.reorder_batched_ad_indices(
        x, offsets, 6, broadcast=broadcast, capacity=96 if broadcast else None
    )


@pytest.mark.parametrize("broadcast", [False, True])
@given(bags=BAGS, ads=lists(st.integers(0, 2), 3))
def test_requests_are_merged(broadcast, bags, ads):
    requests = [
        [[bags[2 * r + f][: 2 + (0 if broadcast else ad)] for ad in range(n)] for f in (0, 1)]
        for r, n in enumerate(ads)
    ]
    rows = [row for request in requests for feature in request for row in feature]
    rows = [bag[:2] for bag in bags] if broadcast else rows + [[9]] * (12 - len(rows))
    result = reorder(broadcast, je.Jagged.from_lists(rows, 36), np.cumsum([0, *ads]))
    assert unpacked(result.lengths, result.values) == sparse_oracle.merge_requests(requests, 6)


def test_more_ads_than_the_batch_holds_are_reported_under_jit():
    result = reorder(True, je.Jagged.from_lists([[1]] * 6, 36), np.array([0, 3, 6, 7]))
    assert result.offsets[-1] > result.capacity


def test_segment_sums_ignore_what_lies_outside():
    def sums(segments, values):
        return ops.segment_sum_csr(2, segments, values)

    values = np.array([np.nan, np.nan, 1, 2, 4, 8, np.nan], "f")
    assert jax.jit(sums)(np.array([1, 2, 3]), values).tolist() == [3, 12]
    assert jax.jit(jax.grad(lambda x: sums([1, 1, 3], x).sum()))(values).tolist() == [0, 0, 1, 1, 1, 1, 0]
    assert ops.offsets_range([2, 2, 4], 6).tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(("batch", "capacity"), [(0, 3), (2, 0)])
def test_empty_inputs(batch, capacity):
    @jax.jit
    def run(lengths, ids):
        x = je.Jagged.from_lengths(ids, lengths.ravel())
        return (
            ops.permute_2d_sparse_data([1, 0], lengths, ids, ids.astype("f")),
            ops.permute_1d_sparse_data([], lengths.ravel(), ids),
            ops.block_bucketize_sparse_features(lengths, ids, [1, 1], 3, ids.astype("f"), **EVERYTHING),
            ops.reorder_batched_ad_indices(x, [0, batch], batch),
            ops.pack_segments(ids, lengths.ravel(), 2),
            ops.group_index_select_dim0([ids], [[]]),
            ops.offsets_range([], capacity),
        )

    results, values = jax.tree.leaves(run(np.zeros((2, batch), int), np.full(capacity, 7))), (capacity,)
    shapes = [(2, batch), values, values, (0,), values, (6 * batch,), *[values] * 6, (2 * batch + 1,)]
    assert [x.shape for x in results] == [*shapes, (2 * batch, 2), (0,), values]
    assert not any(np.asarray(x).any() for x in results)
