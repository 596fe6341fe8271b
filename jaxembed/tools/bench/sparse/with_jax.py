"""The JAX contenders: jaxembed's public API with default settings, and with its XLA versions."""

import functools
from typing import Any

import jax
import numpy as np

import jaxembed as je
from jaxembed.tools.bench import device
from jaxembed.tools.bench.sparse.problem import BUCKETS, Routed
from jaxembed.tools.bench.timing import CALLS, Run, measure_jax


def prepare_jaxembed(problem: Routed, implementation: str | None = None) -> Run:
    if problem.op == "regroup" and implementation not in (None, "xla"):
        raise NotImplementedError("Regrouping has only an XLA version.")
    if obstacle := problem.obstacle():
        raise NotImplementedError(obstacle)
    sets = problem.input_sets
    how: dict[str, Any] = {"implementation": implementation}
    if problem.op != "regroup":
        capacity, longest = max(map(problem.size, sets)), max(len(ids) for *_, ids in sets)
        choice = {"permute": problem.order, "select": problem.samples, "bucketize": problem.block_sizes}[
            problem.op
        ]
        sets = [[*rows, np.pad(ids, (0, longest - len(ids))), choice] for *rows, ids in sets]

    def permute(lengths: jax.Array, _: jax.Array, ids: jax.Array, order: jax.Array) -> Any:
        return je.ops.permute_2d_sparse_data(order, lengths, ids, None, capacity, **how)[:2]

    def bucketize(lengths: jax.Array, _: jax.Array, ids: jax.Array, sizes: jax.Array) -> Any:
        return je.ops.block_bucketize_sparse_features(lengths, ids, sizes, BUCKETS, **how)[:2]

    def select(_: jax.Array, offsets: jax.Array, ids: jax.Array, samples: jax.Array) -> Any:
        chosen = je.KeyedJagged(problem.keys, ids, offsets).take(samples, capacity, **how)
        return chosen.lengths, chosen.values

    def regroup(*pooled: jax.Array) -> Any:
        keys, dims, groups = problem.regrouping
        return je.ops.regroup_keyed_tensor(list(map(je.KeyedArray, keys, pooled, dims)), groups)

    ops: dict[str, Any] = {"permute": permute, "bucketize": bucketize, "select": select, "regroup": regroup}
    function = jax.jit(ops[problem.op])
    sets = jax.device_put(sets)
    device.require_program(function.lower(*sets[0]).compile(), problem.footprint)
    problem.check(jax.device_get(function(*sets[0])))
    return lambda: {"forward": measure_jax(lambda number: function(*sets[number % len(sets)]), CALLS)}


prepare_xla = functools.partial(prepare_jaxembed, implementation="xla")
