"""Moves rows between a store and the device, in chunks that threads read, send and write in parallel."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.packing import offsets_of
from jaxembed.offload import cache_groups
from jaxembed.offload.cache_groups import CacheGroup
from jaxembed.offload.slot_maps import RETURNING, Geometry, LoadPlan
from jaxembed.offload.store import Store
from jaxembed.tables.initializers import RowInitializer

_CHUNK_BYTES = 2**23
_SMALLEST_CHUNK = 64  # rows
_FIRST_PIECE = 2**14  # the number of moves in the first piece of `_in_pieces`
_THREADS = 8  # for reading, and as many again for writing


class Chunk(NamedTuple):
    """Rows of one cache group that are on the device, padded and ready to be swapped into their slots."""

    cache_group: int
    slots: jax.Array  # relative to the group's first slot
    values: list[jax.Array]
    fresh: jax.Array | None  # as `cache_groups.with_fresh` takes it
    leaving: np.ndarray  # for each slot the row that is there now, or -1


class Staged(NamedTuple):
    counts: np.ndarray  # [3, tables]: hits, misses and evictions
    chunks: list[Any] | None  # for `swap`; None if the batch does not fit


class Mover:
    """Moves rows to and from the store, and does all writes to it. Rows and slots are as in the slot map."""

    def __init__(
        self, store: Store, geometry: Geometry, groups: Sequence[CacheGroup], makers: Sequence[RowInitializer]
    ) -> None:
        self.store, self._geometry, self._groups = store, geometry, groups
        (self._device,) = makers[0].key.devices()
        self._makers = {x.first_table: self._to_device(y) for x, y in zip(groups, makers, strict=True)}
        threads = min(os.cpu_count() or 1, _THREADS)
        self._stager, self._readers, self._writers = (
            futures.ThreadPoolExecutor(count, "jaxembed") for count in (1, threads, threads)
        )
        self._writes: list[futures.Future[None]] = []  # the write-backs of the last batch

    def stage(self, plan: LoadPlan) -> futures.Future[Staged]:
        """Starts bringing a plan's missing rows to the device."""
        return self._stager.submit(self._stage, plan.counts, _in_pieces(plan.moves), list(self._writes))

    def swap(self, chunks: Sequence[Any], arrays: list[list[jax.Array]], is_current: jax.Array) -> None:
        """Swaps the chunks into each group's `arrays` in place, and starts writing back the evicted rows.

        Nothing is written back if `is_current` is false. The writer threads wait for it, not the caller.
        """
        self._writes = []
        for number, slots, values, fresh, leaving in chunks:
            cache_group = self._groups[number]
            if fresh is not None:
                values = cache_groups.with_fresh(
                    cache_group, self._makers[cache_group.first_table], fresh, values
                )
            new, old = cache_groups.swap(cache_group.starts, arrays[number], slots, values)
            self._replace(arrays, number, new)
            if cache_group.rule is not None and (leaving >= 0).any():
                self._writes.append(self._writers.submit(only_if, is_current, self._write, leaving, old))

    def wait(self) -> None:
        """Waits until the evicted rows are in the store. If a write has failed, every call raises."""
        for write in self._writes:
            write.result()

    def commit(self) -> None:
        """Waits for all reads and writes, and commits the store."""
        self.wait()
        self.finish_reads()
        self.store.commit()

    def finish_reads(self) -> None:
        """Waits until no batch is being fetched, including a prefetch that has been discarded."""
        self._stager.submit(lambda: None).result()

    def write_back(
        self, cache_group: CacheGroup, arrays: list[jax.Array], rows: np.ndarray, slots: np.ndarray
    ) -> None:
        """Copies cached rows to the store."""

        def copy(part: slice, length: int) -> None:
            padded = self._to_device(
                _padded(slots[part] - self._geometry.first_slots[cache_group.first_table], length)
            )
            self._write(rows[part], cache_groups.take(cache_group.starts, arrays, padded))

        list(self._writers.map(lambda x: copy(*x), _chunks(cache_group, len(rows))))

    def read(self, cache_group: CacheGroup, rows: np.ndarray) -> list[np.ndarray]:
        """Returns every column of `rows` from the store, with initial values for rows never written."""

        def fetch(part: slice, length: int) -> list[np.ndarray]:
            values, fresh = self._gather(cache_group, rows[part], length)
            if fresh is not None:
                maker = self._makers[cache_group.first_table]
                values = jax.device_get(
                    cache_groups.with_fresh(cache_group, maker, *self._to_device((fresh, values)))
                )
            return [x[: part.stop - part.start] for x in values]

        parts = self._readers.map(lambda x: fetch(*x), _chunks(cache_group, len(rows)))
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def write(self, rows: np.ndarray, values: Sequence[np.ndarray]) -> None:
        for table, part, own in self._by_table(rows):
            self.store.tables[table].write(own, [x[part] for x in values])

    def close(self) -> None:
        for executor in (self._stager, self._readers, self._writers):
            executor.shutdown()
        self.store.close()

    def _replace(self, arrays: list[list[jax.Array]], number: int, new: list[jax.Array]) -> None:
        """Sets one group's arrays, and the weights of every other group in the same stack."""
        arrays[number] = new
        for other, its in zip(self._groups, arrays, strict=True):
            if other.span.stack == self._groups[number].span.stack:
                its[0] = new[0]

    def _fits(self, counts: np.ndarray) -> bool:
        return bool((counts[0] + counts[1] <= self._geometry.slots).all())

    def _stage(
        self, planned: jax.Array, pieces: Sequence[jax.Array], writes: Sequence[futures.Future[None]]
    ) -> Staged:
        if not self._fits(counts := np.asarray(planned)):
            return Staged(counts, None)
        edges = offsets_of(counts[1])
        needed = np.searchsorted(np.cumsum([x.shape[1] for x in pieces]), edges[-1]) + 1
        moves = np.concatenate(jax.device_get(pieces[:needed]), axis=1)[:, : edges[-1]]

        # A row that the last batch evicted may still be on its way to the store. Such rows go last, and wait.
        started, held_back = [], []
        for number, cache_group in enumerate(self._groups):
            own = moves[:, edges[cache_group.tables.start] : edges[cache_group.tables.stop]]
            own = own.take(np.argsort(own[RETURNING] >= 0, kind="stable"), axis=1)
            for part, length in _chunks(cache_group, own.shape[1]):
                job = functools.partial(self._send, number, own[:, part], length)
                if own[RETURNING, part.stop - 1] >= 0:
                    held_back.append(job)
                else:
                    started.append(self._readers.submit(job))
        for write in writes if held_back else ():
            write.result()
        started += [self._readers.submit(job) for job in held_back]
        return Staged(counts, [x.result() for x in started])

    def _send(self, number: int, moves: np.ndarray, length: int) -> Chunk:
        cache_group, (rows, slots, leaving, _) = self._groups[number], moves
        slots = _padded(slots - self._geometry.first_slots[cache_group.first_table], length)
        values, fresh = self._gather(cache_group, rows, length)
        slots, values, fresh = self._to_device((slots, values, fresh))
        return Chunk(number, slots, values, fresh, leaving)

    def _gather(
        self, cache_group: CacheGroup, rows: np.ndarray, length: int
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        values = [np.empty((length, *column.shape), column.dtype) for column in cache_group.columns]
        fresh = np.full((2, length), -1, np.int32)
        for table, part, own in self._by_table(rows):
            written = self.store.tables[table].read(own, [x[part] for x in values])
            fresh[:, part] = np.where(written, -1, table - cache_group.first_table), own
        return values, fresh if (fresh[0] >= 0).any() else None

    def _write(self, rows: np.ndarray, values: Sequence[jax.Array]) -> None:
        """Writes device `values` to the store, skipping entries of -1 in `rows`."""
        kept = slice(len(rows)) if (rows >= 0).all() else np.flatnonzero(rows >= 0)
        self.write(rows[kept], [x[kept] for x in jax.device_get(values)])

    def _by_table(self, rows: np.ndarray) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Yields each run of one table's rows: the table, the run's slice, and its rows within the table."""
        firsts = self._geometry.first_rows
        tables = np.searchsorted(firsts, rows, side="right") - 1
        for start, stop in itertools.pairwise(np.flatnonzero(np.diff(tables, prepend=-1, append=-1))):
            yield tables[start], slice(start, stop), rows[start:stop] - firsts[tables[start]]

    def _to_device(self, arrays: Any) -> Any:
        # Committed arrays would make the tables committed too, and the user's step would be recompiled.
        with jax.default_device(self._device):
            return jax.device_put(arrays)


def only_if(condition: jax.Array, function: Callable[..., None], *arguments: Any) -> None:
    if np.asarray(condition):
        function(*arguments)


def padded_length(count: int) -> int:
    """Rounds `count` up to a power of four, so that few sizes are compiled."""
    length = _SMALLEST_CHUNK
    while length < count:
        length *= 4
    return length


@jax.jit
def _in_pieces(moves: jax.Array) -> list[jax.Array]:
    """Splits `moves` into pieces that double in size, so that the host can fetch little of the padding."""
    doublings = ((moves.shape[1] - 1) // _FIRST_PIECE).bit_length()
    return jnp.split(moves, [_FIRST_PIECE << at for at in range(doublings)], axis=1)


def _chunks(cache_group: CacheGroup, count: int) -> Iterator[tuple[slice, int]]:
    """Splits `count` rows into chunks, and yields each chunk's slice and padded length."""
    most = padded_length(_CHUNK_BYTES // cache_group.row_bytes // 2)
    for start in range(0, count, most):
        stop = min(start + most, count)
        yield slice(start, stop), padded_length(stop - start)


def _padded(slots: np.ndarray, length: int) -> np.ndarray:
    return np.pad(slots.astype(np.int32), (0, length - len(slots)), constant_values=-1)
