"""The sparse and pooled ops against outputs recorded from FBGEMM, and the page that lists FBGEMM's names."""

import json
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close

import jaxembed as je
from jaxembed import ops

RECORDED = json.loads((ROOT / "tests/fixtures/fbgemm_sparse.json").read_text())
LENGTHS = np.array([[2, 0], [1, 3], [0, 2]])
FLAT, TWICE, ONCE = LENGTHS.ravel(), [2, 1, 1], [2, 0, 1]
CHOSEN, SIZES, DIMS = [2, 0, 2, 1, 1, 0], ([3, 3], [3, 2], [2, 4]), [2, 1, 3]
BLEND = {"bin_ctr_in_use_after": 3, "bin_ctr_weight_value": 0.75}


def ads(values, lengths, **options):
    x = ops.reorder_batched_ad_indices(je.Jagged.from_lengths(values, lengths), [0, 2, 2, 5], 5, **options)
    return x.lengths, x.values


def by_segment(logits, segments, lengths, examples, positives, edges=None):
    counts, segments = (
        (x.reshape(3, 4) for x in (examples, positives)),
        je.Jagged.from_lengths(segments, lengths),
    )
    return ops.histogram_binning_calibration(
        logits, *counts, segments=segments, positive_weight=0.4, bin_boundaries=edges, **BLEND
    )


def regroup(first, second):
    arrays = [je.KeyedArray(["a", "b", "c"], first, DIMS), je.KeyedArray(["d"], second, [2])]
    return ops.regroup_keyed_tensor(arrays, [["d", "a"], ["c", "a", "b"]])


def running_sums(x):
    complete = jnp.cumulative_sum(x, axis=-1, include_initial=True)
    return complete[1], jnp.cumsum(x[1]) - x[1], jnp.cumsum(x[1]), complete


WITH_KERNELS = {
    "1d": lambda *x, **how: ops.permute_1d_sparse_data([3, 0, 3, 1], FLAT, *x, **how),
    "2d": lambda *x, **how: ops.permute_2d_sparse_data(TWICE, LENGTHS, *x, **how),
    "2d floats": lambda x, **how: ops.permute_2d_sparse_data(ONCE, LENGTHS, x, **how),
    "ads": ads,
    "ads broadcast": lambda *x, **how: ads(*x, broadcast=True, capacity=10, **how),
    "modulo": lambda x, w, **how: ops.block_bucketize_sparse_features(
        FLAT, x, [0], 3, w, return_positions=True, wrap_ids=True, **how
    )[:4],
}
OTHERS = {
    "2d flat": lambda *x: ops.permute_2d_sparse_data(TWICE, FLAT, *x, batch_size=2),
    "features": lambda *x: ops.permute_2d_sparse_data(TWICE, LENGTHS, *x),
    "embeddings": lambda x: ops.permute_2d_sparse_data(ONCE, LENGTHS, x)[:2],
    "ad embeddings": ads,
    "batch select False": lambda x: ops.batch_index_select_dim0(x, CHOSEN, *SIZES),
    "batch select True": lambda x: ops.batch_index_select_dim0(x, CHOSEN, *SIZES, True),
    "group select": lambda *x: ops.group_index_select_dim0(x, [CHOSEN, CHOSEN[:2]]),
    "segment sum": lambda x: ops.segment_sum_csr(2, [0, 1, 1, 4], x),
    "pack": lambda x: ops.pack_segments(x, FLAT, 3),
    "pack with mask": lambda x: ops.pack_segments(x, FLAT, 2, -np.inf, return_presence_mask=True),
    "expand": lambda *x: ops.expand_into_jagged_permute(*x, 9).values,
    "invert": ops.invert_permute,
    "select": lambda x: x[np.array(CHOSEN)],
    "offsets range": lambda x: ops.offsets_range(x, 8),
    "lengths range": lambda x: ops.repeat_arange(x, 8).values,
    "sums": running_sums,
    "calibrate": lambda *x: ops.histogram_binning_calibration(*x, **BLEND),
    "by segment": by_segment,
    "unequal bins": by_segment,
    "pooled": lambda x: ops.permute_pooled_embs(x, DIMS, ONCE),
    "pooled twice": lambda x: ops.permute_pooled_embs(x, DIMS, [2, 0, 2, 1]),
    "regroup": regroup,
    "multi": regroup,
    "merge": lambda *x: ops.merge_pooled_embeddings(x, jax.devices()[0]),
    "sum": lambda *x: ops.sum_reduce_to_one(x, jax.devices()[0]),
    "recat": lambda x: jnp.concatenate([part.ravel() for part in jnp.split(x, [2], axis=1)]),
}


def compare(name, function, **how):
    call = RECORDED["calls"][name]

    def loss(*inputs):
        result = function(*inputs, **how)
        return sum((x**2).sum() / 2 for x in jax.tree.leaves(result) if x.dtype == "float32"), result

    inputs = [np.array(x) for x in call["inputs"]]
    if "gradient" in call:
        gradient, result = jax.jit(jax.grad(loss, has_aux=True))(*inputs)
        assert_close(gradient, np.array(call["gradient"]))
    else:
        result = jax.jit(lambda *x: function(*x, **how))(*inputs)
    pairs = (
        zip(result, call["result"], strict=True)
        if isinstance(result, list | tuple)
        else [(result, call["result"])]
    )
    for ours, theirs in pairs:
        assert_close(ours, None if theirs is None else np.array(theirs), 1e-6)


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_ops_with_kernels(implementation, name):
    compare(name, WITH_KERNELS[name], implementation=implementation)


@pytest.mark.parametrize("name", [name for name in RECORDED["calls"] if name not in WITH_KERNELS])
def test_other_ops(name):
    compare(name, OTHERS[name])


@pytest.mark.parametrize("case", RECORDED["bucketize"], ids=lambda case: " ".join(case["options"]))
def test_bucketize(case):
    everything = {"return_positions": True, "return_permute": True, "return_buckets": True}
    options = case["options"] | everything | {"wrap_ids": True}
    lengths, ids, sizes, count, weights = case["inputs"]
    result = jax.jit(
        lambda x: ops.block_bucketize_sparse_features(lengths, x, sizes, count, weights, **options)
    )(np.array(ids))
    assert [x.tolist() for x in result] == case["result"]


def test_every_function_on_the_page_of_fbgemm_names_exists():
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", (ROOT / "docs/fbgemm.md").read_text(), re.MULTILINE)
    theirs = [name for names, _ in rows for name in re.findall(r"`(\w+)`", names)]
    assert len(theirs) == len(set(theirs)) > 180
    modules = {"je": je, "jax": jax, "jnp": jnp}
    for _, answer in rows:
        named = re.findall(r"\b(je|jax|jnp)\.([\w.]*\w)", answer)
        assert named or answer.startswith(("Not offered", "Not needed")), answer
        assert all(callable(operator.attrgetter(name)(modules[module])) for module, name in named)
