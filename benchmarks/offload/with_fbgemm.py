"""FBGEMM's MANAGED_CACHING with its default LRU cache, on pinned host memory rather than managed memory."""

import functools

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

from benchmarks.offload.problem import OffloadProblem, wall_ms
from benchmarks.with_fbgemm import filled_module, on_gpu
from jaxembed.tools.bench.timing import Measurement, Run


def prepare(problem: OffloadProblem) -> Run:
    problem.draw()
    return functools.partial(_run, problem)


def _run(problem: OffloadProblem) -> list[Measurement]:
    module = filled_module(
        problem,
        training.EmbeddingLocation.MANAGED_CACHING,
        cache_load_factor=problem.fraction,
        uvm_host_mapped=True,
    )
    source = iter([(on_gpu(batch.ids), on_gpu(batch.offsets)) for batch in problem.batches])
    cotangent = on_gpu(problem.cotangent)

    def step() -> torch.Tensor:
        output = module(*next(source))
        output.backward(cotangent.view_as(output))
        return output

    problem.check_output(step().detach().cpu().numpy())
    module.flush()
    tables = module.split_embedding_weights()
    problem.check_update(lambda table, rows: tables[table][on_gpu(rows)].float().cpu().numpy())
    for _ in range(problem.warm_up):
        step()
    torch.cuda.synchronize()
    return [Measurement("step", {"wall_ms": wall_ms(step, lambda _: torch.cuda.synchronize())})]
