"""The FBGEMM_GPU contender: its ops, and its inference module with default settings, tables on the device."""

import functools

import torch
from fbgemm_gpu import quantize_utils
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu.split_embedding_configs import SparseType

from benchmarks.with_fbgemm import blocks, measure_torch, on_gpu
from jaxembed.tools.bench.quantize.problem import RoundTripProblem, ServingProblem
from jaxembed.tools.bench.tbe.problem import initial_weights
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS, Measurement, Run

ops = torch.ops.fbgemm


def prepare(problem: RoundTripProblem | ServingProblem) -> Run:
    if isinstance(problem, RoundTripProblem):
        return functools.partial(_round_trip, problem)
    problem.draw()
    return functools.partial(_serve, problem)


def _round_trip(problem: RoundTripProblem) -> list[Measurement]:
    encode, decode = {
        "mx4": (quantize_utils.fp32_to_mx4, quantize_utils.mx4_to_fp32),
        "int8": (ops.FloatToFused8BitRowwiseQuantized, ops.Fused8BitRowwiseQuantizedToFloat),
        "int4": (
            functools.partial(ops.FloatToFusedNBitRowwiseQuantizedSBHalf, bit_rate=4),
            functools.partial(ops.FusedNBitRowwiseQuantizedSBHalfToFloat, bit_rate=4),
        ),
    }[problem.format]
    rows, columns = (torch.arange(size, device="cuda") for size in (problem.rows, problem.dim))
    inputs = [initial_weights(rows[:, None] + number, columns) for number in range(INPUT_SETS)]
    packed = [encode(x) for x in inputs]
    problem.check(tuple(packed[0].shape), decode(packed[0])[on_gpu(problem.sample)].cpu().numpy())
    encoding = measure_torch(lambda number: encode(inputs[number % INPUT_SETS]), CALLS)
    decoding = measure_torch(lambda number: decode(packed[number % INPUT_SETS]), CALLS)
    return [Measurement("quantize", encoding), Measurement("dequantize", decoding)]


def _serve(problem: ServingProblem) -> list[Measurement]:
    work = problem.workload
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            ("", rows, dim, SparseType[problem.format.upper()], inference.EmbeddingLocation.DEVICE)
            for rows, dim in zip(work.rows, work.dims, strict=True)
        ],
        output_dtype=SparseType.FP16,
        device=0,
    )
    module.initialize_weights()
    for at, (table, headers) in enumerate(module.split_embedding_weights()):
        headers[:] = torch.tensor(problem.scale_and_bias, dtype=torch.float16, device="cuda").view(
            torch.uint8
        )
        for block, rows, columns in blocks(problem, at):
            codes = problem.codes(rows, columns)
            codes = codes if problem.format == "int8" else codes[:, ::2] | codes[:, 1::2] << 4
            table[block, : codes.shape[1]] = codes
    batches = [(on_gpu(batch.ids), on_gpu(batch.offsets)) for batch in problem.batches]
    problem.check(module(*batches[0]).cpu().numpy())
    return [Measurement("lookup", measure_torch(lambda number: module(*batches[number % INPUT_SETS]), CALLS))]
