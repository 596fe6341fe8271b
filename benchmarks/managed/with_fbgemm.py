"""The FBGEMM_GPU contender: zero_collision_hash, and then the training module.

All features share one table and one hash table, which spares FBGEMM a table size and an offset for each key.
"""

import dataclasses
import functools

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

from benchmarks.managed.problem import ManagedProblem
from benchmarks.with_fbgemm import filled_module, measure_torch, on_gpu
from jaxembed.tools.bench.tbe.problem import TbeProblem
from jaxembed.tools.bench.timing import Measurement, Run


def prepare(problem: ManagedProblem) -> Run:
    problem.draw()
    return functools.partial(_run, problem)


def _run(problem: ManagedProblem) -> list[Measurement]:
    work = problem.workload
    joined = TbeProblem(dataclasses.replace(work, rows=(sum(work.rows),), dims=work.dims[:1]))
    module = filled_module(joined, training.EmbeddingLocation.DEVICE, feature_table_map=[0] * len(work.rows))
    identities, _ = torch.ops.fbgemm.create_zch_buffer(sum(work.rows), device="cuda", long_type=True)
    cotangent = on_gpu(problem.cotangent).view(work.batch_size, -1)

    def find(keys: torch.Tensor, readonly: bool) -> torch.Tensor:
        return torch.ops.fbgemm.zero_collision_hash(keys, identities, 128, True, readonly=readonly)[0]

    def step(keys: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        output = module(find(keys, False), offsets)
        output.backward(cotangent)
        return output

    def read(_: int, keys: np.ndarray) -> np.ndarray:
        return module.split_embedding_weights()[0][find(on_gpu(keys), True)].cpu().numpy()

    known = [
        (on_gpu(keys[: offsets[-1]]), on_gpu(offsets).long(), on_gpu(is_new[: offsets[-1]]))
        for keys, offsets, is_new in problem.key_batches
    ]
    for keys in (*(on_gpu(x[: len(known[0][0])]) for x in problem.fillers()), *(x[0] for x in known)):
        find(keys, False)
    problem.check_step(read, lambda: step(*known[0][:2]).detach().cpu().numpy())
    batches = [
        (torch.where(is_new, keys ^ salt, keys), offsets)
        for at, salt in enumerate(problem.salts().tolist())
        for keys, offsets, is_new in [known[at % len(known)]]
    ]
    with torch.no_grad():
        found = measure_torch(lambda at: module(find(batches[at][0], True), batches[at][1]), problem.calls)
    timing = measure_torch(lambda at: step(*batches[at]), problem.calls)
    return [Measurement("step", timing), Measurement("lookup", found)]
