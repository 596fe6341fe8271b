"""Rows of different lengths in one fixed-size buffer."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxembed.data import buffers, faults, meshes, packing, reading, validation
from jaxembed.data.column import Column, check_samples, pack
from jaxembed.data.display import batches, markup
from jaxembed.data.packing import Capacity

# The implementations of the `KeyedJagged` methods that run kernels. `jaxembed.ops` registers them here,
# because this module cannot import it.
KEYED_OPS: dict[str, Callable[..., Any]] = {}


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Jagged:
    """A batch of rows of different lengths. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Values outside every row are padding. They may hold anything, and never reach a result. Arrays
    that can be read are checked here. Each op checks traced offsets, and gives NaN if they are wrong.

    Args:
      values: the values of all rows, one after another.
      offsets: where each row starts, and where the last one ends.
      padded: allows offsets from the host, such as a list or a NumPy array, to leave values in no row.
      key: the name of this input, which a lookup uses to find its feature. `KeyedJagged[key]` sets it.

    >>> x = Jagged.from_lists([[3, 1], [], [4]], capacity=5)
    >>> x
    Jagged([[3, 1], [], [4]], dtype=int32, capacity=5)
    >>> x.values, x.offsets
    (Array([3, 1, 4, 0, 0], dtype=int32), Array([0, 2, 2, 3], dtype=int32))
    """

    values: jax.Array  # [capacity, ...]
    offsets: jax.Array  # [rows + 1], int32
    key: str | None = None

    def __init__(self, values: Any, offsets: Any, *, padded: bool = False, key: str | None = None) -> None:
        if key is not None and not isinstance(key, str):
            raise TypeError(f"`key` must be the name of an input, as a string, but got {key!r:.80}.")
        values, offsets = packing.as_array("values", values), packing.as_array("offsets", offsets)
        packing.check_index_vector("offsets", offsets)
        if values.ndim == 0:
            raise ValueError("`values` is a scalar; pass the values of all rows, one after another.")
        if offsets.shape[0] == 0:
            raise ValueError("`offsets` is empty, but has one entry more than there are rows; pass [0].")
        packing.choose_capacity(values.shape[0], None)
        start, stop = 0, values.shape[0]
        if validation.is_traced(offsets):
            offsets = packing.narrow_ids(offsets)
        else:
            known = np.asarray(offsets)
            packing.check_offsets(known, len(values))
            if isinstance(offsets, np.ndarray) and not padded:
                packing.check_covered(known, len(values))
            start, stop = known[0], known[-1]
        if isinstance(values, np.ndarray):
            packing.check_fits("values", values, start, stop)
        vars(self).update(values=_on_device(values), offsets=_on_device(offsets.astype(np.int32)), key=key)

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any, capacity: Capacity = None) -> Self:
        """Packs concatenated rows, given their lengths. By default `values` keeps its size.

        Lengths given on the host must add up to `len(values)`, unless `capacity=len(values)` says that
        `values` is padded already.
        """
        values, lengths = packing.as_array("values", values), packing.as_array("lengths", lengths)
        values, lengths = meshes.gathered((values, lengths))
        packing.check_index_vector("lengths", lengths)
        if validation.is_traced(lengths):
            offsets: Any = jnp.cumulative_sum(
                packing.narrow_ids(lengths), dtype=jnp.int32, include_initial=True
            )
        else:
            packing.check_lengths(np.asarray(lengths))
            offsets = packing.offsets_of(np.asarray(lengths))
        is_short = isinstance(lengths, np.ndarray) and values.ndim and offsets[-1] < len(values)
        if is_short and capacity != len(values):
            raise ValueError(
                f"`lengths` add up to {offsets[-1]}, but there are {len(values)} values. Correct the "
                f"lengths; or if the rest is padding, pass capacity={len(values)}."
            )
        if capacity is None or values.ndim == 0:
            return cls(values, offsets, padded=True)
        if validation.is_traced(values, lengths):
            return cls(*buffers.concatenate([cls(values, offsets, padded=True)], capacity))
        return cls._packed(read_column("values", cls.tree_unflatten(None, (values, offsets))), capacity)

    @classmethod
    def from_lists(cls, rows: Iterable[Any], capacity: Capacity = None) -> Self:
        """Packs a list of rows, each a list or an array.

        Args:
          rows: the rows, which may be an Arrow, pandas or Polars list column. Nulls and masked values are
            left out.
          capacity: the size of `values`. `jit` compiles once per size, so for batches that vary pass
            an int, or "bucket" to round up to one of a few sizes. None fits the values exactly.
        """
        column = read_column("rows", rows)
        if column.is_scalar and len((single := column.compact()).values):
            raise TypeError(
                f"`rows[{single.sample_of(0)}]` must be a list or an array, but is a single value. "
                "Write that as [value]."
            )
        return cls._packed(column, capacity)

    @classmethod
    def from_padded(
        cls, padded: Any, lengths: Any = None, *, padding_value: Any = None, capacity: Capacity = None
    ) -> Self:
        """Packs a `[rows, width, ...]` array.

        Keeps the first `lengths[i]` values of each row, or those other than `padding_value`, or with
        neither, all of them. Nulls and masked values are left out. Under `jit` the default capacity is
        `rows * width`.

        >>> Jagged.from_padded([[5, 7, -1], [2, -1, -1]], padding_value=-1).to_lists()
        [[5, 7], [2]]
        """
        padded, present = reading.read_padded(padded)
        padded = meshes.gathered(padded)
        if padded.ndim < 2:
            raise ValueError(
                f"`padded` must be [rows, width, ...], but has shape {padded.shape}. "
                "For one value per row, pass padded[:, None]."
            )
        lengths = None if lengths is None else meshes.gathered(packing.as_array("lengths", lengths))
        traced = validation.is_traced(padded, lengths, padding_value)
        keep = packing.kept(padded, lengths, padding_value, jnp if traced else np) & present
        if not traced:
            values = np.asarray(padded).reshape(keep.size, *padded.shape[2:])
            return cls._packed(Column("padded", values, len(keep), present=keep.ravel()), capacity)
        if isinstance(padded, np.ndarray):
            packing.check_fits("padded", padded)
        size = packing.choose_capacity(keep.size, capacity, may_overflow=True)
        if not validation.is_traced(keep):
            packing.choose_capacity(int(keep.sum()), size)
        (kept,) = jnp.nonzero(keep.ravel(), size=size, fill_value=keep.size)
        flat, width = jnp.reshape(padded, (keep.size, *padded.shape[2:])), padded.shape[1]
        fault = validation.is_traced(lengths) and faults.found(
            (lengths < 0) | (packing.narrow_ids(lengths).astype(jnp.uint32) > jnp.uint32(width)),
            f"`lengths` has an entry outside 0 to the width, {width}.",
        )
        offsets = jnp.cumulative_sum(keep.sum(1), include_initial=True)
        return cls.tree_unflatten(None, buffers.move(flat, kept, offsets, fault))

    @classmethod
    def _packed(cls, column: Column, capacity: Capacity) -> Self:
        return cls.tree_unflatten(None, jax.device_put(pack([column], capacity)))

    @property
    def lengths(self) -> jax.Array:
        """The number of values in each row."""
        return _differences(self.offsets)

    @property
    def capacity(self) -> int:
        """The size of `values`. Under `jit`, `offsets[-1] > capacity` reports an overflow or a mistake."""
        return self.values.shape[self.offsets.ndim - 1]

    def to_lists(self) -> list[list[Any]]:
        """Returns the rows as Python lists, without padding."""
        validation.check_one_batch("x", self)
        values, offsets = np.asarray(self.values), np.asarray(self.offsets)
        packing.check_result_offsets("x", offsets, len(values))
        return [values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]

    def __repr__(self) -> str:
        return batches.jagged_text(self)

    def _repr_html_(self) -> str:
        return batches.jagged_html(self)

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        return markup.tree_node(self, batches.fields(self), path)

    def tree_flatten_with_keys(self) -> tuple[Any, str | None]:
        return ((GetAttrKey("values"), self.values), (GetAttrKey("offsets"), self.offsets)), self.key

    @classmethod
    def tree_unflatten(cls, key: str | None, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)  # JAX passes placeholders and batched arrays, so nothing is checked
        vars(self).update(values=children[0], offsets=children[1], key=key)
        return self


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class KeyedJagged:
    """Several named `Jagged` of one batch size, in one buffer.

    Rows are ordered by key, then by sample: sample `b` of `keys[k]` is row `k * batch_size + b`. `padded` is
    as for `Jagged`.

    With `batch_sizes`, which is `[len(keys)]` or `[len(keys), ranks]`, each key has its own number of rows
    from each rank, and any after the last are padding. Such a batch is for `lookup_variable_batch`, or for
    `lookup` with `inverse_indices`.

    >>> x = KeyedJagged.from_dict({"user": [7, 8], "clicks": [[1, 2, 3], []]})
    >>> x.values, x.offsets
    (Array([7, 8, 1, 2, 3], dtype=int32), Array([0, 1, 2, 5, 5], dtype=int32))
    >>> x["clicks"].to_lists()
    [[1, 2, 3], []]
    """

    keys: tuple[str, ...]
    values: jax.Array  # [capacity, ...]
    offsets: jax.Array  # [len(keys) * batch_size + 1], int32
    batch_sizes: jax.Array | None = None  # [len(keys), ranks], int32

    def __init__(
        self, keys: Iterable[str], values: Any, offsets: Any, *, padded: bool = False, batch_sizes: Any = None
    ) -> None:
        names, rows = validation.as_keys("keys", keys), Jagged(values, offsets, padded=padded)
        if batch_sizes is not None:
            sizes = packing.checked_batch_sizes(batch_sizes, len(names), rows.offsets.shape[0] - 1)
            vars(self).update(batch_sizes=_on_device(sizes.astype(np.int32)))
        elif (rows.offsets.shape[0] - 1) % len(names):
            raise ValueError(
                f"`offsets` describes {len(rows.offsets) - 1} rows, which {len(names)} keys cannot share "
                "equally; it needs len(keys) * batch_size + 1 entries."
            )
        vars(self).update(keys=names, values=rows.values, offsets=rows.offsets)

    @classmethod
    def from_dict(cls, features: Any, capacity: Capacity = None) -> Self:
        """Packs one entry per key.

        Args:
          features: for each key a `Jagged`, a list of rows, a `[batch, width]` array of full rows, or
            a `[batch]` array with one value per sample. It may be any frame that a `Packer` takes, with
            columns of numbers. Nulls and masked values are left out, but -1 and NaN are kept.
          capacity: as in `Jagged.from_lists`. Under `jit`, None adds up the entries' capacities.
        """
        if not (counts := reading.column_names("features", features)):
            raise ValueError(f"`features` must be a dict with at least one key, but got {features!r:.80}.")
        keys = validation.as_keys("features", list(collections.Counter(counts).elements()))
        entries = {key: features[key] for key in keys}
        parts: dict[str, Any] = {key: _traced_rows(f"features[{key!r}]", x) for key, x in entries.items()}
        columns = {key: read_column(f"features[{key!r}]", entries[key]) for key in keys if not parts[key]}
        sizes = {key: x.offsets.shape[0] - 1 if x else columns[key].samples for key, x in parts.items()}
        check_samples("features", sizes)
        if len(columns) == len(keys):
            return cls.tree_unflatten(keys, jax.device_put(pack(list(columns.values()), capacity)))
        for key, column in columns.items():
            # A `Jagged` keeps its capacity, so that the result's shape does not depend on its number of
            # values.
            parts[key] = Jagged._packed(column, x.capacity if isinstance(x := entries[key], Jagged) else None)
        return cls(keys, *buffers.concatenate(list(parts.values()), capacity))

    @property
    def batch_size(self) -> int:
        """The number of rows of each key."""
        if self.batch_sizes is not None:
            raise TypeError(
                "This KeyedJagged has `batch_sizes`, so its keys share no one batch size. Read it with "
                "lookup_variable_batch or with lookup's `inverse_indices`, or take its rows as "
                "Jagged(x.values, x.offsets)."
            )
        return (self.offsets.shape[-1] - 1) // len(self.keys)

    @property
    def capacity(self) -> int:
        """The size of `values`. Under `jit`, `offsets[-1] > capacity` reports an overflow or a mistake."""
        return self.values.shape[self.offsets.ndim - 1]

    @property
    def lengths(self) -> jax.Array:
        """The number of values in each row, as `[len(keys), batch_size]`."""
        return _differences(self.offsets).reshape(*self.offsets.shape[:-1], len(self.keys), self.batch_size)

    def __getitem__(self, key: str) -> Jagged:
        """Returns one key's rows, starting at position 0 of a buffer of the same capacity."""
        validation.check_one_batch("x", self)
        return self._rows(validation.find_keys([key], self.keys)[0], self.capacity)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def to_dict(self, capacity: int | None = None) -> dict[str, Jagged]:
        """Returns every key's rows, in order, each starting at position 0 of its own buffer.

        Args:
          capacity: the size of each key's buffer. By default it is the smallest bucket that holds the key.
            Under `jit`, each key gets the whole batch's capacity, so pass a bound if there are many keys.
        """
        validation.check_one_batch("x", self)
        size = self.capacity if capacity is None else validation.whole_number("capacity", capacity, 0)
        sizes = [packing.choose_capacity(0, size)] * len(self.keys)
        if not validation.is_traced(self.offsets):
            packing.check_result_offsets("x", offsets := np.asarray(self.offsets), self.capacity)
            counts = np.diff(offsets[np.arange(len(self.keys) + 1) * self.batch_size]).tolist()
            packing.choose_capacity(max(counts), size)
            sizes = [min(packing.bucket(count), size) for count in counts] if capacity is None else sizes
        return collections.OrderedDict((key, self._rows(at, sizes[at])) for at, key in enumerate(self.keys))

    def _rows(self, at: int, capacity: int) -> Jagged:
        first, batch = at * self.batch_size, self.batch_size
        key = self.keys[at] if jnp.issubdtype(self.values.dtype, jnp.integer) else None
        if not validation.is_traced(self.offsets):
            offsets = np.asarray(self.offsets)[first : first + batch + 1]
            packing.check_result_offsets(f"x[{self.keys[at]!r}]", offsets, self.capacity)
            if isinstance(self.values, np.ndarray) and isinstance(self.offsets, np.ndarray):
                values = packing.join([self.values[offsets[0] : offsets[-1]]], capacity, self.values.dtype)
                return Jagged.tree_unflatten(key, (values, offsets - offsets[0]))
        return Jagged.tree_unflatten(
            key, buffers.copy_rows(self.values, self.offsets, first, batch, capacity)
        )

    def select(
        self, keys: Iterable[str], capacity: Capacity = None, *, implementation: str | None = None
    ) -> "KeyedJagged":
        """Returns a batch with the given keys, in the given order.

        Args:
          keys: distinct keys.
          capacity: the result's capacity. By default it fits exactly, and under `jit` it stays the same.
          implementation: as in `ops.jagged_index_select`.

        >>> KeyedJagged.from_dict({"a": [1, 2], "b": [3, 4], "c": [5, 6]}).select(["c", "a"]).values.tolist()
        [5, 6, 1, 2]
        """
        return KEYED_OPS["select"](self, keys, capacity, implementation)

    def split(
        self,
        sizes: Sequence[int],
        capacity: Capacity | Sequence[Capacity] = None,
        *,
        implementation: str | None = None,
    ) -> list["KeyedJagged"]:
        """Splits the batch into parts with `sizes` keys each, in order.

        `capacity` is as in `select`. Pass one for all parts, or one for each.

        >>> [x.keys for x in KeyedJagged.from_dict({"a": [1], "b": [2], "c": [3]}).split([2, 1])]
        [('a', 'b'), ('c',)]
        """
        return KEYED_OPS["split"](self, sizes, capacity, implementation)

    @staticmethod
    def concatenate(
        parts: Sequence["KeyedJagged"],
        axis: int,
        capacity: Capacity = None,
        *,
        implementation: str | None = None,
    ) -> "KeyedJagged":
        """Joins parts with different keys (`axis=0`), or the samples of parts with the same keys (`axis=1`).

        By default the capacity fits exactly, and under `jit` it is the sum of the parts' capacities.

        >>> x = KeyedJagged.from_dict({"a": [1], "b": [2]})
        >>> KeyedJagged.concatenate([x, KeyedJagged.from_dict({"b": [4], "a": [3]})], axis=1)["a"].to_lists()
        [[1], [3]]
        """
        return KEYED_OPS["concatenate"](parts, axis, capacity, implementation)

    def take(
        self, indices: Any, capacity: Capacity = None, *, implementation: str | None = None
    ) -> "KeyedJagged":
        """Returns the samples at `indices` from every key, as `ops.keyed_jagged_index_select_dim1` does.

        >>> KeyedJagged.from_dict({"a": [[1, 2], [3]]}).take([1, 1, 0])["a"].to_lists()
        [[3], [3], [1, 2]]
        """
        return KEYED_OPS["take"](self, indices, None, capacity, implementation=implementation)

    def __repr__(self) -> str:
        return batches.keyed_jagged_text(self)

    def _repr_html_(self) -> str:
        return batches.keyed_jagged_html(self)

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        return markup.tree_node(self, batches.fields(self), path)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[str, ...]]:
        return tuple(
            (GetAttrKey(x), getattr(self, x)) for x in ("values", "offsets", "batch_sizes")
        ), self.keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], children: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(("values", "offsets", "batch_sizes"), children, strict=False), keys=keys)
        return self


def sizes_by_key(x: KeyedJagged) -> Any:
    """Returns `x.batch_sizes`, or if there are none, the batch size for each key, as `[keys, 1]`."""
    if x.batch_sizes is not None:
        return x.batch_sizes
    full: Any = jnp.full if validation.is_symbolic(x.batch_size) else np.full
    return full((len(x.keys), 1), x.batch_size, np.int32)


def key_edges(x: KeyedJagged) -> jax.Array:
    """Returns where each key's values start, and where the last key's end. `x` may have leading axes."""
    if x.batch_sizes is None:
        return x.offsets[..., np.arange(len(x.keys) + 1) * x.batch_size]
    rows = jnp.cumulative_sum(jnp.maximum(x.batch_sizes, 0).sum(-1), axis=-1, include_initial=True)
    return jnp.take_along_axis(x.offsets, rows, axis=-1, mode="clip")


def rows_of_key(x: KeyedJagged, key: str) -> Jagged:
    """Returns one key's rows without copying them. The values of other keys become padding."""
    first = validation.find_keys([key], x.keys)[0] * x.batch_size
    return Jagged.tree_unflatten(None, (x.values, x.offsets[first : first + x.batch_size + 1]))


def _differences(offsets: Any) -> Any:
    """Returns the lengths for `offsets`, in NumPy if they are, so that a host batch stays on the host."""
    return np.diff(offsets) if isinstance(offsets, np.ndarray) else jnp.diff(offsets)


def _on_device(array: Any) -> jax.Array:
    """Puts an array on the device without compiling anything, unlike `jnp.asarray`.

    The cast makes a copy, so the caller may reuse its array.
    """
    if isinstance(array, jax.Array):
        return array
    with np.errstate(over="ignore"):  # padding may hold anything
        return jax.device_put(array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))))


def read_column(name: str, data: Any) -> Column:
    """Reads a column as `reading.read` does, but also accepts a `Jagged`."""
    if not isinstance(data, Jagged):
        return reading.read(name, data)
    values, offsets = reading.on_host(name, data.values), reading.on_host(name, data.offsets)
    packing.check_offsets(offsets, len(values))
    return Column(name, values[offsets[0] : offsets[-1]], len(offsets) - 1, offsets - offsets[0])


def _traced_rows(name: str, entry: Any) -> Jagged | None:
    """Converts a traced entry of `KeyedJagged.from_dict` to a `Jagged`. Returns None for a concrete one."""
    if isinstance(entry, Jagged):
        return meshes.gathered(entry) if validation.is_traced(entry.values, entry.offsets) else None
    if not validation.is_traced(entry):
        return None
    if entry.ndim == 0:
        raise ValueError(f"`{name}` is a scalar; give it one row per sample.")
    batch, width = entry.shape[0], entry.shape[1] if entry.ndim > 1 else 1
    offsets = (jnp if validation.is_symbolic(batch, width) else np).arange(batch + 1) * width
    return Jagged(meshes.gathered(entry).reshape(batch * width, *entry.shape[2:]), offsets)
