"""Max pooling, built on the other forms of lookup so that it works for every kind of table.

The ids of the max-pooled features are read as in a sequence lookup, and the sender takes each bag's maximum.
The backward pass therefore logs an ordinary sequence lookup, whose gradient is zero except at the maxima.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxembed.backends.descriptors import PADDING_ID, UNREAD, LookupPlan
from jaxembed.ops.segments import row_of_each
from jaxembed.tables.request import Request, check_addressable


def read(request: Request, read_plain: Callable[[Request, Any], jax.Array], dtype: Any) -> jax.Array:
    """Returns the output of a request with max pooling. `read_plain(request, dtype)` serves one without."""
    assert request.in_maximum is not None
    plan = _sequence_plan(request)
    check_addressable(request.ids.shape[-1] * plan.width, plan.unit)
    sequence = dataclasses.replace(
        _keeping(request, request.in_maximum),
        offsets=request.run(_feature_offsets, ()),
        plan=plan,
        variable_batch=None,
        block_offsets=None,
        divisors=None,
    )
    rows = read_plain(sequence, jnp.dtype(jnp.float32))
    output = request.run(_maxima, (), rows).reshape(request.full_output_shape).astype(dtype)
    if plan.features.count(UNREAD) == request.plan.features.count(UNREAD):
        return output
    # The other features' read gives zeros in the columns of the max-pooled ones.
    return output + read_plain(_keeping(request, ~request.in_maximum), dtype)


def _sequence_plan(request: Request) -> LookupPlan:
    features = tuple(
        feature._replace(column=0) if spec and spec.pooling == "max" else UNREAD
        for feature, spec in zip(request.plan.features, request.inputs, strict=True)
    )
    shapes = request.plan.shapes
    return LookupPlan(features, shapes, max(shapes[x.stack][1] for x in features if x != UNREAD), False)


def _keeping(request: Request, kept: jax.Array) -> Request:
    """Returns a request in which all ids but those `kept` are padding, so that no key is counted twice."""
    keys = request.keys and request.keys._replace(tables=jnp.where(kept, request.keys.tables, 0))
    ids = jnp.where(kept, request.ids, PADDING_ID)
    return dataclasses.replace(request, ids=ids, keys=keys, in_maximum=None)


def _feature_offsets(_: Any, request: Request) -> jax.Array:
    return request.feature_offsets()


def _maxima(_: Any, request: Request, rows: jax.Array) -> jax.Array:
    """Returns one device's output, with each bag's maximum of `rows`, and zeros for the other features."""
    assert request.in_maximum is not None and request.divisors is not None
    (capacity, width), bags, plan = rows.shape, request.bags, request.plan
    bag = jnp.where(request.in_maximum, row_of_each(request.offsets, capacity), bags)
    values = lax.stop_gradient(jnp.where(jnp.isnan(rows), jnp.inf, rows))
    is_highest = values == jax.ops.segment_max(values, bag, bags).at[bag].get(mode="clip")
    # The first of equal values wins, as in PyTorch. Each number is then read once, so its gradient is no sum.
    positions = jnp.where(is_highest, lax.broadcasted_iota(jnp.int32, rows.shape, 0), capacity)
    first = jax.ops.segment_min(positions, bag, bags)
    maxima = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0) / request.divisors[:, None]

    dims = [0 if x == UNREAD else plan.shapes[x.stack][1] for x in _sequence_plan(request).features]
    if (variable := request.variable_batch) is None:
        by_feature, blocks, end = maxima.reshape(len(dims), bags // len(dims), width), [], 0
        for column, at in sorted((x.column, at) for at, x in enumerate(plan.features) if dims[at]):
            blocks.append(jnp.pad(by_feature[at, :, : dims[at]], ((0, 0), (column - end, 0))))
            end = column + dims[at]
        return jnp.pad(jnp.concatenate(blocks, 1), ((0, 0), (0, plan.width - end)))
    output = jnp.zeros(request.output_shape, jnp.float32)
    along = lax.broadcasted_iota(jnp.int32, (bags, width // plan.unit), 1)
    starts = variable.output_offsets[:, None]
    units = jnp.array(dims, jnp.int32)[variable.features] // plan.unit
    places = jnp.where((starts >= 0) & (along < units[:, None]), starts + along, output.shape[0])
    return output.at[places].add(maxima.reshape(*along.shape, plan.unit), mode="drop")
