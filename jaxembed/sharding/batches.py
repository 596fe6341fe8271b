"""Deals a batch on the host out to the devices of a mesh."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxembed.data import packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import Capacity

if TYPE_CHECKING:
    from jaxembed.sharding.plan import ShardingPlan

type Shard = dict[str, np.ndarray]  # one device's values of each key


def split(
    mesh: jax.sharding.Mesh, batch: Any, capacity: Capacity, check: Callable[[Shard, int], None]
) -> Any:
    """`ShardingPlan.split`. `check` sees each device's ids and its number of samples."""
    devices, sharding = len(mesh.local_devices), jax.NamedSharding(mesh, jax.P(mesh.axis_names))

    def place(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(sharding, array)

    def samples_each(name: str, samples: int) -> int:
        if samples % devices:
            raise ValueError(
                f"`{name}` has {samples} samples, which {devices} devices cannot share equally; "
                f"pad it to {samples + -samples % devices}, with empty bags for ids."
            )
        return samples // devices

    def deal(path: Any, x: Any) -> Any:
        name, arrays = f"batch{jax.tree_util.keystr(path)}", jax.tree.leaves(x)
        if validation.is_traced(*arrays):
            raise TypeError(f"`{name}` is traced, but split works on the host; call it outside jit.")
        if not isinstance(x, Jagged | KeyedJagged):
            array = np.asarray(packing.as_array(name, x))
            if array.ndim == 0:
                raise ValueError(
                    f"`{name}` is a scalar, with no samples to split; pass it to the step apart."
                )
            packing.check_fits(name, array)
            samples_each(name, len(array))
            return place(array)
        if x.offsets.ndim != 1:
            raise ValueError(f"`{name}` has offsets of shape {x.offsets.shape}; split each batch just once.")
        if devices < mesh.size and (capacity is None or isinstance(capacity, str)):
            raise ValueError(
                f"`capacity` is {capacity!r}, but all processes must choose alike; pass an int that holds "
                "any one device's ids."
            )
        values, offsets = np.asarray(x.values), np.asarray(x.offsets)
        packing.check_offsets(offsets, len(values))
        keys = x.keys if isinstance(x, KeyedJagged) else ("",)
        samples = samples_each(name, (len(offsets) - 1) // len(keys))
        edges = offsets[np.arange(len(keys) * devices + 1) * samples]
        runs = np.split(values, edges)[1:-1]
        shards = [dict(zip(keys, runs[at::devices], strict=True)) for at in range(devices)]
        size = packing.choose_capacity(int(np.diff(edges).reshape(-1, devices).sum(0).max()), capacity)
        if isinstance(x, KeyedJagged) and values.dtype.kind in "iu" and values.ndim == 1:
            for shard in shards:
                check(shard, samples)
        lengths = np.diff(offsets).reshape(len(keys), devices, samples).swapaxes(0, 1).reshape(devices, -1)
        leaves = [
            np.stack([packing.join(list(shard.values()), size, values.dtype) for shard in shards]),
            np.pad(lengths.cumsum(1, np.int32), ((0, 0), (1, 0))),
        ]
        return jax.tree.unflatten(jax.tree.structure(x), map(place, leaves))

    return jax.tree.map_with_path(deal, batch, is_leaf=lambda x: isinstance(x, Jagged | KeyedJagged))


def check_room(plan: "ShardingPlan", shard: Shard, samples: int) -> None:
    """Refuses a device's ids if a lookup would find no room for them."""
    if plan._allowances is None:
        return
    devices = plan.mesh.size
    loads: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros(devices, int))
    for feature in plan._features:
        if (ids := shard.get(feature.input_key)) is not None:
            kind, owner, block = plan._homes[feature.table]
            if kind == "row" and devices > 1:
                good = ids[(ids >= 0) & (ids < plan._row_counts[feature.table])]
                loads[kind] += np.bincount(good.astype(np.int64) // block, minlength=devices)
            else:
                loads[kind][owner] += len(ids)
    for kind, counts in loads.items():
        if counts.max() > (room := plan._room(kind, samples)):
            raise ValueError(
                f"{counts.max():,} ids of one device go to one shard of the tables placed as {kind!r}, but "
                f"the plan has room for {room:,}. Multiply its `headroom` by {counts.max() / room:.3g} or "
                "more, or leave that out."
            )
