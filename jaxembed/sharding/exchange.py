"""What pooled and sequence lookups share on one device: addresses of ids, and the ways home for results."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.partitions import bucket_buffer
from jaxembed.ops.jagged.layout import locate
from jaxembed.ops.quantize import collectives
from jaxembed.ops.sparse.bucketize import partition
from jaxembed.ops.varying import vary_alike
from jaxembed.sharding.layout import ShardedLayout
from jaxembed.sharding.placement import ShardingType
from jaxembed.tables.request import Request


class Addresses(NamedTuple):
    """For each position of a buffer of ids. Padding and bad ids have the stack and the row -1."""

    stack: jax.Array
    device: jax.Array
    row: jax.Array  # of that device's stack


def addresses(layout: ShardedLayout, home: Request) -> Addresses:
    feature, _, inside = locate(home.feature_offsets(), len(home.ids))
    facts = [
        (slot.stack, slot.first_row, slot.rows, *(layout.plan._homes[spec.table][1:] if spec else (0, 1)))
        for slot, spec in zip(home.plan.features, home.inputs, strict=True)
    ]
    stack, first_row, rows, owner, block = (
        jnp.array(x, jnp.int32)[feature] for x in zip(*facts, strict=True)
    )
    good = inside & (home.ids >= 0) & (home.ids < rows)
    shard = lax.div(*vary_alike((home.ids, block)))
    row = first_row + home.ids - shard * block
    return Addresses(jnp.where(good, stack, -1), owner + shard, jnp.where(good, row, -1))


def sort_by_device(
    rows: jax.Array,
    buckets: jax.Array,
    count: int,
    offsets: jax.Array,
    implementation: str | None,
    *,
    with_order: bool = False,
    with_places: bool = False,
) -> tuple[Any, ...]:
    """`partition`, in which ids of bucket `count` go last."""
    buffer = bucket_buffer(len(rows), count)
    keys = jnp.pad(buckets.astype(buffer.dtype), (0, buffer.size - len(rows)))
    offsets = lax.cummax(jnp.clip(offsets, 0, len(rows)))
    return partition(
        rows,
        keys,
        offsets,
        count=count,
        with_order=with_order,
        with_places=with_places,
        implementation=implementation,
    )


def any_device(flags: list[jax.Array], axes: tuple[Any, ...]) -> jax.Array | None:
    """Whether any flag is set on any device, for each device; None if there are no flags."""
    if not flags:
        return None
    flag, _ = vary_alike((jnp.stack(flags).any().astype(jnp.int32), lax.axis_index(axes)))
    return lax.pmax(flag, axes) > 0


def own_share(x: jax.Array, axis: int, axes: tuple[Any, ...]) -> jax.Array:
    """This device's share of an axis whose size the devices divide."""
    size = x.shape[axis] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, axis)


def pad_for_devices(x: jax.Array, axis: int, devices: int, value: int = 0) -> jax.Array:
    widths = [(0, -size % devices if at == axis else 0) for at, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def trade(layout: ShardedLayout, x: jax.Array, concat_axis: int) -> jax.Array:
    """Sends each device its share of the first axis."""
    axes, codecs = layout.plan.mesh.axis_names, layout.plan._codecs
    if codecs is None:
        return lax.all_to_all(x, axes, 0, concat_axis, tiled=True)
    return collectives.quantized_all_to_all(x, axes, 0, concat_axis, forward=codecs[0], backward=codecs[1])


def bring_home(layout: ShardedLayout, kind: ShardingType, x: jax.Array) -> jax.Array:
    """From this device's results for all samples, to all devices' results for its own."""
    axes, codecs = layout.plan.mesh.axis_names, layout.plan._codecs
    if kind != "row":
        return x if kind == "replicated" else trade(layout, x, 1)
    if codecs is None:
        return lax.psum_scatter(x, axes, tiled=True)
    return collectives.quantized_psum_scatter(x, axes, forward=codecs[0], backward=codecs[1])
