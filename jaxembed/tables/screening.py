"""Checks a batch on the device, and computes what each bag's sum is divided by.

A faulty bag gets the divisor NaN. So the later stages of a lookup need no checks of their own, and may use
any number outside the table for an id that reads no row.
"""

import dataclasses
import enum
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxembed.backends import registry
from jaxembed.backends.descriptors import Divisor, LookupPlan, VariableBatch
from jaxembed.data.validation import one_of
from jaxembed.ops import lookup as ops

type Policy = Literal["skip", "warn", "error"] | None


class Fault(enum.IntFlag):
    """What can be wrong with a batch."""

    BAD_ID = enum.auto()
    OVERFLOW = enum.auto()
    DISORDER = enum.auto()
    WEIGHT_LENGTHS = enum.auto()
    BATCH_SIZES = enum.auto()
    STALE_SLOTS = enum.auto()
    EXCHANGE_OVERFLOW = enum.auto()

    def where(self, condition: Any) -> jax.Array:
        return jnp.where(condition, np.int32(self), np.int32(0))


@dataclasses.dataclass(frozen=True)
class Checks:
    """The keywords of a lookup that say how its batch is checked."""

    bad_ids: Policy
    implementation: str | None

    def __post_init__(self) -> None:
        registry.check_name(self.implementation)
        one_of("bad_ids", self.bad_ids, (None, "skip", "warn", "error"))

    @property
    def skips(self) -> bool:
        return self.bad_ids in ("skip", "warn")


class Given(NamedTuple):
    """The offsets of a batch as the user passed them, before any keys are repeated."""

    offsets: jax.Array
    weight_offsets: jax.Array | None
    faults: jax.Array | None  # faults that were found earlier, and apply to the whole batch


@functools.partial(jax.jit, static_argnames=("plan", "keys", "capacity", "checks"))
def screen(
    ids: jax.Array,
    offsets: jax.Array,
    variable_batch: VariableBatch | None,
    given: Given,
    *,
    plan: LookupPlan,
    keys: tuple[int, ...],
    capacity: int,
    checks: Checks,
) -> tuple[jax.Array, jax.Array]:
    """Returns the `divisors` and `faults` of a request.

    Args:
      ids: the request's ids. `offsets`, `variable_batch` and `plan` are also the request's.
      given: the batch that the request was made from.
      keys: for each input, the index of the key of `given` that it reads.
      capacity: the capacity of the user's batch.
      checks: the user's `bad_ids` and `implementation`.
    """
    found = None
    if plan.pooled and len(ids) and (plan.divides or not checks.skips):
        found = ops.screen(ids, offsets, variable_batch, plan=plan, implementation=checks.implementation)
    has_own_offsets = len(ids) == capacity  # false if ids were repeated for features that share a key
    faults = _faults_of_bags(given, capacity)
    # Offsets out of order make every bag faulty, since no id's bag is then certain.
    faults |= Fault.DISORDER.where(
        found.is_disordered if found and has_own_offsets else ops.is_disordered(given.offsets)
    )
    if variable_batch is None:
        bags_each = (len(offsets) - 1) // len(plan.features) if plan.pooled else len(faults) // len(keys)
        faults = faults.reshape(-1, bags_each)
        faults = faults if keys == tuple(range(len(faults))) else faults[np.array(keys)]
        faults = faults.ravel() if plan.pooled else _union(faults, 1)

    def of_bags(facts: list[Any]) -> jax.Array:
        """Repeats each input's value for each of its bags."""
        if variable_batch is None:
            return lax.broadcast_in_dim(
                jnp.array(facts), (len(facts), len(faults) // len(facts)), [0]
            ).ravel()
        return jnp.array(facts)[variable_batch.features]

    if found and not checks.skips:
        faults |= Fault.BAD_ID.where(found.has_bad_id)
    is_read = [feature.rows > 0 for feature in plan.features]
    faults = faults if all(is_read) else jnp.where(of_bags(is_read), faults, 0)
    divisors: Any = jnp.float32(1)
    if not plan.pooled:
        of_ids = _faults_of_ids(ids, offsets, faults, plan, checks)
        return jnp.where(of_ids != 0, jnp.nan, divisors), _union(faults)[None] | _union(of_ids)
    if found and found.padding is not None:
        count = jnp.maximum(jnp.diff(offsets) - found.padding, 1).astype(jnp.float32)
        kind = of_bags([int(feature.divisor) for feature in plan.features])
        divisors = jnp.where(kind == Divisor.ROOT_OF_LENGTH.value, jnp.sqrt(count), count)
        divisors = jnp.where(kind == Divisor.ONE.value, 1, divisors)
    return jnp.where(faults != 0, jnp.nan, divisors), _union(faults)[None]


def _faults_of_bags(given: Given, capacity: int) -> jax.Array:
    faults = Fault.OVERFLOW.where(given.offsets[1:] > capacity)
    if given.weight_offsets is not None:
        differs = given.weight_offsets != given.offsets
        faults |= Fault.WEIGHT_LENGTHS.where(differs[:-1] | differs[1:])
    return faults if given.faults is None else faults | given.faults


def _faults_of_ids(
    ids: jax.Array, edges: jax.Array, of_features: jax.Array, plan: LookupPlan, checks: Checks
) -> jax.Array:
    """Returns the faults of each position of a sequence lookup. Input `i` spans `edges[i]:edges[i + 1]`."""
    position = lax.iota(jnp.int32, len(ids))
    feature = (
        jnp.searchsorted(edges[1:-1], position, side="right", method="scan_unrolled") if len(edges) > 2 else 0
    )
    rows = jnp.array([each.rows for each in plan.features], jnp.int32)[feature]
    faults = of_features[feature] | (
        0 if checks.skips else Fault.BAD_ID.where((rows > 0) & ops.is_outside(ids, rows))
    )
    inside = (position >= edges[0]) & (position < edges[-1])
    return jnp.where(inside, faults, _union(of_features) & Fault.DISORDER.value)


def _union(faults: jax.Array, axis: int = 0) -> jax.Array:
    return lax.reduce_or(faults, (axis,))
