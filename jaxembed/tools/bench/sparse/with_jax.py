"""The sparse and pooled ops through jaxembed's public API."""

from typing import Any

import jax
import numpy as np

import jaxembed as je
from jaxembed.tools.bench import device
from jaxembed.tools.bench.sparse.problem import BUCKETS, SparseProblem
from jaxembed.tools.bench.timing import CALLS, Measurement, Run, measure_jax


def prepare(problem: SparseProblem, implementation: str | None = None) -> Run:
    if problem.op == "regroup" and implementation not in (None, "xla"):
        raise NotImplementedError("Regrouping has only an XLA version.")
    if obstacle := problem.obstacle():
        raise NotImplementedError(obstacle)
    sets = problem.input_sets
    options: dict[str, Any] = {"implementation": implementation}
    if problem.op != "regroup":
        capacity, longest = max(map(problem.size, sets)), max(len(ids) for *_, ids in sets)
        choice = {"permute": problem.order, "select": problem.samples, "bucketize": problem.block_sizes}[
            problem.op
        ]
        sets = [[*rows, np.pad(ids, (0, longest - len(ids))), choice] for *rows, ids in sets]

    def permute(lengths: jax.Array, _: jax.Array, ids: jax.Array, order: jax.Array) -> Any:
        return je.ops.permute_2d_sparse_data(order, lengths, ids, None, capacity, **options)[:2]

    def bucketize(lengths: jax.Array, _: jax.Array, ids: jax.Array, sizes: jax.Array) -> Any:
        return je.ops.block_bucketize_sparse_features(lengths, ids, sizes, BUCKETS, **options)[:2]

    def select(_: jax.Array, offsets: jax.Array, ids: jax.Array, samples: jax.Array) -> Any:
        chosen = je.KeyedJagged(problem.keys, ids, offsets).take(samples, capacity, **options)
        return chosen.lengths, chosen.values

    def regroup(*pooled: jax.Array) -> Any:
        keys, dims, groups = problem.regrouping
        return je.ops.regroup_keyed_tensor(list(map(je.KeyedArray, keys, pooled, dims)), groups)

    ops: dict[str, Any] = {"permute": permute, "bucketize": bucketize, "select": select, "regroup": regroup}
    function = jax.jit(ops[problem.op])
    sets = jax.device_put(sets)
    device.require_program(function.lower(*sets[0]).compile(), problem.footprint)
    problem.check(jax.device_get(function(*sets[0])))
    return lambda: [
        Measurement("forward", measure_jax(lambda number: function(*sets[number % len(sets)]), CALLS))
    ]
