"""`TableCache`, which ties a store, a slot map and the user's arrays together."""

import contextlib
import dataclasses
import functools
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxembed.data.specs import FeatureSpec, TableSpec, check_initializer, with_dtypes
from jaxembed.data.validation import abridge, check_key, is_traced, one_of
from jaxembed.offload import cache_groups, quantizing, shared_state, slot_maps, stamps, trees
from jaxembed.offload.leaves import SlotFinder, by_leaf, resident_arrays
from jaxembed.offload.lineage import Lineage
from jaxembed.offload.setup import formats_of, make_layout, make_mover
from jaxembed.offload.stored_tables import StoredTables, blocks_of
from jaxembed.offload.transfers import Staged, padded_length
from jaxembed.optim.assignment import PerTable
from jaxembed.tables import ranges
from jaxembed.tables.base import checked_rows
from jaxembed.tables.initializers import Initializer, RowInitializer, scaled_normal
from jaxembed.tables.layout import Layout
from jaxembed.tables.quantized import QuantizedTables
from jaxembed.tables.rows import checked_ids
from jaxembed.tables.search import find_all
from jaxembed.tables.storage import Tables
from jaxembed.tables.support import COPY_FROM_CACHE, refuse


class CacheStats(NamedTuple):
    """Counts of rows. A row that a batch reads several times counts once."""

    hits: int
    misses: int
    evictions: int
    prefetched: int  # the misses that were fetched a batch ahead

    @property
    def hit_rate(self) -> float:
        """The fraction of reads that were hits, or NaN before any row has been read."""
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else float("nan")


class _Fetch(NamedTuple):
    sources: list[Any]
    plan: slot_maps.LoadPlan
    staged: Future[Staged]


def _exclusive[F: Callable[..., Any]](method: F) -> F:
    @functools.wraps(method)
    def run(self: "TableCache", *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **options)

    return cast(F, run)


class TableCache:
    """Tables in host memory or on disk, whose rows pass through a cache on the device.

    The cache is the `Tables` that `create_tables` returns, so the model and the step need no change. Between
    steps, `load` swaps rows and their optimizer state in and out, and maps a batch's ids to cache slots.
    In the methods below, `tree` is a pytree with those tables and their optimizer state: `(params, state)`, a
    `TrainState`, or `(model, optimizer)`. It must be the result of the latest `load`, or of steps that ran on
    that result. An older copy is refused.

    Args:
      specs: as in `Tables.create`, as are `key`, `features`, `dtype` and `init`. A row is initialized on
        first use, to the values that `Tables.create` would give it.
      rule: the rule that the optimizer gets as `sparse`. With None, for serving, no row is written back.
      formats: as in `Tables.quantize`, to store and cache quantized rows for serving. See also `quantize`.
      fraction: the fraction of the offloaded rows that the cache holds. Tables get equally many slots, but no
        more than they have rows. A dict gives each table its own fraction.
      memory: instead of `fraction`, the bytes of device memory for slots, their state and the bookkeeping.
      resident: the names of tables to keep whole on the device instead of offloading them.
      policy: evicts the least recently read row ("lru"), or the row read by the fewest batches ("lfu").
      directory: a folder to store the rows in. By default they are stored in host memory.
      existing: what to do if `directory` already holds a store: raise an "error", "open" it, or "replace" it.
      pin_memory: whether the GPU accesses pinned host memory directly. That is much faster than copying
        with threads, but allocates the whole store up front. It is the default where the Triton kernels run.

    >>> import jaxembed as je
    >>> cache = TableCache([je.TableSpec("item", 1000, 8)], jax.random.key(0), rule=None, fraction=0.1)
    >>> tables, ids = cache.load(cache.create_tables(), je.KeyedJagged.from_dict({"item": [[900, 7], [7]]}))
    >>> tables
    Tables(
      'item': float32[1000, 8] with 100 slots, read by 'item' (sum)
    )
    >>> je.lookup(tables, ids).shape, cache.stats()
    ((2, 8), CacheStats(hits=0, misses=2, evictions=0, prefetched=0))
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        key: jax.Array,
        features: Iterable[FeatureSpec] | None = None,
        dtype: Any = jnp.float32,
        *,
        rule: optax.GradientTransformation | PerTable | None,
        formats: Any = None,
        fraction: float | Mapping[str, float] | None = None,
        memory: int | None = None,
        resident: Iterable[str] = (),
        policy: Literal["lru", "lfu"] = "lru",
        directory: str | os.PathLike[str] | None = None,
        existing: Literal["error", "open", "replace"] = "error",
        pin_memory: bool | None = None,
        init: Initializer = scaled_normal,
    ) -> None:
        one_of("policy", policy, ("lru", "lfu"))
        one_of("existing", existing, ("error", "open", "replace"))
        check_initializer(init)
        if is_traced(check_key(key)):
            raise TypeError("`key` is traced, but a TableCache lives on the host; make it outside jit.")
        self._specs = {x.name: x for x in with_dtypes(specs, dtype)}
        self._key, self._init = key if isinstance(key, jax.Array) else jnp.asarray(key), init
        self._formats = {} if formats is None else formats_of(self._specs, formats, {})
        self._layout, self._groups, self._budget = make_layout(
            self._specs,
            features,
            rule,
            self._formats,
            fraction,
            memory,
            resident,
            policy,
            directory is not None,
        )
        layout, self._policy = self._layout, policy
        self._numbers = {
            name: at for at, name in enumerate(x for cache_group in self._groups for x in cache_group.names)
        }
        self._tables_by_key = trees.tables_by_key(layout)
        self._geometry = slot_maps.Geometry(
            tuple(layout.whole[name].rows for name in self._numbers),
            tuple(layout.positions[name][0].rows for name in self._numbers),
            tuple(self._numbers),
        )
        self._mover = make_mover(
            self._specs, self._key, init, self._geometry, self._groups, directory, existing, pin_memory
        )
        self._slot_map = slot_maps.empty(self._geometry, policy)
        self._counts = np.zeros((4, len(self._numbers)), np.int64)
        self._stored = StoredTables(layout, self._groups, self._geometry, self._mover, bool(self._formats))
        self._finder = SlotFinder(self._groups)
        self._handed_out: list[tuple[jax.Array, jax.Array]] = []  # the last batch's slots and stamps
        self._ahead: _Fetch | None = None
        self._upcoming: tuple[Any, ...] = ()  # in `prefetch`: the batch being yielded, and the next
        self._is_empty, self._checker = True, stamps.Checker()
        self._trained = [
            name for cache_group in self._groups if cache_group.rule is not None for name in cache_group.names
        ]
        # Step counts and other shared state from a reopened store, not yet copied into the optimizer state.
        shared = self._mover.store.shared
        self._to_resume = {name: shared[name] for name in self._trained if shared.get(name, {}) != {}}
        # Lets `close` find the latest arrays. It is set only when training with a store on disk.
        self._lineage: Lineage | None = None
        self._saves_on_close, self._lock = True, threading.RLock()
        self._fault: str | None = None  # why the cache cannot be used, if it cannot

    def create_tables(self) -> Any:
        """Returns a `Tables` (a `QuantizedTables` with `formats`) of resident tables and empty slots."""
        if not self._is_empty:
            raise ValueError(
                "This cache has loaded rows into the tables that it created. Keep using the tables that "
                "`load` returned, or make a new TableCache."
            )
        layout, stacks = self._layout, list[Any]()
        columns = {x.span.stack: x.columns for x in self._groups}
        for at, (tables, (rows, _)) in enumerate(zip(layout.members, layout.shapes, strict=True)):
            if at in columns:
                weights = columns[at] if self._formats else columns[at][:1]
                stacks.append(
                    cache_groups.as_stack(weights, [jnp.zeros((rows, *x.shape), x.dtype) for x in weights])
                )
            else:
                made = Tables.create([self._specs[x.name] for x in tables], self._key, init=self._init)
                stacks += (made.quantize(self._formats[tables[0].name]) if self._formats else made).stacks
        return (
            QuantizedTables(tuple(stacks), None, layout) if self._formats else Tables(tuple(stacks), layout)
        )

    @_exclusive
    def load[T, B](self, tree: T, batch: B) -> tuple[T, B]:
        """Loads the rows that `batch` reads, once the running steps have finished with theirs.

        Args:
          tree: its arrays are donated, so continue with the returned tree. NNX objects are changed in place.
          batch: any pytree. Each integer `KeyedJagged` in it is treated as ids, and may have leading axes.

        Returns:
          The new `tree`, and `batch` with slots beside its ids. The next `load` deletes those slots. After a
          store is reopened, the first `load` also copies its step counts into the optimizer state.
        """
        places, arrays = self._arrays(tree)
        found = trees.find_ids(batch, self._tables_by_key)
        ahead, self._ahead = self._ahead, None
        verdict = self._inspect(places, arrays)
        fetch = ahead if ahead and found.has_sources(ahead.sources) else self._fetch(found)
        counts, chunks = fetch.staged.result()
        if chunks is None:
            slots, needed = (
                dict(zip(self._numbers, map(int, x), strict=True))
                for x in (self._geometry.slots, counts[0] + counts[1])
            )
            raise self._budget.too_small(slots, needed)
        resumed = self._resumed_leaves(tree)
        self._check_counted(tree)
        self._mover.wait()
        if self._trained:
            self._mover.store.begin_changes()
        if fetch is ahead:
            stacks, states = by_leaf(places, arrays)
            self._checker.judge_without_waiting(verdict, [*stacks.values(), *states.values()])
        else:  # planning has just waited for the step, so the verdict needs no long wait
            self._checker.judge(verdict)
        with self._changing("loading a batch"):
            self._invalidate()
            self._is_empty, self._stored.is_flushed, self._to_resume = False, not self._trained, {}
            self._mover.swap(chunks, arrays, verdict.is_current)
            self._slot_map, self._handed_out = slot_maps.commit(
                self._geometry, self._slot_map, fetch.plan.moves, found.ids, verdict.is_current
            )
            stacks, states = by_leaf(places, arrays)
            new = self._checker.stamp(self._slot_map.stamp, verdict, [*stacks.values()], [*states.values()])
            tree = trees.replace_leaves(tree, dict(zip([*stacks, *states], new, strict=True)) | resumed)
            self._track_latest(tree, is_flushed=False)
        self._counts += [*counts, counts[1] * (fetch is ahead)]
        # Plan the next batch before the step starts, so that it does not queue behind the step on the device.
        if self._upcoming and batch is self._upcoming[0]:
            with contextlib.suppress(TypeError, ValueError):  # an invalid batch raises in its own `load`
                self._ahead = self._fetch(trees.find_ids(self._upcoming[1], self._tables_by_key))
        return tree, found.with_slots(self._handed_out)

    def prefetch[B](self, batches: Iterable[B]) -> Iterator[B]:
        """Yields `batches` unchanged, reading one ahead so that `load` can prefetch the next batch's rows."""
        current: tuple[B, ...] = ()
        try:
            for batch in batches:
                if current:
                    self._upcoming = (*current, batch)
                    yield current[0]
                current = (batch,)
        except Exception:  # the batch before the failure is still good
            self._upcoming = ()
            yield from current
            raise
        finally:
            self._upcoming = ()
        yield from current

    @_exclusive
    def flush(self, tree: Any) -> None:
        """Writes the cached rows to the store, and keeps them cached.

        After a crash, a store on disk reopens in the state of its last flush.
        """
        self._flush(tree, self._current_arrays(tree))

    @_exclusive
    def to_arrays(self, tree: Any) -> dict[str, np.ndarray]:
        """Flushes, and returns each whole table by name, on the host. Quantized tables are dequantized."""
        self.flush(tree)
        arrays = resident_arrays(tree, self._layout, bool(self._formats))
        for name in self._numbers:
            table = self._layout.whole[name]
            arrays[name] = np.empty(
                (table.rows, table.dim), np.float32 if self._formats else self._specs[name].dtype
            )
            for block in self._stored.blocks(name):
                arrays[name][block] = self._stored.read_weights(name, block)
        return self._layout.in_order(arrays)

    @_exclusive
    def assign(self, tree: Any, table: str, ids: Any, rows: Any) -> None:
        """Overwrites rows of an offloaded table, like `Tables.assign`.

        The rows are evicted from the cache, so load a batch afterwards.
        """
        arrays, group = self._current_arrays(tree), self._stored.group_of(table)
        ids, values = map(np.asarray, checked_rows(self._layout.whole[table], ids, rows))
        if not self._formats:
            return self._overwrite(arrays, table, ids, [values.astype(self._specs[table].dtype)])

        def read(rows: np.ndarray) -> Any:
            return cache_groups.as_stack(
                group.columns, self._mover.read(group, rows + self._stored.first_row(table))
            )

        encoded = ranges.encode_checked(self._layout.whole[table], self._formats[table], read, ids, values)
        self._overwrite(arrays, table, ids, jax.device_get(jax.tree.leaves(encoded)))

    @_exclusive
    def reset_rows(self, tree: Any, ids: Mapping[str, Any], key: jax.Array | None = None) -> None:
        """Resets rows of offloaded tables, like `optim.reset_rows`. They are evicted, so load a batch again.

        Args:
          tree: as in `load`.
          ids: the rows to reset, with their optimizer state, by table name. Entries of -1 are padding.
          key: the random key with which the cache's `init` initializes the rows. By default they are zeroed.
        """
        arrays = self._current_arrays(tree)
        if not isinstance(ids, Mapping):
            raise TypeError(f"`ids` must be a dict from table names to row numbers, but got {ids!r:.80}.")
        groups = {name: self._stored.group_of(name, "ids") for name in ids}
        chosen = {name: checked_ids(f"ids[{name!r}]", ids[name], self._layout.whole[name]) for name in ids}
        for name, rows in chosen.items():
            values = jnp.zeros((len(rows), self._specs[name].dim), jnp.float32)
            if key is not None:
                fresh = RowInitializer.of(
                    check_key(key), [self._specs[name]], self._init, self._mover.store.init_by_row
                )
                values = fresh.make(jnp.zeros_like(rows), rows)
            columns = cache_groups.untrained(groups[name].rule, groups[name].columns[0], values)
            self._overwrite(arrays, name, np.asarray(rows), jax.device_get(columns))

    @_exclusive
    def quantize(self, tree: Any, formats: Any, **options: Any) -> "TableCache":
        """Flushes, and returns a cache for serving whose store has every table quantized, resident ones too.

        The rows are quantized in blocks, to the same bytes that `Tables.quantize` would give.

        Args:
          tree: as in `load`.
          formats: as in `Tables.quantize`.
          options: `fraction` or `memory`, and any of `policy`, `directory`, `existing` and `pin_memory`.
        """
        if unknown := options.keys() - {
            "fraction",
            "memory",
            "policy",
            "directory",
            "existing",
            "pin_memory",
        }:
            if "keep" in unknown:
                refuse("pruned cache", f"To prune them, {COPY_FROM_CACHE}.", self._numbers)
            raise TypeError(f"quantize takes no {abridge(sorted(unknown))}; see its `options`.")
        one_of("existing", options.get("existing", "error"), ("error", "replace"))
        self.flush(tree)
        formats = formats_of(self._specs, formats, self._formats)
        resident = resident_arrays(tree, self._layout, bool(self._formats))

        def read(name: str, block: slice) -> np.ndarray:
            return resident[name][block] if name in resident else self._stored.read_weights(name, block)

        specs = list(self._layout.whole.values())
        blocks = {x.name: blocks_of(x.rows, 4 * x.dim) for x in specs}
        for name, format in formats.items():
            quantizing.check_table(name, format, blocks[name], functools.partial(read, name))
        # Reopening a store with unwritten rows needs its key, so a secret key keeps a partial store shut.
        key = jax.random.key(secrets.randbits(31))
        served = TableCache(specs, key, self._layout.features, rule=None, formats=formats, **options)
        served._specs, served._init = self._specs, self._init  # for `reset_rows`
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(served._release)
            served._mover.store.begin_changes()
            for name, format in formats.items():
                for block in blocks[name]:
                    served._stored.write(name, block, quantizing.encode(read(name, block), format))
            served._mover.commit()
            on_failure.pop_all()
        return served

    def stats(self, table: str | None = None) -> CacheStats:
        """Returns the counts since the cache was created, for one offloaded table or for all."""
        if table is None:
            return CacheStats(*self._counts.sum(1).tolist())
        self._stored.group_of(table)
        return CacheStats(*self._counts[:, self._numbers[table]].tolist())

    @_exclusive
    def close(self) -> None:
        """Flushes a store on disk, stops the threads and releases the store. Leaving a `with` block calls it.

        To flush, it searches the live arrays for the tables and state that the last step returned. If the
        program has dropped them, or holds several that differ, it raises and the cache stays open. Then call
        `flush`, or call `close` again to leave the store at its last flush. An exception in a `with` block
        also leaves the store at its last flush.
        """
        is_usable, tree = self._fault is None, None
        saves = is_usable and self._saves_on_close and self._mover.store.is_persistent
        if saves and self._lineage and (tree := self._lineage.latest(self._slot_map.stamp)) is None:
            self._saves_on_close = False
            raise ValueError(
                "This TableCache may hold trained rows that its store lacks, and cannot tell which tables "
                "and optimizer state are the latest: the program has dropped them, or holds several. Call "
                "cache.flush(tree) before closing. The cache is still open; closing it again leaves the "
                "store at its last flush."
            )
        try:
            if tree is not None:
                places, arrays = self._finder.find(tree)
                self._flush(tree, arrays)
                self._checker.judge(self._inspect(places, arrays))
            elif saves:
                self._mover.commit()
            if is_usable:
                self._checker.raise_deferred()
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        if self._mover.store.is_persistent:  # no flush, since the failure may have corrupted the rows
            error.add_note("The TableCache was closed without a flush, so its store is as of the last one.")
        self._release()

    def __repr__(self) -> str:
        geometry, where = self._geometry, "on disk" if self._groups[0].is_on_disk else "in host memory"
        return (
            f"TableCache({abridge(self._numbers)}, {sum(geometry.slots):,} slots for "
            f"{sum(geometry.row_counts):,} rows {where}, policy={self._policy!r})"
        )

    @_exclusive
    def _release(self) -> None:
        self._fault, self._ahead, self._lineage = "is closed; make another", None, None
        self._mover.close()

    def _current_arrays(self, tree: Any) -> list[list[jax.Array]]:
        places, arrays = self._arrays(tree)
        self._checker.judge(self._inspect(places, arrays))
        return arrays

    def _inspect(self, places: list[list[int]], arrays: list[list[jax.Array]]) -> stamps.Verdict:
        stacks, states = (list(x.values()) for x in by_leaf(places, arrays))
        if self._is_empty:
            return self._checker.inspect_empty(stacks)
        return stamps.inspect(self._slot_map.stamp, stacks, states)

    def _arrays(self, tree: Any) -> tuple[list[list[int]], list[list[jax.Array]]]:
        self._check_usable()
        self._checker.raise_deferred()
        return self._finder.find(tree)

    def _check_usable(self) -> None:
        if self._fault:
            raise ValueError(f"This TableCache {self._fault}.")

    def _fetch(self, batch: trees.BatchIds) -> _Fetch:
        plan = slot_maps.plan(self._geometry, self._slot_map, batch.ids)
        return _Fetch(batch.sources, plan, self._mover.stage(plan))

    def _flush(self, tree: Any, arrays: list[list[jax.Array]]) -> None:
        self._resumed_leaves(tree)  # raises if the optimizer state is at another step than the store
        rows = np.array(self._slot_map.row_of_slot)
        self._write_back(arrays, rows, np.arange(len(rows)))
        self._record_shared_state(tree)
        self._mover.commit()
        self._stored.is_flushed = True
        if not self._is_empty:
            self._track_latest(tree, is_flushed=True)

    def _record_shared_state(self, tree: Any) -> None:
        if self._mover.store.is_persistent:
            records = shared_state.records_of(self._groups, tree)
            self._mover.store.shared |= {x: records[x] for x in records if x not in self._to_resume}

    def _resumed_leaves(self, tree: Any) -> dict[int, jax.Array]:
        return shared_state.resumed(self._groups, tree, self._to_resume) if self._to_resume else {}

    def _check_counted(self, tree: Any) -> None:
        if unknown := [name for name, record in self._to_resume.items() if record is None]:
            shared_state.check_counted(self._groups, tree, unknown)

    def _track_latest(self, tree: Any, is_flushed: bool) -> None:
        self._saves_on_close = True
        if self._trained and self._mover.store.is_persistent:
            self._lineage = Lineage(self._layout, tree, is_flushed)

    def _overwrite(
        self, arrays: list[list[jax.Array]], table: str, ids: np.ndarray, columns: list[Any]
    ) -> None:
        """Replaces the first `columns` of a table's rows in the store, and frees their slots."""
        group, (ids, firsts) = self._stored.group_of(table), np.unique(ids, return_index=True)
        if not (real := ids >= 0).any():
            return
        numbers, columns = ids[real] + self._stored.first_row(table), [x[firsts[real]] for x in columns]
        padding = (0, padded_length(len(numbers)) - len(numbers))
        padded = np.pad(numbers, padding, constant_values=self._geometry.first_rows[-1])
        self._mover.store.begin_changes()
        slots = np.asarray(slot_maps.find(self._slot_map, padded))[: len(numbers)]
        self._write_back(arrays, numbers, slots)  # so that the other columns keep their cached values
        with self._changing("assigning rows"):
            self._invalidate()
            self._slot_map = slot_maps.forget(self._slot_map, padded)
            others = self._mover.read(group, numbers)[len(columns) :] if group.columns[len(columns) :] else []
            self._mover.write(numbers, [*columns, *others])

    def _write_back(self, arrays: list[list[jax.Array]], rows: np.ndarray, slots: np.ndarray) -> None:
        """Copies `rows` from their `slots` to the store, except negative entries and frozen tables."""
        self._mover.wait()
        for cache_group, own in zip(self._groups, arrays, strict=True):
            first, stop = self._geometry.first_slots[[cache_group.tables.start, cache_group.tables.stop]]
            chosen = (rows >= 0) & (slots >= first) & (slots < stop)
            if cache_group.rule is not None and chosen.any():
                self._mover.store.begin_changes()
                self._mover.write_back(cache_group, own, rows[chosen], slots[chosen])

    def _invalidate(self) -> None:
        """Discards the last batch's slots and any prefetch, before the slot map or the store changes."""
        for slots, _ in self._handed_out:
            slots.delete()
        self._handed_out, self._ahead = [], None

    @contextlib.contextmanager
    def _changing(self, work: str) -> Iterator[None]:
        """Leaves the cache unusable if the block is interrupted, since rows may then be lost or mixed up."""
        self._fault = f"was interrupted while {work}; restore a checkpoint into it"
        yield
        self._fault = None

    @_exclusive
    def _replace(
        self, tree: Any, sources: Mapping[str, Mapping[str | None, Any]], restored: Any = None
    ) -> None:
        """Empties the cache, and fills the store from `sources[table][field]`. Other fields are kept.

        `restored` is `tree` after the restore. A store on disk records the optimizer's step counts from it.
        """
        fields = {name: [x.field for x in self._stored.group_of(name).columns] for name in self._numbers}
        keeps = any(field not in sources.get(name, ()) for name in fields for field in fields[name])
        if keeps or not self._mover.store.tables:
            self._check_usable()
        if keeps and not self._is_empty and self._trained:
            self.flush(tree)
        self._mover.wait()
        self._mover.finish_reads()
        if sources:
            self._mover.store.begin_changes()
        with self._changing("restoring"):
            self._invalidate()
            self._stored.is_flushed = True
            if not keeps:
                self._mover.store.roll_back()
            for name, given in sources.items():
                self._stored.fill(name, given)
            self._slot_map, self._is_empty = slot_maps.empty(self._geometry, self._policy), True
            leaves, self._lineage, self._saves_on_close = jax.tree.leaves(tree), None, True
            stacks = [
                leaves[at]
                for at, span in find_all(tree)
                if span.layout == self._layout and span.is_offloaded and np.ndim(leaves[at]) == 2
            ]
            self._checker.reset([x for x in stacks if isinstance(x, jax.Array) and not x.is_deleted()])
            for name in (x for x in self._trained if len(sources.get(x, ())) == len(fields[x])):
                self._to_resume.pop(name, None)
                self._mover.store.shared[name] = None
            self._record_shared_state(restored)
            self._mover.commit()


@dataclasses.dataclass(frozen=True)
class WholeTables:
    """The interface through which a checkpoint reads and replaces a cache's whole tables."""

    cache: TableCache

    @property
    def layout(self) -> Layout:
        return self.cache._layout

    def flush[T](self, tree: T) -> T:
        """Flushes, and returns `tree` with a reopened store's step counts, as the first `load` would."""
        self.cache.flush(tree)
        self.cache._check_counted(tree)
        return trees.replace_leaves(tree, self.cache._resumed_leaves(tree))

    def read(self, table: str) -> Iterator[tuple[slice, dict[str | None, np.ndarray]]]:
        """Yields each block of a table's rows, with its values by field. The cache must have been flushed."""
        stored = self.cache._stored
        return ((block, stored.read(table, block)) for block in stored.blocks(table))

    def replace(self, tree: Any, sources: Mapping[str, Mapping[str | None, Any]], restored: Any) -> None:
        self.cache._replace(tree, sources, restored)
