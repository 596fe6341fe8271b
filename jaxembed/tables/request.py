"""Checks the arguments of a lookup, and reduces them to a plan and a few arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.descriptors import (
    PADDING_ID,
    UNREAD,
    Divisor,
    Entries,
    FeatureLayout,
    LookupPlan,
    VariableBatch,
)
from jaxembed.backends.formats import PackedRows
from jaxembed.data import packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.packing import narrow_ids
from jaxembed.data.specs import FeatureSpec
from jaxembed.data.validation import float_dtype
from jaxembed.ops import lookup as ops
from jaxembed.ops.jagged.layout import packed, without_padding
from jaxembed.ops.segments import row_of_each, segment_sum, spread
from jaxembed.sharding.placement import Spread
from jaxembed.tables import batch_sizes as sizing
from jaxembed.tables.base import TableSet
from jaxembed.tables.cached import SlotIds, is_stale, refuse_offloaded, stamp_of_ids, values_for
from jaxembed.tables.layout import Layout
from jaxembed.tables.matching import Ids, Inputs, match, only_reader, repeat_keys
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.screening import Checks, Fault, Given, screen
from jaxembed.tables.storage import Tables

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
    plan: LookupPlan = dataclasses.field(metadata={"static": True})
    inputs: Inputs = dataclasses.field(metadata={"static": True})
    variable_batch: VariableBatch | None = None  # for variable batch sizes
    # What each bag's sum is divided by, or in a sequence lookup, each id's row. A fault makes it NaN.
    divisors: jax.Array | None = None
    faults: jax.Array | None = None  # [1]: every `Fault` that was found
    decay: jax.Array | None = None  # scales each id's row as it is read, but not that row's gradient
    # With this, the arrays have an axis of devices before their last, and the plan is for one's own stacks.
    spread: Spread | None = dataclasses.field(default=None, metadata={"static": True})
    samples: int = dataclasses.field(
        default=0, metadata={"static": True}
    )  # of the batch that it was made for

    @property
    def bags(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def output_shape(self) -> tuple[int, int]:
        if self.plan.flat_rows is not None:
            return self.plan.flat_rows, self.plan.width
        return (self.bags // len(self.inputs) if self.plan.pooled else self.ids.shape[-1], self.plan.width)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.bags, self.ids.size, self.output_shape[0])

    @property
    def id_weights(self) -> jax.Array | None:
        """What each id's row is multiplied by, before its bag's divisor."""
        if self.decay is None:
            return self.weights
        return self.decay if self.weights is None else self.weights * self.decay

    @property
    def is_faulty(self) -> jax.Array:
        return jnp.array(False) if self.faults is None else (self.faults != 0).any()

    def feature_offsets(self) -> jax.Array:
        """Where each input's ids start, and where the last one's stop."""
        if self.variable_batch is None:
            return self.offsets[:: self.bags // len(self.inputs)]
        return self.offsets[self.variable_batch.edges]

    def entries(self, implementation: str | None, unless_faulty: bool = False) -> Entries:
        divisors = self.divisors if self.plan.divides else None
        operands = (
            self.ids,
            self.offsets,
            self.id_weights,
            divisors,
            self.variable_batch,
            self.faults if unless_faulty else None,
        )
        return ops.locate(*operands, plan=self.plan, implementation=implementation)

    def run(self, function: Callable[..., Any], stored: Sequence[Any], *own: Any, **static: Any) -> Any:
        """`function(stored, self, *own)`, on each device if the request is spread."""
        if self.spread is None:
            return function(stored, self, *own, **static)
        return self.spread.map(function, stored, self, *own, **static)


def request_for(
    layout: Layout,
    ids: Ids,
    weights: Any,
    features: Iterable[str] | None,
    pooled: bool,
    checks: Checks,
    stamp: jax.Array | None = None,
) -> Request:
    """The request for these arguments of `lookup` or `lookup_sequence`, on tables that have this `stamp`."""
    _check_ids(ids)
    copies, outputs = match(layout, ids, features, pooled)
    inputs = copies[0] if pooled else only_reader(copies, "lookup_sequence")
    buffers = [values_for(layout, ids, readers) for readers in copies]
    batch, extra = divmod(len(ids.offsets) - 1, len(inputs))
    if extra:
        raise ValueError(
            f"`ids` has {len(ids.offsets) - 1} bags, which is not a multiple of the {len(inputs)} features. "
            "Pass every feature's bags in turn, or a KeyedJagged, or choose features with `features=`."
        )
    values, offsets = buffers[0], jnp.asarray(ids.offsets, jnp.int32)
    loaded = stamp_of_ids(ids, layout)
    stale = None if loaded is None or stamp is None else Fault.STALE_SLOTS.where(is_stale(loaded, stamp))
    given, keys = Given(offsets, _own_offsets(weights, ids), stale), tuple(range(len(inputs)))
    weights = None if weights is None else flat_weights(weights, ids)
    if len(copies) > 1:
        if weights is not None:  # the padding will lie in a bag, where a NaN would reach the gradient
            weights = jnp.tile(without_padding(packed(weights, offsets)), len(copies))
        values, (inputs, keys, offsets) = jnp.concatenate(buffers), repeat_keys(copies, offsets, len(values))
    plan = _plan(layout, inputs, outputs, pooled, weights is not None)
    offsets = offsets[::batch] if batch and not pooled else offsets
    request = Request(values, offsets, None, plan, inputs, samples=batch)
    check_addressable(request.output_shape[0] * plan.width, plan.unit)
    return _with_weights(_screened(request, given, keys, ids.capacity, checks), weights)


def make_variable_request(
    tables: TableSet,
    ids: Ids,
    batch_sizes: Any,
    weights: Any,
    features: Iterable[str] | None,
    capacity: Any,
    checks: Checks,
) -> tuple[Request, jax.Array, int]:
    """The request for `lookup_variable_batch`, the offsets of the output's blocks, and its capacity."""
    check_tables(tables)
    if None not in tables.layout.banks:
        raise TypeError(
            "`tables` is sharded, which needs one batch size for all features. Pad them with empty bags, "
            "and call lookup."
        )
    _check_ids(ids)
    if isinstance(ids, KeyedJagged):
        raise TypeError(
            "`ids` is a KeyedJagged, whose keys all have one batch size. Pass a Jagged of every feature's "
            "bags in turn, as from Jagged.from_lists(user_bags + item_bags)."
        )
    copies, outputs = match(tables.layout, ids, features, pooled=True)
    inputs = only_reader(copies, "lookup_variable_batch")
    refuse_offloaded(
        tables.layout, (f.table for f in outputs), "pad their features to one batch size, and call lookup"
    )
    plan = _plan(tables.layout, inputs, outputs, True, weights is not None)
    dims, bags = tuple(plan.shapes[slot.stack][1] for slot in plan.features), len(ids.offsets) - 1
    sizes, capacity = sizing.check(batch_sizes, dims, bags, capacity)
    variable_batch, blocks, sizes_fit = sizing.lay_out(sizes, dims, plan.unit, bags, capacity)
    slots = tuple(slot._replace(column=0) for slot in plan.features)
    plan = dataclasses.replace(plan, features=slots, width=plan.unit, flat_rows=-(-capacity // plan.unit))
    # The bags after the last are emptied, so that their ids and weights are ordinary padding.
    kept = jnp.minimum(jnp.arange(bags + 1), variable_batch.edges[-1])
    flat = None if weights is None else flat_weights(weights, ids)
    offsets, weight_offsets = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.int32)[kept], (ids.offsets, _own_offsets(weights, ids))
    )
    request = Request(narrow_ids(ids.values), offsets, None, plan, inputs, variable_batch)
    given = Given(offsets, weight_offsets, Fault.BATCH_SIZES.where(~sizes_fit))
    return _with_weights(_screened(request, given, (), ids.capacity, checks), flat), blocks, capacity


def _screened(
    request: Request, given: Given, keys: tuple[int, ...], capacity: int, checks: Checks
) -> Request:
    if not request.bags:
        return request
    operands = request.ids, request.offsets, request.variable_batch, given
    divisors, faults = screen(*operands, plan=request.plan, keys=keys, capacity=capacity, checks=checks)
    return dataclasses.replace(request, divisors=divisors, faults=faults)


def _own_offsets(weights: Any, ids: Ids) -> jax.Array | None:
    """The offsets of weights that were packed apart from the ids."""
    is_packed = isinstance(weights, Jagged | KeyedJagged) and weights.offsets is not ids.offsets
    return weights.offsets if is_packed else None


def _with_weights(request: Request, weights: jax.Array | None) -> Request:
    if weights is None:
        return request
    divided = any(f is not None and f.pooling in _DIVIDED_BY_WEIGHTS for f in request.inputs)
    if request.plan.pooled and request.bags and divided:
        weights = _normalize(weights, request)
    return dataclasses.replace(request, weights=weights)


def check_addressable(size: int, unit: int) -> None:
    """Refuses outputs whose places do not fit in int32."""
    if size // unit >= 2**31:
        raise ValueError(
            f"The lookup's output has {size:,} numbers, past the limit of 2**31 times {unit}, the greatest "
            "common divisor of the dims. Use smaller batches, or dims with a larger common divisor."
        )


def check_tables(tables: Any) -> None:
    if not isinstance(tables, Tables | QuantizedTables):
        raise TypeError(
            f"`tables` must be a Tables, but got {type(tables).__name__}; "
            "make one with Tables.create or Tables.from_arrays, or for NNX, pass bags.tables."
        )
    validation.check_not_donated("tables", tables.stacks)
    shapes = tuple(stack.shape for stack in tables.stacks)
    expected = (tables.layout if isinstance(tables, Tables) else tables.stored).shapes
    if shapes != expected:
        raise ValueError(
            f"`tables` holds arrays of shapes {shapes}, but its specs call for {expected}. "
            "Do not slice or split its leaves; build other tables with Tables.from_arrays."
        )
    for stack in tables.stacks:
        if not isinstance(stack, PackedRows):
            float_dtype("tables", stack.dtype)
        elif not stack.is_whole:
            held = ", ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(stack))
            raise TypeError(
                f"`tables` holds {held}, which are not {stack.format} rows of {stack.dim}. Do not cast or "
                "slice its leaves, or replace them with those of another format."
            )


def _check_ids(ids: Any) -> None:
    if not isinstance(ids, Jagged | KeyedJagged):
        raise TypeError(
            f"`ids` must be a Jagged or a KeyedJagged, but got {type(ids).__name__}; "
            "pack it with a Packer, KeyedJagged.from_dict, Jagged.from_lists, Jagged.from_padded or "
            "Jagged(values, offsets)."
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


@functools.lru_cache(maxsize=256)
def _plan(
    layout: Layout, inputs: Inputs, outputs: tuple[FeatureSpec, ...], pooled: bool, weighted: bool
) -> LookupPlan:
    slots: dict[FeatureSpec | None, FeatureLayout] = {None: UNREAD}
    width = 0
    for feature in outputs:
        table, stack, first_row = layout.positions[feature.table]
        divides = pooled and not (weighted and feature.pooling in _DIVIDED_BY_WEIGHTS)
        divisor = _DIVISORS[feature.pooling] if divides else Divisor.ONE
        slots[feature] = FeatureLayout(stack, first_row, table.rows, width if pooled else 0, divisor)
        width = width + table.dim if pooled else max(width, table.dim)
    return LookupPlan(tuple(slots[feature] for feature in inputs), layout.shapes, width, pooled)


def flat_weights(weights: Any, ids: Ids) -> jax.Array:
    if isinstance(weights, SlotIds):
        raise TypeError("`weights` held integers, which TableCache.load took for ids; pack them as floats.")
    if isinstance(weights, Mapping):
        raise TypeError("`weights` is a dict; pack it as `ids` was, with KeyedJagged.from_dict.")
    if isinstance(weights, Jagged | KeyedJagged):
        keys = [getattr(x, "keys", None) for x in (weights, ids)]
        same = keys[0] == keys[1] and weights.offsets.shape == ids.offsets.shape
        if (
            same
            and weights.offsets is not ids.offsets
            and not validation.is_traced(weights.offsets, ids.offsets)
        ):
            same = np.array_equal(weights.offsets, ids.offsets)
        if not same:
            raise ValueError(
                f"`weights` must have the keys and row lengths of `ids`, but got {weights!r} for {ids!r}; "
                "pack both the same way."
            )
        weights = weights.values
    weights = packing.as_array("weights", weights)
    if weights.shape != ids.values.shape:
        raise ValueError(
            f"`weights` has shape {weights.shape} but `ids.values` has {ids.values.shape}; "
            "pass one weight per id, padded to the same capacity."
        )
    return jnp.asarray(weights, jnp.float32)


def _normalize(weights: jax.Array, request: Request) -> jax.Array:
    """Divides the weights of "weighted_mean" and "sqrtn" bags by their total or their norm."""
    offsets, inputs, bags = request.offsets, request.inputs, request.bags

    def bags_with(pooling: str) -> jax.Array:
        slots = jnp.array([f is not None and f.pooling == pooling for f in inputs])
        if request.variable_batch is None:
            return jnp.repeat(slots, bags // len(inputs))
        return slots[request.variable_batch.features]

    by_norm = bags_with("sqrtn")
    divided = by_norm | bags_with("weighted_mean")
    bag = row_of_each(offsets, len(weights))
    weights = jnp.where((bag < bags) & (request.ids != PADDING_ID), weights, 0)
    totals = segment_sum(jnp.where(spread(by_norm, bag, bags), weights * weights, weights), bag, bags)
    safe = jnp.where(divided & (totals != 0), totals, 1)
    scales = 1 / jnp.where(by_norm, jnp.sqrt(jnp.where(by_norm, safe, 1)), safe)
    return weights * spread(jnp.where(divided & (totals == 0), 0, scales), bag, bags)
