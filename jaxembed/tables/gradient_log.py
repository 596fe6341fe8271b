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
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxembed.ops.varying import vary_like
from jaxembed.tables.guards import Seal
from jaxembed.tables.lookup_gradients import LookupGradient

DENSE_USE = (
    "inside jaxembed.value_and_grad, tables can be read by lookup and lookup_sequence only: leave them "
    "out of penalties and casts (use the optimizer's weight_decay and the lookup's output_dtype), "
    "or use jax.grad"
)
_SEAL = Seal("jaxembed_table", DENSE_USE)
_RECEIPT = 2.0**-60  # so small that a gradient from any other use of the token changes the sum
_counter = itertools.count()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LoggedStack:
    """What the loss function sees in the place of a stack."""

    guard: jax.Array  # has a dtype without arithmetic (see `Seal`), so that math on all leaves fails
    array: jax.Array
    token: jax.Array
    owner: int = dataclasses.field(metadata={"static": True})  # its Tables' index in the parameters
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def wrap(cls, array: jax.Array, token: jax.Array, owner: int) -> "LoggedStack":
        return cls(_SEAL.close(jnp.zeros((), jnp.int32)), array, token, owner, array.shape, array.dtype)

    def unwrap(self) -> jax.Array:
        if (self.array.shape, self.array.dtype) != (self.shape, self.dtype):
            raise TypeError(
                f"A table of type {self.dtype}{list(self.shape)} became {jax.typeof(self.array)}, but "
                f"{DENSE_USE}. To split tables with shard_map, call value_and_grad inside it."
            )
        return self.array

    def __getitem__(self, _: Any) -> NoReturn:
        raise TypeError(f"The loss reads a table directly, but {DENSE_USE}.")


def unwrapped(stacks: Sequence[Any]) -> list[Any]:
    return [x.unwrap() if isinstance(x, LoggedStack) else x for x in stacks]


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
    receipt = (counts and jnp.any(lookup.cotangent[..., 0, :] != 0)) * jnp.float32(_RECEIPT)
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
