"""The first stage of a lookup: checks its arguments, and reduces them to a plan and a few arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends.buckets import Keys
from jaxembed.backends.descriptors import (
    PADDING_ID,
    UNREAD,
    Divisor,
    Entries,
    FeatureLayout,
    LookupPlan,
    VariableBatch,
)
from jaxembed.data import packing, validation
from jaxembed.data.jagged import Jagged, KeyedJagged, sizes_by_key
from jaxembed.data.packing import Capacity, narrow_ids
from jaxembed.data.specs import FeatureSpec
from jaxembed.ops import lookup as ops
from jaxembed.ops.jagged.layout import packed, without_padding
from jaxembed.ops.segments import row_of_each, segment_broadcast, segment_sum
from jaxembed.ops.sort import sorted_entries
from jaxembed.tables import batch_sizes as sizing
from jaxembed.tables.layout import Layout
from jaxembed.tables.matching import Ids, Inputs, match, only_reader, repeat_keys
from jaxembed.tables.placement import ONE_DEVICE, Placement
from jaxembed.tables.screening import Checks, Fault, Given, screen

_DIVISORS = {
    "sum": Divisor.ONE,
    "mean": Divisor.LENGTH,
    "weighted_mean": Divisor.LENGTH,
    "sqrtn": Divisor.ROOT_OF_LENGTH,
    "max": Divisor.ONE,
}
_DIVIDED_BY_WEIGHTS = ("weighted_mean", "sqrtn")


class Options(NamedTuple):
    """The arguments of a lookup that are not arrays."""

    form: Literal["lookup", "lookup_sequence", "lookup_variable_batch"]
    features: Any  # the names, in a tuple, or None
    checks: Checks
    capacity: Capacity = None  # of the output, for variable batch sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A lookup's ids, offsets and weights, with its static plan.

    The *sender* of a request is the device that holds the batch. For sharded tables, routing turns the
    sender's request into requests to the *owners* of the rows, each for one sharding group. If each device
    has its own request, the arrays have a device axis before their last axis. In a sequence lookup each
    feature is a single bag.
    """

    ids: jax.Array
    offsets: jax.Array
    weights: jax.Array | None
    plan: LookupPlan = jax.tree.static()
    inputs: Inputs = jax.tree.static()
    variable_batch: VariableBatch | None = None
    block_offsets: jax.Array | None = None  # of the output, for variable batch sizes
    # What each bag's sum is divided by, or in a sequence lookup, each id's row. A fault makes it NaN.
    divisors: jax.Array | None = None
    faults: jax.Array | None = None  # [1]: the bitwise OR of every `Fault` that was found
    decay: jax.Array | None = None  # scales each id's row as it is read, but not that row's gradient
    keys: Keys | None = None  # the raw keys, if this is a sender's request that reads managed tables
    # If a feature is max-pooled, this marks its ids, except for padding and for ids outside the table.
    in_maximum: jax.Array | None = None
    # `ids` repeats the batch's ids once for each entry here. An entry has the feature that reads each key.
    readers: tuple[Inputs, ...] = jax.tree.static(default=())
    samples: int = jax.tree.static(default=0)  # the batch size; if variable, the mean bags per input
    capacity: int = jax.tree.static(default=0)  # of the output, for variable batch sizes
    placement: Placement = jax.tree.static(default=ONE_DEVICE)  # the devices that run the request
    # Whether the request has been sent to the owners. Its plan then describes their shards.
    is_routed: bool = jax.tree.static(default=False)
    # Bounds on the ids that one device sends to another, if `ShardingPlan.split` counted them.
    loads: Any = jax.tree.static(default=None)

    @property
    def bags(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def output_shape(self) -> tuple[int, int]:
        """The shape of the output on one device."""
        if self.plan.flat_rows is not None:
            return self.plan.flat_rows, self.plan.width
        return (self.bags // len(self.inputs) if self.plan.pooled else self.ids.shape[-1], self.plan.width)

    @property
    def is_split(self) -> bool:
        """Whether this is a sender's request for a split batch, in which each device has its own samples."""
        return self.placement.kind == "batch"

    @property
    def joins_samples(self) -> bool:
        """Whether the output has one row per sample, so that the devices' outputs can be concatenated."""
        return self.plan.pooled and self.variable_batch is None

    @property
    def full_output_shape(self) -> tuple[int, ...]:
        """The shape of the output on all devices."""
        (rows, width), devices = self.output_shape, self.ids.shape[:-1]
        is_joined = self.joins_samples and not self.is_routed
        return (math.prod(devices) * rows, width) if is_joined else (*devices, rows, width)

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

    def bare(self) -> Self:
        """Returns this request without its weights and divisors."""
        return dataclasses.replace(self, weights=None, divisors=None)

    def feature_offsets(self) -> jax.Array:
        """Returns the offset of each input's first id, followed by the end of the last input's ids."""
        if self.variable_batch is None:
            return _every(self.offsets, self.bags // len(self.inputs), len(self.inputs))
        return self.offsets[self.variable_batch.edges]

    def feature_of_each_id(self) -> jax.Array:
        """Returns the index of each id's input. Padding gets the nearest input."""
        positions = jnp.arange(self.ids.shape[0], dtype=jnp.int32)
        return jnp.searchsorted(self.feature_offsets()[1:-1], positions, side="right", method="scan_unrolled")

    def entries(self, implementation: str | None, unless_faulty: bool = False) -> Entries:
        faults = self.faults if unless_faulty else None
        return ops.locate(*self._bags(), faults, plan=self.plan, implementation=implementation)

    def sorted_entries(self, implementation: str | None) -> Entries:
        """Returns the entries in the order of their keys. If the request is faulty, they read no row."""
        return sorted_entries(*self._bags(), self.faults, plan=self.plan, implementation=implementation)

    def _bags(self) -> tuple[Any, ...]:
        divisors = self.divisors if self.plan.divides else None
        return self.ids, self.offsets, self.id_weights, divisors, self.variable_batch

    def run(self, function: Callable[..., Any], stored: Sequence[Any], *own: Any, **static: Any) -> Any:
        """Calls `function(stored, self, *own)` on each device of the request's placement."""
        return self.placement.map(function, stored, self, *own, **static)


def _every(offsets: jax.Array, step: int, count: int) -> jax.Array:
    """Returns `offsets[::step]`, which has `count + 1` entries. A slice cannot have a symbolic step."""
    return offsets[jnp.arange(count + 1) * step] if validation.is_symbolic(step) else offsets[::step]


def make_request(
    layout: Layout, options: Options, ids: Ids, weights: Any, batch_sizes: Any, faults: jax.Array | None
) -> Request:
    """Returns the sender's request, with ids not yet mapped to rows. `faults` come from the id map."""
    _check_ids(ids)
    readers, outputs = match(layout, ids, options.features, options.form != "lookup_sequence")
    inputs = readers[0] if options.form == "lookup" else only_reader(readers, options.form)
    offsets, keys = jnp.asarray(ids.offsets, jnp.int32), tuple(range(len(inputs)))
    values, given = narrow_ids(ids.values), Given(offsets, _own_offsets(weights, ids), faults)
    weights = None if weights is None else flat_weights(weights, ids)
    if options.form != "lookup_variable_batch":
        batch = _batch_size(ids, len(inputs))
    else:
        batch = -(-(offsets.shape[0] - 1) // len(inputs))
    if len(readers) > 1:
        if weights is not None:  # repeating puts padding inside a bag, where a NaN would reach the gradient
            weights = jnp.tile(without_padding(packed(weights, offsets)), len(readers))
        values, (inputs, keys, offsets) = (
            jnp.tile(values, len(readers)),
            repeat_keys(readers, offsets, values.shape[0]),
        )
    plan = _plan(layout, inputs, outputs, options.form != "lookup_sequence", weights is not None)
    offsets = _every(offsets, batch, len(inputs)) if batch and not plan.pooled else offsets
    request = Request(values, offsets, None, plan, inputs, readers=tuple(readers), samples=batch)
    if options.form == "lookup_variable_batch":
        sizes, capacity = _batch_sizes(ids, batch_sizes), options.capacity
        if batch_sizes is None and capacity in (None, "bucket") and validation.is_traced(sizes):
            widest = max(plan.shapes[at][1] for at in plan.stacks_read)
            # Without `batch_sizes` in the batch, the sizes are traced only because they are symbolic.
            capacity = (
                batch * plan.width if getattr(ids, "batch_sizes", None) is None else request.bags * widest
            )
        request, given = _with_batch_sizes(request, given, sizes, capacity)
    check_addressable(math.prod(request.output_shape), plan.unit)
    if validation.is_symbolic(rows := request.output_shape[0]):  # the same limit, checked when it is called
        too_large = Fault.OVERFLOW.where(jnp.int32(rows) > (2**31 - 1) // (request.plan.width // plan.unit))
        given = given._replace(faults=too_large if given.faults is None else too_large | given.faults)
    request = _screened(request, given, keys, ids.capacity, options.checks)
    return _with_weights(_with_maximum_marks(request), weights)


def _batch_size(ids: Ids, features: int) -> int:
    if isinstance(ids, KeyedJagged):
        return ids.batch_size
    if (bags := ids.offsets.shape[0] - 1) % features:
        raise ValueError(
            f"`ids` has {bags} bags, which is not a multiple of the {features} features. "
            "Pass every feature's bags in turn, or a KeyedJagged, or choose features with `features=`."
        )
    return bags // features


def _batch_sizes(ids: Ids, given: Any) -> Any:
    if isinstance(ids, KeyedJagged) == (given is not None):
        raise TypeError(
            "Pass `ids` as a KeyedJagged that has its own `batch_sizes`, or as a Jagged of every feature's "
            f"bags in turn, with `batch_sizes`; but got a {type(ids).__name__} and {given!r:.80}."
        )
    if not isinstance(ids, KeyedJagged):
        return given
    return sizes_by_key(ids)


def _with_batch_sizes(
    request: Request, given: Given, batch_sizes: Any, capacity: Any
) -> tuple[Request, Given]:
    plan, bags = request.plan, request.bags
    dims = tuple(0 if x == UNREAD else plan.shapes[x.stack][1] for x in plan.features)
    order = tuple(sorted(np.flatnonzero(dims).tolist(), key=lambda at: plan.features[at].column))
    sizes, capacity = sizing.check(batch_sizes, dims, bags, capacity)
    variable_batch, block_offsets, sizes_fit = sizing.lay_out(sizes, dims, order, plan.unit, bags, capacity)
    features = tuple(x._replace(column=0) for x in plan.features)
    plan = dataclasses.replace(plan, features=features, width=plan.unit, flat_rows=-(-capacity // plan.unit))
    # Bags beyond the sum of the batch sizes are emptied, so that their ids and weights are ordinary padding.
    kept = jnp.minimum(jnp.arange(bags + 1, dtype=jnp.int32), variable_batch.edges[-1])
    offsets, weight_offsets = jax.tree.map(lambda x: jnp.asarray(x, jnp.int32)[kept], given[:2])
    faults = Fault.BATCH_SIZES.where(~sizes_fit) | (0 if given.faults is None else given.faults)
    request = dataclasses.replace(
        request,
        offsets=offsets,
        plan=plan,
        variable_batch=variable_batch,
        block_offsets=block_offsets,
        capacity=capacity,
    )
    return request, Given(offsets, weight_offsets, faults)


def _screened(
    request: Request, given: Given, keys: tuple[int, ...], capacity: int, checks: Checks
) -> Request:
    if not request.bags:
        return request
    operands = request.ids, request.offsets, request.variable_batch, given
    divisors, faults = screen(*operands, plan=request.plan, keys=keys, capacity=capacity, checks=checks)
    return dataclasses.replace(request, divisors=divisors, faults=faults)


def _with_maximum_marks(request: Request) -> Request:
    pairs = zip(request.plan.features, request.inputs, strict=True)
    row_counts = [x.rows if spec and spec.pooling == "max" else 0 for x, spec in pairs]
    if not (request.plan.pooled and any(row_counts)) or request.is_empty:
        return request
    rows = jnp.array(row_counts, jnp.int32)[request.feature_of_each_id()]
    return dataclasses.replace(request, in_maximum=(request.ids >= 0) & (request.ids < rows))


def _own_offsets(weights: Any, ids: Ids) -> jax.Array | None:
    """Returns the offsets of `weights` if they were packed separately from the ids, and otherwise None."""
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
    """Raises if the offsets into an output of `size` numbers do not fit in int32."""
    if not validation.is_symbolic(size) and size // unit >= 2**31:
        raise ValueError(
            f"The lookup's output has {size:,} numbers, past the limit of 2**31 times {unit}, the greatest "
            "common divisor of the dims. Use smaller batches, or dims with a larger common divisor."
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
    features: dict[FeatureSpec | None, FeatureLayout] = {None: UNREAD}
    width = 0
    for feature in outputs:
        table, (_, stack, first_row) = layout.whole[feature.table], layout.positions[feature.table]
        divides = pooled and not (weighted and feature.pooling in _DIVIDED_BY_WEIGHTS)
        divisor = _DIVISORS[feature.pooling] if divides else Divisor.ONE
        features[feature] = FeatureLayout(
            stack, first_row, layout.id_map.id_limit(table), width if pooled else 0, divisor
        )
        width = width + table.dim if pooled else max(width, table.dim)
    return LookupPlan(tuple(features[feature] for feature in inputs), layout.shapes, width, pooled)


def flat_weights(weights: Any, ids: Ids) -> jax.Array:
    if hasattr(weights, "slots"):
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
        chosen = jnp.array([f is not None and f.pooling == pooling for f in inputs])
        if request.variable_batch is None:
            return jnp.repeat(chosen, bags // len(inputs))
        return chosen[request.variable_batch.features]

    by_norm = bags_with("sqrtn")
    divided = by_norm | bags_with("weighted_mean")
    bag = row_of_each(offsets, weights.shape[0])
    weights = jnp.where((bag < bags) & (request.ids != PADDING_ID), weights, 0)
    totals = segment_sum(
        jnp.where(segment_broadcast(by_norm, bag, bags), weights * weights, weights), bag, bags
    )
    safe = jnp.where(divided & (totals != 0), totals, 1)
    scales = 1 / jnp.where(by_norm, jnp.sqrt(jnp.where(by_norm, safe, 1)), safe)
    return weights * segment_broadcast(jnp.where(divided & (totals == 0), 0, scales), bag, bags)
