"""Lowers Triton kernels for an H100: those of "tables", printing how many each step has, or all "others".

`test_implementations.py` runs this in a process of its own, because Triton either interprets or compiles.
"""

import functools
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jagged_cases import CASES, Sizes, call, draw, value_and_gradients

import jaxembed as je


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


def count_kernels(*arguments, **options):
    step, *types = train_step(*arguments, **options)
    return (
        jax.jit(step).trace(*types).lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel_call")
    )


def lower_jagged(name, dtype):
    case, sizes = CASES[name], Sizes(x=(100, 200), y=(150, 50), k=32, m=16)
    values, offsets = draw(case, sizes, dtype, np.random.default_rng(0))
    output, _ = jax.eval_shape(functools.partial(call, case, sizes, None), values, offsets)
    jax.jit(value_and_gradients(case, sizes, "triton")).trace(values, offsets, output).lower(
        lowering_platforms=("cuda",)
    )


def lower_hstu():
    def loss(x, biases, offsets, times):
        options = {"num_targets": 2, "window": 9, "context": 2, "dropout": 0.1, "key": jax.random.key(0)}
        options |= {
            "position_bias": biases[0],
            "time_bias": biases[1],
            "timestamps": je.Jagged(times, offsets),
        }
        x = je.Jagged(x, offsets)
        return je.ops.jagged_attention(x, x, x, 200, activation="silu", **options).values.sum(dtype="float32")

    given = jnp.ones((400, 2, 16), "bfloat16"), (jnp.ones(399), jnp.ones(129)), jnp.arange(3), jnp.arange(400)
    jax.jit(jax.grad(loss, (0, 1))).trace(*given).lower(lowering_platforms=("cuda",))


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
    for traced in (
        jax.jit(round_trips).trace(jnp.zeros((4096, 128), jnp.bfloat16), jax.random.key(0)),
        jax.jit(lookups).trace(tables, ids, jnp.ones(4096)),
    ):
        traced.lower(lowering_platforms=("cuda",))


def lower_sparse():
    def route(order, lengths, ids, weights):
        moved = je.ops.permute_2d_sparse_data(order, lengths, ids, weights, len(ids))
        return (
            je.ops.block_bucketize_sparse_features(lengths, ids, [9] * 16, 8),
            je.ops.block_bucketize_sparse_features(*moved[:2], [9] * 16, 300, moved[2], return_permute=True),
        )

    arguments = jnp.arange(16), jnp.zeros((16, 512), int), jnp.zeros(2**18, int), jnp.zeros(2**18, "bfloat16")
    jax.jit(route).trace(*arguments).lower(lowering_platforms=("cuda",))


def lower_managed():
    specs = [je.TableSpec(x, 10**6, 8, ids=je.Managed(x, ttl=9)) for x in ("lru", "lfu")]
    tables, tx = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0))), je.fused(optax.sgd(1))
    ids = je.Jagged.from_lengths(jnp.zeros((2**16, 2), "uint32"), jnp.full(2**13, 8))

    def step(tables, ids):
        _, grads = je.value_and_grad(lambda x: je.lookup(x, ids).sum())(tables)
        served = je.lookup(tables.quantize("float16"), ids)
        return optax.apply_updates(tables, tx.update(grads, tx.init(tables), tables)[0]), served

    text = jax.jit(step).trace(tables, ids).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@triton_kernel_call") >= 10


def sequence(*arguments):
    return je.lookup_sequence(*arguments).values


def variable(tables, ids, weights):
    return je.lookup_variable_batch(tables, ids, [[len(ids.lengths) // 2] * 2], weights).values


def lower_tables():
    counting = je.optim.counter_adagrad(0.1, 1e-8, 0.1, "adagradw", rate_mode="tail_increase", halflife=9)
    lazy = je.optim.with_lazy_decay(je.optim.adam(0.1, rowwise_bias_correction=True), 0.1, 0.1)
    counts = [
        count_kernels(128, jnp.float32, je.optim.rowwise_adagrad(0.1), "sum", 16),
        count_kernels(
            32, jnp.float16, je.optim.adam(optax.cosine_decay_schedule(0.1, 9)), "mean", 4, weighted=True
        ),
        count_kernels(1280, jnp.bfloat16, optax.lion(0.1), "sqrtn", 1),
        count_kernels(5, jnp.bfloat16, optax.radam(0.1), "sum", 1, weighted=True, lookup=sequence),
        count_kernels(128, jnp.float32, counting, "mean", 1, lookup=variable),
        count_kernels(24, jnp.float32, je.optim.with_state_dtype(lazy), "sum", 4, lookup=variable),
    ]
    print(json.dumps(counts))


def lower_others():
    from jaxembed.triton import host_rows

    for name in ("pad", "sum", "softmax", "block softmax", "mask blocks", "to blocks", "dense attention"):
        lower_jagged(name, "bfloat16")
    lower_jagged("times dense", "float32")
    lower_jagged("put in front", "float32")
    lower_hstu()
    lower_quantized()
    lower_sparse()
    lower_managed()
    for row_bytes in (512, 6):
        assert host_rows.compile_for(90, row_bytes, row_bytes == 6).asm["cubin"]


if __name__ == "__main__":
    from jaxembed.triton import launch

    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    launch.triton_call = functools.partial(launch.triton_call, compute_capability=90)
    {"tables": lower_tables, "others": lower_others}[sys.argv[1]]()
