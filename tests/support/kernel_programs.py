"""Programs that between them launch every Triton kernel, and each tile at its largest.

Each is only lowered for an NVIDIA GPU, which compiles its kernels. `compile_kernels.py` says for which GPU.
"""

import functools
import re
import unittest.mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jagged_cases import CASES, Sizes, call, draw, value_and_gradients

import jaxembed as je

SHORT = Sizes(x=(100, 200), y=(150, 50), k=32, m=16)
THREE_TF32 = "TF32_TF32_F32_X3"
ARITHMETICS = [("bfloat16", "default"), *(("float32", x) for x in ("default", THREE_TF32, "highest"))]


def lower(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))


def long_rows(dim):
    return Sizes(x=(512, 512), y=(512, 512), n=512, k=dim, m=dim, before=0, after=0)


def train_step(dim, dtype, rule, pooling, ids_per_bag, weighted=False, lookup=je.lookup, bags=2**17):
    """The function, and the types of its arguments."""
    specs, features = [je.TableSpec("t", 10**7, dim)], [je.FeatureSpec("f", "t", pooling)]
    tables = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), features, dtype))
    ids = je.Jagged.from_lengths(jnp.zeros(bags * ids_per_bag, int), jnp.full(bags, ids_per_bag))
    params, tx = (tables, jnp.ones(ids.capacity) if weighted else None), je.optimizer(rule, optax.sgd(0.1))

    def loss(params, ids):
        return (lookup(params[0], ids, params[1]) ** 2).sum()

    def step(params, state, ids):
        updates, state = tx.update(je.value_and_grad(loss)(params, ids)[1], state, params)
        return optax.apply_updates(params, updates), state

    return step, params, jax.eval_shape(tx.init, params), ids


def lower_step(*arguments, **options):
    assert lower(*train_step(*arguments, **options)).as_text().count("@triton_kernel_call") >= 5


def lower_jagged(name, dtype, sizes=SHORT, precision="default"):
    case = CASES[name]
    values, offsets = draw(case, sizes, dtype, np.random.default_rng(0))
    with jax.default_matmul_precision(precision):
        output, _ = jax.eval_shape(functools.partial(call, case, sizes, None), values, offsets)
        lower(value_and_gradients(case, sizes, "triton"), values, offsets, output)


def lower_attention(dim, dtype="bfloat16", precision="default", is_relative=False, **options):
    def loss(qkv, biases, offsets, times):
        biases = {"position_bias": biases[0], "time_bias": biases[1], "timestamps": je.Jagged(times, offsets)}
        given = options | (biases if is_relative else {})
        output = je.ops.jagged_attention(*(je.Jagged(x, offsets) for x in qkv), 1024, **given)
        return output.values.sum(dtype="float32")

    qkv, biases = [jnp.ones((2048, 2, dim), dtype)] * 3, (jnp.ones(2047), jnp.ones(129))
    with jax.default_matmul_precision(precision):
        lower(jax.grad(loss, (0, 1)), qkv, biases, jnp.arange(3), jnp.arange(2048))


def lower_quantized():
    def round_trips(x, key):
        mx4 = je.ops.fake_quantize_mx4(x), je.ops.fake_quantize_mx4(x, 24, "stochastic", key=key)
        return mx4, [je.ops.dequantize_rowwise(je.ops.quantize_rowwise(x, bits), bits) for bits in (8, 4)]

    def lookups(tables, ids, weights):
        pooled, pullback = jax.vjp(functools.partial(je.lookup, tables, ids), weights)
        return pooled, pullback(pooled), sequence(tables, ids)

    specs = [je.TableSpec(name, 1000, 128) for name in ("int4", "fp8")]
    tables = jax.eval_shape(
        lambda: je.Tables.create(specs, jax.random.key(0)).quantize({x.name: x.name for x in specs})
    )
    ids = je.Jagged.from_lengths(jnp.zeros(4096, int), jnp.full(512, 8))
    lower(round_trips, jnp.zeros((4096, 128), jnp.bfloat16), jax.random.key(0))
    lower(lookups, tables, ids, jnp.ones(4096))


def lower_sparse():
    def route(order, lengths, ids, weights):
        moved = je.ops.permute_2d_sparse_data(order, lengths, ids, weights, len(ids))
        return (
            je.ops.block_bucketize_sparse_features(lengths, ids, [9] * 16, 8),
            je.ops.block_bucketize_sparse_features(*moved[:2], [9] * 16, 300, moved[2], return_permute=True),
        )

    arguments = jnp.arange(16), jnp.zeros((16, 512), int), jnp.zeros(2**18, int), jnp.zeros(2**18, "bfloat16")
    lower(route, *arguments)


def lower_managed():
    specs = [je.TableSpec(x, 10**6, 8, ids=je.Managed(x, ttl=9)) for x in ("lru", "lfu")]
    tables, tx = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0))), je.fused(optax.sgd(1))
    ids = je.Jagged.from_lengths(jnp.zeros((2**16, 2), "uint32"), jnp.full(2**13, 8))

    def step(tables, ids):
        _, grads = je.value_and_grad(lambda x: je.lookup(x, ids).sum())(tables)
        served = je.lookup(tables.quantize("float16"), ids)
        return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables)[0]), served

    assert lower(step, tables, ids).as_text().count("@triton_kernel_call") >= 10


def sequence(*arguments):
    return je.lookup_sequence(*arguments).values


def variable(tables, ids, weights):
    return je.lookup_variable_batch(tables, ids, [[len(ids.lengths) // 2] * 2], weights).values


def lower_tables():
    lower_step(128, jnp.float32, je.optim.rowwise_adagrad(0.1), "mean", 16, weighted=True, lookup=variable)
    lower_step(5, jnp.bfloat16, optax.radam(0.1), "sum", 1, weighted=True, lookup=sequence)


def lower_optimizers():
    counting = je.optim.counter_adagrad(0.1, 1e-8, 0.1, "adagradw", rate_mode="tail_increase", halflife=9)
    lazy = je.optim.with_lazy_decay(je.optim.adam(0.1, rowwise_bias_correction=True), 0.1, 0.1)
    lower_step(32, jnp.float16, je.optim.adam(optax.cosine_decay_schedule(0.1, 9)), "mean", 4, weighted=True)
    lower_step(1280, jnp.bfloat16, optax.lion(0.1), "sqrtn", 1)
    lower_step(128, jnp.float32, counting, "sum", 1)
    lower_step(24, jnp.float32, je.optim.with_state_dtype(lazy), "sum", 4, lookup=variable)


def lower_sequences():
    for name in ("pad", "sum", "softmax", "block softmax", "mask blocks", "to blocks"):
        lower_jagged(name, "bfloat16")
    lower_jagged("times dense", "float32")
    lower_jagged("put in front", "float32")
    ranks = {"num_targets": 2, "window": 9, "context": 2}
    lower_attention(16, is_relative=True, activation="silu", dropout=0.1, key=jax.random.key(0), **ranks)


def lower_wide_rows():
    lower_step(16384, jnp.bfloat16, je.optim.adam(0.1), "sum", 4, weighted=True, bags=1024)
    lower(lambda x: je.ops.dequantize_rowwise(je.ops.quantize_rowwise(x)), jnp.zeros((64, 8192)))
    lower_jagged("softmax", "bfloat16", long_rows(32))


def lower_large_products():
    for dtype, precision in ARITHMETICS:
        lower_jagged("times dense", dtype, long_rows(256), precision)
        for dim in (128, 256):  # the first fits one step, which another loop serves
            lower_jagged("to blocks", dtype, long_rows(dim), precision)


def lower_large_attention(dim, dtype="bfloat16", precision="default"):
    lower_attention(dim, dtype, precision)
    lower_attention(dim, dtype, precision, is_relative=True)
    lower_jagged("dense attention", dtype, long_rows(dim), precision)


def lower_largest():
    """The launches that come nearest to 99 KB of shared memory."""
    lower_attention(128)
    for dim, precision in ((128, THREE_TF32), (256, "default")):
        case, sizes = CASES["to blocks"], long_rows(dim)
        with jax.default_matmul_precision(precision):
            inputs = draw(case, sizes, "float32", np.random.default_rng(0))
            lower(functools.partial(call, case, sizes, "triton"), *inputs)


def copy_pinned_rows():
    """The pinned cache's launch, which bypasses JAX, up to its calls of the CUDA driver."""
    from jaxembed.triton import compat, host_rows

    device = unittest.mock.Mock(compute_capability=str(compat.compute_capability() / 10))
    rows = host_rows.Rows(jnp.arange(9, dtype="int32"), start=2, length=5)
    for row_bytes, to_host in ((512, False), (6, True)):
        host = host_rows.Pinned(np.zeros((9, row_bytes), np.uint8), address=4096, first_row=7)
        buffer = jnp.zeros((5, row_bytes), np.uint8)
        with unittest.mock.patch.object(host_rows, "_driver") as driver:
            host_rows.Link(device, to_host).copy([host], [buffer], rows)
        (code, name), arguments = driver().load.call_args.args, driver().launch.call_args.args[-1]
        assert (code[:4], name) == (b"\x7fELF", "copy_rows")
        assert arguments[:5] == (
            4096,
            buffer.unsafe_buffer_pointer(),
            rows.array.unsafe_buffer_pointer() + 8,
            7,
            5,
        )
        # The binary describes each argument in 12 bytes after this header. Blackwell's does so twice.
        assert len({*re.findall(rb"\x04\x17\x0c\x00(.{12})", code, re.DOTALL)}) == len(arguments)


PROGRAMS = {
    "tables": lower_tables,
    "optimizers": lower_optimizers,
    "managed": lower_managed,
    "quantized": lower_quantized,
    "sparse": lower_sparse,
    "sequences": lower_sequences,
    "pinned": copy_pinned_rows,
    "wide_rows": lower_wide_rows,
    "largest": lower_largest,
    "large_products": lower_large_products,
    "long_silu": lambda: [lower_attention(dim, activation="silu") for dim in (64, 128)],
    "shared_biases": functools.partial(lower_attention, 64, is_relative=True),
    **{f"attention_{dim}": functools.partial(lower_large_attention, dim) for dim in (128, 256)},
    **{
        f"attention_{dim}_{precision}": functools.partial(lower_large_attention, dim, "float32", precision)
        for dim, precision in ((128, "default"), (128, THREE_TF32), (256, THREE_TF32), (256, "highest"))
    },
}
