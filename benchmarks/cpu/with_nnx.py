"""One `nnx.Embed` that holds all tables, a `segment_sum`, and a dense update with the same optimizer."""

from typing import Any

import jax
from flax import nnx

from jaxembed.tools.bench.tbe.problem import TbeProblem
from jaxembed.tools.bench.tbe.with_jax import prepare_dense
from jaxembed.tools.bench.timing import Run


def prepare(problem: TbeProblem) -> Run:
    work = problem.workload
    module = nnx.eval_shape(
        lambda: nnx.Embed(sum(work.rows), work.dims[0], param_dtype=work.dtype, rngs=nnx.Rngs(0))
    )
    graph, shapes = nnx.split(module)

    def read(params: Any, rows: jax.Array) -> jax.Array:
        return nnx.merge(graph, params)(rows)

    return prepare_dense(problem, shapes, read)
