"""The sparse and pooled ops under JAX's transformations, their costs in XLA, and their error messages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax

import jaxembed as je
from jaxembed import ops
from jaxembed.tools.bench.timing import measure_jax

LENGTHS = np.array([[[2, 0], [1, 2]], [[0, 3], [3, 0]]], np.int32)
IDS = np.array([[5, 0, 3, 1, 4, 99], [2, 2, 5, 0, 1, 3]], np.int32)
WEIGHTS = np.array([[1, 2, 3, 4, 5, np.nan], [6, 5, 4, 3, 2, 1]], "f")


def chain(weights, lengths, ids, implementation):
    """Twice the sum over the second feature of `weight ** 2 * (id % 3)`, by way of every derivative rule."""
    how = {"implementation": implementation}
    lengths, ids, weights = ops.permute_2d_sparse_data([1, 1], lengths, ids, weights, 9, **how)
    routed = ops.block_bucketize_sparse_features(lengths, ids, [3, 3], 2, weights, **how)
    terms = je.Jagged.from_lengths(routed.weights**2 * routed.indices.astype("f"), routed.lengths)
    x = je.KeyedJagged(["a", "b"], terms.values, terms.offsets).select(["b", "a"], **how)
    (values,) = ops.group_index_select_dim0([x.values], [np.arange(9)[::-1]], **how)
    return ops.permute_pooled_embs(values, [4, 5], [1, 0]).sum()


def test_shard_map_of_scan_of_vmap_of_checkpoint(implementation):
    def stacked(x):
        """As `[shards, steps, batch, ...]`."""
        return np.stack([x, x[::-1]])[:, None]

    def total(weights):
        step = jax.vmap(jax.checkpoint(lambda *x: chain(*x, implementation)))
        local = jax.shard_map(
            lambda *x: lax.map(lambda rows: step(*rows), [jnp.concatenate(part) for part in x]),
            mesh=jax.sharding.Mesh(jax.devices()[:2], ("x",)),
            in_specs=jax.P("x"),
            out_specs=jax.P("x"),
        )
        return local(weights, stacked(LENGTHS), stacked(IDS)).sum()

    second = np.array([[0, 0, 1, 1, 1, 0], [0, 0, 0, 1, 1, 1]])
    expected = 4 * np.nan_to_num(WEIGHTS) * (IDS % 3) * second
    assert_close(jax.jit(jax.grad(total))(stacked(WEIGHTS)), stacked(expected))


def test_permutes_have_second_derivatives(implementation):
    def cubes(x):
        return (ops.permute_1d_sparse_data([1, 1], [1, 2], x, implementation=implementation)[1] ** 3).sum()

    assert jax.jit(jax.grad(lambda x: jax.grad(cubes)(x).sum()))(jnp.arange(3.0)).tolist() == [0, 12, 24]


def route(lengths, ids, order, implementation="xla"):
    x, how = je.Jagged.from_lengths(ids, lengths.ravel()), {"implementation": implementation}
    keyed = je.KeyedJagged([str(n) for n in range(16)], x.values, x.offsets)
    return (
        ops.permute_2d_sparse_data(np.arange(16)[::-1], lengths, ids, **how),
        ops.block_bucketize_sparse_features(lengths, ids, [9] * 16, 8, **how),
        keyed.take(order, len(ids), **how),
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="on a GPU, the next test times the kernels")
def test_ten_times_the_ids_cost_about_ten_times_as_much():
    def costs(batch):
        shapes = [jax.ShapeDtypeStruct(x, "int32") for x in ((16, batch), (512 * batch,), (batch,))]
        compiled = jax.jit(route).lower(*shapes).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    assert (costs(81920) < 13 * costs(8192)).all()  # the sort adds a logarithm


@pytest.mark.gpu
def test_the_kernels_take_about_ten_times_as_long_for_ten_times_the_ids():
    def costs(batch):
        rng = np.random.default_rng(0)
        lengths = rng.integers(0, 65, (16, batch))
        inputs = jax.device_put((lengths, rng.integers(0, 72, lengths.sum()), rng.permutation(batch)))
        compiled = jax.jit(route, static_argnums=3).lower(*inputs, "triton").compile()
        ms, memory = measure_jax(lambda _: compiled(*inputs), 3)["device_ms"], compiled.memory_analysis()
        # XLA keeps some scratch in the outputs' buffers, so only their sum tells.
        return np.array([ms, memory.temp_size_in_bytes + memory.output_size_in_bytes])

    assert (costs(81920) < 13 * costs(8192)).all()


def bucketize(**options):
    arguments = {"lengths": [1, 1], "indices": [3, 4], "block_sizes": [2, 2], "num_buckets": 2}
    return ops.block_bucketize_sparse_features(**arguments | options)


def calibrate(**options):
    arguments = {"logits": [0.0], "bin_num_examples": [1, 1, 1], "bin_num_positives": [1, 1, 1]}
    return ops.histogram_binning_calibration(**arguments | options)


X = je.Jagged.from_lists([[1], [2, 3], []])
KEYED = je.KeyedJagged.from_dict({"a": [1], "b": [2]})
COLUMNS = je.KeyedArray(["a", "b"], np.ones((2, 3)), [1, 2])
MISTAKES = {
    r"`permute\[0\]` is 2, but there are 2 features": lambda: ops.permute_2d_sparse_data(
        [2], [[1], [1]], [1, 2]
    ),
    "or flat ones with a `batch_size`": lambda: ops.permute_2d_sparse_data([0], [1, 1], [1, 2]),
    "`batch_size` is 2; pass": lambda: ops.permute_2d_sparse_data([0], [1, 1, 0], [1, 2], batch_size=2),
    r"`lengths\[1\]` is -1": lambda: ops.permute_1d_sparse_data([0], [1, -1], [1]),
    "`lengths` add up to 3, but `values` holds 2": lambda: ops.permute_1d_sparse_data([0], [1, 2], [1, 2]),
    "`values` must be an array, but got a Jagged": lambda: ops.permute_1d_sparse_data([0], X.lengths, X),
    r"`weights` has shape \(1, 2\)": lambda: ops.permute_1d_sparse_data([0], [2], [1, 2], [[1.0, 2.0]]),
    "`permute` holds 1 2 times": lambda: ops.invert_permute([1, 1]),
    "make it run from 0 to at most": lambda: ops.reorder_batched_ad_indices(X, [0, 4], 3),
    "3 rows, which 2 ads cannot share": lambda: ops.reorder_batched_ad_indices(X, [0, 2], 2),
    r"`indices\[0\]` is 4294967299, which does not fit": lambda: bucketize(indices=np.array([2**32 + 3, 0])),
    "`indices` must be integers": lambda: bucketize(indices=[1.0, 2.0]),
    "`num_buckets` must be at least 1": lambda: bucketize(num_buckets=0),
    "use fewer buckets or smaller batches": lambda: bucketize(num_buckets=2**30),
    "`block_sizes` has 3 features": lambda: bucketize(block_sizes=[1, 1, 1]),
    "`block_sizes` holds -1": lambda: bucketize(block_sizes=[1, -1]),
    "pass a list with a size for each feature": lambda: bucketize(block_sizes=4),
    r"`total_num_blocks\[1\]` is 3": lambda: bucketize(total_num_blocks=[2, 3]),
    r"`boundaries` has shape \(2, 2\).*\[2, 3\]": lambda: bucketize(boundaries=[[0, 1], [0, 1]]),
    r"`boundaries\[1\]` is \[0, 2, 1\]": lambda: bucketize(boundaries=[[0, 1, 2], [0, 2, 1]]),
    "`keep_ids` has shape": lambda: bucketize(keep_ids=[True]),
    "later bags have ids too": lambda: bucketize(batch_sizes=[1, 0]),
    "but there are 2 bags": lambda: bucketize(batch_sizes=[2, 1]),
    "`range_size` is 2": lambda: ops.offsets_range([0, 3], 2),
    "it counts batches, not values": lambda: ops.segment_sum_csr(2, [0, 2], [1, 2]),
    "`indices` has 2 entries, but `arrays` has 1": lambda: ops.group_index_select_dim0([[1]], [[0], [0]]),
    "needs them all equal": lambda: ops.batch_index_select_dim0([1, 2], [0], [1, 0], [1, 1], [1, 1], True),
    r"`inputs` has shape \(2,\).*\[6\]": lambda: ops.batch_index_select_dim0([1, 2], [0], [1], [2], [3]),
    "'c' is not one of the keys": lambda: KEYED.select(["c"]),
    "`keys` has the key 'a' 2 times": lambda: KEYED.select(["a", "a"]),
    "`sizes` add up to 1, but there are 2 keys": lambda: KEYED.split([1]),
    "`parts` has the key 'a' 2 times": lambda: je.KeyedJagged.concatenate([KEYED, KEYED], 0),
    r"differ in the keys \['b'\]": lambda: je.KeyedJagged.concatenate([KEYED, KEYED.select(["a"])], 1),
    "has 3 columns, but the dims add up to 2": lambda: ops.permute_pooled_embs(COLUMNS.values, [1, 1], [0]),
    r"`permute\[0\]` must be known while tracing": lambda: jax.jit(
        lambda p: ops.permute_pooled_embs(COLUMNS.values, [3], p)
    )(np.array([0])),
    "name its columns with": lambda: ops.regroup_keyed_tensor([COLUMNS.values], [["a"]]),
    r"`groups\[0\]` must be a list of one or more keys": lambda: ops.regroup_keyed_tensor([COLUMNS], ["a"]),
    "`arrays` has the key 'a' 2 times": lambda: ops.regroup_keyed_tensor([COLUMNS, COLUMNS], [["a"]]),
    "only their last axes may differ": lambda: je.KeyedArray.from_dict({"a": [[1]], "b": [[1], [2]]}),
    r"`arrays\[1\]` has shape \(1,\)": lambda: ops.sum_reduce_to_one([[1, 2], [3]], jax.devices()[0]),
    "such as jax.devices": lambda: ops.merge_pooled_embeddings([[[1]]], "cpu"),
    "`positive_weight` must be above 0": lambda: calibrate(positive_weight=0),
    "must be below `upper_bound`": lambda: calibrate(lower_bound=1),
    "`bin_boundaries` does not rise": lambda: calibrate(bin_boundaries=[0.5, 0.2]),
    "or with `segments`": lambda: calibrate(segments=[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_cure(message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        MISTAKES[message]()
