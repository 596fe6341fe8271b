"""Compiles a sharded training step to machine code for eight H100s, with no GPU.

`test_gpus.py` runs this with the folder of XLA's CUDA compiler. It prints how many kernels and
collectives the step has, and one device's memory.
"""

import collections
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import optax
from absent_gpus import mesh_of, tell_triton

import jaxembed as je
from benchmarks.traffic import collectives


def main():
    mesh, tx = mesh_of(8), je.fused(je.optim.rowwise_adagrad(0.1))
    rows = {"row": 10**8, "table": 10**6, "column": 10**7, "replicated": 100}
    specs = [je.TableSpec(kind, count, 128) for kind, count in rows.items()]
    plan = je.plan_sharding(specs, mesh, placement={kind: kind for kind in rows}, bag_size=16, headroom=1.5)

    def step(tables, state, ids):
        def loss(tables):
            history = je.lookup_sequence(tables, ids, features=["row"])
            return jnp.square(je.lookup(tables, ids)).sum() + jnp.square(history.values).sum()

        updates, state = tx.update(je.value_and_grad(loss)(tables)[1], state, tables)
        return optax.apply_updates(tables, updates), state

    def placed(tree, sharding_of):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_of(x)), tree)

    tables = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), sharding=plan))
    state = jax.eval_shape(tx.init, tables)
    by_rows = {shape[:1]: x for shape, x in zip(tables.layout.shapes, tables.layout.placements, strict=True)}
    held = placed((tables, state), lambda x: by_rows[x.shape[:1] or (rows["replicated"],)].sharding(x.shape))
    each = jax.NamedSharding(mesh, jax.P("data"))
    buffers = [jax.ShapeDtypeStruct((8, size), "int32", sharding=each) for size in (2**16, 4 * 1024 + 1)]
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        *held, je.KeyedJagged.tree_unflatten(tuple(rows), buffers)
    )
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    return {
        "kernels": compiled.as_text().count('custom_call_target="triton_kernel_call'),
        "collectives": collections.Counter(x.kind for x in collectives(compiled)),
        "held": memory.alias_size_in_bytes,
        "scratch": memory.temp_size_in_bytes,
    }


if __name__ == "__main__":
    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    sys.path.insert(0, sys.argv[1])
    tell_triton(90)
    print(json.dumps(main()))
