"""Checks the arguments of a lookup, and reduces them to a plan and three arrays."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed import packing
from jaxembed.jagged import Jagged, KeyedJagged
from jaxembed.ops import lookup as ops
from jaxembed.ops.segments import row_of_each, segment_sum, spread
from jaxembed.plan import UNREAD, Divisor, Entries, Plan, Slot
from jaxembed.tables.specs import FeatureSpec, Layout, abridge
from jaxembed.tables.storage import Tables, float_dtype

type Ids = Jagged | KeyedJagged
type Inputs = tuple[FeatureSpec | None, ...]  # in the order of the ids; None for a key that is not read

_DIVISORS = {
    "sum": Divisor.ONE,
    "mean": Divisor.LENGTH,
    "weighted_mean": Divisor.LENGTH,
    "sqrtn": Divisor.ROOT_OF_LENGTH,
}
_DIVIDED_BY_WEIGHTS = ("weighted_mean", "sqrtn")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """What a lookup reads. In a sequence lookup each feature is a single bag."""

    ids: jax.Array
    offsets: jax.Array
    weights: jax.Array | None
    plan: Plan = dataclasses.field(metadata={"static": True})
    inputs: Inputs = dataclasses.field(metadata={"static": True})

    @property
    def batch(self) -> int:
        return (self.offsets.shape[-1] - 1) // len(self.inputs)

    @property
    def output_shape(self) -> tuple[int, int]:
        return (self.batch if self.plan.pooled else self.ids.shape[-1], self.plan.width)

    @property
    def is_empty(self) -> bool:
        return self.batch == 0 or self.ids.size == 0

    def entries(self, implementation: str | None) -> Entries:
        return ops.locate(self.ids, self.offsets, self.weights, plan=self.plan, implementation=implementation)


def make_request(
    tables: Tables, ids: Ids, weights: Any, features: Iterable[str] | None, pooled: bool
) -> Request:
    """The request for these arguments of `lookup` or `lookup_sequence`."""
    _check_tables(tables)
    _check_ids(ids)
    inputs, outputs = _match(tables.layout, ids, features, pooled)
    batch, extra = divmod(len(ids.offsets) - 1, len(inputs))
    if extra:
        raise ValueError(
            f"`ids` has {len(ids.offsets) - 1} bags, which is not a multiple of the {len(inputs)} features. "
            "Pass every feature's bags in turn, or a KeyedJagged, or choose features with `features=`."
        )
    plan = _plan(tables.layout, inputs, outputs, pooled, weights is not None)
    values, offsets = jnp.asarray(ids.values), jnp.asarray(ids.offsets, jnp.int32)
    if values.dtype.itemsize > 4:
        values = jnp.where(values.astype(jnp.int32) == values, values.astype(jnp.int32), -1)
    if not pooled and batch:
        offsets = offsets[::batch]
    if weights is not None:
        weights = _flat_weights(weights, ids)
        if pooled and batch and any(f.pooling in _DIVIDED_BY_WEIGHTS for f in outputs):
            weights = _normalize(weights, offsets, inputs)
    request = Request(values.astype(jnp.int32), offsets, weights, plan, inputs)
    check_addressable(request.output_shape[0] * plan.width, plan.unit)
    return request


def check_addressable(size: int, unit: int) -> None:
    """Refuses outputs whose places do not fit in int32."""
    if size // unit >= 2**31:
        raise ValueError(
            f"The lookup's output has {size:,} numbers, past the limit of 2**31 times {unit}, the greatest "
            "common divisor of the dims. Use smaller batches, or dims with a larger common divisor."
        )


def _check_tables(tables: Any) -> None:
    if not isinstance(tables, Tables):
        raise TypeError(
            f"`tables` must be a Tables, but got {type(tables).__name__}; "
            "make one with Tables.create or Tables.from_arrays."
        )
    shapes = tuple(stack.shape for stack in tables.stacks)
    if shapes != tables.layout.shapes:
        raise ValueError(
            f"`tables` holds arrays of shapes {shapes}, but its specs call for {tables.layout.shapes}. "
            "Do not slice or split its leaves; build other tables with Tables.from_arrays."
        )
    for stack in tables.stacks:
        float_dtype("tables", stack.dtype)


def _check_ids(ids: Any) -> None:
    if not isinstance(ids, Jagged | KeyedJagged):
        raise TypeError(
            f"`ids` must be a Jagged or a KeyedJagged, but got {type(ids).__name__}; "
            "pack it with KeyedJagged.from_dict, Jagged.from_lists or Jagged.from_padded."
        )
    if not jnp.issubdtype(ids.values.dtype, jnp.integer):
        raise TypeError(
            f"`ids` must hold integers, but has dtype {ids.values.dtype}. "
            "Floats lose the low digits of large ids, so read ids as integers from the start."
        )
    if ids.values.ndim != 1 or ids.offsets.ndim != 1:
        raise ValueError(
            f"`ids` must have one-dimensional values and offsets, but has shapes {ids.values.shape} and "
            f"{ids.offsets.shape}. For a stack of batches, use jax.vmap or jax.lax.scan."
        )


def _match(
    layout: Layout, ids: Ids, names: Iterable[str] | None, pooled: bool
) -> tuple[Inputs, tuple[FeatureSpec, ...]]:
    """The features in the order of the input, and in the order of the output."""
    known = {feature.name: feature for feature in layout.features}
    if names is None:
        chosen = ids.keys if isinstance(ids, KeyedJagged) and not pooled else tuple(known)
    else:
        chosen = () if isinstance(names, str) else tuple(names)
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"`features` must be a list of one or more distinct names, but got {names!r}.")
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"`{'ids' if names is None else 'features'}` names {abridge(unknown)}, but the tables' features "
            f"are {abridge(known)}. Choose among those with `features=`."
        )
    outputs = tuple(known[name] for name in chosen)
    if isinstance(ids, Jagged):
        return outputs, outputs
    keys, wanted = set(ids.keys), set(chosen)
    if missing := [name for name in chosen if name not in keys]:
        raise ValueError(
            f"`ids` has no key for the features {abridge(missing)}; its keys are {abridge(ids.keys)}. "
            "Add them, or look up fewer features with `features=`."
        )
    return tuple(known[key] if key in wanted else None for key in ids.keys), outputs


@functools.lru_cache(maxsize=256)
def _plan(
    layout: Layout, inputs: Inputs, outputs: tuple[FeatureSpec, ...], pooled: bool, weighted: bool
) -> Plan:
    slots: dict[FeatureSpec | None, Slot] = {None: UNREAD}
    width = 0
    for feature in outputs:
        table, stack, first_row = layout.positions[feature.table]
        divides = pooled and not (weighted and feature.pooling in _DIVIDED_BY_WEIGHTS)
        divisor = _DIVISORS[feature.pooling] if divides else Divisor.ONE
        slots[feature] = Slot(stack, first_row, table.rows, width if pooled else 0, divisor)
        width = width + table.dim if pooled else max(width, table.dim)
    return Plan(tuple(slots[feature] for feature in inputs), layout.shapes, width, pooled)


def _flat_weights(weights: Any, ids: Ids) -> jax.Array:
    if isinstance(weights, Jagged | KeyedJagged):
        keys = [getattr(x, "keys", None) for x in (weights, ids)]
        same = keys[0] == keys[1] and weights.offsets.shape == ids.offsets.shape
        if (
            same
            and weights.offsets is not ids.offsets
            and not packing.is_traced(weights.offsets, ids.offsets)
        ):
            same = np.array_equal(weights.offsets, ids.offsets)
        if not same:
            raise ValueError(
                f"`weights` must have the keys and row lengths of `ids`, but got {weights!r} for {ids!r}; "
                "pack both the same way."
            )
        weights = weights.values
    elif not isinstance(weights, jax.Array):
        weights = packing.as_numbers("weights", weights)
    if weights.shape != ids.values.shape:
        raise ValueError(
            f"`weights` has shape {weights.shape} but `ids.values` has {ids.values.shape}; "
            "pass one weight per id, padded to the same capacity."
        )
    return jnp.asarray(weights, jnp.float32)


def _normalize(weights: jax.Array, offsets: jax.Array, inputs: Inputs) -> jax.Array:
    """Divides the weights of "weighted_mean" and "sqrtn" bags by their total or their norm."""
    bags = len(offsets) - 1

    def bags_with(pooling: str) -> jax.Array:
        return jnp.repeat(
            np.array([f is not None and f.pooling == pooling for f in inputs]), bags // len(inputs)
        )

    by_norm = bags_with("sqrtn")
    divided = by_norm | bags_with("weighted_mean")
    bag = row_of_each(offsets, len(weights))
    weights = jnp.where(bag < bags, weights, 0)
    totals = segment_sum(jnp.where(spread(by_norm, bag, bags), weights * weights, weights), bag, bags)
    safe = jnp.where(divided & (totals != 0), totals, 1)
    scales = 1 / jnp.where(by_norm, jnp.sqrt(jnp.where(by_norm, safe, 1)), safe)
    return weights * spread(jnp.where(divided & (totals == 0), 0, scales), bag, bags)
