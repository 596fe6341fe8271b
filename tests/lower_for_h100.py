"""Lowers training steps for an H100 with the default implementation, and prints their numbers of kernels.

`test_implementations.py` runs this in a process of its own, because Triton either interprets or compiles.
"""

import functools
import json

import jax
import jax.numpy as jnp
import optax

import jaxembed as je


def count_kernels(dim, dtype, rule, pooling, ids_per_bag, weighted=False, sequence=False):
    specs, features = [je.TableSpec("t", 10**7, dim)], [je.FeatureSpec("f", "t", pooling)]
    tables = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), features, dtype))
    ids = je.Jagged.from_lengths(jnp.zeros(2**17 * ids_per_bag, int), jnp.full(2**17, ids_per_bag))
    params, tx = (tables, jnp.ones(ids.capacity) if weighted else None), je.optimizer(rule)

    def loss(params, ids):
        output = (
            je.lookup_sequence(params[0], ids, params[1]).values
            if sequence
            else je.lookup(params[0], ids, params[1])
        )
        return (output**2).sum()

    def step(params, state, ids):
        updates, state = tx.update(je.value_and_grad(loss)(params, ids)[1], state, params)
        return optax.apply_updates(params, updates), state

    traced = jax.jit(step).trace(params, jax.eval_shape(tx.init, params), ids)
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel_call")


if __name__ == "__main__":
    from jaxembed.triton import launch

    launch.triton_call = functools.partial(launch.triton_call, compute_capability=90)
    counts = [
        count_kernels(128, jnp.float32, je.optim.rowwise_adagrad(0.1), "sum", 16),
        count_kernels(
            32, jnp.float16, je.optim.adam(optax.cosine_decay_schedule(0.1, 9)), "mean", 4, weighted=True
        ),
        count_kernels(1280, jnp.bfloat16, optax.lion(0.1), "sqrtn", 1),
        count_kernels(5, jnp.bfloat16, optax.radam(0.1), "sum", 1, weighted=True, sequence=True),
    ]
    print(json.dumps(counts))
