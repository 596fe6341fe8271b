"""Compiles training steps whose tables and state fill most of an H100, with no GPU.

`test_gpus.py` runs this with the folder of XLA's CUDA compiler. It prints each step's scratch
memory, and XLA logs a warning if it finds memory short.
"""

import json
import re
import sys
import warnings

import jax
import jax.numpy as jnp
import optax
from absent_gpus import compiled, tell_triton

import jaxembed as je


def main():
    def scratch(tx, ids=None):
        specs = [je.TableSpec(name, 2 * 10**7, 128, ids=ids) for name in "ab"]

        def step(tables, state, batch):
            grads = je.value_and_grad(lambda x: jnp.square(je.lookup(x, batch)).sum())(tables)[1]
            updates, state = tx.update(grads, state, tables)
            return optax.apply_updates(tables, updates), state

        tables = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0)))
        batch = je.Packer(specs)({name: [[1, 2]] * 1024 for name in "ab"})
        program = compiled(step, tables, jax.eval_shape(tx.init, tables), batch, donate_argnums=(0, 1))
        assert not re.search(r"\.remat\d*\b", program.as_text()), "XLA recomputes a value"
        return program.memory_analysis().temp_size_in_bytes

    def rule(scale, is_fused=True):
        adam = je.optim.adam(optax.linear_schedule(0.1 * scale, 0, 100))
        return adam if is_fused else optax.chain(optax.stateless(lambda x, _: jax.tree.map(jnp.sin, x)), adam)

    def two_rules(implementation, is_fused=True):
        rules = je.optim.per_table({"a": rule(1, is_fused), "b": rule(2, is_fused)})
        return je.fused(rules, implementation=implementation)

    return [
        scratch(je.fused(rule(1)), je.Managed()),
        scratch(two_rules("pallas")),
        scratch(two_rules("xla")),
        scratch(two_rules("xla", is_fused=False)),
    ]


if __name__ == "__main__":
    warnings.filterwarnings("error", module="jaxembed")  # a kernel that fails must not give way to another
    sys.path.insert(0, sys.argv[1])
    tell_triton(90)
    print(json.dumps(main()))
