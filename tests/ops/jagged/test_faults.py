"""Each mistake that an op can be handed: an error with concrete inputs, and under jit never a number.

`jagged_cases.check` gives every differentiable op wrong offsets too, on every implementation.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jagged_cases import is_faulty

import jaxembed as je
from jaxembed import ops

LOWEST = -(2**31)
VALUES, OFFSETS = np.arange(1.0, 5, dtype="f"), np.int32([0, 1, 4])
DENSE = np.ones((2, 2), "f")  # too narrow for the second row


def rows(values, offsets=OFFSETS):
    return je.Jagged(values, jnp.asarray(offsets))


def column(values, offsets=OFFSETS):
    return rows(values[:, None], offsets)


def keyed(values, offsets=OFFSETS):
    return je.KeyedJagged(["a"], values, jnp.asarray(offsets))


def ids(values, offsets=OFFSETS):
    return rows(values.astype(int), offsets)


def bucketized(values, lengths=(1, 3), **options):
    options = {"block_sizes": [5], "num_buckets": 2, "weights": values} | options
    result = ops.block_bucketize_sparse_features(lengths, np.arange(4), **options)
    return je.Jagged.from_lengths(result.weights, result.lengths)


def permuted(values, order, lengths=(1, 3), capacity=4):
    lengths, values, _ = ops.permute_1d_sparse_data(order, lengths, values, None, capacity)
    return je.Jagged.from_lengths(values, lengths)


def calibrated(values, **options):
    return ops.histogram_binning_calibration(values, [4, 4, 4], [1, 2, 3], **options).probabilities


# A function of float values and of integers, integers that are wrong, and the error that names the cause.
MISTAKES = {
    "from_padded overflows": (
        lambda v, n: je.Jagged.from_padded(v.reshape(2, 2), n, capacity=3),
        [2, 2],
        "`capacity` is 3",
    ),
    "from_padded past the width": (
        lambda v, n: je.Jagged.from_padded(v.reshape(2, 2), n),
        [3, 1],
        "the width",
    ),
    "from_lengths overflows": (lambda v, n: je.Jagged.from_lengths(v, n, 3), [1, 3], "`capacity` is 3"),
    "from_lengths, negative": (lambda v, n: je.Jagged.from_lengths(v, n, 6), [3, -1], r"lengths\[1\]"),
    "from_dict": (
        lambda v, n: je.KeyedJagged.from_dict({"a": rows(v, n)}, 9),
        [0, 3, 2],
        "must not decrease",
    ),
    "a key": (lambda v, n: keyed(v, n)["a"], [0, 1, 5], "past the end"),
    "to_dict overflows": (lambda v, n: keyed(v, n).to_dict(3)["a"], OFFSETS, "`capacity` is 3"),
    "select": (lambda v, n: keyed(v, n).select(["a"]), [-1, 1, 4], r"offsets\[0\]"),
    "take": (lambda v, n: keyed(v).take(n, 9), [0, 2], "there are 2 samples"),
    "weights of other rows": (
        lambda v, n: ops.keyed_jagged_index_select_dim1(keyed(VALUES), [1], keyed(v, n))[1],
        [0, 2, 4],
        "pack both alike",
    ),
    "index select": (
        lambda v, n: ops.jagged_index_select(rows(jnp.stack([v, v], 1)), n, 9),
        [-1],
        "there are 2 rows",
    ),
    "index select overflows": (
        lambda v, n: ops.jagged_index_select(rows(v), n, 4),
        [1, 1],
        "`capacity` is 4",
    ),
    "slice overflows": (lambda v, n: ops.jagged_slice(rows(v, n), 0, 2, 2), OFFSETS, "`capacity` is 2"),
    "mask of other rows": (
        lambda v, n: ops.masked_select_jagged_1d(rows(v), rows(VALUES > 1, n)),
        [0, 2, 4],
        "pack both alike",
    ),
    "concatenation overflows": (
        lambda v, n: ops.jagged_concatenate([rows(v, n)] * 2, 1, 7),
        OFFSETS,
        "`capacity` is 7",
    ),
    "outer offsets": (
        lambda v, n: ops.jagged_to_padded_dense(rows(v), (2, 2), outer_offsets=[n]),
        [0, 3],
        "the next level",
    ),
    "unpad too narrow": (lambda v, n: ops.dense_to_jagged(v.reshape(2, 2), n, 4), OFFSETS, "truncate=True"),
    "unpad overflows": (
        lambda v, n: ops.dense_to_jagged(v.reshape(2, 2), n, 3),
        [0, 2, 4],
        "`capacity` is 3",
    ),
    "add too narrow": (
        lambda v, n: ops.jagged_dense_elementwise_add(rows(v, n), DENSE),
        OFFSETS,
        "truncate=True",
    ),
    "mul too narrow": (
        lambda v, n: ops.jagged_dense_elementwise_mul(rows(v, n), DENSE),
        OFFSETS,
        "truncate=True",
    ),
    "vectors too narrow": (
        lambda v, n: ops.batched_dense_vec_jagged_2d_mul(DENSE, column(v, n)),
        OFFSETS,
        "truncate=True",
    ),
    "matrix too small": (
        lambda v, n: ops.jagged_dense_elementwise_mul_jagged_out(rows(v, n), DENSE[:1]),
        [0, 4],
        "max_length=1",
    ),
    "not square": (lambda v, n: ops.jagged2_to_padded_dense(rows(v, n), 2), OFFSETS, "not a square"),
    "product of other rows": (
        lambda v, n: ops.jagged_jagged_bmm(column(v), column(v, n)),
        [0, 2, 4],
        "pack both alike",
    ),
    "past the divisor": (
        lambda v, n: ops.jagged_attention(*[column(v, n)] * 3, 2, activation="silu"),
        OFFSETS,
        "`max_length` is 2",
    ),
    "bias too narrow": (
        lambda v, n: ops.jagged_dense_flash_attention(
            x := column(v, n), DENSE[:, :1, None], x, DENSE[..., None]
        ),
        OFFSETS,
        "max_length=2",
    ),
    "inverse": (
        lambda v, n: ops.jagged_acc_weights_and_counts(rows(v), n, 2),
        [0, 1, 2, 0],
        "`inverse` points outside",
    ),
    "permute": (permuted, [0, 2], "there are 2 rows"),
    "permute, negative length": (lambda v, n: permuted(v, [1, 0], n), [-1, 3], r"lengths\[0\]"),
    "permute, too long": (lambda v, n: permuted(v, [0], n), [1, 4], "add up to 5"),
    "ads": (
        lambda v, n: ops.reorder_batched_ad_indices(rows(v), n, 2),
        [1, 2],
        "`batch_offsets` runs from 1",
    ),
    "segment sum": (lambda v, n: ops.segment_sum_csr(2, n, v), [0, 3], "`csr_seg` ends at 3"),
    "pack": (lambda v, n: ops.pack_segments(v, n, 2), [3, -1], r"lengths\[1\]"),
    "group select": (lambda v, n: ops.group_index_select_dim0([v], [n])[0], [-1, 4], "there are 4 rows"),
    "bucketize": (bucketized, [1, 4], "add up to 5"),
    "block sizes": (lambda v, n: bucketized(v, block_sizes=n), [-5], "`block_sizes` holds -5"),
    "blocks": (lambda v, n: bucketized(v, total_num_blocks=n), [3], "multiple"),
    "boundaries": (lambda v, n: bucketized(v, boundaries=n), [[0, 9, 5]], "falls"),
    "batch sizes": (lambda v, n: bucketized(v, batch_sizes=n), [1], "later bags have ids"),
    "combine": (
        lambda v, n: ops.tbe_input_combine([np.arange(4)], [n], [v], capacity=3)[2],
        OFFSETS,
        "`capacity` is 3",
    ),
    "unary id": (
        lambda v, n: ops.batched_unary_embeddings(v[None], [0, 1, 4], rows(n)),
        [1, 0, 0, 0],
        "table 0 has 1",
    ),
    "unary tables": (
        lambda v, n: ops.batched_unary_embeddings(v[None], n, ids(0 * VALUES)),
        [0, 1, 5],
        "`table_offsets`",
    ),
    "blocks overlap": (lambda v, n: ops.write_blocks(jnp.zeros(6), rows(v), n), [2, 1], "inside row"),
    "blocks outside": (lambda v, n: ops.write_blocks(jnp.zeros(6), rows(v), n), [0, 4], "`output` has 6"),
    "bins fall": (lambda v, n: calibrated(v, bin_boundaries=n), [1, 0], "does not rise"),
    "bounds fall": (lambda v, n: calibrated(v, upper_bound=n), -1, "must be below"),
    "positive weight": (lambda v, n: calibrated(v, positive_weight=n), 0, "must be above 0"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gives_nan_under_jit_and_else_names_its_cause(name):
    function, wrong, message = MISTAKES[name]

    @jax.jit
    def run(values, wrong):
        def total(values):
            result = function(values, wrong)
            return jax.tree.leaves(result)[0].sum(), result

        return jax.grad(total, has_aux=True)(values)

    gradient, result = run(VALUES, np.int32(wrong))
    assert np.isnan(jax.tree.leaves(result)[0]).all()
    assert np.isnan(gradient).all()
    assert isinstance(result, jax.Array) or is_faulty(result.offsets, result.capacity)
    with jax.disable_jit(), pytest.raises(ValueError, match=message):
        run(jnp.asarray(VALUES), jnp.asarray(np.int32(wrong)))


INTEGERS = {
    "sum": (lambda n: ops.jagged_sum(ids(VALUES, n)), [0, 3, 2]),
    "max": (lambda n: ops.jagged_max(ids(VALUES, n)), [0, 0, 5]),
    "add": (lambda n: ops.jagged_dense_elementwise_add(ids(VALUES, n), DENSE.astype(int)), OFFSETS),
    "fill": (lambda n: ops.jagged_to_padded_dense(rows(np.int8([]), [0, 0]), 1, n), 300),
    "arange": (lambda n: ops.repeat_arange(n, 4).values, [2, -1]),
    "offsets range": (lambda n: ops.offsets_range(n, 4), [0, 5]),
    "invert": (ops.invert_permute, [1, 1, 0]),
    "expand": (lambda n: ops.expand_into_jagged_permute(n, OFFSETS, 4).values, [2]),
    "unique": (lambda n: ops.jagged_unique_indices(rows(n), capacity=3).inverse, [1, 2, 3, 4]),
    "no shard": (lambda n: ops.block_bucketize_sparse_features([2], n, [5], 2).indices, [10, -2]),
    "repair": (lambda n: ops.bounds_check_indices([9], [1], [0, 1], batch_sizes=n).indices, [2]),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_become_the_most_negative(name):
    function, wrong = INTEGERS[name]
    result = jax.jit(function)(np.int32(wrong))
    assert (result == np.iinfo(result.dtype).min).all()
    with pytest.raises(ValueError, match="`"):
        function(np.int32(wrong))


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8", "bfloat16"])
def test_kernels_fill_with_what_take_does(implementation, dtype):
    @jax.jit
    def run(x):
        how = {"implementation": implementation}
        return (
            ops.jagged_to_padded_dense(x, 2, **how),
            ops.dense_to_jagged(jnp.ones((2, 4), dtype), x.offsets, 4, **how).values,
            ops.jagged_index_select(x, [0], **how).values,
            ops.dense_jagged_cat_jagged_out(jnp.ones(2, dtype), x, **how).values,
            ops.jagged_self_substraction_jagged_out(x, None, 9, **how).values,
        )

    x = jax.tree.map(jnp.flip, rows(VALUES.astype(dtype)))
    for result in run(x):
        np.testing.assert_array_equal(np.float64(result), float(jnp.take(x.values, 9)))


def test_a_fault_shows_in_every_row_and_through_later_ops():
    @jax.jit
    def run(x, indices):
        chosen = x.take(indices, 8)
        again = je.KeyedJagged.from_dict({"a": chosen["a"]}, 99).select(["a"])
        lengths, values, _ = ops.permute_2d_sparse_data([0], again.lengths, again.values)
        routed = ops.block_bucketize_sparse_features(lengths, values, [5], 2)
        return (
            chosen,
            routed.lengths,
            ops.jagged_mean(je.Jagged.from_lengths(routed.indices, routed.lengths[:2])),
        )

    x = je.KeyedJagged.from_dict({"a": [[1], [2]], "b": [[3], [4]]})
    assert run(x, np.array([1, 0]))[2].tolist() == [2, 1]
    chosen, lengths, means = run(x, np.array([1, 2]))
    assert all(is_faulty(chosen.offsets[row : row + 2], 8) for row in range(4))
    assert (chosen.values == LOWEST).all()
    assert lengths.sum() > 99
    assert np.isnan(means).all()
    with pytest.raises(ValueError, match=r"jax\.disable_jit\(\)"):
        chosen.select(["a"])


def test_a_fault_stays_in_its_own_part_of_vmap_and_shard_map():
    def gradient(offsets):
        return jax.grad(lambda v: ops.jagged_sum(ops.jagged_slice(rows(v, offsets), 0, 2)).sum())(
            VALUES + 0 * offsets[0].astype("f")
        )

    mesh, offsets = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)), np.int32([OFFSETS, [0, 3, 2]])
    sharded = jax.shard_map(
        lambda x: gradient(x[0])[None], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    for mapped in (jax.vmap(gradient), sharded):
        np.testing.assert_array_equal(jax.jit(mapped)(offsets), [[1, 1, 1, 0], [np.nan] * 4])
        with jax.disable_jit(), pytest.raises(Exception, match="The offsets of `x` are negative, decrease"):
            jax.block_until_ready(mapped(offsets))


def test_the_checks_never_wait_for_the_host():
    traced = jax.jit(lambda v, n: ops.jagged_sum(permuted(v, n))).trace(VALUES, OFFSETS)
    assert not any(word in str(traced.jaxpr) for word in ("callback", "cond["))


def test_wide_numbers_do_not_wrap_into_plausible_ones():
    with jax.enable_x64():
        assert np.isnan(jax.jit(lambda n: ops.jagged_sum(rows(VALUES, n)))(np.array([0, 2**32 + 1]))).all()
        total = jax.jit(lambda n: ops.jagged_sum(je.Jagged.from_lengths(VALUES, n)))(np.array([2**32 + 1]))
        assert np.isnan(total).all()
    combine = jax.jit(lambda x: ops.tbe_input_combine([x], [[0, 2]])[0])
    assert combine(np.uint32([2**32 - 1, 3])).tolist() == [LOWEST, 3]


def test_a_traced_bound_on_gradients_must_be_positive():
    assert np.isnan(jax.jit(jax.grad(ops.clip_gradient))(1.0, -1.0))
