"""Writes the optimizer IR as a Triton function, which the update kernels call on each finished row."""

import functools
import hashlib
import linecache
import math
from typing import Any

import triton
import triton.language as tl

from jaxembed.backends.optimizer_ir import OptimizerIR, Step

_EXPRESSIONS = {
    "abs": "tl.abs({0})",
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "ceil": "tl.ceil({0})",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "exp": "tl.exp({0})",
    "exp2": "tl.exp2({0})",
    "floor": "tl.floor({0})",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "is_finite": "tl.abs({0}) <= 3.4028234663852886e38",
    "le": "{0} <= {1}",
    "log": "tl.log({0})",
    "lt": "{0} < {1}",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "-{0}",
    "not": "{0} == 0",
    "or": "{0} | {1}",
    "reduce_sum": "tl.sum(tl.where(in_row, {0}, 0.0), 1, keep_dims=True)",
    "rsqrt": "tl.rsqrt({0})",
    "select_n": "tl.where({0}, {2}, {1})",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "sqrt": "tl.sqrt({0})",
    "square": "{0} * {0}",
    "sub": "{0} - {1}",
}


@functools.cache
def as_function(ir: OptimizerIR) -> Any:
    """Returns `rule(inputs, scalars, in_row) -> new rows`, where `in_row` masks the columns past the dim."""
    body = [f"    v{at} = {_expression(step)}\n" for at, step in enumerate(ir.steps)]
    body.append(f"    return ({''.join(f'v{at}, ' for at in ir.outputs)})\n")
    name = "rule_" + hashlib.sha256("".join(body).encode()).hexdigest()[:16]
    lines = [f"def {name}(inputs, scalars, in_row):\n", *body]
    # Triton compiles from source text, which it finds through linecache.
    filename = f"<jaxembed {name}>"
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    namespace = {"tl": tl, "__name__": __name__}
    exec(compile("".join(lines), filename, "exec"), namespace)
    return triton.jit(namespace[name])


def _expression(step: Step) -> str:
    operands = [f"v{at}" for at in step.operands]
    dtype = "tl.int1" if step.dtype == "bool" else f"tl.{step.dtype}"
    if step.op == "input":
        return f"inputs[{step.detail}].to({dtype})"
    if step.op == "scalar":
        return f"scalars[{step.detail}].to({dtype}, bitcast={step.dtype == 'float32'})"
    if step.op == "literal":
        number = float(step.detail)
        if step.dtype != "float32":
            return f"tl.full((1, 1), {int(number)}, {dtype})"
        return f"tl.full((1, 1), {number if math.isfinite(number) else f"float('{number}')"}, {dtype})"
    if step.op == "convert":
        return (
            f"{operands[0]} != 0"
            if step.dtype == "bool"
            else f"{operands[0]}.to(tl.{step.detail}).to({dtype})"
        )
    return _EXPRESSIONS[step.op].format(*operands)
