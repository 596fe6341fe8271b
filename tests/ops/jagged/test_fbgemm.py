"""The jagged ops against outputs and gradients recorded from FBGEMM."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close

import jaxembed as je
from jaxembed import ops

RECORDED = {
    key: x
    for end in ("", "_gpu")
    for key, x in np.load(ROOT / f"tests/fixtures/fbgemm_jagged{end}.npz").items()
}
LENGTHS, OFFSETS, OUTER = np.array([3, 0, 6, 1]), np.array([0, 3, 3, 9, 10]), [[0, 3, 3, 4]]
CUT, WHOLE = 4, 8
CUTTING = {"truncate": True}  # which FBGEMM always does


def rows(values):
    return je.Jagged(values, OFFSETS)


def blocks(values):
    return je.Jagged.from_lengths(values, LENGTHS**2)


def keyed(values):
    return je.KeyedJagged(["a", "b"], values, OFFSETS)


WITH_KERNELS = {
    "pad": lambda x, **how: ops.jagged_to_padded_dense(rows(x), CUT, 1.5, **how),
    "pad nested": lambda x, **how: ops.jagged_to_padded_dense(
        rows(x), [2, CUT], 1.5, outer_offsets=OUTER, **how
    ),
    "stacked": lambda x, **how: jnp.concatenate(
        list(ops.jagged_to_padded_dense(keyed(x), {"a": 2, "b": 5}, **how).values()), 1
    ),
    "unpad": lambda d, **how: ops.dense_to_jagged(d, OFFSETS, **how, **CUTTING),
    "unpad nested": lambda d, **how: ops.dense_to_jagged(d, OFFSETS, outer_offsets=OUTER, **how, **CUTTING),
    "add": lambda x, d, **how: ops.jagged_dense_elementwise_add(rows(x), d, **how, **CUTTING),
    "add two": lambda x, *d, **how: ops.jagged_dense_elementwise_add_jagged_output(
        rows(x), *d, **how, **CUTTING
    ),
    "add jagged": lambda x, d, **how: ops.jagged_dense_elementwise_add_jagged_output(
        rows(x), d, **how, **CUTTING
    ),
    "mul nested": lambda x, d, **how: ops.jagged_dense_elementwise_mul(
        rows(x), d, outer_offsets=OUTER, **how, **CUTTING
    ),
    "vector": lambda v, x, **how: ops.batched_dense_vec_jagged_2d_mul(v, rows(x), **how, **CUTTING),
    "softmax": lambda x, **how: ops.jagged_softmax(rows(x), WHOLE, **how),
    "times dense": lambda x, d, **how: ops.jagged_dense_bmm(rows(x), d, CUT, **how),
    "outer sums": lambda x, y, **how: ops.jagged_jagged_bmm(rows(x), rows(y), CUT, **how),
    "to blocks": lambda x, y, **how: ops.jagged_jagged_bmm_jagged_out(rows(x), rows(y), WHOLE, 46, **how),
    "blocks times": lambda a, y, **how: ops.array_jagged_bmm_jagged_out(blocks(a), rows(y), WHOLE, **how),
    "block softmax False": lambda x, **how: ops.jagged2_softmax(blocks(x), WHOLE, **how),
    "block softmax True": lambda x, **how: ops.jagged2_softmax(blocks(x), WHOLE, transpose=True, **how),
    "basic attention False": lambda *x, **how: ops.jagged_flash_attention_basic(*map(rows, x), WHOLE, **how),
    "basic attention True": lambda *x, **how: ops.jagged_flash_attention_basic(
        *map(rows, x), WHOLE, use_mask=True, **how
    ),
    "multi-head attention": lambda *x, **how: ops.multi_head_jagged_flash_attention(
        *map(rows, x), WHOLE, **how
    ),
    "dense attention": lambda q, k, v, b, **how: ops.jagged_dense_flash_attention(
        rows(q), k, rows(v), b, CUT, **how
    ),
    "select": lambda x, **how: ops.jagged_index_select(rows(x), [2, 1, 0, 2], 15, **how),
    "keyed select": lambda x, **how: ops.keyed_jagged_index_select_dim1(
        keyed(x), [1, 0, 0], capacity=19, **how
    ),
    "pad blocks": lambda x, **how: ops.jagged2_to_padded_dense(blocks(x), WHOLE, 1.5, **how),
    "mask blocks": lambda x, m, **how: ops.jagged_dense_elementwise_mul_jagged_out(
        blocks(x), m, WHOLE, **how
    ),
    "differences": lambda x, **how: ops.jagged_self_substraction_jagged_out(rows(x), WHOLE, 29, **how),
}
WITHOUT_KERNELS = {
    "slice": lambda x: ops.jagged_slice(rows(x), [1, 0, 2, 1], 3, 5),
    "in front": lambda a, x: ops.dense_jagged_cat_jagged_out(a, rows(x)),
    "truncate": lambda x: ops.jagged_1d_to_truncated_values(rows(x), 2, 5),
    "masked": lambda x: ops.masked_select_jagged_1d(rows(x), x > 0, len(RECORDED["masked/output"])),
    "arange": lambda: ops.repeat_arange(LENGTHS),
    "source mask": lambda: ops.get_source_mask(LENGTHS, LENGTHS[::-1]),
    "accumulate": lambda x: ops.jagged_acc_weights_and_counts(rows(x), np.arange(10) % 3, 4),
}


def compare(name, function, **how):
    recorded = {key.split("/")[1]: x for key, x in RECORDED.items() if key.startswith(f"{name}/")}

    def values(*inputs):
        result = function(*inputs, **how)
        return result if isinstance(result, jax.Array) else result.values

    @jax.jit
    def run(inputs):
        if "cotangent" not in recorded:
            return {"output": values(*inputs)}
        output, pullback = jax.vjp(values, *inputs)
        return {"output": output} | {
            f"gradient{at}": x for at, x in enumerate(pullback(recorded["cotangent"]))
        }

    results = run([x for key, x in recorded.items() if key.startswith("input")])
    expected = {key: x for key, x in recorded.items() if key.startswith(("output", "gradient"))}
    assert_close({key: results[key] for key in expected}, expected)


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_ops_with_kernels(implementation, name):
    compare(name, WITH_KERNELS[name], implementation=implementation)


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_ops_without_kernels(name):
    compare(name, WITHOUT_KERNELS[name])


def test_unique_indices():
    ids = je.KeyedJagged(list("abcd"), RECORDED["unique/ids"], OFFSETS)
    unique, inverse = ops.jagged_unique_indices(ids, groups=[0, 0, 0, 1])
    assert_close([unique.values, inverse], [RECORDED["unique/unique"], RECORDED["unique/inverse"]], 0)
