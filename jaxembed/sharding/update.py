"""The functions of `update`, for stacks that may be spread over a mesh."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import OptimizerIR, Rule
from jaxembed.ops import update
from jaxembed.ops.update import RowGradient
from jaxembed.sharding.placement import Spread, constrain, on_devices


def apply_rule(
    spread: Spread | None,
    gradient: RowGradient,
    rule: Rule,
    arrays: Sequence[jax.Array],
    *,
    seed: jax.Array | None,
    implementation: str | None,
) -> list[jax.Array]:
    if spread is None or not len(gradient.entries.keys):
        return update.apply_rule(gradient, rule, arrays, seed=seed, implementation=implementation)
    specs = spread.specs(arrays)
    in_specs = (jax.P(spread.axes), specs, jax.P())
    try:
        ir, scalars = optimizer_ir.translate(optimizer_ir.trace(rule, arrays[0].shape[1], arrays))
    except optimizer_ir.Untranslatable as reason:
        if spread.kind == "column":
            raise ValueError(
                f"The rule uses {reason}, which jaxembed cannot run on tables that are split by column. "
                'Place them by "row" or "table".'
            ) from None

        def local(rows: RowGradient, shards: Sequence[jax.Array], seed: Any) -> tuple[jax.Array, ...]:
            return tuple(update.apply_unfused(rows, rule, shards, _own_seed(seed, spread), implementation))

        # The rule holds traced values, so this is not cached.
        mapped = jax.shard_map(local, mesh=spread.mesh, in_specs=in_specs, out_specs=specs, check_vma=False)
        placed = tuple(constrain(x, spread.mesh, spec) for x, spec in zip(arrays, specs, strict=True))
        return list(jax.jit(mapped)(gradient, placed, seed))
    arguments = gradient, tuple(arrays), (seed, scalars)
    options: dict[str, Any] = {"rule": ir, "spread": spread, "implementation": implementation}
    return list(on_devices(spread.mesh, _apply_program, arguments, in_specs, specs, **options))


def _apply_program(
    gradient: RowGradient,
    arrays: Sequence[jax.Array],
    shared: Any,
    *,
    rule: OptimizerIR,
    spread: Spread,
    implementation: str | None,
) -> tuple[jax.Array, ...]:
    seed, scalars = _own_seed(shared[0], spread), shared[1]
    if spread.kind != "column" or spread.devices == 1 or not rule.sums_rows:
        return tuple(update.apply_program(gradient, rule, scalars, arrays, seed, implementation))

    # Every device has the same rows in the same order, so a row's sum costs one number to finish.
    def across(*inputs: jax.Array) -> list[jax.Array]:
        return rule.run(scalars, *inputs, axes=spread.axes)

    return tuple(update.apply_unfused(gradient, across, arrays, seed, implementation))


def _own_seed(seed: jax.Array | None, spread: Spread) -> jax.Array | None:
    """Replicas must round alike, and other shards should not."""
    if seed is None or spread.kind == "replicated":
        return seed
    return seed + lax.axis_index(spread.axes).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)


def densify(
    spread: Spread | None, gradient: RowGradient, implementation: str | None, is_faulty: jax.Array
) -> jax.Array:
    if spread is None:
        return update.densify(gradient, implementation, is_faulty)
    specs = (jax.P(spread.axes), jax.P()), spread.spec((0, spread.devices))
    return on_devices(spread.mesh, _densify, (gradient, is_faulty), *specs, name=implementation)


def _densify(gradient: RowGradient, is_faulty: jax.Array, *, name: str | None) -> jax.Array:
    return update.densify(gradient, name, is_faulty)


def squared_norm(spread: Spread | None, gradient: RowGradient, implementation: str | None) -> jax.Array:
    if spread is None:
        return update.squared_norm(gradient, implementation)
    axes = () if spread.kind == "replicated" else spread.axes
    specs = jax.P(spread.axes), jax.P()
    return on_devices(spread.mesh, _squared_norm, (gradient,), *specs, axes=axes, name=implementation)


def _squared_norm(gradient: RowGradient, *, axes: tuple[Any, ...], name: str | None) -> jax.Array:
    return lax.psum(update.squared_norm(gradient, name), axes)


def summed_over(gradient: RowGradient, axes: tuple[Any, ...], implementation: str | None) -> RowGradient:
    """Within a shard: the total of all devices' gradients, by way of a dense one. For small stacks."""
    num_rows, dim = gradient.shape
    blanks = [jnp.zeros(gradient.shape, jnp.float32), jnp.zeros(num_rows, jnp.float32)]
    mine = update.apply_rule(gradient, _add_and_mark, blanks, implementation=implementation)
    sums, marks = lax.psum(mine, axes)
    keys = jnp.sort(jnp.where(marks > 0, jnp.arange(num_rows, dtype=jnp.int32), num_rows))
    entries = Entries(keys, jnp.minimum(keys, num_rows - 1), None)
    return dataclasses.replace(
        gradient, entries=entries, cotangent=sums.ravel(), unit=dim, first_key=0, sharers=1
    )


def _add_and_mark(gradient: jax.Array, sums: jax.Array, marks: jax.Array) -> list[jax.Array]:
    return [sums + gradient, marks + 1]
