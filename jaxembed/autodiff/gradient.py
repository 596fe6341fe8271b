"""The gradient of tables, kept as the lookups that produced it."""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.validation import is_traced
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.ops.update import RowGradient
from jaxembed.sharding import routing
from jaxembed.sharding.placement import Spread
from jaxembed.sharding.update import densify
from jaxembed.tables import cached
from jaxembed.tables import lookup_gradients as merging
from jaxembed.tables.guards import Advising, Seal
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup_gradients import LookupGradient, lookup_gradient
from jaxembed.tables.matching import Ids
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.reporting import report_faults
from jaxembed.tables.request import make_variable_request
from jaxembed.tables.screening import Checks, Policy
from jaxembed.tables.storage import Tables

_ADVICE = (
    "a jaxembed SparseGrad is not a tree of arrays: train with jaxembed.optimizer(sparse=..., dense=...), "
    "and use clip_by_global_norm, global_norm, apply_if_finite and accumulate from jaxembed.optim"
)
_SEAL = Seal("jaxembed_gradient", _ADVICE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad(metaclass=Advising):
    """The gradient of a `Tables`. Its size follows the batch, not the tables.

    `value_and_grad` puts one in the place of each `Tables`, and `fused` consumes it. It can be added
    to another, multiplied or divided by a scalar, and passed through `jit` and `scan`. Generic tree
    arithmetic raises, because it would give wrong results.

    The gradient of a faulty batch, or of a loss that is NaN, updates nothing. Its norm and its dense
    form are NaN.
    """

    _ADVICE: ClassVar[str] = _ADVICE

    _parts: tuple[
        LookupGradient, ...
    ]  # with sealed weights and divisors, so that scaling every float leaf scales once
    _enabled: jax.Array  # sealed; when 0, no row is touched
    _stamp: jax.Array | None  # sealed; of the load whose slots it refers to, if tables are offloaded
    _layout: Layout = dataclasses.field(metadata={"static": True})
    _only: int | None = dataclasses.field(default=None, metadata={"static": True})  # stands for one stack

    @classmethod
    def from_cotangent(
        cls,
        tables: Tables,
        ids: Ids,
        cotangent: Any,
        weights: Any = None,
        *,
        features: Iterable[str] | None = None,
        batch_sizes: Any = None,
        bad_ids: Policy = None,
        implementation: str | None = None,
    ) -> "SparseGrad":
        """The gradient of `tables`, given that of a lookup's output.

        Args:
          tables: as given to the lookup.
          ids: as given to the lookup.
          cotangent: an array for `lookup`; a `Jagged` or `KeyedJagged` for `lookup_sequence`; for
            `lookup_variable_batch`, a `Jagged` or just its values.
          weights: as given to the lookup.
          features: as given to the lookup.
          batch_sizes: as given to `lookup_variable_batch`.
          bad_ids: as given to the lookup.
          implementation: as given to the lookup, which lets both share one check of the batch.

        >>> tables = Tables.from_arrays({"item": jnp.zeros((3, 1))})
        >>> ids = Jagged.from_lists([[0, 2], [2]])
        >>> gradient = SparseGrad.from_cotangent(tables, ids, jnp.array([[1.0], [10.0]]))
        >>> gradient.to_dense().to_arrays()["item"].ravel()
        Array([ 1.,  0., 11.], dtype=float32)
        """
        if isinstance(tables, QuantizedTables):
            raise TypeError(
                "`tables` is a QuantizedTables, which cannot be trained; pass the original Tables."
            )
        pooled = not isinstance(cotangent, Jagged | KeyedJagged)
        values = jnp.asarray(cotangent if pooled else cotangent.values)
        checks, layout = Checks(bad_ids, implementation), tables.layout
        if batch_sizes is None:
            request = routing.home_request(tables, ids, weights, features, pooled, checks)
        elif values.ndim != 1:
            raise ValueError(f"With `batch_sizes`, `cotangent` must be flat, but has shape {values.shape}.")
        else:
            request, _, _ = make_variable_request(
                tables, ids, batch_sizes, weights, features, len(values), checks
            )
            values = jnp.pad(values, (0, -len(values) % request.plan.unit)).reshape(request.output_shape)
        _check_cotangent(values, routing.output_shape(request))
        request = report_faults(request, bad_ids, layout)
        if routing.is_sharded(tables):
            parts = routing.parts_of(layout, request, values)
        else:
            is_narrow = values.dtype in (jnp.bfloat16, jnp.float16)
            parts = [lookup_gradient(values if is_narrow else values.astype(jnp.float32), request)]
        is_faulty = jnp.array([request.is_faulty, *(part.request.is_faulty for part in parts)]).any()
        return from_parts(parts, tables, ~is_faulty)

    def to_dense(self, *, implementation: str | None = None) -> Any:
        """The same gradient as float32 `Tables`, or for an NNX `TableParam`, as an array."""
        gradients = row_gradients(self, implementation)
        stacks = tuple(densify(*pair, implementation, ~is_enabled(self)) for pair in gradients)
        return Tables(stacks, self._layout) if self._only is None else stacks[0]

    def __add__(self, other: Any) -> "SparseGrad":
        if isinstance(other, int) and other == 0:  # as `sum` starts
            return self
        if not isinstance(other, SparseGrad):
            raise TypeError(f"Cannot add {type(other).__name__} and SparseGrad: {_ADVICE}.")
        if (other._layout, other._only) != (self._layout, self._only):
            raise ValueError(f"Cannot add the gradients of different tables: {self!r} and {other!r}.")
        both = dataclasses.replace(self, _parts=self._parts + other._parts)
        if self._stamp is not None:
            stamp = cached.common_stamp(_stamp_of(self), _stamp_of(other))
            _refuse_if_stale((stamp < 0).any())
            both = dataclasses.replace(both, _stamp=_SEAL.close(stamp))
        return enable_if(both, is_enabled(other))

    __radd__ = __add__

    def __mul__(self, factor: Any) -> Self:
        if isinstance(factor, SparseGrad) or jnp.ndim(factor) != 0:
            raise TypeError(f"A SparseGrad can be multiplied by a scalar only: {_ADVICE}.")
        factor = jnp.asarray(factor, jnp.float32)
        parts = tuple(part._replace(cotangent=part.cotangent * factor) for part in self._parts)
        return dataclasses.replace(self, _parts=parts)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Self:
        return self * (1 / divisor)

    def __neg__(self) -> Self:
        return self * -1

    def __sub__(self, other: Any) -> "SparseGrad":
        return self + -other

    def __rsub__(self, other: Any) -> "SparseGrad":
        return -self + other

    __array_ufunc__ = None  # NumPy scalars defer to the methods above

    def __repr__(self) -> str:
        return f"SparseGrad({self._layout!r}, lookups={len(self._parts)})"


def _check_cotangent(values: jax.Array, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise ValueError(
            f"`cotangent` has shape {values.shape}, but the lookup's output has {shape}. "
            "Pass an array for a pooled lookup, and a Jagged or KeyedJagged for a sequence lookup."
        )


def is_sparse_grad(x: Any) -> bool:
    return isinstance(x, SparseGrad)


def from_parts(parts: Sequence[LookupGradient], tables: Tables, enabled: jax.Array) -> SparseGrad:
    sealed = tuple(_map_factors(_SEAL.close, part) for part in parts if not part.request.is_empty)
    stamp = jax.tree.map(_SEAL.close, cached.stamp_of_stacks(tables.layout, tables.stacks))
    return SparseGrad(sealed, _SEAL.close(jnp.asarray(enabled, jnp.int32)), stamp, tables.layout)


def for_stack(gradient: SparseGrad, stack: int) -> SparseGrad:
    """The gradient of one stack alone. XLA merges the sorts that these have in common."""
    return dataclasses.replace(gradient, _only=stack)


def is_enabled(gradient: SparseGrad) -> jax.Array:
    return _SEAL.open(gradient._enabled, jnp.int32).all()


def enable_if(gradient: SparseGrad, condition: jax.Array) -> SparseGrad:
    """A gradient that, unless `condition` holds, touches no row and advances no optimizer."""
    enabled = (is_enabled(gradient) & condition).astype(jnp.int32)
    return dataclasses.replace(gradient, _enabled=_SEAL.close(enabled))


def all_or_none(gradients: Sequence[SparseGrad]) -> tuple[list[SparseGrad], jax.Array]:
    """The gradients of one step, each disabled if any is; and whether they are enabled."""
    enabled = jnp.array([is_enabled(x) for x in gradients], bool).all()
    return [enable_if(x, enabled) for x in gradients], enabled


def check_belongs(gradient: SparseGrad, params: Any) -> None:
    """Checks that `gradient` is that of `params`, a `Tables` or one stack."""
    shapes = [gradient._layout.shapes[stack] for stack in _stacks(gradient)]
    other_tables = isinstance(params, Tables) and params.layout.arrangement != gradient._layout.arrangement
    if other_tables or shapes != [jnp.shape(x) for x in jax.tree.leaves(params)]:
        raise ValueError(f"{gradient!r} is not the gradient of {params!r}; pass the parameters it came from.")


def unless_stale(gradient: SparseGrad, stacks: Sequence[jax.Array]) -> tuple[SparseGrad, list[jax.Array]]:
    """Disables a gradient whose slots are from another load than its `stacks`, and notes that in those."""
    marked = list(stacks)
    for at, index in enumerate(_stacks(gradient)):
        if (stamp := cached.stamp_of_stack(gradient._layout, index, stacks[at])) is not None:
            is_stale = cached.is_stale(_stamp_of(gradient), stamp)
            _refuse_if_stale(is_stale)
            marked[at] = cached.note_stale_gradient(stacks[at], is_stale)
            gradient = enable_if(gradient, ~is_stale)
    return gradient, marked


def _stamp_of(gradient: SparseGrad) -> jax.Array:
    assert gradient._stamp is not None
    return _SEAL.open(gradient._stamp, jnp.int32)


def _refuse_if_stale(is_stale: jax.Array) -> None:
    if not is_traced(is_stale) and is_stale:
        raise ValueError(cached.STALE_GRADIENT)


def row_gradients(
    gradient: SparseGrad, implementation: str | None
) -> list[tuple[Spread | None, RowGradient]]:
    """The gradient of each stack, in the form that the update op takes."""
    layout, found = gradient._layout, dict[int, RowGradient]()
    for spread, parts in _by_bank(gradient).items():
        shapes = tuple(layout.local_shapes[stack] for stack in layout.banks[spread])
        gradients = merging.sorted_gradients(parts, shapes, spread, implementation)
        found |= dict(zip(layout.banks[spread], gradients, strict=True))
    return [(layout.spreads[stack], found[stack]) for stack in _stacks(gradient)]


def is_finite(gradient: SparseGrad, implementation: str | None) -> jax.Array:
    """Whether the gradient is enabled, and all that reaches a row is finite."""
    banks = [merging.is_finite(parts, spread, implementation) for spread, parts in _by_bank(gradient).items()]
    return jnp.stack(banks).all() & is_enabled(gradient)


def keep_first_occurrences(
    gradient: SparseGrad, features: Container[str] | None, implementation: str | None
) -> SparseGrad:
    """Turns into padding all but the first of each row's ids in `features`."""
    if None not in gradient._layout.banks:
        raise TypeError(
            "first_occurrence cannot order the ids of sharded tables; write their rows with Tables.assign."
        )
    parts = [_only_features(part, features) for part in gradient._parts]
    if not parts:
        return gradient
    (keys, _, _), _ = merging.merge([_map_factors(lambda _: None, part) for part in parts], implementation)
    keys, order = sort_with_order(keys)
    first = jnp.zeros(len(keys), bool).at[order].set(run_starts(keys), unique_indices=True)
    masks = jnp.split(first, np.cumsum([part.request.ids.size for part in parts[:-1]], dtype=int))
    kept = [
        LookupGradient(cotangent, dataclasses.replace(x, ids=jnp.where(mask.reshape(x.ids.shape), x.ids, -1)))
        for (cotangent, x), mask in zip(parts, masks, strict=True)
    ]
    return dataclasses.replace(gradient, _parts=tuple(kept))


def layout_of(gradient: SparseGrad) -> Layout:
    return gradient._layout


def _only_features(part: LookupGradient, features: Container[str] | None) -> LookupGradient:
    """The part in which the ids of other features read no row."""
    request = part.request
    slots = tuple(
        slot
        if features is None or (feature is not None and feature.name in features)
        else slot._replace(rows=0)
        for slot, feature in zip(request.plan.features, request.inputs, strict=True)
    )
    return part._replace(
        request=dataclasses.replace(request, plan=dataclasses.replace(request.plan, features=slots))
    )


def _stacks(gradient: SparseGrad) -> Sequence[int]:
    return range(len(gradient._layout.shapes)) if gradient._only is None else [gradient._only]


def _map_factors(function: Any, part: LookupGradient) -> LookupGradient:
    weights, divisors = jax.tree.map(function, (part.request.weights, part.request.divisors))
    return part._replace(request=dataclasses.replace(part.request, weights=weights, divisors=divisors))


def _by_bank(gradient: SparseGrad) -> dict[Spread | None, list[LookupGradient]]:
    """The opened parts of each bank that the gradient stands for."""
    parts, spreads = _open_parts(gradient), (gradient._layout.spreads[stack] for stack in _stacks(gradient))
    return {spread: [part for part in parts if part.request.spread == spread] for spread in spreads}


def _open_parts(gradient: SparseGrad) -> list[LookupGradient]:
    """The parts with their factors unsealed, and marked as faulty if the gradient is disabled."""
    enabled = is_enabled(gradient)
    parts = [_map_factors(lambda x: _SEAL.open(x, jnp.float32), part) for part in gradient._parts]
    faults = jax.tree.map(lambda x: jnp.where(enabled, x, 1), [part.request.faults for part in parts])
    return [
        LookupGradient(x, dataclasses.replace(request, faults=y))
        for (x, request), y in zip(parts, faults, strict=True)
    ]
