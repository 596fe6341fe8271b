"""Updates sharded stacks.

Each device already has the gradient of its own rows, so only two cases communicate: replicated tables
exchange their gradients, and column-wise tables all-reduce any sum that the optimizer takes over a row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends import optimizer_ir
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import OptimizerIR, Rule
from jaxembed.ops import update
from jaxembed.ops.update import RowGradient
from jaxembed.sharding.mesh import constrain, on_devices
from jaxembed.tables.support import refuse


def sort_shard(
    lookups: Any, sort: Callable[..., Any], shared_over: tuple[Any, ...], shapes: Any, implementation: Any
) -> list[RowGradient]:
    """Sorts one device's gradients. For replicated tables, combines those of all devices on `shared_over`."""
    if not shared_over:
        return sort(lookups, shapes, implementation)
    # All-gather the per-lookup gradients, or all-reduce a dense gradient, whichever sends less data.
    gathered = lax.axis_size(shared_over) * sum(x.size for x in jax.tree.leaves(lookups))
    if 2 * sum(rows * (dim + 1) for rows, dim in shapes) > gathered:
        return sort(lax.all_gather(lookups, shared_over, tiled=True), shapes, implementation)
    return [
        _summed_over(x, shared_over, implementation) if len(x.entries.keys) else x
        for x in sort(lookups, shapes, implementation)
    ]


def _summed_over(gradient: RowGradient, axes: tuple[Any, ...], implementation: str | None) -> RowGradient:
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


def apply_rule(
    mesh: jax.sharding.Mesh,
    kind: str | None,
    specs: tuple[jax.P, ...],
    gradient: RowGradient,
    rule: Rule,
    arrays: Sequence[jax.Array],
    seed: jax.Array | None,
    implementation: str | None,
) -> list[jax.Array]:
    """Runs `ops.update.apply_rule` on each device, for `arrays` that are sharded by `kind` and `specs`."""
    in_specs, axes = (jax.P(mesh.axis_names), specs, jax.P()), mesh.axis_names
    try:
        ir, scalars = optimizer_ir.translate(optimizer_ir.trace(rule, arrays[0].shape[1], arrays))
    except optimizer_ir.Untranslatable as reason:
        if kind == "column":
            cause = str(reason).replace(str(optimizer_ir.PROBE_ROWS), "rows")
            refuse("unfused rule by column", f'Yours uses {cause}. Place the tables by "row" or "table".')

        def local(rows: RowGradient, shards: Sequence[jax.Array], seed: Any) -> tuple[jax.Array, ...]:
            return tuple(
                update.apply_unfused(rows, rule, shards, _own_seed(seed, kind, axes), implementation)
            )

        # The rule closes over traced values, so it cannot use the compilation cache of `on_devices`.
        mapped = jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=specs, check_vma=False)
        placed = tuple(constrain(x, mesh, spec) for x, spec in zip(arrays, specs, strict=True))
        return list(jax.jit(mapped)(gradient, placed, seed))
    arguments = gradient, tuple(arrays), (seed, scalars)
    options: dict[str, Any] = {"ir": ir, "kind": kind, "axes": axes, "implementation": implementation}
    return list(on_devices(mesh, _apply_ir, arguments, in_specs, specs, **options))


def _apply_ir(
    gradient: RowGradient,
    arrays: Sequence[jax.Array],
    shared: Any,
    ir: OptimizerIR,
    kind: str | None,
    axes: tuple[Any, ...],
    implementation: str | None,
) -> tuple[jax.Array, ...]:
    seed, scalars = _own_seed(shared[0], kind, axes), shared[1]
    if kind != "column" or lax.axis_size(axes) == 1 or not ir.sums_rows:
        return tuple(update.apply_program(gradient, ir, scalars, arrays, seed, implementation))

    # All devices have the same rows in the same order, so a sum over a row all-reduces one number per row.
    def across(*inputs: jax.Array) -> list[jax.Array]:
        return ir.run(scalars, *inputs, axes=axes)

    return tuple(update.apply_unfused(gradient, across, arrays, seed, implementation))


def _own_seed(seed: jax.Array | None, kind: str | None, axes: tuple[Any, ...]) -> jax.Array | None:
    """Returns this device's stochastic rounding seed, which replicas share and other shards do not."""
    if seed is None or kind == "replicated":
        return seed
    return seed + lax.axis_index(axes).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
