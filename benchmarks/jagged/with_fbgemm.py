"""The FBGEMM_GPU contender: every kernel that it has for an op. It is handed all offsets ready-made."""

import math
from collections.abc import Callable

import fbgemm_gpu.sll  # noqa: F401  (registers the Triton ops)
import numpy as np
import torch
from fbgemm_gpu.triton.jagged import triton_jagged_tensor_ops as triton_ops

from benchmarks.with_fbgemm import measure_torch, on_gpu
from jaxembed.tools.bench.jagged.problem import CALLS, CUT, JaggedProblem, Shape, index_in_noise, noise
from jaxembed.tools.bench.report import reason
from jaxembed.tools.bench.timing import INPUT_SETS, Measurement, Run, Skipped

ops = torch.ops.fbgemm


def _variants(problem: JaggedProblem, number: int) -> dict[str, Callable[..., torch.Tensor]]:
    shape, (name, _, form) = problem.shape, problem.name.partition(":")
    n, size = shape.longest, shape.of(problem.op.output)[0]
    rows = lengths, offsets = on_gpu(shape.lengths(number)), on_gpu(shape.offsets(number))
    blocks = on_gpu(shape.lengths(number, "blocks")), on_gpu(shape.offsets(number, "blocks"))
    gaps, indices = on_gpu(shape.offsets(number, "gaps")), on_gpu(shape.indices(number))
    mask = torch.ones(n, n, device="cuda", dtype=getattr(torch, shape.dtype)).tril()
    variants = {
        "jagged_to_padded_dense": {
            "cuda": lambda x: ops.jagged_to_padded_dense(x, [offsets], [n]),
            "triton": lambda x: triton_ops.jagged_to_dense(x, [offsets], [n]),
        },
        "dense_to_jagged": {"cuda": lambda dense, _: ops.dense_to_jagged(dense, [offsets], size)[0]},
        "jagged_softmax": {
            "cuda": lambda x: ops.jagged_softmax(x, offsets, n)[0],
            "triton": lambda x: ops.sll_jagged_softmax(x, offsets, n, False),
        },
        "jagged_dense_bmm": {
            "cuda": lambda x, dense: ops.jagged_dense_bmm(x, offsets, dense, n)[0],
            "triton": lambda x, dense: ops.sll_jagged_dense_bmm(x, dense, offsets, n, True, False),
        },
        "jagged_jagged_bmm": {
            "cuda": lambda x, y: ops.jagged_jagged_bmm(x, y, offsets, n),
            "triton": lambda x, y: ops.sll_jagged_jagged_bmm(x, y, offsets, n, True, False),
        },
        "jagged_jagged_bmm_jagged_out": {
            "triton": lambda x, y: ops.sll_jagged_jagged_bmm_jagged_out(x, y, *rows, *rows, *blocks, n, True)
        },
        "array_jagged_bmm_jagged_out": {
            "triton": lambda x, y: ops.sll_array_jagged_bmm_jagged_out(x, y, *blocks, *rows, *rows, n, True)
        },
        "jagged_attention": {}
        if form
        else {
            "basic": lambda *qkv: ops.sll_jagged_flash_attention_basic(*qkv, offsets, n, False, True),
            "multi-head": lambda *qkv: ops.sll_multi_head_jagged_flash_attention(
                *(x[None] for x in qkv), offsets, n, True
            ).squeeze(0),
        },
        "jagged_flash_attention_basic": {
            "triton": lambda *qkv: ops.sll_jagged_flash_attention_basic(*qkv, offsets, n, True, True)
        },
        "multi_head_jagged_flash_attention": {
            "triton": lambda *qkv: ops.sll_multi_head_jagged_flash_attention(
                *(x.transpose(0, 1) for x in qkv), offsets, n, True
            ).transpose(0, 1)
        },
        "jagged_dense_flash_attention": {
            "triton": lambda *x: ops.sll_jagged_dense_flash_attention(*x, offsets, n, True)
        },
        "jagged2_softmax": {
            "triton": lambda x: ops.sll_jagged2_softmax(x, offsets, blocks[1], n, bool(form))
        },
        "jagged2_to_padded_dense": {
            "triton": lambda x: ops.sll_jagged2_to_padded_dense(x, blocks[1], n, 0.0)
        },
        "jagged_dense_elementwise_mul_jagged_out": {
            "triton": lambda x: ops.sll_jagged_dense_elementwise_mul_jagged_out(
                x, mask, lengths, blocks[1], n
            )
        },
        "jagged_self_substraction_jagged_out": {
            "triton": lambda x: ops.sll_jagged_self_substraction_jagged_out(x, offsets, gaps, n)
        },
        "jagged_dense_elementwise_add": {
            "cuda": lambda x, dense: ops.jagged_dense_elementwise_add(x, [offsets], dense)
        },
        "jagged_dense_elementwise_add_jagged_output": {
            "cuda": lambda x, dense: ops.jagged_dense_elementwise_add_jagged_output(x, [offsets], dense)[0],
            "triton": lambda x, dense: ops.sll_jagged_dense_elementwise_add(x, offsets, dense, n, False),
        },
        "jagged_dense_elementwise_mul": {
            "cuda": lambda x, dense: ops.jagged_dense_elementwise_mul(x, [offsets], dense)[0]
        },
        "batched_dense_vec_jagged_2d_mul": {
            "cuda": lambda v, x: ops.batched_dense_vec_jagged_2d_mul(v, x, offsets)
        },
        "jagged_index_select": {"cuda": lambda x: ops.jagged_index_select(x, lengths, indices, size)[0]},
        "jagged_1d_to_truncated_values": {
            "cuda": lambda x: ops.jagged_1d_to_truncated_values(x, lengths, CUT)
        },
        "dense_jagged_cat_jagged_out": {
            "triton": lambda first, x: ops.sll_dense_jagged_cat_jagged_out(first, x, offsets, n)[0]
        },
    }
    return variants.get(name, {})


def _values(shape: Shape, spec: str, number: int, argument: int) -> torch.Tensor:
    index = torch.arange(math.prod(shape.of(spec)), device="cuda", dtype=torch.int32)
    values = on_gpu(noise())[index_in_noise(index, number, argument)].to(getattr(torch, shape.dtype))
    values = values.reshape(shape.of(spec))
    if values.ndim == 3 and spec.startswith("rows"):  # FBGEMM keeps the heads first in memory
        values = values.transpose(0, 1).contiguous().transpose(0, 1)
    return values.requires_grad_()


def _caller(problem: JaggedProblem, variant: str, measure: str) -> Callable[[int], list[torch.Tensor]]:
    """Makes the inputs, and a function that returns the gradients, if any, and then the output."""
    functions = [_variants(problem, number)[variant] for number in range(INPUT_SETS)]
    sets = [
        [_values(problem.shape, spec, number, at) for at, spec in enumerate(problem.specs)]
        for number in range(INPUT_SETS)
    ]

    def call(number: int) -> list[torch.Tensor]:
        *inputs, cotangent = sets[number % INPUT_SETS]
        with torch.set_grad_enabled(measure == "forward_backward"):
            output = functions[number % INPUT_SETS](*inputs)
        if measure == "forward":
            return [output]
        return [*torch.autograd.grad(output, inputs, cotangent.detach(), allow_unused=True), output]

    return call


def _check(problem: JaggedProblem, variant: str, measure: str) -> Skipped | None:
    """Runs a kernel once, and says why it cannot be timed if it fails or is wrong."""

    def read(at: int, span: slice) -> np.ndarray:
        if results[at] is None:  # an input that is only there for its offsets
            return np.zeros(span.stop - span.start)
        return results[at][span].detach().double().cpu().numpy()

    try:
        results = _caller(problem, variant, measure)(0)
        gain = 1 / problem.shape.longest if problem.name == "jagged_attention" else 1
        problem.check(read, measure == "forward_backward", gain)
    except Exception as error:  # a kernel may be missing, lack a gradient or a type, or be wrong
        return Skipped(f"{variant}, {measure}: {reason(error)}")
    return None


def prepare(problem: JaggedProblem) -> Run:
    measures = ["forward", "forward_backward"] if problem.op.backward else ["forward"]
    checked = [
        (x, measure, _check(problem, x, measure)) for x in _variants(problem, 0) for measure in measures
    ]
    torch.cuda.empty_cache()
    return lambda: [
        skipped or Measurement(measure, measure_torch(_caller(problem, variant, measure), CALLS), variant)
        for variant, measure, skipped in checked
    ]
