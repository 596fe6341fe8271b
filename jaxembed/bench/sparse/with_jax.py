"""The JAX contenders: jaxembed's public API with default settings, and with its XLA versions."""

import functools
from typing import Any

import jax
import numpy as np

import jaxembed as je
from jaxembed.bench.sparse.problem import BUCKETS, CALLS, Routed
from jaxembed.bench.tbe.problem import INPUT_SETS
from jaxembed.bench.tbe.with_jax import describe
from jaxembed.bench.timing import measure_jax

__all__ = ["describe", "run_jaxembed", "run_xla"]


def run_jaxembed(problem: Routed, implementation: str | None = None) -> dict[str, Any]:
    sets = [problem.inputs(number) for number in range(INPUT_SETS)]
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
    function, sets = jax.jit(ops[problem.op]), jax.device_put(sets)
    problem.check(jax.device_get(function(*sets[0])))
    return measure_jax(lambda number: function(*sets[number % INPUT_SETS]), CALLS)


run_xla = functools.partial(run_jaxembed, implementation="xla")
