"""The FBGEMM_GPU contender. It is told the size of each result, and prepares its regrouping in advance."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.with_fbgemm import measure_torch, on_gpu
from jaxembed.tools.bench.sparse.problem import BUCKETS, SparseProblem
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS, Measurement, Run

ops = torch.ops.fbgemm


def prepare(problem: SparseProblem) -> Run:
    calls = [_caller(problem, number) for number in range(INPUT_SETS)]
    problem.check([x.cpu().numpy() for x in calls[0]()])
    return lambda: [Measurement("forward", measure_torch(lambda number: calls[number % INPUT_SETS](), CALLS))]


def _caller(problem: SparseProblem, number: int) -> Callable[[], Any]:
    inputs = problem.input_sets[number]
    tensors = [on_gpu(x) for x in inputs]
    if problem.op == "regroup":
        plan = ops.kt_regroup_arguments(tensors[0], *problem.regrouping)
        return lambda: ops.permute_multi_embedding(tensors, *plan)
    (lengths, offsets, ids), size, batch = tensors, problem.size(inputs), problem.workload.batch_size
    order, samples, blocks = map(on_gpu, (problem.order, problem.samples, problem.block_sizes))
    flat, select = lengths.ravel(), ops.keyed_jagged_index_select_dim1
    return {
        "permute": lambda: ops.permute_2D_sparse_data(order, lengths, ids, None, size)[:2],
        "bucketize": lambda: ops.block_bucketize_sparse_features(flat, ids, False, False, blocks, BUCKETS)[
            :2
        ],
        "select": lambda: select(ids, flat, offsets, samples, batch, None, size)[1::-1],
    }[problem.op]
