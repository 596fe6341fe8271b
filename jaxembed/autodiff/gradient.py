"""The gradient of tables, kept as the lookups that produced it."""

import collections
import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxembed.autodiff import new_keys, occurrences
from jaxembed.backends.buckets import Keys
from jaxembed.data.jagged import Jagged, KeyedJagged
from jaxembed.data.validation import is_traced
from jaxembed.ops.update import RowGradient
from jaxembed.tables import cache_slots, pipeline
from jaxembed.tables import lookup_gradients as merging
from jaxembed.tables.guards import HintInRepr, Seal, Tripwire
from jaxembed.tables.layout import Layout
from jaxembed.tables.lookup_gradients import LookupGradient
from jaxembed.tables.managed.key_map import map_types
from jaxembed.tables.matching import Ids
from jaxembed.tables.placement import Placement
from jaxembed.tables.request import Options
from jaxembed.tables.screening import Checks, Policy
from jaxembed.tables.search import check_trainable
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import check_not_managed

_HINT = (
    "a jaxembed SparseGrad is not a tree of arrays: train with jaxembed.optimizer(sparse=..., dense=...), "
    "put elementwise transforms inside it, and use clip_by_global_norm, global_norm, apply_if_finite, "
    "MultiSteps and accumulate from jaxembed.optim"
)
_SEAL = Seal("jaxembed_gradient", _HINT)


class _Tripwire(Tripwire):
    hint = _HINT


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad(metaclass=HintInRepr):
    """The gradient of a `Tables`. Its size follows the batch, not the tables.

    `value_and_grad` puts one in the place of each `Tables`, and `fused` consumes it. It can be added
    to another, multiplied or divided by a scalar, and passed through `jit` and `scan`. Generic tree
    arithmetic raises, because it would give wrong results.

    The gradient of a faulty batch, or of a loss that is NaN, updates nothing. Its norm and its dense
    form are NaN.
    """

    hint: ClassVar[str] = _HINT

    _tripwire: Any  # the first leaf, and a matrix, so that generic code meets it first
    # A sealed array has a dtype without arithmetic (see `Seal`). The lookups' weights and divisors are
    # sealed, so that scaling every float leaf scales the gradient just once.
    _lookups: tuple[LookupGradient, ...]
    _disabled: jax.Array  # sealed; when 1, the step is skipped
    # Sealed. It is 1 unless `zeros_like`, as in `optax.freeze`, has cleared every leaf, `_disabled` too.
    _intact: jax.Array
    _stamp: jax.Array | None  # sealed; for offloaded tables, the stamp of the load that assigned the slots
    _layout: Layout = dataclasses.field(metadata={"static": True})
    # If set, this is the gradient of only the leaf with this index, as NNX needs.
    _only: int | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "_tripwire", _Tripwire.renewed(self._tripwire))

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
        check_trainable("tables", tables, "pass the Tables that it was made from")
        is_jagged, checks = isinstance(cotangent, Jagged | KeyedJagged), Checks(bad_ids, implementation)
        values = jnp.asarray(cotangent.values if is_jagged else cotangent)
        values = values if values.dtype in (jnp.bfloat16, jnp.float16) else values.astype(jnp.float32)
        has_blocks = isinstance(ids, KeyedJagged) and (
            ids.batch_sizes is not None or (isinstance(cotangent, Jagged) and values.ndim == ids.offsets.ndim)
        )
        if batch_sizes is None and not has_blocks:
            options = Options("lookup_sequence" if is_jagged else "lookup", features, checks)
        elif values.ndim != getattr(getattr(ids, "offsets", None), "ndim", 1):
            raise ValueError(f"With `batch_sizes`, `cotangent` must be flat, but has shape {values.shape}.")
        else:
            options = Options("lookup_variable_batch", features, checks, values.shape[-1])
        request = pipeline.prepare(tables, options, ids, weights, batch_sizes)
        if request.variable_batch is not None:
            padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % request.plan.unit)]
            values = jnp.pad(values, padding).reshape(request.full_output_shape)
        _check_cotangent(values, request.full_output_shape)
        lookups = pipeline.gradients(tables.layout, request, values, implementation)
        return from_lookups(lookups, tables, ~jnp.array([x.request.is_faulty for x in lookups]).any())

    def to_dense(self, *, implementation: str | None = None) -> Any:
        """The same gradient as float32 `Tables`, or for an NNX `TableParam`, as an array."""
        check_not_managed(
            self._layout, "managed rows alone", "For the gradient's size, use optim.global_norm."
        )
        gradients = row_gradients([self], implementation)
        stacks = tuple(at.densify(rows, implementation, ~is_enabled(self)) for at, rows in gradients)
        return Tables(stacks, self._layout) if self._only is None else stacks[0]

    def __add__(self, other: Any) -> "SparseGrad":
        if isinstance(other, int) and other == 0:  # the built-in `sum` starts from 0
            return self
        if not isinstance(other, SparseGrad):
            raise TypeError(f"Cannot add {type(other).__name__} and SparseGrad: {_HINT}.")
        if (other._layout, other._only) != (self._layout, self._only):
            raise ValueError(f"Cannot add the gradients of different tables: {self!r} and {other!r}.")
        both = dataclasses.replace(self, _lookups=self._lookups + other._lookups)
        if self._stamp is not None:
            stamp = cache_slots.common_stamp(_stamp_of(self), _stamp_of(other))
            _refuse_if_stale((stamp < 0).any())
            both = dataclasses.replace(both, _stamp=_SEAL.close(stamp))
        return enable_if(both, is_enabled(other))

    __radd__ = __add__

    def __mul__(self, factor: Any) -> Self:
        if isinstance(factor, SparseGrad) or jnp.ndim(factor) != 0:
            raise TypeError(f"A SparseGrad can be multiplied by a scalar only: {_HINT}.")
        factor = jnp.asarray(factor, jnp.float32)
        lookups = tuple(x._replace(cotangent=x.cotangent.astype(jnp.float32) * factor) for x in self._lookups)
        return dataclasses.replace(self, _lookups=lookups)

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
        return f"SparseGrad({self._layout!r}, lookups={sum(not x.request.is_routed for x in self._lookups)})"


def _check_cotangent(values: jax.Array, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise ValueError(
            f"`cotangent` has shape {values.shape}, but the lookup's output has {shape}. "
            "Pass an array for a pooled lookup, and a Jagged or KeyedJagged for a sequence lookup."
        )


def is_sparse_grad(x: Any) -> bool:
    return isinstance(x, SparseGrad)


def from_lookups(lookups: Sequence[LookupGradient], tables: Tables, enabled: jax.Array) -> SparseGrad:
    stamp = tables.layout.id_map.stamp(tables.layout, tables.stacks)
    return _sealed([x for x in lookups if not x.request.is_empty], enabled, stamp, tables.layout)


def _sealed(
    lookups: Sequence[LookupGradient], enabled: jax.Array, stamp: jax.Array | None, layout: Layout
) -> SparseGrad:
    """Returns the gradient that holds these plain arrays, sealing those that need it."""
    sealed = tuple(_map_weights(_SEAL.close, x) for x in lookups)
    intact, stamp = jax.tree.map(_SEAL.close, (jnp.int32(1), stamp))
    return SparseGrad(_Tripwire.of_shape((1, 1)), sealed, _flag(enabled), intact, stamp, layout)


def _flag(enabled: jax.Array) -> jax.Array:
    return _SEAL.close(jnp.logical_not(enabled).astype(jnp.int32))


def for_stack(gradient: SparseGrad, stack: int | None) -> SparseGrad:
    """Returns the gradient of one stack, which holds the same arrays."""
    return dataclasses.replace(gradient, _only=stack)


def is_enabled(gradient: SparseGrad) -> jax.Array:
    return ~_SEAL.open(gradient._disabled, jnp.int32).any()


def enable_if(gradient: SparseGrad, condition: jax.Array) -> SparseGrad:
    """Disables the gradient unless `condition` holds. It then touches no row and advances no optimizer."""
    return dataclasses.replace(gradient, _disabled=_flag(is_enabled(gradient) & condition))


def is_intact(gradient: SparseGrad) -> jax.Array:
    return _SEAL.open(gradient._intact, jnp.int32).all()


def all_or_none(gradients: Sequence[SparseGrad]) -> tuple[list[SparseGrad], jax.Array]:
    """Disables all gradients of a step if any is disabled. Returns them, and whether they are enabled."""
    enabled = jnp.array([is_enabled(x) for x in gradients], bool).all()
    return [enable_if(x, enabled) for x in gradients], enabled


def check_belongs(gradient: SparseGrad, params: Any) -> None:
    """Raises unless `gradient` has the layout of `params`, which is a `Tables` or one stack."""
    layout = gradient._layout
    shapes = [*layout.shapes, *(x.shape for x in (map_types(layout) if layout.managed else ()))]
    shapes = shapes if gradient._only is None else [shapes[gradient._only]]
    other_tables = isinstance(params, Tables) and params.layout.arrangement != layout.arrangement
    if other_tables or shapes != [jnp.shape(x) for x in jax.tree.leaves(params)]:
        raise ValueError(f"{gradient!r} is not the gradient of {params!r}; pass the parameters it came from.")


def unless_stale(gradient: SparseGrad, stacks: Sequence[jax.Array]) -> tuple[SparseGrad, list[jax.Array]]:
    """Disables a gradient that comes from another cache load than `stacks`, or outside `jit`, raises.

    Returns the gradient and the stacks. Each offloaded stack counts the stale gradients that it was given.
    """
    marked, layout = list(stacks), gradient._layout
    for at, index in enumerate(_stacks(gradient)):
        alone = [stacks[at] if other == index else None for other in range(len(layout.shapes))]
        if (stamp := layout.id_map.stamp(layout, alone)) is not None:
            is_stale = cache_slots.is_stale(_stamp_of(gradient), stamp)
            _refuse_if_stale(is_stale)
            marked[at] = cache_slots.note_stale_gradient(stacks[at], is_stale)
            gradient = enable_if(gradient, ~is_stale)
    return gradient, marked


def _stamp_of(gradient: SparseGrad) -> jax.Array:
    assert gradient._stamp is not None
    return _SEAL.open(gradient._stamp, jnp.int32)


def _refuse_if_stale(is_stale: jax.Array) -> None:
    if not is_traced(is_stale) and is_stale:
        raise ValueError(cache_slots.STALE_GRADIENT)


def row_gradients(
    gradients: Sequence[SparseGrad], implementation: str | None
) -> list[tuple[Placement, RowGradient]]:
    """Returns the placement and the gradient of each stack of each gradient, in the form that updates take.

    The gradients must be enabled alike. Those that are for different stacks of one gradient share a sort.
    """
    found, results = dict[Any, dict[int, RowGradient]](), []
    for gradient in gradients:
        layout, source = gradient._layout, _source(gradient)
        for stack in _stacks(gradient):
            placement = layout.placements[stack]
            if stack not in found.setdefault(source, {}):
                stacks, lookups = layout.sharding_groups[placement], _by_placement(gradient)[placement]
                shapes = tuple(layout.local_shapes[at] for at in stacks)
                views = merging.sorted_gradients(lookups, shapes, placement, implementation)
                found[source] |= zip(stacks, views, strict=True)
            results.append((placement, found[source][stack]))
    return results


def scaled(gradients: Sequence[SparseGrad], factor: Any) -> list[SparseGrad]:
    """Multiplies each gradient by `factor`. Those that share a sort in `row_gradients` go on doing so."""
    lookups = {source: (x * factor)._lookups for source, x in {_source(x): x for x in gradients}.items()}
    return [dataclasses.replace(x, _lookups=lookups[_source(x)]) for x in gradients]


def distinct(gradients: Sequence[SparseGrad]) -> tuple[list[SparseGrad], list[tuple[int, int | None]]]:
    """Undoes `for_stack` on gradients that are enabled alike.

    Returns the whole gradients, and for each given one, the index of its whole and its argument `stack`.
    """
    wholes = {_source(x): for_stack(x, None) for x in gradients}
    return list(wholes.values()), [(list(wholes).index(_source(x)), x._only) for x in gradients]


def stack_of(gradient: SparseGrad) -> int | None:
    return gradient._only


def is_for_cache(gradient: SparseGrad) -> bool:
    return gradient._stamp is not None


def sent_lookups(gradient: SparseGrad) -> list[LookupGradient]:
    """Returns the senders' lookups as plain arrays. They are all that `from_sent` needs."""
    return [x for x in _opened(gradient) if not x.request.is_routed]


def from_sent(lookups: Sequence[LookupGradient], layout: Layout, implementation: str | None) -> SparseGrad:
    """Returns the gradient that has these `sent_lookups`. For sharded tables, they are routed again."""
    routed = [y for x in lookups for y in pipeline.gradients(layout, x.request, x.cotangent, implementation)]
    enabled = ~jnp.array([x.request.is_faulty for x in routed], bool).any()
    return _sealed(routed, enabled, None, layout)


def _source(gradient: SparseGrad) -> Any:
    """Returns a value that is equal for all results of `for_stack` on one gradient."""
    leaves, tree = jax.tree.flatten(gradient._lookups)
    return gradient._layout, tree, tuple(map(id, leaves))


def is_finite(gradient: SparseGrad, implementation: str | None) -> jax.Array:
    """Returns whether the gradient is enabled, and every value that reaches a row is finite."""
    groups = [
        merging.is_finite(x, placement, implementation) for placement, x in _by_placement(gradient).items()
    ]
    if senders := _with_new_keys(gradient):
        whole = gradient._layout.placements[0].map_replicated
        groups.append(whole(new_keys.is_finite, senders, implementation=implementation))
    return jnp.array(groups, bool).all() & is_enabled(gradient)


def all_finite(grads: Any, implementation: str | None) -> jax.Array:
    """Returns whether every gradient in a tree is finite, and every sparse one enabled."""
    leaves = jax.tree.leaves(grads, is_leaf=is_sparse_grad)
    checks = [is_finite(x, implementation) if is_sparse_grad(x) else jnp.isfinite(x).all() for x in leaves]
    return jnp.array(checks, bool).all()


def squared_norms(gradients: Sequence[SparseGrad], implementation: str | None) -> list[jax.Array]:
    """Returns the squared norms of parts that make up the gradients, which must be enabled alike."""
    by_placement = collections.defaultdict(list)
    for placement, rows in row_gradients(gradients, implementation):
        by_placement[placement].append(rows)
    squares = [placement.squared_norm(rows, implementation) for placement, rows in by_placement.items()]
    for gradient in gradients:
        if senders := _with_new_keys(gradient):
            layout, stacks = gradient._layout, _managed_stacks(gradient)
            static = {"layout": layout, "stacks": stacks, "implementation": implementation}
            squares.append(layout.placements[0].map_replicated(new_keys.squared_norm, senders, **static))
    return squares


def stacks_covered(gradient: SparseGrad) -> int:
    return len(_stacks(gradient))


def begins_managed_tables(gradient: SparseGrad) -> bool:
    """Returns whether the gradient covers the first leaf of a `Tables` that has a key map."""
    return bool(gradient._layout.managed) and not gradient._only


def found_keys(gradient: SparseGrad) -> tuple[list[Keys], list[jax.Array]]:
    """Returns the keys of each lookup that read a managed table, and the rows that it found."""
    requests = [x.request for x in gradient._lookups]
    return [x.keys for x in requests if x.keys], [x.ids for x in requests if x.keys]


def with_rows(gradient: SparseGrad, rows: Sequence[jax.Array], implementation: str | None) -> SparseGrad:
    """Replaces the rows that `found_keys` gave. For sharded tables, the gradient is routed again."""
    left, lookups = iter(rows), []
    for cotangent, request in (x for x in _opened(gradient) if not x.request.is_routed):
        request = dataclasses.replace(request, ids=next(left), keys=None) if request.keys else request
        lookups += pipeline.gradients(gradient._layout, request, cotangent, implementation)
    return dataclasses.replace(gradient, _lookups=tuple(_map_weights(_SEAL.close, x) for x in lookups))


def keep_first_occurrences(
    gradient: SparseGrad, features: Container[str] | None, implementation: str | None
) -> SparseGrad:
    """Keeps only the first occurrence of each row among the ids of `features`. The rest become padding."""
    kept = occurrences.keep_first(_opened(gradient), gradient._layout, features, implementation)
    return dataclasses.replace(gradient, _lookups=tuple(_map_weights(_SEAL.close, x) for x in kept))


def layout_of(gradient: SparseGrad) -> Layout:
    return gradient._layout


def _stacks(gradient: SparseGrad) -> Sequence[int]:
    return [at for at in range(len(gradient._layout.shapes)) if gradient._only in (None, at)]


def _managed_stacks(gradient: SparseGrad) -> tuple[int, ...]:
    return tuple(at for at in _stacks(gradient) if any(x.ids for x in gradient._layout.members[at]))


def _with_new_keys(gradient: SparseGrad) -> list[LookupGradient]:
    """Returns the `_opened` lookups that may have keys without a row in the gradient's stacks."""
    return [x for x in _opened(gradient) if x.request.keys] if _managed_stacks(gradient) else []


def _map_weights(function: Any, lookup: LookupGradient) -> LookupGradient:
    weights, divisors = jax.tree.map(function, (lookup.request.weights, lookup.request.divisors))
    return lookup._replace(request=dataclasses.replace(lookup.request, weights=weights, divisors=divisors))


def _by_placement(gradient: SparseGrad) -> dict[Placement, list[LookupGradient]]:
    """Returns the `_opened` lookups of each sharding group that the gradient covers."""
    lookups, placements = _opened(gradient), (gradient._layout.placements[at] for at in _stacks(gradient))
    return {at: [x for x in lookups if x.request.placement == at] for at in placements}


def _opened(gradient: SparseGrad) -> list[LookupGradient]:
    """Returns the lookups with weights and divisors unsealed, and marked faulty if `gradient` is disabled."""
    enabled = is_enabled(gradient)
    lookups = [_map_weights(lambda x: _SEAL.open(x, jnp.float32), lookup) for lookup in gradient._lookups]
    faults = jax.tree.map(lambda x: jnp.where(enabled, x, 1), [lookup.request.faults for lookup in lookups])
    return [
        LookupGradient(x, dataclasses.replace(request, faults=y))
        for (x, request), y in zip(lookups, faults, strict=True)
    ]
