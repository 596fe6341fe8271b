"""Passes the gradients of lookups to `value_and_grad`, as logs of the backward pass.

Inside the loss each stack is a `LoggedStack`: the array, held constant, and a scalar *token* that is
differentiated in its place. A lookup's backward rule logs its `LookupGradient`. It also adds a tiny number,
the *receipt*, to both the log and the token's cotangent. JAX may drop a log but never a cotangent, so if the
logged receipts do not add up to the token's cotangent, part of the gradient was lost.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxembed.ops.varying import vary_like
from jaxembed.tables.casts import Origin, uncast, uncast_token
from jaxembed.tables.guards import Seal, Tripwire
from jaxembed.tables.lookup_gradients import LookupGradient

DENSE_USE = (
    "inside jaxembed.value_and_grad, tables can be read by lookup and lookup_sequence only: leave them out "
    "of penalties (use the optimizer's weight_decay), cast parameters with x.astype(dtype), or use jax.grad"
)
_SEAL = Seal("jaxembed_table", DENSE_USE)
_RECEIPT = 2.0**-60  # so small that a gradient from any other use of the token changes the sum
_counter = itertools.count()
# The leaves that stand beside a stack are matrices like it, so that a choice by rank includes them.
_MATRIX = (1, 1)
_TOKEN = np.array([[-100.37, 0.37, 1e-3, 0]], np.float32)  # see `casts.uncast_token`


class _Tripwire(Tripwire):
    hint = DENSE_USE

    def astype(self, *_: Any, **__: Any) -> Any:
        return self


def new_token(stacks: Sequence[jax.Array]) -> jax.Array:
    return vary_like(jnp.asarray(_TOKEN), *stacks)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class LoggedStack:
    """What the loss function sees in the place of a stack.

    It has no static part, so that `Tables` can have the same one inside and outside the loss.
    """

    tripwire: Any  # this and `seal` make math on all leaves fail; its shape encodes `owner`
    seal: Any
    token_matrix: Any
    array: Any

    @classmethod
    def wrap(cls, array: jax.Array, token: jax.Array, owner: int) -> Self:
        return cls(_Tripwire.of_shape((1, owner + 1)), _SEAL.ignoring_casts(_MATRIX), token, array)

    @property
    def owner(self) -> int:
        """The index of its `Tables` in the parameters."""
        return int(self.tripwire.shape[1]) - 1

    @property
    def token(self) -> jax.Array:
        return self.token_matrix[0, 0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def unwrap(self) -> jax.Array:
        token = self.token_matrix
        if (
            self.tripwire is None
            or token is None
            or (token.shape, token.dtype) != (_TOKEN.shape, jnp.float32)
        ):
            raise TypeError(f"The loss has replaced some leaves of a Tables, but {DENSE_USE}.")
        return self.array

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError(f"The loss reads a table directly, but {DENSE_USE}.")

    def tree_flatten(self) -> tuple[tuple[Any, ...], Origin]:
        return (self.tripwire, self.seal, self.token_matrix, self.array), Origin.of(self)

    @classmethod
    def tree_unflatten(cls, origin: Origin, leaves: Sequence[Any]) -> Self:
        old, (tripwire, seal, token, array) = origin.node(), leaves
        return cls.rebuilt(old and [old], tripwire, seal, token, [array])[0]

    @classmethod
    def rebuilt(
        cls, old: Sequence[Any] | None, tripwire: Any, seal: Any, token: Any, arrays: Sequence[Any]
    ) -> tuple[Self, ...]:
        """Returns stacks with these leaves. Those that are casts of the leaves of `old` are undone."""
        if old is not None:
            before = [x.array for x in old]
            token = uncast_token(token, old[0].token_matrix, arrays, before)
            arrays = list(map(uncast, arrays, before))
        seal = _SEAL.ignoring_casts(seal.shape) if isinstance(seal, jax.Array) else seal
        return tuple(cls(_Tripwire.renewed(tripwire), seal, token, x) for x in arrays)


def unwrapped(stacks: Sequence[Any]) -> list[Any]:
    return [x.unwrap() if isinstance(x, LoggedStack) else x for x in stacks]


def unless_altered(stacks: Sequence[Any], divisors: jax.Array | None) -> jax.Array | None:
    """Returns a lookup's `divisors`, or NaN if a loss has done more to the stacks than cast them."""
    if divisors is None or not isinstance(stacks[0], LoggedStack):
        return divisors
    return jnp.where(jnp.isnan(lax.stop_gradient(stacks[0].token)), jnp.nan, divisors)


class Log(NamedTuple):
    lookup: LookupGradient
    receipt: jax.Array


def new_log_key(owner: int) -> str:
    """Returns a new log key for one traced lookup. An owner's keys sort in the order they were made."""
    return f"{_prefix(owner)}{next(_counter):012d}"


def make_log(key: str, lookup: LookupGradient, counts: bool = True) -> tuple[jax.Array, dict[str, Log]]:
    """Returns the token's cotangent and the logs, for a lookup's backward rule to return.

    `counts=False` is for a log that only repeats the gradient in other logs. Its receipt is zero.
    """
    if (written := _written.get()) is not None:
        written.add(key)
    # Lanes that a vmapped `cond` masks out have a zero cotangent, and their receipts are dropped.
    is_live = counts and jnp.any(lookup.cotangent[..., 0, :] != 0)
    receipt = jnp.where(is_live, jnp.float32(_RECEIPT), 0)
    # `shard_map` concatenates logs along their first axis, each leaf over the mesh axes that it varies on.
    return receipt, {key: jax.tree.map(lambda x: vary_like(x, lookup.cotangent)[None], Log(lookup, receipt))}


def logs_of(owner: int, logs: dict[Any, Any]) -> list[Log]:
    """Returns the logs of one `Tables`, in the order that its lookups were traced.

    `cond` nests logs by branch. Those of a branch that was not taken are all zeros, which means empty bags.
    """
    mine = [logs[key] for key in sorted(key for key in logs if str(key).startswith(_prefix(owner)))]
    return [x for x in jax.tree.leaves(mine, is_leaf=lambda x: isinstance(x, Log)) if isinstance(x, Log)]


def _prefix(owner: int) -> str:
    return f"jaxembed/{owner}/"


_written: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("written", default=None)


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Collects the key of every log that a backward rule writes, even if JAX later drops the log."""
    written: set[str] = set()
    reset = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(reset)


# One cached `jit`, `scan` or `checkpoint` body that runs twice would log one key twice, which JAX refuses.
# A user context is part of every tracing cache's key, so changing it after each lookup forces a new trace.
_generation = jax.make_user_context(None)
_contexts: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "contexts", default=None
)


@contextlib.contextmanager
def retracing() -> Iterator[None]:
    """Keeps JAX from reusing any cached trace that contains a lookup, while the context is active."""
    with contextlib.ExitStack() as contexts:
        contexts.callback(_contexts.reset, _contexts.set(contexts))
        expire_traces()
        yield


def expire_traces() -> None:
    if (contexts := _contexts.get()) is not None:
        contexts.enter_context(_generation(next(_counter)))


def force_mapped(x: jax.Array) -> jax.Array:
    """Makes `x` batched under every `vmap`. Otherwise an unbatched lookup's log would count once per lane."""
    return _mapped_p.bind(x)


def _map(axis: Any, operands: Any, axes: Any) -> tuple[jax.Array, int]:
    x = force_mapped(operands[0])
    return (lax.broadcast(x, (axis.size,)), 0) if axes[0] is None else (x, axes[0])


_mapped_p = Primitive("jaxembed_mapped")
_mapped_p.def_impl(lambda x: x)
_mapped_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_mapped_p, lambda _, x: [x])
batching.fancy_primitive_batchers[_mapped_p] = _map
