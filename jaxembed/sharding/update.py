"""Updates sharded stacks.

Each device already has the gradient of its own rows, so only two cases communicate: replicated tables
exchange their gradients, and column-wise tables all-reduce any sum that the optimizer takes over a row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import OptimizerIR, RuleInputs
from jaxembed.ops import update
from jaxembed.ops.update import RowGradient, RowUpdate, Stacks
from jaxembed.sharding.mesh import Shared, constrain, on_devices


def sort_shard(
    lookups: Any, sort: Callable[..., Any], shared_over: tuple[Any, ...], shapes: Any, implementation: Any
) -> Shared:
    """Sorts one device's gradients. For replicated tables, combines those of all devices on `shared_over`."""
    if not shared_over:
        return Shared.of(sort(lookups, shapes, implementation))
    # All-gather the per-lookup gradients, or all-reduce a dense gradient, whichever sends less data.
    gathered = lax.axis_size(shared_over) * sum(x.size for x in jax.tree.leaves(lookups))
    if 2 * sum(rows * (dim + 1) for rows, dim in shapes) > gathered:
        return Shared.of(sort(lax.all_gather(lookups, shared_over, tiled=True), shapes, implementation))
    own = sort(lookups, shapes, implementation)
    return Shared.of(
        [_summed_over(x, shared_over, implementation) if len(x.entries.keys) else x for x in own]
    )


def _summed_over(gradient: RowGradient, axes: tuple[Any, ...], implementation: str | None) -> RowGradient:
    num_rows, dim = gradient.shape
    blanks = [jnp.zeros(gradient.shape, jnp.float32), jnp.zeros(num_rows, jnp.float32)]
    mine = update.apply_rule(gradient, _add_and_mark, blanks, implementation)
    sums, marks = lax.psum(mine, axes)
    keys = jnp.sort(jnp.where(marks > 0, jnp.arange(num_rows, dtype=jnp.int32), num_rows))
    entries = Entries(keys, jnp.minimum(keys, num_rows - 1), None)
    return dataclasses.replace(
        gradient, entries=entries, cotangent=sums.ravel(), unit=dim, first_key=0, sharers=1
    )


def _add_and_mark(gradient: jax.Array, sums: jax.Array, marks: jax.Array) -> list[jax.Array]:
    return [sums + gradient, marks + 1]


def apply_updates(
    mesh: jax.sharding.Mesh,
    kind: str | None,
    spec: Callable[[Sequence[int]], jax.P],
    stacks: Stacks,
    updates: Sequence[RowUpdate],
    implementation: str | None,
) -> tuple[Stacks, list[list[jax.Array]]]:
    """Runs `ops.update.apply_updates` on each device. `spec` gives the sharding of a row-aligned shape."""
    arguments = (
        Shared.of([x.gradient for x in updates]),
        (stacks, [x.inputs.state for x in updates]),
        [x.inputs._replace(state=[]) for x in updates],
    )
    out_specs = jax.tree.map(lambda x: spec(x.shape), arguments[1])
    in_specs, rules = (jax.P(mesh.axis_names), out_specs, jax.P()), tuple((x.stack, x.rule) for x in updates)
    options: dict[str, Any] = {"rules": rules, "kind": kind, "axes": mesh.axis_names, "name": implementation}
    flat_specs = tuple(jax.tree.leaves(out_specs))
    if all(isinstance(x.rule, OptimizerIR) for x in updates):
        results = on_devices(mesh, _apply_locally, arguments, in_specs, flat_specs, **options)
    else:  # a rule closes over traced values, so it cannot use the compilation cache of `on_devices`
        local = functools.partial(_apply_locally, **options)
        mapped = jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=flat_specs, check_vma=False)
        placed = jax.tree.map(lambda x, own: constrain(x, mesh, own), arguments[1], out_specs)
        results = jax.jit(mapped)(arguments[0], placed, arguments[2])
    return jax.tree.unflatten(jax.tree.structure(arguments[1]), results)


def _apply_locally(
    gradients: Shared,
    arrays: tuple[Stacks, list[list[jax.Array]]],
    inputs: Sequence[RuleInputs],
    rules: Sequence[tuple[int, Any]],
    kind: str | None,
    axes: tuple[Any, ...],
    name: str | None,
) -> tuple[jax.Array, ...]:
    (stacks, states), updates = arrays, []
    for gradient, state, given, (stack, rule) in zip(gradients.tree, states, inputs, rules, strict=True):
        if kind == "column" and lax.axis_size(axes) > 1 and rule.sums_rows:
            # All devices have the same rows in the same order, so a sum over a row all-reduces one number per
            # row. The IR has no such step, so XLA runs this rule.
            rule = functools.partial(rule.run, given.scalars, axes=axes)
        own = RuleInputs(state, given.scalars, _own_seed(given.seed, kind, axes))
        updates.append(RowUpdate(gradient, own, stack, rule))
    return tuple(jax.tree.leaves(update.apply_updates(stacks, updates, name)))


def _own_seed(seed: jax.Array | None, kind: str | None, axes: tuple[Any, ...]) -> jax.Array | None:
    """Returns this device's stochastic rounding seed, which replicas share and other shards do not."""
    if seed is None or kind == "replicated":
        return seed
    return seed + lax.axis_index(axes).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
