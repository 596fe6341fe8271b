"""The FBGEMM_GPU contender: its training module with default settings, tables on the device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

from jaxembed.tools.bench.tbe.problem import EPS, LR, TbeProblem
from jaxembed.tools.bench.timing import CALLS, Call, Kernel, Measurement, Run, measure

_BLOCK = 2**20  # rows initialised at a time


def describe() -> dict[str, Any]:
    versions = {"fbgemm-gpu": fbgemm_gpu.__version__, "torch": torch.__version__}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


def filled_module(problem: TbeProblem, location: Any, **options: Any) -> Any:
    work = problem.workload
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [
            (rows, dim, location, training.ComputeDevice.CUDA)
            for rows, dim in zip(work.rows, work.dims, strict=True)
        ],
        optimizer=EmbOptimType.ADAM if work.optimizer == "adam" else EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=SparseType.FP32 if work.dtype == "float32" else SparseType.FP16,
        pooling_mode=training.PoolingMode.SUM if work.pooled else training.PoolingMode.NONE,
        learning_rate=LR,
        eps=EPS,
        **options,
    )
    for at, table in enumerate(module.split_embedding_weights()):
        for block, rows, columns in blocks(problem, at):
            table[block] = problem.values(rows, columns)
    return module


def prepare(problem: TbeProblem) -> Run:
    problem.draw()
    return functools.partial(_run, problem)


def _run(problem: TbeProblem) -> list[Measurement]:
    work, module = problem.workload, filled_module(problem, training.EmbeddingLocation.DEVICE)
    tables = module.split_embedding_weights()
    batches = [
        {
            "indices": on_gpu(batch.ids),
            "offsets": on_gpu(batch.offsets),
            "per_sample_weights": on_gpu(batch.weights),
            "batch_size_per_feature_per_rank": batch.sizes.tolist() if work.ranks else None,
        }
        for batch in problem.batches
    ]
    cotangent = on_gpu(problem.cotangent)
    for batch in batches if work.learns_weights else []:
        batch["per_sample_weights"].requires_grad_()

    def lookup(number: int) -> torch.Tensor:
        batch = batches[number % len(batches)]
        if work.learns_weights:
            batch["per_sample_weights"].grad = None  # or the new gradient would be added to it
        return module(**batch)

    def step(number: int) -> torch.Tensor:
        output = lookup(number)
        output.backward(cotangent[: output.numel()].view_as(output))
        return output

    def step_with_loss(number: int) -> None:
        output = lookup(number)
        torch.nn.functional.mse_loss(output, cotangent[: output.numel()].view_as(output)).backward()

    problem.check_output(step(0).detach().cpu().numpy())
    if work.learns_weights:
        problem.check_weight_gradient(batches[0]["per_sample_weights"].grad.cpu().numpy())
    problem.check_update(lambda table, rows: tables[table][on_gpu(rows)].float().cpu().numpy())
    timed = {"step": step, "lookup": torch.no_grad()(lookup)}
    if problem.with_loss:
        timed["step_with_loss"] = step_with_loss
    return [Measurement(name, measure_torch(call, CALLS)) for name, call in timed.items()]


def blocks(problem: TbeProblem, table: int) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yields slices of a table, each with the row and column indices to pass to `problem.values`."""
    size, columns = problem.workload.rows[table], torch.arange(problem.workload.dims[table], device="cuda")
    for first in range(0, size, _BLOCK):
        rows = torch.arange(first, min(first + _BLOCK, size), device="cuda") + problem.first_row(table)
        yield slice(first, first + _BLOCK), rows[:, None], columns


def measure_torch(call: Call, calls: int) -> dict[str, Any]:
    return measure(call, lambda _: torch.cuda.synchronize(), _profile, calls)


def on_gpu(array: np.ndarray | None) -> Any:
    return None if array is None else torch.from_numpy(array).cuda()


def _profile(run: Callable[[], None]) -> list[Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [
        Kernel(event.time_range.start, event.name, event.time_range.elapsed_us() / 1e3) for event in events
    ]
