"""Splits a host batch across the devices of a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxembed.data import packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import Capacity
from jaxembed.sharding.distribution import Distribution, ExchangeSizes


class Counted:
    """A split batch that carries its `ExchangeSizes` as static data, which `jit` sizes buffers by."""

    loads: ExchangeSizes

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = super().tree_flatten_with_keys()  # type: ignore[misc]
        return children, (static, self.loads)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Any:
        self = super().tree_unflatten(static[0], children)  # type: ignore[misc]
        vars(self).update(loads=static[1])
        return self


@jax.tree_util.register_pytree_with_keys_class
class CountedJagged(Counted, Jagged):
    pass


@jax.tree_util.register_pytree_with_keys_class
class CountedKeyedJagged(Counted, KeyedJagged):
    pass


def split(distribution: Distribution, batch: Any, capacity: Capacity) -> Any:
    """Implements `ShardingPlan.split`."""
    mesh = distribution.mesh
    devices, sharding = len(mesh.local_devices), jax.NamedSharding(mesh, jax.P(mesh.axis_names))

    def deal(path: Any, x: Any) -> Any:
        name = f"batch{jax.tree_util.keystr(path)}"
        if validation.is_traced(*jax.tree.leaves(x)):
            raise TypeError(f"`{name}` is traced, but split works on the host; call it outside jit.")
        if isinstance(x, Jagged | KeyedJagged):
            return _split_jagged(distribution, name, x, capacity)
        array = np.asarray(packing.as_array(name, x))
        if array.ndim == 0:
            raise ValueError(f"`{name}` is a scalar, with no samples to split; pass it to the step directly.")
        packing.check_fits(name, array)
        _samples_each(name, len(array), devices)
        return array

    dealt = jax.tree.map_with_path(deal, batch, is_leaf=lambda x: isinstance(x, Jagged | KeyedJagged))
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), dealt)


def _samples_each(name: str, samples: int, devices: int) -> int:
    if samples % devices:
        raise ValueError(
            f"`{name}` has {samples} samples, which {devices} devices cannot share equally; "
            f"pad it to {samples + -samples % devices}, with empty bags for ids."
        )
    return samples // devices


def _split_jagged(distribution: Distribution, name: str, x: Jagged | KeyedJagged, capacity: Capacity) -> Any:
    """Returns `x` with a leading device axis, still on the host."""
    devices, is_fixed = (
        len(distribution.mesh.local_devices),
        not (capacity is None or isinstance(capacity, str)),
    )
    if x.offsets.ndim != 1:
        raise ValueError(f"`{name}` has offsets of shape {x.offsets.shape}; split each batch just once.")
    if devices < distribution.mesh.size and not is_fixed:
        raise ValueError(
            f"`capacity` is {capacity!r}, but all processes must choose alike; pass an int that holds "
            "any one device's ids."
        )
    values, offsets = np.asarray(x.values), np.asarray(x.offsets)
    packing.check_offsets(offsets, len(values))
    keys, given = (x.keys, x.batch_sizes) if isinstance(x, KeyedJagged) else (("",), None)
    if given is None:
        sizes = np.full((len(keys), devices), _samples_each(name, (len(offsets) - 1) // len(keys), devices))
    elif (sizes := packing.checked_batch_sizes(given, len(keys), len(offsets) - 1)).shape[1] != devices:
        raise ValueError(
            f"`{name}` has `batch_sizes` for {sizes.shape[1]} ranks, but is split over {devices} devices; "
            "give it a rank for each device."
        )
    first_bags = packing.offsets_of(sizes.ravel())
    runs, lengths = np.split(values, offsets[first_bags])[1:-1], np.split(np.diff(offsets), first_bags)[1:-1]
    size = packing.choose_capacity(max(sum(map(len, runs[at::devices])) for at in range(devices)), capacity)
    bags = int(sizes.sum(0).max())
    if given is not None:  # the number of bags varies too
        bags = len(offsets) - 1 if is_fixed else packing.choose_capacity(bags, capacity)
    own_offsets = (packing.offsets_of(np.concatenate(lengths[at::devices])) for at in range(devices))
    children = (
        np.stack([packing.join(runs[at::devices], size, values.dtype) for at in range(devices)]),
        np.stack([np.pad(x, (0, bags + 1 - len(x)), "edge") for x in own_offsets]).astype(np.int32),
        None if given is None else sizes.T[..., None].astype(np.int32),
    )
    loads, has_headroom = None, distribution.ids_per_sample is not None
    if values.dtype.kind in "iu" and values.ndim == 1 and (has_headroom or not is_fixed):
        ids = [dict(zip(keys, runs[at::devices], strict=True)) for at in range(devices)]
        loads = _count(distribution, x, ids, -(-bags // len(keys)), size)
    static: Any = x.keys if isinstance(x, KeyedJagged) else x.key
    if loads is None:
        return (KeyedJagged if isinstance(x, KeyedJagged) else Jagged).tree_unflatten(static, children)
    counted = CountedKeyedJagged if isinstance(x, KeyedJagged) else CountedJagged
    return counted.tree_unflatten((static, loads), children)


def _count(
    distribution: Distribution, x: Any, ids: list[dict[str, np.ndarray]], samples: int, capacity: int
) -> ExchangeSizes | None:
    """Counts each device's `ids` by owner, and returns the `ExchangeSizes`.

    If the plan has a `headroom`, it returns None instead, and raises if a `KeyedJagged` exceeds the headroom.
    """
    if isinstance(x, KeyedJagged):
        features = [f for f in distribution.features if f.input_key in x.keys]
        readings = [[(f.table, f.input_key) for f in features]]
    # A `Jagged` may be read by any one feature, or by all the features that read its key.
    elif distribution.ids_per_sample is None:
        features = list(distribution.features)
        readings = [[(f.table, "") for f in features if f.input_key == x.key]]
        readings += [[(table, "")] for table in dict.fromkeys(f.table for f in features)]
    else:  # a headroom can be checked only if it is known which features will read these ids
        features = [
            f for f in distribution.features if f.input_key == x.key or len(distribution.features) == 1
        ]
        readings = [[(f.table, "") for f in features]]
    counts = [distribution.count(own, readings) for own in ids]
    if distribution.ids_per_sample is None:
        return distribution.loads(counts, features, capacity)
    for kind in (exchange for exchange in counts[0] if isinstance(exchange, str)):
        if (most := max(own[kind] for own in counts)) > (room := distribution.room(kind, samples, None)):
            raise ValueError(
                f"{most:,} ids of one device go to one shard of the tables placed as {kind!r}, but the plan "
                f"has room for {room:,}. Multiply its `headroom` by {most / room:.3g} or more, or "
                "plan without `headroom`."
            )
    return None
