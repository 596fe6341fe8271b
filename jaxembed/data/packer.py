"""Packs the columns of a batch into the `KeyedJagged` that a lookup takes, on the host."""

import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxembed.data import packing, reading
from jaxembed.data.column import Column, check_samples, join_offsets
from jaxembed.data.hashing import hash_column
from jaxembed.data.jagged import KeyedJagged, read_column
from jaxembed.data.keys import are_split_keys, key_column, to_words
from jaxembed.data.packing import Capacity
from jaxembed.data.specs import FeatureSpec, SlotsSpec, TableSpec, checked_specs
from jaxembed.data.validation import abridge, is_symbolic, names_of, whole_number

# A new capacity leaves room for this many standard deviations of the number of ids in a batch.
_MARGIN = 5

# Each NumPy call releases the GIL. With short columns, threads then spend longer waiting for it than working:
# eight threads took three times as long as one. So a lock lets only one thread at a time pack such a batch.
_SHORT = 2**15  # columns are short if they average fewer entries than this
_short_batch_lock = threading.RLock()


def _renew_turn() -> None:
    """Replaces the lock after a fork, since the child may inherit it locked by a thread that it lacks."""
    global _short_batch_lock
    _short_batch_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_turn)


class Packer:
    """Packs the columns of a batch into a `KeyedJagged`, and checks every id against its table.

    It uses NumPy and Arrow alone, compiles nothing, and can be pickled and shared by threads. So it can run
    in `prefetch`, or in the workers of a Grain or PyTorch loader.

    Args:
      specs: the tables, as for `Tables.create`.
      features: as for `Tables.create`. Each one's `key` names the column that it reads.
      hashed: the keys whose raw ids, which may be strings, are turned into rows as `hash_ids` does. Managed
        tables take raw ids and strings without it.
      weights: a dict from keys to the names of the columns that hold a weight for each of their ids. With
        it, a call returns `(ids, weights)`, in which the ids of other keys weigh 1.
      capacity: the size of the buffer of ids. `jit` compiles once for each size, so "bucket" chooses one
        with room to spare, and keeps it until a batch outgrows it. An int fixes it, and None fits exactly.

    >>> pack = Packer([TableSpec("user", 1000, 8), TableSpec("items", 50, 8)], hashed=["user"])
    >>> ids = pack({"user": ["tea", None], "items": [[3, 1], [4, -1]]})
    >>> ids["user"].to_lists(), ids["items"].to_lists()
    ([[732], []], [[3, 1], [4]])
    """

    def __init__(
        self,
        specs: Iterable[TableSpec],
        features: Iterable[FeatureSpec] | None = None,
        *,
        hashed: Iterable[str] = (),
        weights: Mapping[str, str] | None = None,
        capacity: Capacity = "bucket",
    ) -> None:
        specs, features = checked_specs(specs, features)
        tables = {x.name: x.whole if isinstance(x, SlotsSpec) else x for x in specs}
        self._hashed = frozenset(names_of("hashed", hashed))
        # For each key, the smallest plain table that reads it, or if there is none, a managed one.
        self._tables: dict[str, TableSpec] = {}
        self._has_keys = any(tables[feature.table].ids for feature in features)
        for feature in features:
            table = tables[feature.table]
            other = self._tables.setdefault(feature.input_key, table)
            if feature.input_key in self._hashed and table.ids:
                raise ValueError(
                    f"`hashed` names {feature.input_key!r}, but table {table.name!r} has managed ids, and "
                    "would get the hashes in place of the raw ids. Leave it out, or give each table a key."
                )
            if feature.input_key in self._hashed and other.rows != table.rows:
                raise ValueError(
                    f"The hashed key {feature.input_key!r} is read by table {other.name!r}, with "
                    f"{other.rows:,} rows, and by {table.name!r}, with {table.rows:,}. Give them equally "
                    "many rows, or a key each."
                )
            self._tables[feature.input_key] = min(other, table, key=lambda x: (x.ids is not None, x.rows))
        if weights is not None and not (
            isinstance(weights, Mapping) and all(isinstance(x, str) for x in weights.values())
        ):
            raise TypeError(
                f'`weights` must be a dict like {{"key": "column of its weights"}}, but got {weights!r:.80}.'
            )
        self._weights = None if weights is None else dict(weights)
        for argument, keys in (("hashed", self._hashed), ("weights", self._weights or ())):
            if unknown := sorted(set(keys) - set(self._tables)):
                raise ValueError(
                    f"`{argument}` names {abridge(unknown)}, but the keys are {abridge(self._tables)}."
                )
        packing.choose_capacity(0, capacity)
        self._capacity = capacity
        self._buckets: dict[int, int] = {}  # the capacity in use for each batch size

    def __call__(self, columns: Any) -> Any:
        """Packs one batch, and leaves it on the host.

        A null, a masked entry, a NaN or -1 is no id. Any other id outside its table is an error.

        Args:
          columns: a dict of columns, an Arrow table or record batch, or a pandas or Polars frame. A column
            has an id or a list of ids for each sample, and may be a `[batch, width]` array. Columns that
            no feature reads are ignored.

        Returns:
          A `KeyedJagged` of int32 NumPy arrays. With `weights`, also one of float32, with the same rows.
          If any table is managed, each id is two uint32, as from `split_keys`.
        """
        with _short_batch_lock:
            found = self._read(columns)
            if sum(len(column.values) for column in found.values()) < _SHORT * len(found):
                return self._pack(found)
        return self._pack(found)

    def abstract(self, batch_size: Any, capacity: Any) -> Any:
        """Returns a batch with a `jax.ShapeDtypeStruct` for each array, as `jax.export` and `lower` take.

        Args:
          batch_size: an int, or a size from `jax.export.symbolic_shape`.
          capacity: the size of the buffer of ids, likewise.

        >>> Packer([TableSpec("user", 1000, 8), TableSpec("items", 50, 8)]).abstract(4, 256).offsets.shape
        (9,)
        """
        samples = batch_size if is_symbolic(batch_size) else whole_number("batch_size", batch_size, 0)
        size = capacity if is_symbolic(capacity) else whole_number("capacity", capacity, 0)
        offsets = jax.ShapeDtypeStruct((len(self._tables) * samples + 1,), np.int32)

        def packed(shape: tuple[int, ...], dtype: Any) -> KeyedJagged:
            return KeyedJagged.tree_unflatten(
                tuple(self._tables), (jax.ShapeDtypeStruct(shape, dtype), offsets)
            )

        ids = packed((size, 2), np.uint32) if self._has_keys else packed((size,), np.int32)
        return ids if self._weights is None else (ids, packed((size,), np.float32))

    def __repr__(self) -> str:
        return f"Packer(keys={abridge(self._tables)}, capacity={self._capacity!r})"

    def _pack(self, found: Mapping[str, Column]) -> Any:
        samples = check_samples("columns", {name: column.samples for name, column in found.items()})
        checked = {key: self._rows(key, found[key]) for key in self._tables}
        ids = [column.compact() for column in checked.values()]
        size = self._choose_capacity(samples, ids, list(checked.values()))
        offsets = join_offsets(ids)

        def packed(values: np.ndarray) -> KeyedJagged:
            return KeyedJagged.tree_unflatten(tuple(self._tables), (values, offsets))

        values = packing.join(
            [column.values for column in ids], size, np.int64 if self._has_keys else np.int32
        )
        result = packed(to_words(values).view(np.uint32) if self._has_keys else values)
        if self._weights is None:
            return result
        weights = [
            _weights_of(checked[key], found[self._weights[key]])
            if key in self._weights
            else np.broadcast_to(np.float32(1), len(column.values))
            for key, column in zip(checked, ids, strict=True)
        ]
        return result, packed(packing.join(weights, size, np.float32))

    def _read(self, columns: Any) -> dict[str, Column]:
        counts = reading.column_names("columns", columns)
        wanted = dict.fromkeys([*self._tables, *(self._weights or {}).values()])
        if missing := [name for name in wanted if name not in counts]:
            raise ValueError(
                f"`columns` lacks {abridge(missing)}; it has {abridge(counts)}. Add them, or name each "
                "feature's column with FeatureSpec(key=)."
            )
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise ValueError(f"`columns` has several columns named {repeated[0]!r}; keep one of them.")
        for key, table in self._tables.items():
            if table.ids and are_split_keys(columns[key]):
                raise TypeError(
                    f"`columns[{key!r}]` is uint32 with two columns, like the result of split_keys. Give a "
                    "Packer the raw keys; or if these are bags of two ids, cast them to int64."
                )
        return {name: read_column(f"columns[{name!r}]", columns[name]) for name in wanted}

    def _rows(self, key: str, column: Column) -> Column:
        """Converts a column's ids to keys, or to checked or hashed rows, and marks -1 as missing."""
        table, column = self._tables[key], column.as_integers()
        values, items = column.values, column.dictionary
        if table.ids:
            return key_column(column)
        if key in self._hashed:
            padding = -1 if items is None else items.index(-1) if -1 in items else None
            if padding is not None and values.dtype.kind == "i" and (is_padding := values == padding).any():
                column = column.without(is_padding)
            return column.with_values(hash_column(column, table.rows))
        if items is not None:
            used = column.compact()
            if not len(used.values):
                return column.with_values(values)
            is_row = np.array([not isinstance(x, str | bytes) and -1 <= x < table.rows for x in items])
            at = is_row[used.values].argmin()
            raise _outside(key, used, at, items[used.values[at]], table)
        # Viewed as unsigned, a negative id exceeds every row, so one pass checks both bounds.
        unsigned, limit = values.view(f"u{values.itemsize}"), table.rows
        limit = min(limit, 1 << (8 * values.itemsize - (values.dtype.kind == "i")))
        if not len(values) or np.maximum.reduce(unsigned) < limit:
            return column
        outside = unsigned >= limit
        if (bad := outside & (values != -1)).any():
            raise _outside(key, column, bad.argmax(), values[bad.argmax()].item(), table)
        return column.without(outside)

    def _choose_capacity(self, samples: int, ids: Sequence[Column], given: Sequence[Column]) -> int:
        """Returns the capacity for a batch. `ids` are the `given` columns without their missing entries."""
        needed = sum(len(column.values) for column in ids)
        if self._capacity != "bucket":
            return packing.choose_capacity(needed, self._capacity)
        size = self._buckets.get(samples, -1)
        # Keep the current capacity unless it is mostly empty, so that one huge batch does not slow all later
        # ones.
        if needed <= size <= 4 * packing.bucket(needed):
            return size
        totals = sum(np.diff(column.edges()) for column in ids)
        spread = math.sqrt(samples * np.var(totals)) if samples else 0
        size = packing.bucket(needed + math.ceil(_MARGIN * spread))
        # Fixed-width columns never hold more ids than they have entries.
        if all(column.offsets is None for column in given):
            size = min(size, sum(len(column.values) for column in given))
        size = self._buckets[samples] = packing.choose_capacity(needed, min(size, packing.MAX_VALUES))
        return size


def _outside(key: str, column: Column, entry: Any, item: Any, table: TableSpec) -> Exception:
    kind = TypeError if isinstance(item, str | bytes) else ValueError
    if isinstance(item, str) and item.startswith("["):
        return TypeError(
            f"`{column.name}` has the text {item!r:.80} in sample {column.sample_of(entry)}, which looks "
            "like a list that was saved as CSV. Parse the column into lists, or save it as Parquet."
        )
    return kind(
        f"`{column.name}` has the id {item!r:.80} in sample {column.sample_of(entry)}, but table "
        f"{table.name!r} has rows 0 to {table.rows - 1}. To hash raw ids into it, pass hashed=[{key!r}]; "
        "for no id, write a null or -1."
    )


def _weights_of(ids: Column, weights: Column) -> np.ndarray:
    """Checks a column of weights, and returns the weights of the ids that are not missing."""
    # A column of nothing but nulls does not show whether its cells are lists.
    if (ids.is_scalar or weights.is_scalar) and not (
        len(ids.values) if ids.present is None else ids.present.any()
    ):
        return np.zeros(0, np.float32)
    ours, theirs = np.diff(ids.edges()), np.diff(weights.edges())
    if (differ := ours != theirs).any():
        at = differ.argmax()
        raise ValueError(
            f"`{weights.name}` has {theirs[at]} weights in sample {at}, but `{ids.name}` has {ours[at]} ids "
            "there; give each id a weight."
        )
    if weights.dictionary is not None or weights.values.ndim > 1 or weights.values.dtype.kind == "c":
        raise TypeError(f"`{weights.name}` must hold a real number for each id of `{ids.name}`; convert it.")
    with np.errstate(over="ignore"):
        values = weights.values.astype(np.float32, copy=False)
    bad = ~np.isfinite(values) if weights.present is None else ~(np.isfinite(values) & weights.present)
    if (bad := bad if ids.present is None else bad & ids.present).any():
        at = bad.argmax()
        found = weights.values[at] if weights.present is None or weights.present[at] else "a null"
        raise ValueError(
            f"`{weights.name}` has {found} in sample {weights.sample_of(at)}; give each id a weight that is "
            "finite in float32."
        )
    return ids.with_values(values).compact().values
