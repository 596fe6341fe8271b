"""The Pallas kernels in a few full cases, which are quick enough for their interpreter.

The rest of the suite runs them in rotation, and in every case on a GPU or with `--exhaustive`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import quantize_oracle
from helpers import (
    apply,
    assert_close,
    assert_same_bits,
    explicit_step,
    pack,
    random_arrays,
    random_weights,
    with_pallas,
)
from jagged_cases import CASES, Sizes, check

import jaxembed as je
from jaxembed.pallas.launch import launch
from jaxembed.pallas.tile import Tile

pytestmark = [pytest.mark.pallas, with_pallas]


def test_a_training_step(implementation):
    """Two stacks, empty bags, skipped ids, and a row whose run of ids crosses a group of chunks."""
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, {"wide": (9, 300), "narrow": (40, 6)})
    features = [je.FeatureSpec("wide", "wide", "mean"), je.FeatureSpec("narrow", "narrow")]
    bags = {
        "wide": [[], *(rng.integers(-1, 10, n).tolist() for n in (1, 9, 4, 20))] + [[]] * 35,
        "narrow": [[7] * 15 + rng.integers(-1, 41, n % 3).tolist() for n in range(40)],
    }
    weights, cotangent = random_weights(rng, bags), rng.standard_normal((40, 306), "f")
    tx = je.fused(je.optim.rowwise_adagrad(0.5), implementation=implementation)

    @jax.jit
    def step(tables, ids, weights):
        def loss(params):
            output = je.lookup(params[0], ids, params[1], bad_ids="skip", implementation=implementation)
            return (output * cotangent).sum(), output

        (_, output), (sparse, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights))
        return output, for_weights, apply(tx, tables, tx.init(tables), sparse)[0].to_arrays()

    output, for_weights, trained = step(
        je.Tables.from_arrays(arrays, features), pack(bags, 1, 700), pack(weights, np.nan, 700).values
    )
    assert_close(output, oracle.pooled(arrays, features, bags, weights))
    expected = [
        (
            arrays[f.table][row] @ given / (len(bag) - bag.count(-1) if f.pooling == "mean" else 1)
            if 0 <= row < len(arrays[f.table])
            else 0
        )
        for f, block in zip(features, np.split(cotangent, [300], 1), strict=True)
        for bag, given in zip(bags[f.name], block, strict=True)
        for row in bag
    ]
    assert_close(for_weights, np.pad(expected, (0, 700 - len(expected))), 1e-4)
    for (table, row), gradient in oracle.row_gradients(arrays, features, bags, cotangent, weights).items():
        arrays[table][row] = oracle.rowwise_adagrad(arrays[table][row], gradient, {"v": 0}, 1, 0.5)
    assert_close(trained, arrays)


def test_sixteen_bit_rows_are_rounded_with_the_random_bits_of_xla(implementation):
    rng = np.random.default_rng(0)
    tables = je.Tables.from_arrays(random_arrays(rng, {"t": (20, 32)}, jnp.float16))
    ids, cotangent = (
        je.Jagged.from_padded(rng.integers(0, 20, (30, 1))),
        rng.integers(-9, 9, (30, 32)) / 2**12,
    )

    def trained(name):
        tx = je.fused(je.optim.sgd(1.0), implementation=name)
        return explicit_step(tx)(tables, tx.init(tables), ids, cotangent.astype("f"))[0]

    assert_same_bits(trained(implementation), trained("xla"))


def test_sequences_and_variable_batches(implementation):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, {"a": (7, 12), "b": (5, 12)}, jnp.bfloat16)
    tables, features = je.Tables.from_arrays(arrays), [je.FeatureSpec(name, name) for name in arrays]
    sizes = [[40, 30], [0, 2]]  # more than the programs of the first feature take at once
    bags = {name: rng.integers(0, 5, (sum(n), 2)).tolist() for name, n in zip(arrays, sizes, strict=True)}
    ids, options = je.Jagged.from_lists(bags["a"] + bags["b"]), {"output_dtype": "float32"}
    output = je.lookup_variable_batch(tables, ids, sizes, **options, implementation=implementation)
    assert_close(output.values, np.concatenate(oracle.variable_batch(arrays, features, bags, sizes)))

    ids = je.KeyedJagged.from_dict({"a": [[6, -1]], "b": [[0]]}, 4)
    rows = je.lookup_sequence(tables, ids, **options, implementation=implementation).values
    assert_close(rows, np.stack([arrays["a"][6], np.zeros(12), arrays["b"][0], np.zeros(12)]), 0)


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("times dense", "bfloat16", Sizes(x=(0, 1, 130, 64), n=100, k=128, m=150)),
        ("outer sums", "float16", Sizes(x=(1100,), n=1050)),  # programs share the row
    ],
)
def test_the_products_and_their_gradients(implementation, name, dtype, sizes):
    check(
        CASES[name],
        implementation,
        dataclasses.replace(sizes, y=sizes.x),
        dtype,
        4 * float(jnp.finfo(dtype).eps),
    )


@pytest.mark.parametrize(("size", "format", "dtype"), [(32, "e2m1", "float32"), (10, "e3m0", "bfloat16")])
def test_mx4(implementation, size, format, dtype):
    rng, options = np.random.default_rng(0), {"format": format, "implementation": implementation}
    x = (rng.standard_normal((35, 50)) * 2.0 ** rng.uniform(-135, 120, (35, 1))).astype(dtype)
    packed = je.ops.quantize_mx4(x, size, **options)
    assert_same_bits(packed, quantize_oracle.each_row(quantize_oracle.mx4_bytes, x, size, "even", format))
    expected = quantize_oracle.each_row(quantize_oracle.mx4_values, packed, size, format).astype(dtype)
    assert_same_bits(je.ops.dequantize_mx4(packed, size, dtype, **options), expected)


def test_stochastic_mx4_has_the_bytes_of_xla(implementation):
    x, key = np.random.default_rng(0).standard_normal((5, 64), "f"), jax.random.key(0)
    x[0, 3], x[1, 40] = np.nan, np.inf
    assert_same_bits(
        *(
            je.ops.quantize_mx4(x, 32, "stochastic", key=key, implementation=name)
            for name in (implementation, "xla")
        )
    )


def test_what_the_kernels_decline(implementation):
    tables, ids = je.Tables.from_arrays({"t": np.ones((2, 2049))}), je.Jagged.from_lists([[0]])
    with pytest.raises(NotImplementedError, match="float tables, but got int8"):
        je.lookup(tables.quantize("int8"), ids, implementation=implementation)
    with pytest.raises(NotImplementedError, match="dims up to 2048, but got 2049"):
        je.SparseGrad.from_cotangent(tables, ids, np.ones((1, 2049))).to_dense(implementation=implementation)
    quantize = jax.jit(lambda x: je.ops.quantize_mx4(x, 8, implementation=implementation))
    with pytest.raises(NotImplementedError, match="groups, but got 2,147,483,648"):
        quantize.lower(jax.ShapeDtypeStruct((2**31, 8), "float16"))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="checks the interpreter's stand-ins")
@pytest.mark.parametrize(
    ("index", "fault"), [(lambda rows: rows + 1, "stray"), (lambda rows: rows & 31, "race")]
)
def test_the_interpreter_sees_bad_accesses(implementation, index, fault):
    def kernel(_, *, output):
        tile = Tile(1, 1, 1)
        tile.put(output, index(tile.rows()), tile.rows() >= 0, tile.rows())

    with pytest.raises(jax.errors.JaxRuntimeError, match=fault):
        jax.block_until_ready(launch(kernel, 1, reads={}, writes={"output": jnp.zeros(128, int)}))
