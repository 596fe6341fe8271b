"""Runs the optimizer IR on the rows of a tile."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends.optimizer_ir import ELEMENTWISE, REDUCTIONS, OptimizerIR
from jaxembed.pallas.tile import Tile


def _floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


# These replace the operations that Mosaic GPU lacks, or defines differently for NaN.
_ELEMENTWISE: dict[str, Callable[..., jax.Array]] = ELEMENTWISE | {
    "ceil": lambda x: -_floor(-x),
    "floor": _floor,
    "is_finite": lambda x: abs(x) < np.inf,
    "not": lambda x: x ^ True,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
}


def run_rule(
    rule: OptimizerIR, tile: Tile, dim: int, scalars: Sequence[jax.Array], inputs: Sequence[jax.Array]
) -> list[jax.Array]:
    """Returns the new rows. `inputs` holds the gradient and the old rows, whose shapes the new ones keep."""
    values: list[jax.Array] = []
    for step in rule.steps:
        operands = [values[at] for at in step.operands]
        if step.op == "input":
            value = inputs[step.detail]
        elif step.op == "scalar":
            value = _convert(tile.per_row(scalars[step.detail]), step.dtype)
        elif step.op == "literal":
            value = tile.per_row(np.asarray(float(step.detail)).astype(step.dtype))
        elif step.op == "convert":
            value = _convert(operands[0], step.detail)
        elif step.op in REDUCTIONS:
            whole = tile.broadcast(operands[0])
            value = REDUCTIONS[step.op](
                jnp.where(tile.columns() < dim, whole, 0) if dim < tile.width else whole, 1
            )
        elif any(x.ndim == 2 for x in operands):
            value = _ELEMENTWISE[step.op](*map(tile.broadcast, operands))
        else:
            value = _ELEMENTWISE[step.op](*operands)
        values.append(value.astype(step.dtype))
    return [
        tile.broadcast(values[at]) if old.ndim == 2 else values[at]
        for at, old in zip(rule.outputs, inputs[1:], strict=True)
    ]


def _convert(x: jax.Array, dtype: str) -> jax.Array:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return x != 0
    return (jnp.where(x, 1, 0) if x.dtype == bool else x).astype(dtype)
