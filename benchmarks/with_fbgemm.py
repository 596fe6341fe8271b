"""The FBGEMM_GPU contender: its training module with default settings, tables on the device."""

from collections.abc import Callable
from typing import Any

import fbgemm_gpu
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

from benchmarks.problem import EPS, LR, Problem, initial_weights
from jaxembed.workloads.timing import Kernel, measure

_BLOCK = 2**20  # rows initialised at a time


def describe() -> dict[str, Any]:
    versions = {"fbgemm-gpu": fbgemm_gpu.__version__, "torch": torch.__version__}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


def run_fbgemm(problem: Problem, calls: int) -> dict[str, Any]:
    work = problem.workload
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [
            (rows, work.dim, training.EmbeddingLocation.DEVICE, training.ComputeDevice.CUDA)
            for rows in work.rows
        ],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=SparseType.FP32 if work.dtype == "float32" else SparseType.FP16,
        learning_rate=LR,
        eps=EPS,
    )
    stack = module.weights_dev.detach().view(-1, work.dim)
    for first in range(0, len(stack), _BLOCK):
        rows = torch.arange(first, min(first + _BLOCK, len(stack)), device="cuda")
        stack[first : first + _BLOCK] = initial_weights(rows[:, None], torch.arange(work.dim, device="cuda"))
    batches = [[torch.from_numpy(array).cuda() for array in batch] for batch in problem.batches]
    cotangent = torch.from_numpy(problem.cotangent).cuda()

    def lookup(number: int) -> torch.Tensor:
        return module(*batches[number % len(batches)])

    output = lookup(0)
    output.backward(cotangent)
    problem.check_output(output.detach().cpu().numpy())
    problem.check_update(lambda rows: stack[torch.from_numpy(rows).cuda()].float().cpu().numpy())
    timed = {
        "step": lambda number: lookup(number).backward(cotangent),
        "loss_step": lambda number: torch.nn.functional.mse_loss(lookup(number), cotangent).backward(),
        "forward": torch.no_grad()(lookup),
    }
    return {
        name: measure(call, lambda _: torch.cuda.synchronize(), _profile, calls)
        for name, call in timed.items()
    }


def _profile(run: Callable[[], None]) -> list[Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [
        Kernel(event.time_range.start, event.name, event.time_range.elapsed_us() / 1e3) for event in events
    ]
