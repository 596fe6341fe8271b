"""Keyed containers, pooled embeddings and calibration, against NumPy and Python lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FEATURES, assert_close, pack, random_arrays, random_bags
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed import ops

ROWS = st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=2, max_size=2)
BATCHES = st.fixed_dictionaries(dict.fromkeys("abc", ROWS))


def as_dict(x):
    rows = je.Jagged(x.values, x.offsets).to_lists()
    assert not np.asarray(x.values)[int(x.offsets[-1]) :].any()
    return [(key, rows[at * x.batch_size : (at + 1) * x.batch_size]) for at, key in enumerate(x.keys)]


@jax.jit(static_argnums=0)
def rearranged(implementation, x, y, samples):
    how = {"implementation": implementation}
    first, rest = x.split([1, 2], **how)
    taken = y.take(samples, 27, **how)
    return [
        x.select(["c", "a"], **how),
        je.KeyedJagged.concatenate([rest, first], 0, **how),
        je.KeyedJagged.concatenate([x, taken], 1, **how),
    ]


@given(x=BATCHES, y=BATCHES, samples=st.lists(st.integers(0, 1), min_size=3, max_size=3))
def test_keyed_jagged_methods_under_jit(implementation, x, y, samples):
    packed = [pack({key: rows[key] for key in keys}, 77, 20) for rows, keys in ((x, "abc"), (y, "bca"))]
    assert [as_dict(result) for result in rearranged(implementation, *packed, np.array(samples))] == [
        [(key, x[key]) for key in "ca"],
        [(key, x[key]) for key in "bca"],
        [(key, x[key] + [y[key][at] for at in samples]) for key in "abc"],
    ]


def test_outside_jit_their_capacity_fits_exactly():
    x = {"a": [[1], []], "b": [[2, 3], [4]], "c": [[], [5]]}
    assert pack(x, 77).select(["c", "a"]).values.tolist() == [5, 1]
    assert [part.capacity for part in pack(x, 77).split([2, 1], [4, "bucket"])] == [4, 256]


def test_keyed_weights_get_gradients_and_overflows_are_reported():
    weights = pack({"a": [[1.0], [2.0]], "b": [[], [3.0]]}, np.nan, 4)

    def total(values):
        x = je.KeyedJagged(weights.keys, values, weights.offsets)
        return je.KeyedJagged.concatenate([x, x], 1).select(["b"]).values.sum()

    assert jax.jit(jax.grad(total))(weights.values).tolist() == [0, 0, 2, 0]
    later = jax.jit(lambda x: x.select(["b", "a"], 2).select(["b"], 9))(weights)
    assert later.offsets[-1] > later.capacity


def test_pooled_output_by_feature():
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng)
    tables, ids = je.Tables.from_arrays(arrays, FEATURES), pack(random_bags(rng, arrays), 0)

    @jax.jit
    def look_up(tables, ids):
        chosen = ["c", "b"]
        return tables.by_feature(je.lookup(tables, ids)), tables.by_feature(
            je.lookup(tables, ids, features=chosen), chosen
        )

    every, some = look_up(tables, ids)
    assert (list(every), every.dims) == (["a1", "b", "a2", "c"], (4, 6, 4, 4))
    assert_close(some.to_dict(), {"b": every.values[:, 4:10], "c": every["c"]})
    assert_close(je.KeyedArray.from_dict(every.to_dict()), every, 0)


@given(data=st.data(), dims=st.lists(st.integers(0, 3), min_size=1, max_size=4))
def test_permuted_columns_and_their_inverse(data, dims):
    order = data.draw(st.permutations(range(len(dims))))
    x = np.arange(2 * sum(dims)).reshape(2, sum(dims))

    @jax.jit
    def there_and_back(x):
        moved = ops.permute_pooled_embs(x, dims, order)
        return moved, ops.permute_pooled_embs(moved, [dims[at] for at in order], np.argsort(order))

    blocks = np.split(x, np.cumsum(dims)[:-1], 1)
    assert_close(there_and_back(x), (np.concatenate([blocks[at] for at in order], 1), x), 0)


@pytest.mark.parametrize("most_blocks", [128, 0], ids=["copied", "gathered"])
def test_regrouped_gradients_add_in_float32_and_are_zero_for_unused_keys(monkeypatch, most_blocks):
    monkeypatch.setattr(ops.pooled, "_MOST_BLOCKS", most_blocks)

    def total(x):
        groups = ops.regroup_keyed_tensor([x], [["a"], ["a"], ["c", "a"]])
        return sum((y.astype("float32") * scale).sum() for y, scale in zip(groups, (1, 256, 1), strict=True))

    x = je.KeyedArray(["a", "b", "c"], jnp.array([[1, np.nan, 2, 3]], jnp.bfloat16), [1, 1, 2])
    assert jax.jit(jax.grad(total))(x).values.tolist() == [[258, 0, 1, 1]]
    assert jax.jit(jax.vmap(total))(jax.tree.map(lambda x: jnp.stack([x, 2 * x]), x)).tolist() == [263, 526]
    assert ops.permute_pooled_embs(x.values, x.dims, []).shape == (1, 0)


def test_a_thousand_features_are_regrouped_in_a_few_steps():
    rng = np.random.default_rng(0)
    blocks = {str(n): rng.integers(0, 99, (2, n % 4)) for n in range(1000)}
    blocks["ids"] = np.full((2, 1), 2**24 + 1)
    parts = [(list(blocks)[:400], "float16"), (["ids"], "int32"), (list(blocks)[400:1000], "float32")]
    arrays = [
        je.KeyedArray(
            keys,
            np.concatenate([blocks[key] for key in keys], 1).astype(dtype),
            [blocks[key].shape[1] for key in keys],
        )
        for keys, dtype in parts
    ]
    groups = [[str(n) for n in rng.integers(0, 1000, 900)], ["ids"], ["3", "0", "1"], ["0"]]
    traced = jax.jit(lambda x: ops.regroup_keyed_tensor(x, groups)).trace(arrays)
    results = traced.lower().compile()(arrays)
    assert_close(results, [np.concatenate([blocks[key] for key in group], 1) for group in groups], 0)
    assert [x.dtype for x in results] == ["float32", "int32", "float16", "float16"]
    assert len(traced.jaxpr.eqns) < 100


def test_arrays_move_to_one_device_and_their_gradients_move_back():
    devices = jax.devices("cpu")[:4]
    arrays = [
        jax.device_put(jnp.full((1, 2), n, "bfloat16"), d)
        for n, d in zip((256, 1, 1), devices[1:], strict=True)
    ]
    merged, total = (
        ops.merge_pooled_embeddings(arrays, devices[0], 0),
        ops.sum_reduce_to_one(arrays, devices[1]),
    )
    assert (merged.tolist(), merged.device) == ([[256, 256], [1, 1], [1, 1]], devices[0])
    assert (total.tolist(), total.dtype, total.device) == ([[258, 258]], "bfloat16", devices[1])
    for function in (ops.merge_pooled_embeddings, ops.sum_reduce_to_one):
        gradients = jax.grad(lambda x, f=function: f(x, devices[0]).sum())(arrays)
        assert [(x.tolist(), x.device) for x in gradients] == [([[1, 1]], d) for d in devices[1:]]


def test_calibration_counts_bins_from_the_lower_bound_and_keeps_to_its_counts():
    predicted = np.array([0.1, 0.25, 0.45, 0.55, 0.7, 0.9])
    logits = np.append(np.log(predicted / (1 - predicted)), [-np.inf, np.inf])
    examples, positives = np.array([2**40, 0, 8]), np.array([2**38, 0, 6])
    result = ops.histogram_binning_calibration(
        logits, examples, positives, lower_bound=0.2, upper_bound=0.8, bin_ctr_in_use_after=-1
    )
    assert result.bins.tolist() == [0, 0, 1, 1, 2, 2, 0, 2]
    assert_close(result.probabilities, np.array([0.25, 0.25, 0.45, 0.55, 0.75, 0.75, 0.25, 0.75]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_calibration_by_segment_has_finite_gradients(dtype):
    def total(logits, positives, segments):
        result = ops.histogram_binning_calibration(
            logits, [[0], [4]], positives, segments=segments, bin_ctr_weight_value=0.75
        )
        return result.probabilities.sum(), result

    arguments = jnp.zeros((4, 1), dtype), np.array([[0.0], [1.0]]), np.array([0, -1, 1, 0])
    gradients, result = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*arguments)
    assert (result.probabilities.dtype, result.bins.ravel().tolist()) == (dtype, [1, 0, 0, 1])
    assert [x.ravel().tolist() for x in gradients] == [[1 / 16, 1 / 4, 1 / 4, 1 / 16], [0, 2 * 0.75 / 4]]
