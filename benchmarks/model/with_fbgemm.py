"""The model in PyTorch with FBGEMM, compiled, in CUDA graphs, and fed from pinned memory by threads."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn

import jaxembed as je
from benchmarks.model.problem import ACCUMULATOR, DENSE_LR, Layer, ModelProblem, Read
from benchmarks.with_fbgemm import filled_module, measure_torch
from jaxembed.tools.bench.timing import Call, Run

type Tensors = list[torch.Tensor]  # ids, offsets, dense features and labels
type Step = Callable[[Tensors], torch.Tensor]


class Dense(nn.Module):
    def __init__(self, problem: ModelProblem) -> None:
        def linear(layer: Layer) -> nn.Linear:
            kernel, bias = layer
            made = nn.Linear(*kernel.shape, bias=bias is not None, device="cuda")
            made.weight.data.copy_(torch.from_numpy(kernel.T))
            if bias is not None:
                made.bias.data.copy_(torch.from_numpy(bias))
            return made

        super().__init__()
        self.bottom, self.down, self.up, self.top = (
            nn.ModuleList(map(linear, x)) for x in problem.layers.values()
        )

    def forward(
        self, pooled: torch.Tensor, x: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        with torch.autocast("cuda", torch.bfloat16):
            for layer in self.bottom:
                x = layer(x).relu()
            x = first = torch.cat([x, pooled], 1)
            for down, up in zip(self.down, self.up, strict=True):
                x = first * up(down(x)) + x
            for at in range(len(self.top) - 1):
                x = self.top[at](x).relu()
            logits = self.top[-1](x)[:, 0].float()
        return nn.functional.binary_cross_entropy_with_logits(logits, labels), logits.detach()


def _modules(problem: ModelProblem) -> tuple[Any, Dense]:
    tables = filled_module(problem, training.EmbeddingLocation.DEVICE, output_dtype=SparseType.BF16)
    return tables, Dense(problem)


def _compiled_step(problem: ModelProblem, _: Tensors) -> Step:
    """Uses `torch.compile`, whose CUDA graphs hold the dense layers but not FBGEMM or the optimizer."""
    tables, dense = _modules(problem)
    optimizer = torch.optim.Adagrad(dense.parameters(), DENSE_LR, initial_accumulator_value=ACCUMULATOR)
    compiled = torch.compile(dense, mode="reduce-overhead")

    def step(batch: Tensors) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss, logits = compiled(tables(*batch[:2]), *batch[2:])
        loss.backward()
        optimizer.step()
        return logits

    return step


@torch.compile
def _adagrad(weights: list[torch.Tensor], grads: list[torch.Tensor], sums: list[torch.Tensor]) -> None:
    for weight, grad, total in zip(weights, grads, sums, strict=True):
        total.addcmul_(grad, grad)
        weight.sub_(DENSE_LR * grad * total.rsqrt())


def _captured_step(problem: ModelProblem, example: Tensors) -> Step:
    """One CUDA graph of the whole step, FBGEMM and a compiled optimizer included. It needs fixed shapes."""
    tables, dense = _modules(problem)
    compiled, inputs = torch.compile(dense), [x.clone() for x in example]
    weights = [x.data for x in dense.parameters()]
    sums = [torch.full_like(x, ACCUMULATOR) for x in weights]

    def whole() -> torch.Tensor:
        dense.zero_grad()
        loss, logits = compiled(tables(*inputs[:2]), *inputs[2:])
        loss.backward()
        _adagrad(weights, [x.grad for x in dense.parameters()], sums)
        return logits

    state = [*weights, *sums, tables.weights_dev.data, tables.momentum1_dev.data]
    before, graph, stream = [x.clone() for x in state], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # capturing needs a few real steps first, which are then undone
        for _ in range(3):
            whole()
    with torch.cuda.graph(graph, stream=stream):
        logits = whole()
    for array, first in zip(state, before, strict=True):
        array.copy_(first)

    def step(batch: Tensors, _keep: Any = (whole, stream)) -> torch.Tensor:
        torch._foreach_copy_(inputs, batch)
        graph.replay()
        return logits

    return step


def prepare(problem: ModelProblem) -> Run:
    loops = {"compiled": _compiled_step} | ({} if problem.workload.ragged else {"one graph": _captured_step})
    return lambda: problem.time_loops(
        {name: functools.partial(time_loop, problem, x) for name, x in loops.items()}, measure_torch
    )


def time_loop(
    problem: ModelProblem, make_step: Callable[[ModelProblem, Tensors], Step], read: Read
) -> tuple[Any, Call]:
    copying, keys, pack = torch.cuda.Stream(), problem.keys, je.Packer(problem.specs, capacity=None)
    fixed = None if problem.workload.ragged else torch.from_numpy(problem.batches[0].offsets).cuda()

    def upload(pieces: list[np.ndarray], dtype: torch.dtype) -> torch.Tensor:
        pinned = torch.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), dtype=dtype, pin_memory=True)
        np.concatenate(pieces, out=pinned.numpy(), casting="unsafe")
        return pinned.to("cuda", non_blocking=True)

    def load(number: int) -> Tensors:
        """FBGEMM checks ids on the device, so arrays are only cast. Arrow's lists go through `Packer`."""
        columns, *others = read(number)
        with torch.cuda.stream(copying):
            if fixed is None:
                ids = pack(columns)
                batch = [upload([x], torch.int32) for x in (ids.values, ids.offsets)]
            else:
                batch = [upload([columns[key].ravel() for key in keys], torch.int32), fixed]
            batch += [upload([x], torch.float32) for x in others]
        copying.synchronize()
        for array in batch:
            array.record_stream(torch.cuda.default_stream())
        return batch

    resident = [load(number) for number in range(len(problem.columns))]
    step = make_step(problem, resident[0])
    with contextlib.closing(_prefetch(load, problem.threads(4))) as batches:
        timing = problem.check_and_time(
            lambda _: step(next(batches)), lambda _: torch.cuda.synchronize(), lambda x: x.cpu().numpy()
        )
    return timing, lambda number: step(resident[number % len(resident)])


def _prefetch(load: Callable[[int], Tensors], threads: int) -> Iterator[Tensors]:
    yield load(0)  # the first steps record CUDA graphs, during which no other thread may allocate
    yield load(1)
    yield load(2)
    with concurrent.futures.ThreadPoolExecutor(threads) as executor:
        pending = collections.deque(executor.submit(load, 3 + number) for number in range(threads))
        for number in itertools.count(3 + threads):
            pending.append(executor.submit(load, number))
            yield pending.popleft().result()
