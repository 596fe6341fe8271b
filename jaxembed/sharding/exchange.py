"""Per-device helpers that `pooling` and `fetching` share: finding each id's owner, and the collectives."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.ops.jagged.layout import locate
from jaxembed.ops.quantize import collectives
from jaxembed.ops.varying import vary_alike
from jaxembed.sharding.distribution import Distribution, ExchangeSizes
from jaxembed.tables.layout import Layout
from jaxembed.tables.request import Request


class Context(NamedTuple):
    """The static arguments of a sharded lookup."""

    layout: Layout
    distribution: Distribution
    is_split: bool  # whether each device has only its own samples, rather than the whole batch
    loads: ExchangeSizes | None
    implementation: str | None

    @property
    def axes(self) -> tuple[Any, ...]:
        return tuple(self.distribution.mesh.axis_names)

    @property
    def devices(self) -> int:
        return int(self.distribution.mesh.size)


class Sent(NamedTuple):
    """What one device holds after the ids have been exchanged."""

    requests: list[Request]  # the requests that this device must answer, as an owner
    overflows: list[jax.Array]  # for each exchange buffer that could overflow, whether it did
    kept: Request  # what this device needs, as a sender, to compute its output from the results


class Addresses(NamedTuple):
    """Where the row of each id in a buffer is stored. `stack` and `row` are -1 if there is no such row."""

    stack: jax.Array
    device: jax.Array
    row: jax.Array  # within the owner's shard


def addresses(layout: Layout, request: Request) -> Addresses:
    feature, _, inside = locate(request.feature_offsets(), len(request.ids))
    facts = [
        (
            x.stack,
            x.first_row,
            x.rows,
            *(layout.router.shards(layout.positions[spec.table][0])[1:] if spec else (0, 1)),
        )
        for x, spec in zip(request.plan.features, request.inputs, strict=True)
    ]
    stack, first_row, rows, first_device, rows_each = (
        jnp.array(x, jnp.int32)[feature] for x in zip(*facts, strict=True)
    )
    good = inside & (request.ids >= 0) & (request.ids < rows)
    shard = lax.div(*vary_alike((request.ids, rows_each)))
    row = first_row + request.ids - shard * rows_each
    return Addresses(jnp.where(good, stack, -1), first_device + shard, jnp.where(good, row, -1))


def any_device(flags: list[jax.Array], axes: tuple[Any, ...]) -> jax.Array | None:
    """Returns, on every device, whether any device has set a flag. Returns None if there are no flags."""
    if not flags:
        return None
    flag, _ = vary_alike((jnp.stack(flags).any().astype(jnp.int32), lax.axis_index(axes)))
    return lax.pmax(flag, axes) > 0


def own_part(x: jax.Array, axis: int, axes: tuple[Any, ...]) -> jax.Array:
    """Returns this device's equal slice of `axis`, whose size must be a multiple of the device count."""
    size = x.shape[axis] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, axis)


def pad_for_devices(x: jax.Array, axis: int, devices: int, value: int = 0) -> jax.Array:
    widths = [(0, -size % devices if at == axis else 0) for at, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def all_to_all(context: Context, x: jax.Array, concat_axis: int) -> jax.Array:
    """Runs an all-to-all that splits the first axis, quantized with the plan's codecs if it has any."""
    axes, codecs = context.axes, context.distribution.codecs
    if codecs is None:
        return lax.all_to_all(x, axes, 0, concat_axis, tiled=True)
    return collectives.quantized_all_to_all(x, axes, 0, concat_axis, forward=codecs[0], backward=codecs[1])


def reduce_scatter(context: Context, x: jax.Array) -> jax.Array:
    """Runs a reduce-scatter over the first axis, quantized with the plan's codecs if it has any."""
    if (codecs := context.distribution.codecs) is None:
        return lax.psum_scatter(x, context.axes, tiled=True)
    return collectives.quantized_psum_scatter(x, context.axes, forward=codecs[0], backward=codecs[1])


def take_columns(x: jax.Array, columns: np.ndarray) -> jax.Array:
    """Returns `x[:, columns]` for distinct columns, gathering the widest possible equal blocks."""
    if np.array_equal(columns, np.arange(x.shape[1])):
        return x
    jumps = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    unit = math.gcd(x.shape[1], len(columns), *jumps.tolist(), *columns[jumps].tolist())
    runs = x.reshape(len(x), -1, unit).at[:, columns[::unit] // unit].get(unique_indices=True)
    return runs.reshape(len(x), -1)
