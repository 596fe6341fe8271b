"""Checks that a tree's arrays come from a cache's latest load, and writes the next load's stamp into them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxembed.tables.cache_slots import STALE_GRADIENT, STAMP_ROWS, STAMP_SIZE, stamp_rows

_OUT_OF_DATE = (
    "tables or optimizer state that are not from this TableCache's latest `load`, so their slots hold "
    "other rows. They are an older copy or another cache's, or were made anew or changed by arithmetic on "
    "their leaves. Pass what `load` or the step returned last. To keep an earlier state, save a checkpoint."
)


class Verdict(NamedTuple):
    is_current: jax.Array
    stale_gradients: jax.Array  # how many stale gradients the stacks have rejected since they were stamped


class Checker:
    """Turns verdicts into errors. A check that would wait for the step is deferred to the next call."""

    def __init__(self) -> None:
        self._unread: tuple[Verdict, int] | None = None
        self._reported = 0  # stale gradients already reported since the last load
        self._stamped: list[weakref.ref[jax.Array]] = []  # the arrays that the last load returned
        self._blank: list[jax.Array] = []

    def reset(self, stacks: Sequence[jax.Array]) -> None:
        """Resets the checks after the cache is emptied. The next tree may hold `stacks`, with their stamp."""
        self._unread, self._stamped = None, []
        self._blank = [stamp_rows(x)[:-1].astype(jnp.int32) for x in stacks[:1]]
        self._reported = max((int(jnp.nan_to_num(x[-1, 0])) for x in stacks), default=0)

    def inspect_empty(self, stacks: Sequence[jax.Array]) -> Verdict:
        """Checks the stacks of an empty cache. No slot holds a row, so the optimizer state is ignored."""
        verdicts = [inspect(x, stacks, []) for x in (jnp.zeros(STAMP_SIZE, jnp.int32), *self._blank)]
        return max(verdicts, key=lambda x: bool(x.is_current))

    def judge(self, verdict: Verdict) -> None:
        is_current, stale_gradients = jax.device_get(verdict)
        if not is_current:
            raise ValueError(f"`tree` holds {_OUT_OF_DATE}")
        if stale_gradients > self._reported:
            self._reported = int(stale_gradients)
            raise ValueError(STALE_GRADIENT)

    def judge_without_waiting(self, verdict: Verdict, arrays: Sequence[Any]) -> None:
        """Checks the verdict now if `arrays` are ready, as an older copy is, and otherwise defers it."""
        untouched = [id(x()) for x in self._stamped] == list(map(id, arrays))
        if not untouched and all(x.is_ready() for x in arrays):
            self.judge(verdict)
        else:
            for x in verdict:
                x.copy_to_host_async()
            self._unread = verdict, self._reported

    def raise_deferred(self) -> None:
        """Raises, once, any error of a check that the last load deferred."""
        if unread := self._unread:
            (is_current, stale_gradients), self._unread = jax.device_get(unread[0]), None
            if not is_current:
                raise ValueError(f"The last `load` did nothing, because its `tree` held {_OUT_OF_DATE}")
            if stale_gradients > unread[1]:
                raise ValueError(STALE_GRADIENT)

    def stamp(
        self, stamp: jax.Array, verdict: Verdict, stacks: list[jax.Array], states: list[jax.Array]
    ) -> list[jax.Array]:
        """Stamps the arrays in place."""
        arrays = _write(stamp, verdict.is_current, stacks, states)
        self._stamped, self._reported = list(map(weakref.ref, arrays)), 0
        return arrays


@jax.jit
def inspect(stamp: jax.Array, stacks: Sequence[jax.Array], states: Sequence[jax.Array]) -> Verdict:
    """Checks that every array carries `stamp`, and counts the stale gradients.

    The row after the stamp holds that count in a stack, and -1 in optimizer state, which tells the two apart.
    """
    counts = jnp.array([stamp_rows(x)[-1] for x in stacks] or [0], jnp.float32)
    matches = [(stamp_rows(x)[:-1] == stamp.astype(x.dtype)).all() for x in (*stacks, *states)]
    return Verdict(jnp.array([*matches, counts.min() >= 0]).all(), counts.max().astype(jnp.int32))


@jax.jit(donate_argnums=(2, 3))
def _write(
    stamp: jax.Array, is_current: jax.Array, stacks: list[jax.Array], states: list[jax.Array]
) -> list[jax.Array]:
    """Writes `stamp` into the arrays, or if they were out of date, a stamp that matches no load."""

    def stamped(array: jax.Array, last: int) -> jax.Array:
        rows = jnp.append(jnp.where(is_current, stamp, -1), last).astype(array.dtype)
        return array.at[-STAMP_ROWS:].set(jnp.expand_dims(rows, range(1, array.ndim)))

    return [*(stamped(x, 0) for x in stacks), *(stamped(x, -1) for x in states)]
