"""The JAX contenders: jaxembed's public API with default settings, and with a named implementation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxembed as je
from jaxembed.bench.quantize.problem import BITS, CALLS, Served, Stream
from jaxembed.bench.tbe.problem import INPUT_SETS, initial_weights
from jaxembed.bench.tbe.with_jax import describe, filled, padded_inputs, table_specs
from jaxembed.bench.timing import measure_jax

__all__ = ["describe", "run_jaxembed", "run_pallas", "run_xla"]


def run_jaxembed(problem: Stream | Served, implementation: str | None = None) -> dict[str, Any]:
    if isinstance(problem, Stream):
        return _stream(problem, implementation)
    return _serve(problem, implementation)


run_xla = functools.partial(run_jaxembed, implementation="xla")


def run_pallas(problem: Stream | Served) -> dict[str, Any]:
    return run_jaxembed(problem, "pallas") if problem.format == "mx4" else {}


def _stream(problem: Stream, implementation: str | None) -> dict[str, Any]:
    pair: tuple[Any, Any] = je.ops.quantize_mx4, je.ops.dequantize_mx4
    options = {}
    if problem.format in BITS:
        pair, options = (je.ops.quantize_rowwise, je.ops.dequantize_rowwise), {"bits": BITS[problem.format]}
    encode, decode = (jax.jit(functools.partial(f, **options, implementation=implementation)) for f in pair)

    @jax.jit
    def draw(number: int) -> jax.Array:
        return initial_weights(jnp.arange(problem.rows)[:, None] + number, jnp.arange(problem.dim))

    inputs = [draw(number) for number in range(INPUT_SETS)]
    packed = [encode(x) for x in inputs]
    problem.check(packed[0].shape, np.asarray(decode(packed[0])[problem.sample]))
    return {
        "quantize": measure_jax(lambda number: encode(inputs[number % INPUT_SETS]), CALLS),
        "dequantize": measure_jax(lambda number: decode(packed[number % INPUT_SETS]), CALLS),
    }


def _serve(problem: Served, implementation: str | None) -> dict[str, Any]:
    specs = table_specs(problem.workload)
    shapes = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), dtype=jnp.float16))
    tables = filled(problem, shapes).quantize(problem.format, implementation=implementation)
    lookup = jax.jit(functools.partial(je.lookup, output_dtype=jnp.float16, implementation=implementation))
    batches = [x.ids for x in padded_inputs(problem)]
    problem.check(np.asarray(lookup(tables, batches[0])))
    return {"lookup": measure_jax(lambda number: lookup(tables, batches[number % INPUT_SETS]), CALLS)}
