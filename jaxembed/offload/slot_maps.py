"""The map between rows and cache slots, kept on the device. Any row may take any slot of its own table.

Rows are numbered consecutively across all offloaded tables, and so are slots. `plan` changes nothing, so it
can run a batch ahead and be discarded. `commit` applies a plan.
"""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxembed.data.jagged import KeyedJagged, key_edges
from jaxembed.data.packing import narrow_ids, offsets_of
from jaxembed.ops.segments import run_starts, sort_with_order
from jaxembed.tables.cache_slots import STAMP_SIZE

ABSENT = -1
MISSING, SLOTS, LEAVING, RETURNING = range(4)


@dataclasses.dataclass(frozen=True)
class Geometry:
    row_counts: tuple[int, ...]
    slots: tuple[int, ...]
    names: tuple[str, ...]  # the table names, which in this module replace a batch's keys

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        return offsets_of(self.row_counts).astype(np.int32)

    @functools.cached_property
    def first_slots(self) -> np.ndarray:
        return offsets_of(self.slots).astype(np.int32)


class SlotMap(NamedTuple):
    slot_of_row: jax.Array  # negative if not cached: ABSENT, or `_left_at` of the batch that evicted the row
    row_of_slot: jax.Array
    last_used: jax.Array | None  # for LRU: the batch that last read each slot
    uses: jax.Array | None  # for LFU: how many batches have read each row, cached or not
    batch: jax.Array
    stamp: jax.Array  # the last load's stamp: four random digits that identify the cache, and four that count


class LoadPlan(NamedTuple):
    counts: jax.Array  # [3, tables]: the distinct rows that hit, that miss, and that are evicted
    # [4, capacity], with a column for each miss. MISSING is the row and SLOTS its slot. LEAVING is the row
    # evicted from that slot, or -1. RETURNING is the missing row again if the last batch evicted it, or -1.
    moves: jax.Array


def bookkeeping_bytes(rows: int, slots: int, policy: str) -> int:
    return 4 * (rows + slots + (slots if policy == "lru" else rows))


def empty(geometry: Geometry, policy: str) -> SlotMap:
    rows, slots = sum(geometry.row_counts), sum(geometry.slots)
    return SlotMap(
        jnp.full(rows, ABSENT, jnp.int32),
        jnp.full(slots, ABSENT, jnp.int32),
        jnp.zeros(slots, jnp.int32) if policy == "lru" else None,
        jnp.zeros(rows, jnp.int32) if policy == "lfu" else None,
        jnp.zeros((), jnp.int32),
        jnp.array([*(1 + secrets.randbelow(255) for _ in range(STAMP_SIZE - 4)), 0, 0, 0, 0], jnp.int32),
    )


@jax.jit(static_argnums=0)
def plan(geometry: Geometry, slot_map: SlotMap, batch: Sequence[KeyedJagged]) -> LoadPlan:
    """Assigns each missing row a slot. The moves are invalid if a table needs more slots than it has."""
    no_row, no_slot = len(slot_map.slot_of_row), len(slot_map.row_of_slot)
    rows = jnp.concatenate([jnp.full(1, no_row, jnp.int32), *(_rows(geometry, x)[0].ravel() for x in batch)])
    slots = slot_map.slot_of_row.at[rows].get(mode="fill", fill_value=ABSENT)
    wanted = jnp.zeros(no_slot, bool).at[jnp.where(slots < 0, no_slot, slots)].set(True, mode="drop")

    missing = jnp.sort(jnp.where(slots < 0, rows, no_row))
    is_first = run_starts(missing)
    places = jnp.where(is_first, jnp.cumsum(is_first, dtype=jnp.int32) - 1, len(rows))
    missing = jnp.full_like(rows, no_row).at[places].set(missing, mode="drop")
    edges = jnp.searchsorted(missing, geometry.first_rows, method="scan_unrolled").astype(jnp.int32)
    missing = missing[:no_slot]

    # A table with n missing rows reuses the first n of its slots in eviction order.
    table = _range_of(geometry.first_rows[:-1], missing)
    ranks = (geometry.first_slots - edges)[table] + jnp.arange(len(missing), dtype=jnp.int32)
    order, free, hits = _eviction_order(geometry, slot_map, wanted)
    victims = jnp.where(missing < no_row, order.at[ranks].get(mode="clip"), no_slot)
    # Evict rows in storage order, in which a GPU writes them to the host three times as fast.
    leaving = slot_map.row_of_slot.at[victims].get(mode="fill", fill_value=no_row)
    _, victims = jax.lax.sort_key_val(jnp.maximum(leaving, jnp.asarray(geometry.first_rows)[table]), victims)
    leaving = slot_map.row_of_slot.at[victims].get(mode="fill", fill_value=ABSENT)
    just_left = slot_map.slot_of_row.at[missing].get(mode="clip") == _left_at(slot_map.batch - 1)
    counts = hits, jnp.diff(edges), jnp.maximum(jnp.diff(edges) - free, 0)
    return LoadPlan(
        jnp.stack(counts), jnp.stack([missing, victims, leaving, jnp.where(just_left, missing, -1)])
    )


@jax.jit(static_argnums=0, donate_argnums=1)
def commit(
    geometry: Geometry,
    slot_map: SlotMap,
    moves: jax.Array,
    batch: Sequence[KeyedJagged],
    enabled: jax.Array,
) -> tuple[SlotMap, list[tuple[jax.Array, jax.Array]]]:
    """Returns the slot map after a plan's moves, and the slots and the stamp for each item of `batch`.

    If `enabled` is false, the slot map does not change, and the returned stamps match no load.
    """
    slot_of_row, row_of_slot, last_used, uses, number, stamp = slot_map
    no_row, no_slot = len(slot_of_row), len(row_of_slot)
    missing, victims, leaving = jnp.where(
        enabled, moves[:3], jnp.array([[no_row], [no_slot], [ABSENT]], jnp.int32)
    )
    following = number + jnp.asarray(enabled, number.dtype)
    stamp = stamp.at[-4:].set(following >> jnp.arange(0, 32, 8, dtype=jnp.int32) & 255)
    slot_of_row = slot_of_row.at[jnp.where(leaving < 0, no_row, leaving)].set(_left_at(number), mode="drop")
    slot_of_row = slot_of_row.at[missing].set(victims, mode="drop")
    row_of_slot = row_of_slot.at[victims].set(missing, mode="drop")

    rewritten, read = [], []
    for ids in batch:
        rows, table = _rows(geometry, ids)
        slots = slot_of_row.at[rows].get(mode="fill", fill_value=no_slot)
        own = jnp.where(rows < no_row, slots - jnp.asarray(geometry.first_slots)[table], -1)
        values = narrow_ids(ids.values)
        stamps = jnp.broadcast_to(jnp.where(enabled, stamp, -2), (*values.shape[:-1], STAMP_SIZE))
        rewritten.append((jnp.where(table < 0, values, own), stamps))
        read.append((rows if last_used is None else slots).ravel())
    used = jnp.where(enabled, jnp.concatenate(read), no_row)
    # Equal ids write equal values, so the order of the writes does not matter.
    if last_used is not None:
        last_used = last_used.at[used].set(number, mode="drop")
    if uses is not None:
        uses = uses.at[used].set(jnp.minimum(uses.at[used].get(mode="clip"), 2**31 - 2) + 1, mode="drop")
    return SlotMap(slot_of_row, row_of_slot, last_used, uses, following, stamp), rewritten


@jax.jit
def find(slot_map: SlotMap, rows: jax.Array) -> jax.Array:
    """Returns each row's slot, or a negative number if it is not cached. Rows past the last are padding."""
    return slot_map.slot_of_row.at[rows].get(mode="fill", fill_value=ABSENT)


@jax.jit(donate_argnums=0)
def forget(slot_map: SlotMap, rows: jax.Array) -> SlotMap:
    """Frees the slots of `rows`."""
    slots = find(slot_map, rows)
    slots = jnp.where(slots < 0, len(slot_map.row_of_slot), slots)
    return slot_map._replace(
        slot_of_row=slot_map.slot_of_row.at[rows].set(ABSENT, mode="drop"),
        row_of_slot=slot_map.row_of_slot.at[slots].set(ABSENT, mode="drop"),
    )


def _rows(geometry: Geometry, ids: KeyedJagged) -> tuple[jax.Array, jax.Array]:
    """Returns each id's row (one past the last if it has none) and its table (-1 if not offloaded)."""
    known = {name: at for at, name in enumerate(geometry.names)}
    of_key = jnp.array([*(known.get(key, -1) for key in ids.keys), -1], jnp.int32)
    positions = jnp.arange(ids.values.shape[-1], dtype=jnp.int32)
    keys = jnp.vectorize(lambda edges: _range_of(edges, positions), signature="(m)->(n)")
    table, values = of_key[keys(key_edges(ids))], narrow_ids(ids.values)
    is_row = (table >= 0) & (values >= 0) & (values < jnp.array(geometry.row_counts, jnp.int32)[table])
    return jnp.where(is_row, jnp.asarray(geometry.first_rows)[table] + values, geometry.first_rows[-1]), table


def _eviction_order(geometry: Geometry, slot_map: SlotMap, wanted: jax.Array) -> tuple[jax.Array, ...]:
    """Returns each table's slots in eviction order: free ones first, then by the policy, `wanted` ones last.

    It also returns each table's number of free slots and of wanted slots.
    """
    span = (2**31 - 1) // len(geometry.slots)  # table and worth share one int32 key, which a GPU radix-sorts
    if slot_map.uses is not None:
        worth = jnp.clip(slot_map.uses[slot_map.row_of_slot], 1, span - 2)
    else:
        assert slot_map.last_used is not None
        worth = span - 2 - jnp.clip(slot_map.batch - slot_map.last_used, 0, span - 3)
    worth = jnp.where(wanted, span - 1, jnp.where(slot_map.row_of_slot < 0, 0, worth))
    table = _range_of(geometry.first_slots, jnp.arange(len(wanted), dtype=jnp.int32))
    keys, order = sort_with_order(table * span + worth)
    least = np.arange(len(geometry.slots), dtype=np.int32) * span
    free, unwanted = _range_of(keys, jnp.asarray(np.stack([least, least + span - 2]))) + 1
    return order, free - geometry.first_slots[:-1], geometry.first_slots[1:] - unwanted


def _range_of(firsts: np.ndarray | jax.Array, numbers: jax.Array) -> jax.Array:
    """Returns, for each number, the index of the last of the sorted `firsts` that is not above it, or -1."""
    return jnp.searchsorted(firsts, numbers, side="right", method="scan_unrolled").astype(jnp.int32) - 1


def _left_at(batch: jax.Array) -> jax.Array:
    return ABSENT - 1 - (batch & (2**30 - 1))
