"""A store in pinned host memory, whose rows the GPU fetches and writes back itself.

The host learns only how many rows move. Kernels on separate streams fill a buffer while the step runs. `swap`
then exchanges the buffer's rows with the slots, and the evicted rows are written back during the next step.
"""

import contextlib
import mmap
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.packing import offsets_of
from jaxembed.host import memory
from jaxembed.offload import cache_groups
from jaxembed.offload.cache_groups import CacheGroup, Column
from jaxembed.offload.slot_maps import LEAVING, MISSING, RETURNING, SLOTS, Geometry, LoadPlan
from jaxembed.offload.store import Store, StoredTable, size
from jaxembed.offload.transfers import Mover, Staged, only_if
from jaxembed.tables.initializers import RowInitializer
from jaxembed.triton.host_rows import Link, Pinned, Rows, pin

_FILL_BYTES = 2**27  # how many bytes of initial values are generated at a time
_TOUCH_BYTES = 2**28
_HINT = "Pass pin_memory=False, which is slower, or `directory` to keep them on disk."


class Arrival(NamedTuple):
    """The missing rows of one cache group, on the device."""

    cache_group: int
    plan: LoadPlan
    values: list[jax.Array]  # padded
    leaving: Rows | None  # the evicted rows, if any have to be written back


class PinnedMover(Mover):
    def __init__(
        self, geometry: Geometry, groups: Sequence[CacheGroup], makers: Sequence[RowInitializer]
    ) -> None:
        super().__init__(Store([]), geometry, groups, makers)
        row_counts = [
            geometry.row_counts[cache_group.tables.start : cache_group.tables.stop] for cache_group in groups
        ]
        needed = sum(
            sum(x) * (1 + cache_group.row_bytes) for x, cache_group in zip(row_counts, groups, strict=True)
        )
        if needed > (free := memory.spare_bytes()):
            raise MemoryError(
                f"The offloaded tables and their state take {size(needed)}, but this host has {size(free)} "
                "of memory to spare. Pass `directory` to keep them on disk."
            )
        self._inward, self._outward = Link(self._device, False), Link(self._device, True)
        self._writer = futures.ThreadPoolExecutor(1, "jaxembed")
        self._lengths = [_buffer_length(0)] * len(groups)  # buffer lengths that fit the last batch
        self._hosts: list[list[Pinned]] = []
        for cache_group, own in zip(groups, row_counts, strict=True):
            first_row = int(geometry.first_rows[cache_group.first_table])
            self._hosts.append(
                [self._allocate(sum(own), column, first_row) for column in cache_group.columns]
            )
            for start, rows in zip(offsets_of(own), own, strict=False):
                columns = [host.array[start : start + rows] for host in self._hosts[-1]]
                self.store.tables.append(StoredTable(columns, np.ones(rows, np.uint8)))
            self._fill(cache_group, self._hosts[-1])

    def stage(self, plan: LoadPlan) -> futures.Future[Staged]:
        # Allocate the buffers now: if they were requested later, they would not be ready until the step ends.
        buffers = [
            self._buffers(cache_group, length)
            for cache_group, length in zip(self._groups, self._lengths, strict=True)
        ]
        plan.counts.copy_to_host_async()
        return self._stager.submit(self._fetch, plan, buffers, list(self._writes))

    def swap(self, chunks: Sequence[Arrival], arrays: list[list[jax.Array]], is_current: jax.Array) -> None:
        self._writes, departures = [], []
        for number, plan, values, leaving in chunks:
            cache_group = self._groups[number]
            first_slot = int(self._geometry.first_slots[cache_group.first_table])
            new, old = _swap(cache_group.starts, cache_group.tables, first_slot, arrays[number], plan, values)
            self._replace(arrays, number, new)
            if leaving:
                departures.append((self._hosts[number], old, leaving))
        if departures:
            self._writes.append(self._writer.submit(only_if, is_current, self._send_back, departures))

    def close(self) -> None:
        self._writer.shutdown()
        super().close()
        self._hosts = []

    def _fetch(
        self, plan: LoadPlan, buffers: list[list[jax.Array]], writes: Sequence[futures.Future[None]]
    ) -> Staged:
        counts = np.asarray(plan.counts)
        if not self._fits(counts):
            return Staged(counts, None)
        edges, arrivals, returning = offsets_of(counts[1]), [], []
        is_behind = not all(write.done() for write in writes)
        try:
            for number, (cache_group, values) in enumerate(zip(self._groups, buffers, strict=True)):
                start, stop = map(int, edges[[cache_group.tables.start, cache_group.tables.stop]])
                self._lengths[number] = _buffer_length((stop - start) * 17 // 16)
                if start == stop:
                    continue
                if len(values[0]) < stop - start:
                    values = self._buffers(cache_group, self._lengths[number])
                rows = [Rows(plan.moves, at * plan.moves.shape[1] + start, stop - start) for at in range(4)]
                evicts = cache_group.rule is not None and counts[2, cache_group.tables].any()
                arrivals.append(Arrival(number, plan, values, rows[LEAVING] if evicts else None))
                self._inward.copy(self._hosts[number], jax.block_until_ready(values), rows[MISSING])
                returning.append((self._hosts[number], values, rows[RETURNING]))
            # Rows that the last batch evicted may not have reached the store yet, so read them again.
            for write in writes:
                write.result()
            for job in returning if is_behind else ():
                self._inward.copy(*job, few=True)
        finally:
            self._inward.wait()
        return Staged(counts, arrivals)

    def _send_back(self, departures: Sequence[tuple[list[Pinned], list[jax.Array], Rows]]) -> None:
        try:
            for hosts, values, rows in departures:
                self._outward.copy(hosts, jax.block_until_ready(values), rows)
        finally:
            self._outward.wait()

    def _buffers(self, cache_group: CacheGroup, length: int) -> list[jax.Array]:
        with jax.default_device(self._device):
            return _unset(cache_group.columns, length)

    def _allocate(self, rows: int, column: Column, first_row: int) -> Pinned:
        memory = mmap.mmap(-1, max(rows * column.bytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # The GPU accesses huge pages faster, and a forked data loader does not need a copy of the store.
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
        flat = np.frombuffer(memory, np.uint8)
        parts = (flat[at : at + _TOUCH_BYTES : mmap.PAGESIZE] for at in range(0, len(flat), _TOUCH_BYTES))
        # Touch the pages in parallel. Otherwise the driver would fault them in one by one.
        list(self._readers.map(lambda part: part.fill(0), parts))
        try:
            address = pin(self._device, flat)
        except OSError as error:
            raise MemoryError(
                f"The offloaded tables could not be pinned in memory ({error}). {_HINT}"
            ) from error
        return Pinned(flat[: rows * column.bytes].reshape(rows, column.bytes), address, first_row)

    def _fill(self, cache_group: CacheGroup, hosts: list[Pinned]) -> None:
        """Writes the initial values of every row of the group."""
        firsts = self._geometry.first_rows[cache_group.tables.start : cache_group.tables.stop + 1]
        first, stop = int(firsts[0]), int(firsts[-1])
        length = min(max(_FILL_BYTES // cache_group.row_bytes, 1), _buffer_length(stop - first))
        maker = self._makers[cache_group.first_table]
        for start in range(first, stop, length):
            rows, values = _first_values(
                cache_group.rule, cache_group.columns[0], length, maker, firsts, start
            )
            self._send_back([(hosts, values, Rows(rows, 0, min(length, stop - start)))])


def _buffer_length(count: int) -> int:
    """Rounds `count` up to one of a few sizes, since each size needs its own compilation."""
    length = max(1 << (count - 1).bit_length(), 1024)
    return length * 3 // 4 if length > 2**16 and count <= length * 3 // 4 else length


@jax.jit(static_argnums=(0, 1))
def _unset(columns: tuple[Column, ...], length: int) -> list[jax.Array]:
    return [jax.lax.empty((length, *column.shape), column.dtype) for column in columns]


@jax.jit(static_argnums=(0, 1, 2), donate_argnums=3)
def _swap(
    starts: tuple[int, ...],
    tables: range,
    first_slot: int,
    arrays: list[jax.Array],
    plan: LoadPlan,
    values: list[jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    misses, at = plan.counts[1], jnp.arange(len(values[0]))
    slots = plan.moves[SLOTS].at[misses[: tables.start].sum() + at].get(mode="clip") - first_slot
    return cache_groups.swap(
        starts, arrays, jnp.where(at < misses[tables.start : tables.stop].sum(), slots, -1), values
    )


@jax.jit(static_argnums=(0, 1, 2))
def _first_values(
    rule: Any, weights: Column, length: int, maker: RowInitializer, firsts: jax.Array, start: int
) -> tuple[jax.Array, list[jax.Array]]:
    rows = start + jnp.minimum(jnp.arange(length, dtype=jnp.int32), firsts[-1] - 1 - start)
    tables = jnp.searchsorted(firsts, rows, side="right", method="scan_unrolled") - 1
    return rows, cache_groups.initial_values(rule, weights, maker, tables, rows - firsts[tables])
