"""Expands the bags of a lookup with variable batch sizes to one row for each sample of a larger batch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.descriptors import PADDING_ID
from jaxembed.data import meshes, packing
from jaxembed.data.jagged import KeyedJagged, sizes_by_key
from jaxembed.data.validation import abridge, float_dtype, is_traced
from jaxembed.ops.jagged.gather import take_repeatedly
from jaxembed.tables import pipeline
from jaxembed.tables.base import TableSet, check_tables
from jaxembed.tables.matching import match
from jaxembed.tables.request import Options, Request
from jaxembed.tables.screening import Fault

_OF_ONE_BAG = Fault.BAD_ID | Fault.OVERFLOW | Fault.WEIGHT_LENGTHS  # these leave the other bags as they are


def expanded_lookup(
    tables: TableSet, options: Options, ids: Any, weights: Any, inverse_indices: Any, dtype: Any, decay: Any
) -> jax.Array:
    """Implements `lookup` with `inverse_indices`."""
    check_tables(tables)
    indices, faults = _checked(ids, meshes.gathered(inverse_indices))
    (readers, outputs), blocks = match(tables.layout, ids, options.features, True), dict[str, jax.Array]()
    for inputs in readers:  # a lookup with variable batch sizes takes one reader of each key
        names = [x.name for x in outputs if x in inputs]
        own = options._replace(form="lookup_variable_batch", features=names)
        request = pipeline.prepare(tables, own, ids, weights, faults=faults)
        pooled = pipeline.read(tables, request, jnp.float32, decay, options.checks.implementation)
        expanded = _expand(
            request, pooled, indices, faults, [inputs.index(x) for x in outputs if x in inputs]
        )
        blocks |= tables.by_feature(expanded, names).to_dict()
    return jnp.concatenate([blocks[x.name] for x in outputs], 1).astype(float_dtype("output_dtype", dtype))


def _checked(ids: Any, inverse_indices: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the indices as int32 `[keys, batch]`, and the `Fault` flag for any that are out of range."""
    if not isinstance(ids, KeyedJagged) or ids.offsets.ndim != 1:
        raise TypeError(
            f"With `inverse_indices`, `ids` must be one KeyedJagged, neither stacked nor split, but got "
            f"{ids!r:.80}. Otherwise, look the bags up and index the result."
        )
    count = len(ids.keys)
    sizes = sizes_by_key(ids).sum(1)
    if isinstance(inverse_indices, Mapping):
        indices, is_given = _by_key(ids.keys, inverse_indices), [key in inverse_indices for key in ids.keys]
    else:
        indices, is_given = packing.as_array("inverse_indices", inverse_indices), [True] * count
        if indices.ndim != 2 or indices.shape[0] != count:
            raise ValueError(
                f"`inverse_indices` has shape {indices.shape}, but `ids` has {count} keys. Pass "
                f"[{count}, batch] indices in the order of the keys, or a dict by key."
            )
        indices = _narrowed("inverse_indices", indices.reshape(-1)).reshape(indices.shape)
    sizes, batch = jnp.asarray(sizes, jnp.int32), indices.shape[1]
    is_outside = ((indices < PADDING_ID) | (indices >= sizes[:, None])).any(1)
    is_bad = jnp.where(np.array(is_given), is_outside, sizes != jnp.asarray(batch, jnp.int32))
    if not is_traced(is_bad) and is_bad.any():
        key, size = ids.keys[(at := int(is_bad.argmax()))], int(sizes[at])
        raise ValueError(
            f"`inverse_indices` has an index outside [0, {size}) for the key {key!r}, which has {size} bags. "
            "Count each key's bags from 0, and pad with -1."
            if is_given[at]
            else f"`inverse_indices` is for {batch} samples, but leaves out the key {key!r}, which has "
            f"{size} bags. Give it indices too."
        )
    return indices, Fault.INVERSE_INDICES.where(is_bad.any())


def _by_key(keys: tuple[str, ...], given: Mapping[str, Any]) -> jax.Array:
    """Stacks the indices of each key. A key without any has a bag for each sample."""
    if not given or not set(given) <= set(keys):
        raise ValueError(
            f"`inverse_indices` names {abridge(given)}, but must name some of the keys {abridge(keys)}."
        )
    names = {key: f"inverse_indices[{key!r}]" for key in given}
    rows = {key: _narrowed(names[key], packing.as_array(names[key], x)) for key, x in given.items()}
    lengths = {key: x.shape[0] for key, x in rows.items()}
    if len(sizes := set(lengths.values())) > 1:
        raise ValueError(
            f"`inverse_indices` has the lengths {lengths}; give each key one index for each sample."
        )
    own = jnp.arange(sizes.pop(), dtype=jnp.int32)
    return jnp.stack([rows.get(key, own) for key in keys])


def _narrowed(name: str, indices: Any) -> jax.Array:
    packing.check_index_vector(name, indices)
    if isinstance(indices, np.ndarray):
        packing.check_fits(name, indices)
    return packing.narrow_ids(indices)


def _expand(
    request: Request, blocks: jax.Array, indices: jax.Array, faults: jax.Array, order: list[int]
) -> jax.Array:
    """Returns `[batch, width]`, given the request's output in units and the keys' `order` in the result."""
    plan, batch = request.plan, indices.shape[1]
    assert request.variable_batch is not None
    edges, _, output_offsets = request.variable_batch
    units = [plan.shapes[plan.features[at].stack][1] // plan.unit for at in order]
    if not request.bags:
        output = jnp.zeros((batch, sum(units) * plan.unit), blocks.dtype)
    else:
        starts = output_offsets.at[edges[:-1, None] + indices].get(mode="clip")
        # Each unit of an output row belongs to one key, and lies some way along that key's bag.
        keys, along = np.repeat(order, units), np.concatenate([np.arange(x, dtype=np.int32) for x in units])
        positions, is_live = (starts.T[:, keys] + along[None]).ravel(), (indices.T[:, keys] >= 0).ravel()
        # This gather's gradient sums the samples of a bag in a fixed order.
        output = take_repeatedly(blocks, positions, is_live, "xla").reshape(batch, len(keys) * plan.unit)
    faults = faults if request.faults is None else request.faults[0] & ~int(_OF_ONE_BAG)
    return jnp.where(faults != 0, jnp.nan, output)
