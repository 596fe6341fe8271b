"""Gathers values and whole rows. The gradients of those that are chosen more than once are summed."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.backends import dtypes, registry
from jaxembed.backends.descriptors import Entries
from jaxembed.backends.dispatch import op
from jaxembed.data import faults, validation
from jaxembed.data.faults import Fault
from jaxembed.data.jagged import Jagged
from jaxembed.data.packing import Capacity
from jaxembed.ops import sort, update
from jaxembed.ops.jagged import layout


class Selection(NamedTuple):
    """Describes a copy of rows from a source buffer into a result."""

    starts: jax.Array  # of each row in the source buffer
    offsets: jax.Array  # of the result, from 0
    capacity: int

    def copy(self, values: jax.Array, implementation: str | None, fault: Fault = False) -> jax.Array:
        """Returns the result's values. Only scalar values use a kernel, since XLA copies wider ones well."""
        registry.check_name(implementation)
        shape = (self.capacity, *values.shape[1:])
        if layout.is_empty(self.offsets, values.size, self.capacity):
            return faults.spoil(jnp.zeros(shape, values.dtype), fault)
        if not _suits_kernels(values):
            positions, live = sources(*self)
            return faults.through(
                fault, lambda x: take_repeatedly(x, positions, live, implementation), values
            )
        arrays = layout.operands(
            faults.guard(values, fault).ravel(), self.starts, faults.void(self.offsets, fault)
        )
        return _copy(len(values), self.capacity, implementation, *arrays).reshape(shape)

    def result(self, values: jax.Array, implementation: str | None, fault: Fault) -> jax.Array:
        """Calls `copy`, and also treats an overflow of the capacity as a fault, as public ops must."""
        lost = faults.in_result(self.offsets, self.capacity, values.dtype)
        return self.copy(values, implementation, fault | lost)


def _suits_kernels(values: jax.Array) -> bool:
    """Returns whether each value is one number, of a dtype that the kernels copy."""
    return values.size == len(values) and (values.dtype.kind in "iu" or values.dtype in validation.FLOATS)


def choose_rows(
    x: Jagged, rows: Any, capacity: Capacity, implementation: str | None, *, distinct: bool = False
) -> Selection:
    """Plans a copy of the given rows of `x`. Row -1 stands for an empty row.

    Under `jit`, the capacity defaults to that of `x` if the rows are known not to repeat: either they are
    concrete, or the caller promises that they are `distinct`.
    """
    lengths = layout.lengths_of(x)
    if not validation.is_traced(rows):
        distinct = not (np.bincount(rows[rows >= 0]) > 1).any()
    if validation.is_traced(lengths, rows):
        lengths = layout.take(jnp.asarray(lengths), rows)
    else:
        lengths = np.append(lengths, 0)[rows]
    offsets, size = layout.lay_out(lengths, capacity, x.capacity if distinct else None, implementation)
    return Selection(layout.take(jnp.asarray(x.offsets), rows), offsets, size)


@jax.jit(static_argnums=2)
def sources(starts: jax.Array, offsets: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Returns the source position of each value of a `Selection`, and a mask that is false for padding."""
    row, along, inside = layout.locate(offsets, capacity)
    return layout.take(starts, row) + along, inside


@op("jagged.gather")
def copy_rows(values: jax.Array, starts: jax.Array, offsets: jax.Array, *, capacity: int) -> jax.Array:
    return faults.spoil(layout.take(values, *sources(starts, offsets, capacity)), faults.is_void(offsets))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _copy(
    count: int,
    capacity: int,
    implementation: str | None,
    values: jax.Array,
    starts: jax.Array,
    offsets: jax.Array,
) -> jax.Array:
    return copy_rows(values, starts, offsets, capacity=capacity, implementation=implementation)


def _copy_backward(
    count: int, capacity: int, implementation: str | None, saved: Any, given: jax.Array
) -> Any:
    positions, live = sources(*saved, capacity)
    keys = _keys(positions, live, count)
    return _add_up(count, implementation, *layout.operands(given[:, None], keys)).ravel(), None, None


_copy.defvjp(lambda *arguments: (_copy(*arguments), arguments[-2:]), _copy_backward)


def with_firsts(
    firsts: jax.Array, x: Jagged, offsets: jax.Array, capacity: int, fault: Fault, implementation: str | None
) -> jax.Array:
    """Returns the values of the result with these `offsets`, whose row `i` is `firsts[i]` and then `x[i]`."""
    registry.check_name(implementation)
    firsts, values = (faults.guard(each, fault) for each in dtypes.promoted(firsts, x.values))
    # The fault is an operand of its own, because `faults.void` would cost a launch.
    firsts, values, *rest = layout.operands(firsts, values, x.offsets, offsets, -jnp.int32(fault)[None])
    if layout.is_empty(offsets, values.size, capacity) or not _suits_kernels(values):
        return put_in_front.xla(firsts, values, *rest, capacity=capacity)
    flat = _put_in_front(capacity, implementation, firsts.ravel(), values.ravel(), *rest)
    return flat.reshape(capacity, *values.shape[1:])


@op("jagged.gather")
def put_in_front(
    firsts: jax.Array,
    values: jax.Array,
    starts: jax.Array,
    offsets: jax.Array,
    void: jax.Array,
    *,
    capacity: int,
) -> jax.Array:
    """Implements `with_firsts`. `starts` are the offsets of `values`, and `void` is -1 on a fault."""
    return faults.spoil(_interleave(firsts, values, starts, offsets, capacity), faults.is_void(void))


def _interleave(
    firsts: jax.Array, values: jax.Array, starts: jax.Array, offsets: jax.Array, capacity: int
) -> jax.Array:
    row, along, inside = layout.locate(offsets, capacity)
    rest = layout.take(values, layout.take(starts, row) + along - 1, inside & (along > 0))
    return layout.where(along == 0, layout.take(firsts, row, inside), rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _put_in_front(capacity: int, implementation: str | None, *arrays: jax.Array) -> jax.Array:
    return put_in_front(*arrays, capacity=capacity, implementation=implementation)


@_put_in_front.defjvp
def _put_in_front_tangent(capacity: int, implementation: str | None, primals: Any, tangents: Any) -> Any:
    tangent = _interleave(tangents[0], tangents[1], primals[2], primals[3], capacity)
    return _put_in_front(capacity, implementation, *primals), tangent


def _keys(positions: jax.Array, live: Any, count: int) -> jax.Array:
    """Replaces the positions that are masked or out of range with `count`, which reads zeros."""
    return jnp.where(live & (positions >= 0), jnp.minimum(positions, count), count).astype(jnp.int32)


def take_repeatedly(
    values: jax.Array, positions: jax.Array, live: Any, implementation: str | None
) -> jax.Array:
    """Like `layout.take`, but sums the gradients of repeated positions in float32, in a fixed order."""
    registry.check_name(implementation)
    if values.size == 0 or not jnp.issubdtype(values.dtype, jnp.floating) or values.dtype.itemsize > 4:
        return layout.take(values, positions, live)
    keys = _keys(positions, live, values.shape[0])
    rows = _take(values.shape[0], implementation, *layout.operands(layout.as_matrix(values), keys))
    return rows.reshape(keys.shape[0], *values.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _take(count: int, implementation: str | None, values: jax.Array, keys: jax.Array) -> jax.Array:
    return layout.take(values, keys)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _add_up(count: int, implementation: str | None, values: jax.Array, keys: jax.Array) -> jax.Array:
    keys, output_offsets = layout.operands(keys, jnp.arange(len(keys), dtype=jnp.int32))
    entries = sort.sort_entries.xla(Entries(keys, output_offsets, None), no_key=count)
    gradient = update.RowGradient(entries, values.ravel(), values.shape[1], 0, (count, values.shape[1]))
    return layout.operands(update.densify(gradient, implementation).astype(values.dtype), values)[0]


_take.defvjp(
    lambda *arguments: (_take(*arguments), arguments[-1]),
    lambda count, name, keys, given: (_add_up(count, name, given, keys), None),
)
_add_up.defvjp(
    lambda *arguments: (_add_up(*arguments), arguments[-1]),
    lambda count, name, keys, given: (_take(count, name, given, keys), None),
)
