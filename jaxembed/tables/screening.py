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
from jaxembed.backends.descriptors import Divisor, FaultBits, LookupPlan, VariableBatch, out_of_order
from jaxembed.data.validation import one_of
from jaxembed.ops import lookup as ops
from jaxembed.ops.sequence_faults import mark_ids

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
    INVERSE_INDICES = enum.auto()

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
    if not plan.pooled:
        return _screen_sequence(ids, offsets, given, plan, checks)
    found = None
    if ids.shape[0] and (plan.divides or not checks.skips):
        found = ops.screen(ids, offsets, variable_batch, plan=plan, implementation=checks.implementation)
    has_own_offsets = ids.shape[0] == capacity  # false if ids were repeated for features that share a key
    faults = _faults_of_bags(given, capacity)
    # Offsets out of order make every bag faulty, since no id's bag is then certain.
    faults |= Fault.DISORDER.where(
        found.is_disordered if found and has_own_offsets else ops.is_disordered(given.offsets)
    )
    if variable_batch is None:
        faults = faults.reshape(-1, (offsets.shape[0] - 1) // len(plan.features))
        faults = (faults if keys == tuple(range(len(faults))) else faults[np.array(keys)]).ravel()

    def of_bags(facts: list[Any]) -> jax.Array:
        """Repeats each input's value for each of its bags."""
        if variable_batch is None:
            return lax.broadcast_in_dim(
                jnp.array(facts), (len(facts), faults.shape[0] // len(facts)), [0]
            ).ravel()
        return jnp.array(facts)[variable_batch.features]

    if found and not checks.skips:
        faults |= Fault.BAD_ID.where(found.has_bad_id)
    is_read = [feature.rows > 0 for feature in plan.features]
    faults = faults if all(is_read) else jnp.where(of_bags(is_read), faults, 0)
    divisors: Any = jnp.float32(1)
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


def _screen_sequence(
    ids: jax.Array, edges: jax.Array, given: Given, plan: LookupPlan, checks: Checks
) -> tuple[jax.Array, jax.Array]:
    """Returns the divisor of each position of a sequence lookup, and its faults.

    Input `i` spans `edges[i]:edges[i + 1]`. A fault in any of its bags is a fault of all its ids.
    """
    is_read = np.array([[feature.rows > 0] for feature in plan.features])
    of_bags = jnp.where(is_read, _faults_of_bags(given, ids.shape[0]).reshape(len(is_read), -1), 0)
    faults = _union(of_bags.ravel() | Fault.DISORDER.where(out_of_order(given.offsets)))[None]
    if not ids.shape[0]:
        return jnp.ones(0, jnp.float32), faults
    # Each reduction costs a launch, and `mark_ids` sees an overflow by itself.
    of_inputs = None if given.weight_offsets is None and given.faults is None else _union(of_bags, 1)
    bits = FaultBits(0 if checks.skips else Fault.BAD_ID.value, Fault.DISORDER.value)
    return mark_ids(ids, edges, of_inputs, faults, plan=plan, bits=bits, implementation=checks.implementation)


def _union(faults: jax.Array, axis: int = 0) -> jax.Array:
    return lax.reduce_or(faults, (axis,))
