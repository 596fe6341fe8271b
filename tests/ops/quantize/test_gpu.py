"""The quantization kernels at the sizes that only a real GPU shows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, with_kernels

import jaxembed as je
from jaxembed import ops

pytestmark = pytest.mark.gpu
GRID = np.array([0.5, 1, 1.5, 2, 3, 4, 6, -6], jnp.bfloat16)


@with_kernels
@pytest.mark.parametrize("size", [2**31 - 8, 2**31 + 64])
def test_mx4_around_two_to_the_31_values(implementation, size):
    @jax.jit
    def ends(last):
        x = jnp.concatenate([jnp.full(size - 8, 4, jnp.bfloat16), last])
        packed = ops.quantize_mx4(x, implementation=implementation)
        decoded = ops.dequantize_mx4(packed, dtype=x.dtype, dim=size, implementation=implementation)
        return decoded[size - 8 :], decoded[: size - 8].min(), decoded[: size - 8].max()

    assert [x.tolist() for x in ends(GRID)] == [GRID.tolist(), 4, 4]


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_past_element_two_to_the_31(bits):
    rows, last = 2**24 + 64, np.resize([0, 2**bits - 1, 3, 1], 128).astype(jnp.bfloat16)
    source = je.Tables.create([je.TableSpec("t", rows, 128)], jax.random.key(0), dtype=jnp.bfloat16)
    source = source.assign("t", [rows - 1], last[None])
    packed = ops.quantize_rowwise(source.stacks[0], bits, implementation="triton")
    assert (ops.dequantize_rowwise(packed, bits, jnp.bfloat16, implementation="triton")[-1] == last).all()
    tables, ids = source.quantize(f"int{bits}"), je.Jagged.from_lists([[rows - 1]])
    wanted = [last.astype(np.float32).tolist()]
    assert je.lookup(tables, ids, implementation="triton").tolist() == wanted
    assert je.lookup_sequence(tables, ids, implementation="triton").values.tolist() == wanted


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("quantize", "dequantize", "size"),
    [
        (ops.quantize_mx4, ops.dequantize_mx4, 32),
        (functools.partial(ops.quantize_mx4, key=np.zeros(2, np.uint32)), ops.dequantize_mx4, 16),
        (ops.quantize_rowwise, ops.dequantize_rowwise, 8),
        (ops.quantize_rowwise, ops.dequantize_rowwise, 4),
    ],
)
def test_millions_of_values_get_the_bytes_that_a_cpu_gives(quantize, dequantize, size, dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((30_001, 128)) * 2.0 ** rng.uniform(-20, 10, (30_001, 1))).astype(dtype)
    expected = np.asarray(quantize(jax.device_put(x, jax.devices("cpu")[0]), size))
    decoded = []
    for implementation in ("triton", "xla"):
        np.testing.assert_array_equal(quantize(x, size, implementation=implementation), expected)
        decoded.append(dequantize(expected, size, dtype, implementation=implementation))
    largest = abs(x.astype("f")).max(1, keepdims=True)
    assert_close(*(y.astype("f") / largest for y in decoded), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8"])
@pytest.mark.parametrize(("dim", "longest"), [(128, 64), (32, 1), (200, 8), (12, 40), (600, 30)])
def test_full_batches(format, dim, longest):
    rng = np.random.default_rng(0)
    tables = je.Tables.create([je.TableSpec(x, 5000, dim) for x in "ab"], jax.random.key(0)).quantize(format)
    lengths = rng.integers(0, longest + 1, 2 * 4097)
    ids = je.Jagged.from_lengths(rng.integers(-1, 5001, lengths.sum()), lengths)
    lookup = functools.partial(je.lookup, ids=ids, bad_ids="skip")
    expected = lookup(je.Tables.from_arrays(tables.to_arrays()), implementation="xla")
    assert_close(lookup(tables, implementation="triton"), expected)
