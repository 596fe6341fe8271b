"""Quantization and quantized lookups through jaxembed's public API."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxembed as je
from jaxembed.tools.bench import device
from jaxembed.tools.bench.quantize.problem import BITS, RoundTripProblem, ServingProblem
from jaxembed.tools.bench.tbe.problem import initial_weights
from jaxembed.tools.bench.tbe.with_jax import compile_fill, make_lookup, padded_inputs, table_shapes
from jaxembed.tools.bench.timing import CALLS, INPUT_SETS, Measurement, Run, measure_jax


def prepare(problem: RoundTripProblem | ServingProblem, implementation: str | None = None) -> Run:
    if isinstance(problem, RoundTripProblem):
        return _round_trip(problem, implementation)
    return _serve(problem, implementation)


def _round_trip(problem: RoundTripProblem, implementation: str | None) -> Run:
    quantize: Any = je.ops.quantize_mx4
    dequantize: Any = je.ops.dequantize_mx4
    options: dict[str, Any] = {"implementation": implementation}
    if problem.format in BITS:
        quantize, dequantize = je.ops.quantize_rowwise, je.ops.dequantize_rowwise
        options["bits"] = BITS[problem.format]

    def values(number: int) -> jax.Array:
        return initial_weights(jnp.arange(problem.rows)[:, None] + number, jnp.arange(problem.dim)[None])

    draw = jax.jit(values).lower(0).compile()
    encode = jax.jit(functools.partial(quantize, **options)).lower(draw.out_info).compile()
    decode = (
        jax.jit(functools.partial(dequantize, dim=problem.dim, **options)).lower(encode.out_info).compile()
    )
    for compiled in (encode, decode):
        device.require_program(compiled, problem.footprint)

    def run() -> list[Measurement]:
        inputs = [draw(number) for number in range(INPUT_SETS)]
        packed = [encode(x) for x in inputs]
        problem.check(packed[0].shape, np.asarray(decode(packed[0])[problem.sample]))
        encoding = measure_jax(lambda number: encode(inputs[number % INPUT_SETS]), CALLS)
        decoding = measure_jax(lambda number: decode(packed[number % INPUT_SETS]), CALLS)
        return [Measurement("quantize", encoding), Measurement("dequantize", decoding)]

    return run


def _serve(problem: ServingProblem, implementation: str | None) -> Run:
    shapes, batches = table_shapes(problem.workload, jnp.float16), padded_inputs(problem)
    fill, lookup = compile_fill(problem, shapes), make_lookup(problem, jnp.float16, implementation)

    def quantize(tables: je.Tables) -> je.QuantizedTables:
        return tables.quantize(problem.format)

    compiled = jax.jit(lookup).lower(jax.eval_shape(quantize, shapes), batches[0]).compile()
    device.require_program(compiled, problem.footprint)
    problem.draw()

    def run() -> list[Measurement]:
        tables = quantize(fill())
        problem.check(np.asarray(compiled(tables, batches[0])))
        timing = measure_jax(lambda number: compiled(tables, batches[number % len(batches)]), CALLS)
        return [Measurement("lookup", timing)]

    return run
