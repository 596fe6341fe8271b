"""Rows of different lengths in one fixed-size buffer."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxembed import packing
from jaxembed.display import batches, markup
from jaxembed.packing import Capacity


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Jagged:
    """A batch of rows of different lengths. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    Values outside every row are padding. They may hold anything, and never reach a result. Arrays
    that can be read are checked here; traced ones are taken on trust, and cannot cause a stray access.

    >>> x = Jagged.from_lists([[3, 1], [], [4]], capacity=5)
    >>> x
    Jagged([[3, 1], [], [4]], dtype=int32, capacity=5)
    >>> x.values, x.offsets
    (Array([3, 1, 4, 0, 0], dtype=int32), Array([0, 2, 2, 3], dtype=int32))
    """

    values: jax.Array  # [capacity, ...]
    offsets: jax.Array  # [rows + 1], int32

    def __init__(self, values: Any, offsets: Any) -> None:
        values, offsets = packing.as_array("values", values), packing.as_array("offsets", offsets)
        packing.check_index_vector("offsets", offsets)
        if values.ndim == 0:
            raise ValueError("`values` is a scalar; pass the values of all rows, one after another.")
        if len(offsets) == 0:
            raise ValueError("`offsets` is empty, but has one entry more than there are rows; pass [0].")
        packing.choose_capacity(len(values), None)
        start, stop = 0, len(values)
        if not packing.is_traced(offsets):
            known = np.asarray(offsets)
            packing.check_offsets(known, len(values))
            start, stop = known[0], known[-1]
        if isinstance(values, np.ndarray):
            packing.check_no_wrap(values, start, stop)
        vars(self).update(values=jnp.asarray(values), offsets=jnp.asarray(offsets.astype(np.int32)))

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any, capacity: Capacity = None) -> Self:
        """Packs concatenated rows, given their lengths. By default `values` keeps its size."""
        values, lengths = packing.as_array("values", values), packing.as_array("lengths", lengths)
        packing.check_index_vector("lengths", lengths)
        if packing.is_traced(lengths):
            offsets: Any = jnp.cumulative_sum(lengths.astype(jnp.int32), include_initial=True)
        else:
            packing.check_lengths(np.asarray(lengths))
            offsets = packing.offsets_of(np.asarray(lengths))
        if capacity is None:
            return cls(values, offsets)
        if packing.is_traced(values, lengths):
            return cls(*concatenate([cls(values, offsets)], capacity))
        packing.check_offsets(offsets, len(values))
        return cls(packing.join([np.asarray(values)[: offsets[-1]]], capacity), offsets)

    @classmethod
    def from_lists(cls, rows: Iterable[Any], capacity: Capacity = None) -> Self:
        """Packs a list of rows, each a list or an array.

        Args:
          rows: the rows.
          capacity: the size of `values`. `jit` compiles once per size, so for batches that vary pass
            an int, or "bucket" to round up to one of a few sizes. None fits the values exactly.
        """
        values, lengths = packing.flatten_rows("rows", rows)
        return cls(packing.join([values], capacity), packing.offsets_of(lengths))

    @classmethod
    def from_padded(
        cls, padded: Any, lengths: Any = None, *, padding_value: Any = None, capacity: Capacity = None
    ) -> Self:
        """Packs a `[rows, width, ...]` array.

        Keeps the first `lengths[i]` values of each row, or those other than `padding_value`, or with
        neither, all of them. Under `jit` the default capacity is `rows * width`.

        >>> Jagged.from_padded([[5, 7, -1], [2, -1, -1]], padding_value=-1).to_lists()
        [[5, 7], [2]]
        """
        padded = packing.as_array("padded", padded)
        if padded.ndim < 2:
            raise ValueError(
                f"`padded` must be [rows, width, ...], but has shape {padded.shape}. "
                "For one value per row, pass padded[:, None]."
            )
        lengths = None if lengths is None else packing.as_array("lengths", lengths)
        traced = packing.is_traced(padded, lengths, padding_value)
        keep = packing.kept(padded, lengths, padding_value, jnp if traced else np)
        if not traced:
            values = packing.join([np.asarray(padded)[keep]], capacity)
            return cls(values, packing.offsets_of(keep.sum(1)))
        size = packing.choose_capacity(keep.size, capacity, may_overflow=True)
        (kept,) = jnp.nonzero(keep.ravel(), size=size, fill_value=keep.size)
        flat = jnp.reshape(padded, (keep.size, *padded.shape[2:]))
        return cls.from_lengths(_take(flat, kept), keep.sum(1))

    @property
    def lengths(self) -> jax.Array:
        """The number of values in each row."""
        return jnp.diff(self.offsets)

    @property
    def capacity(self) -> int:
        """The size of `values`. Under `jit`, `offsets[-1] > capacity` means that values were cut off."""
        return self.values.shape[0]

    def to_lists(self) -> list[list[Any]]:
        """The rows as Python lists, without padding."""
        values, offsets = np.asarray(self.values), np.asarray(self.offsets)
        packing.check_offsets(offsets, len(values))
        return [values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]

    def __repr__(self) -> str:
        return batches.jagged_text(self)

    def _repr_html_(self) -> str:
        return batches.jagged_html(self)

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        return markup.tree_node(self, batches.fields(self), path)

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return ((GetAttrKey("values"), self.values), (GetAttrKey("offsets"), self.offsets)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)  # JAX passes placeholders and batched arrays, so nothing is checked
        vars(self).update(values=children[0], offsets=children[1])
        return self


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class KeyedJagged:
    """Several named `Jagged` of one batch size, in one buffer.

    Rows are ordered by key, then by sample: sample `b` of `keys[k]` is row `k * batch_size + b`.

    >>> x = KeyedJagged.from_dict({"user": [7, 8], "clicks": [[1, 2, 3], []]})
    >>> x.values, x.offsets
    (Array([7, 8, 1, 2, 3], dtype=int32), Array([0, 1, 2, 5, 5], dtype=int32))
    >>> x["clicks"].to_lists()
    [[1, 2, 3], []]
    """

    keys: tuple[str, ...]
    values: jax.Array  # [capacity, ...]
    offsets: jax.Array  # [len(keys) * batch_size + 1], int32

    def __init__(self, keys: Iterable[str], values: Any, offsets: Any) -> None:
        names, rows = packing.as_keys("keys", keys), Jagged(values, offsets)
        if (len(rows.offsets) - 1) % len(names):
            raise ValueError(
                f"`offsets` describes {len(rows.offsets) - 1} rows, which {len(names)} keys cannot share "
                "equally; it needs len(keys) * batch_size + 1 entries."
            )
        vars(self).update(keys=names, values=rows.values, offsets=rows.offsets)

    @classmethod
    def from_dict(cls, features: Mapping[str, Any], capacity: Capacity = None) -> Self:
        """Packs one entry per key.

        Args:
          features: for each key a `Jagged`, a list of rows, a `[batch, width]` array of full rows, or
            a `[batch]` array with one value per sample.
          capacity: as in `Jagged.from_lists`. Under `jit`, None adds up the entries' capacities.
        """
        if not isinstance(features, Mapping) or not features:
            raise ValueError(f"`features` must be a dict with at least one key, but got {features!r:.80}.")
        held = [x.values if isinstance(x, Jagged) else x for x in features.values()]
        held += [x.offsets for x in features.values() if isinstance(x, Jagged)]
        parts = {key: _rows_of(f"features[{key!r}]", entry) for key, entry in features.items()}
        sizes = {key: len(offsets) - 1 for key, (_, offsets) in parts.items()}
        first = next(iter(sizes))
        for key, size in sizes.items():
            if size != sizes[first]:
                raise ValueError(
                    f"`features` has {sizes[first]} rows for {first!r} but {size} for {key!r}; "
                    "give every key one row per sample, empty where it has no values."
                )
        if packing.is_traced(*held):
            return cls(list(parts), *concatenate([Jagged(*part) for part in parts.values()], capacity))
        host = [(np.asarray(values), np.asarray(offsets)) for values, offsets in parts.values()]
        pieces = []
        for key, (values, offsets) in zip(parts, host, strict=True):
            packing.check_offsets(offsets, len(values))
            packing.check_no_wrap(values, offsets[0], offsets[-1], f"features[{key!r}].values")
            narrow = jax.dtypes.canonicalize_dtype(values.dtype)  # so the joined values need no second check
            pieces.append(values[offsets[0] : offsets[-1]].astype(narrow, copy=False))
        joined = packing.join(pieces, capacity)
        return cls(list(parts), joined, packing.offsets_of([np.diff(offsets) for _, offsets in host]))

    @property
    def batch_size(self) -> int:
        """The number of rows of each key."""
        return (self.offsets.shape[-1] - 1) // len(self.keys)

    @property
    def capacity(self) -> int:
        """The size of `values`. Under `jit`, `offsets[-1] > capacity` means that values were cut off."""
        return self.values.shape[0]

    @property
    def lengths(self) -> jax.Array:
        """The number of values in each row, as `[len(keys), batch_size]`."""
        return jnp.diff(self.offsets).reshape(len(self.keys), self.batch_size)

    def __getitem__(self, key: str) -> Jagged:
        """One key's rows, starting at position 0 of a buffer of the same capacity."""
        return Jagged.tree_unflatten(None, concatenate([rows_of_key(self, key)], None))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def to_dict(self) -> dict[str, Jagged]:
        """Every key's rows."""
        return {key: self[key] for key in self.keys}

    # The next four are ops, which are built on this module, so each imports its own when it is called.

    def select(
        self, keys: Iterable[str], capacity: Capacity = None, *, implementation: str | None = None
    ) -> "KeyedJagged":
        """The given keys, in the given order.

        Args:
          keys: distinct keys.
          capacity: of the result. By default it fits exactly, and under `jit` it stays the same.
          implementation: as in `ops.jagged_index_select`.

        >>> KeyedJagged.from_dict({"a": [1, 2], "b": [3, 4], "c": [5, 6]}).select(["c", "a"]).values.tolist()
        [5, 6, 1, 2]
        """
        from jaxembed.ops.sparse import keyed

        return keyed.select(self, keys, capacity, implementation)

    def split(
        self,
        sizes: Sequence[int],
        capacity: Capacity | Sequence[Capacity] = None,
        *,
        implementation: str | None = None,
    ) -> list["KeyedJagged"]:
        """Parts with `sizes` keys each, in order. `capacity` is as in `select`: one for all, or one for each.

        >>> [x.keys for x in KeyedJagged.from_dict({"a": [1], "b": [2], "c": [3]}).split([2, 1])]
        [('a', 'b'), ('c',)]
        """
        from jaxembed.ops.sparse import keyed

        return keyed.split(self, sizes, capacity, implementation)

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
        from jaxembed.ops.sparse import keyed

        return keyed.concatenate(parts, axis, capacity, implementation)

    def take(
        self, indices: Any, capacity: Capacity = None, *, implementation: str | None = None
    ) -> "KeyedJagged":
        """The samples at `indices`, from every key: `ops.keyed_jagged_index_select_dim1`.

        >>> KeyedJagged.from_dict({"a": [[1, 2], [3]]}).take([1, 1, 0])["a"].to_lists()
        [[3], [3], [1, 2]]
        """
        from jaxembed.ops.jagged.select import keyed_jagged_index_select_dim1

        return keyed_jagged_index_select_dim1(self, indices, None, capacity, implementation=implementation)

    def __repr__(self) -> str:
        return batches.keyed_jagged_text(self)

    def _repr_html_(self) -> str:
        return batches.keyed_jagged_html(self)

    def __treescope_repr__(self, path: str | None, _: Any) -> Any:
        return markup.tree_node(self, batches.fields(self), path)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[str, ...]]:
        return ((GetAttrKey("values"), self.values), (GetAttrKey("offsets"), self.offsets)), self.keys

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], children: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(keys=keys, values=children[0], offsets=children[1])
        return self


def rows_of_key(x: KeyedJagged, key: str) -> Jagged:
    """One key's rows where they lie, with the values of other keys as padding."""
    first = packing.find_keys([key], x.keys)[0] * x.batch_size
    return Jagged.tree_unflatten(None, (x.values, x.offsets[first : first + x.batch_size + 1]))


def _take(values: Any, positions: jax.Array) -> jax.Array:
    """`values[positions]`, with zeros for positions past the end."""
    if len(values) == 0:
        return jnp.zeros((len(positions), *values.shape[1:]), values.dtype)
    return jnp.take(values, positions, axis=0, mode="fill", fill_value=0)


def _rows_of(name: str, entry: Any) -> tuple[Any, Any]:
    """The values and offsets of an entry of `KeyedJagged.from_dict`."""
    if isinstance(entry, Jagged):
        return entry.values, entry.offsets
    if getattr(entry, "dtype", object) is not object and entry.dtype != object:
        array = packing.as_array(name, entry)
    elif isinstance(entry, Iterable) and all(map(np.isscalar, entry := list(entry))):
        array = packing.as_numbers(name, entry)
    else:
        values, lengths = packing.flatten_rows(name, entry)
        return values, packing.offsets_of(lengths)
    if array.ndim == 0:
        raise ValueError(f"`{name}` is a scalar; give it one row per sample.")
    batch, width = len(array), array.shape[1] if array.ndim > 1 else 1
    return array.reshape(batch * width, *array.shape[2:]), np.arange(batch + 1) * width


def concatenate(parts: Sequence[Jagged], capacity: Capacity) -> tuple[jax.Array, jax.Array]:
    """Joins the rows of `parts` on the device, closing the gaps that their padding would leave."""
    capacities = [part.capacity for part in parts]
    size = packing.choose_capacity(sum(capacities), capacity, may_overflow=True)
    offsets = jnp.cumulative_sum(jnp.concatenate([part.lengths for part in parts]), include_initial=True)
    starts = offsets[np.cumsum([0] + [len(part.offsets) - 1 for part in parts])]
    sources = packing.offsets_of(capacities)[:-1] + jnp.stack([part.offsets[0] for part in parts])
    position = jnp.arange(size)
    owner = jnp.searchsorted(starts[1:-1], position, side="right", method="compare_all")
    source = jnp.where(position < offsets[-1], position + (sources - starts[:-1])[owner], sum(capacities))
    # Values that an earlier overflow lost stay reported, by a last offset past the capacity.
    lost = jnp.stack([part.offsets[-1] > part.capacity for part in parts]).any()
    offsets = offsets.at[-1].max(jnp.where(lost, size + 1, 0)).astype(jnp.int32)
    return _take(jnp.concatenate([part.values for part in parts]), source), offsets
