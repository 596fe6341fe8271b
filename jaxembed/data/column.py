"""One column of a batch on the host, whatever container it came in, and how columns become one buffer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.data import packing


class Column(NamedTuple):
    """The values of all samples, one after another. The arrays may be views of the user's data.

    Attributes:
      name: how errors refer to it.
      values: `[entries, ...]` numbers. With a `dictionary`, they are positions in that.
      samples: the number of samples.
      offsets: `[samples + 1]`, from 0 to `entries`; or None if all samples have equally many entries.
      present: False for each entry that is null or masked; or None if there is none.
      dictionary: the distinct items of a column that has strings, bytes or integers too wide for NumPy.
      is_scalar: whether each sample was a single value, and not a list.
    """

    name: str
    values: np.ndarray
    samples: int
    offsets: np.ndarray | None = None
    present: np.ndarray | None = None
    dictionary: Sequence[Any] | None = None
    is_scalar: bool = False

    def in_rows(self, samples: int, offsets: np.ndarray | None = None) -> "Column":
        """The same entries as the lists of `samples` samples."""
        return Column(self.name, self.values, samples, offsets, self.present, self.dictionary)

    def with_values(self, values: np.ndarray) -> "Column":
        return self._replace(values=values, dictionary=None)

    def edges(self) -> np.ndarray:
        """The offsets, also where they are implied."""
        return _even_offsets(self.samples, (len(self.values),)) if self.offsets is None else self.offsets

    def sample_of(self, entry: int | np.integer) -> int:
        return int(np.searchsorted(self.edges(), entry, side="right")) - 1

    def without(self, missing: np.ndarray) -> "Column":
        """The column in which these entries are missing too."""
        present = ~missing if self.present is None else self.present & ~missing
        return self._replace(present=present)

    def compact(self) -> "Column":
        """The column with its missing entries left out."""
        if self.present is None:
            return self
        before = np.zeros(len(self.values) + 1, np.int32)
        np.cumsum(self.present, dtype=np.int32, out=before[1:])
        values = np.compress(self.present, self.values, axis=0)
        return self._replace(values=values, offsets=before[self.edges()], present=None)

    def as_integers(self) -> "Column":
        """A column of ids that may have become floats, as pandas makes them to hold NaN for a null."""
        values = self.values
        if values.ndim > 1:
            raise ValueError(
                f"`{self.name}` has values of shape {values.shape[1:]}; give a sample an id or a list of ids."
            )
        if values.dtype.kind in "iu":
            return self
        if values.dtype.kind == "b":
            return self.with_values(values.view(np.uint8))
        if values.dtype.kind != "f":
            raise TypeError(f"`{self.name}` has dtype {values.dtype}; cast ids to integers or strings.")
        column = self.without(missing) if (missing := np.isnan(values)).any() else self
        values = values if column.present is None else np.where(column.present, values, 0)
        inexact = (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)) | (values != np.floor(values))
        if inexact.any():
            at = inexact.argmax()
            raise TypeError(
                f"`{self.name}` has the {values.dtype} {values[at]} in sample {self.sample_of(at)}. Read ids "
                'as integers or text, since floats lose digits; in pandas, pass dtype_backend="pyarrow".'
            )
        return column.with_values(values.astype(np.int64))

    def as_numbers(self) -> "Column":
        """The entries that are present, which must be numbers."""
        column = self.compact()
        if column.dictionary is None:
            return column
        if len(column.values):
            packing.refuse_items(self.name, np.array(column.dictionary, object)[column.values])
        return column.with_values(np.zeros(0, np.int32))


def check_samples(argument: str, sizes: Mapping[str, int]) -> int:
    """The number of samples, which all the columns must have."""
    first, expected = next(iter(sizes.items()))
    for key, size in sizes.items():
        if size != expected:
            raise ValueError(
                f"`{argument}` has {expected} rows for {first!r} but {size} for {key!r}; "
                "give every key one row per sample, empty where it has no values."
            )
    return expected


def join_offsets(columns: Sequence[Column]) -> np.ndarray:
    """The int32 offsets of the columns' samples in turn. All have equally many samples."""
    if all(column.offsets is None for column in columns):
        return _even_offsets(columns[0].samples, tuple(len(column.values) for column in columns)).copy()
    # NumPy would let go of the GIL for each column, and queueing for it takes longer than the copy.
    joined = b"".join(np.ascontiguousarray(column.edges()[:-1], np.int32).data for column in columns)
    starts = packing.offsets_of([len(column.values) for column in columns]).astype(np.int32)
    offsets = np.empty(len(joined) // 4 + 1, np.int32)
    within = np.frombuffer(joined, np.int32).reshape(len(columns), columns[0].samples)
    np.add(within, starts[:-1, None], out=offsets[:-1].reshape(within.shape))
    offsets[-1] = starts[-1]
    return offsets


@functools.lru_cache(maxsize=64)
def _even_offsets(samples: int, sizes: tuple[int, ...]) -> np.ndarray:
    """The offsets of fixed-width columns with these numbers of entries. Every batch has the same ones."""
    offsets = packing.offsets_of(np.repeat(np.array(sizes) // max(samples, 1), samples)).astype(np.int32)
    offsets.flags.writeable = False
    return offsets


def pack(columns: Sequence[Column], capacity: packing.Capacity) -> tuple[np.ndarray, np.ndarray]:
    """The values and offsets of a `Jagged` of the columns' samples in turn, in a dtype that JAX keeps."""
    columns = [column.as_numbers() for column in columns]
    filled = [column for column in columns if len(column.values)] or columns[:1]
    if len(shapes := {column.values.shape[1:] for column in filled}) > 1:
        raise ValueError(f"All values must have one shape, but got {sorted(shapes)}; pack them separately.")
    dtypes = {column.values.dtype for column in filled}
    # NumPy would join signed with unsigned 64-bit integers as floats.
    common = np.int64 if {x.kind for x in dtypes} == {"i", "u"} else np.result_type(*dtypes)
    dtype = jax.dtypes.canonicalize_dtype(common)
    size = packing.choose_capacity(sum(len(column.values) for column in filled), capacity)
    for column in filled:
        if (at := packing.first_misfit(column.values, dtype)) is not None:
            subject = f"A value in `{column.name}[{column.sample_of(at[0])}]`"
            packing.refuse_misfit(subject, column.values[at], dtype)
    return packing.join([column.values for column in filled], size, dtype), join_offsets(columns)
