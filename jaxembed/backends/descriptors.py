"""Describes calls to the ops and their kernels. Tables and features appear as numbers, not as names."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

PADDING_ID = -1  # adds nothing, trains nothing, and does not count in a mean


class Divisor(enum.IntEnum):
    """What the sum of a bag's rows is divided by. A bag's length does not count `PADDING_ID`."""

    ONE = 0
    LENGTH = 1
    ROOT_OF_LENGTH = 2


class FeatureLayout(NamedTuple):
    """One feature of the input: which rows its ids refer to, and the first column of its output."""

    stack: int
    first_row: int  # of its table, within the stack
    rows: int
    column: int
    divisor: Divisor


UNREAD = FeatureLayout(-1, 0, 0, 0, Divisor.ONE)  # a key of the input that no feature asks for


@dataclasses.dataclass(frozen=True)
class LookupPlan:
    """The static description of one lookup.

    A *stack* is one array that holds all tables of one dim and dtype. A *key* is a row's number counted
    across all stacks, so that one sort serves them all. The output has `width` columns. It has a row for
    each sample if `pooled`, and otherwise a row for each id. With variable batch sizes the output is flat
    instead: it has `flat_rows` rows of `unit` numbers, and a `VariableBatch` says where each bag goes.
    """

    features: tuple[FeatureLayout, ...]
    shapes: tuple[tuple[int, int], ...]  # of the stacks
    width: int
    pooled: bool
    flat_rows: int | None = None

    @functools.cached_property
    def first_keys(self) -> tuple[int, ...]:
        """The key of each stack's first row, followed by `no_key`."""
        return (0, *itertools.accumulate(rows for rows, _ in self.shapes))

    @property
    def no_key(self) -> int:
        """The key of padding and bad ids, which sorts after every row."""
        return self.first_keys[-1]

    @functools.cached_property
    def unit(self) -> int:
        """The GCD of the dims. Output offsets count in these units, so that int32 addresses large outputs."""
        return math.gcd(*(dim for _, dim in self.shapes))

    @functools.cached_property
    def stacks_read(self) -> tuple[int, ...]:
        """The numbers of the stacks that at least one feature reads."""
        return tuple(sorted({feature.stack for feature in self.features} - {UNREAD.stack}))

    @functools.cached_property
    def divides(self) -> bool:
        """Whether any feature divides the sum of a bag by a function of its length."""
        return any(feature.divisor != Divisor.ONE for feature in self.features)

    def key_table(self) -> np.ndarray:
        """Returns `[features, 3]` int32: each feature's first key, number of rows, and column in units."""
        rows = [
            (self.first_keys[s.stack] + s.first_row, s.rows, s.column // self.unit) for s in self.features
        ]
        return np.array(rows, np.int32)

    def feature_table(self, stacks: Sequence[int]) -> np.ndarray:
        """Returns `[n, 6]` int32, with a row for each feature that reads one of `stacks`.

        The row holds the feature's index, its table's first row and number of rows, its column in units, the
        place of its stack in `stacks`, and its dim.
        """
        rows = [
            (at, s.first_row, s.rows, s.column // self.unit, stacks.index(s.stack), self.shapes[s.stack][1])
            for at, s in enumerate(self.features)
            if s.stack in stacks
        ]
        return np.array(rows, np.int32)


def stored_list(values: Sequence[int]) -> np.ndarray:
    """Returns `values` as an int32 operand for a kernel, with two more numbers at its end.

    Without them, XLA would spend a launch on computing a list whose numbers are equal or evenly spaced.
    """
    return np.array([*values, -1, -1], np.int32)


class VariableBatch(NamedTuple):
    """Describes the bags of a lookup in which each feature has its own batch size."""

    edges: jax.Array  # [features + 1]: the first bag of each feature
    features: jax.Array  # [bags]: the feature that each bag belongs to
    output_offsets: jax.Array  # [bags], as in `Entries`; -1 for a bag that is padding or does not fit


class Screening(NamedTuple):
    """The result of checking a batch's ids and offsets."""

    has_bad_id: jax.Array  # [bags]
    padding: jax.Array | None  # [bags]: how many of its ids are `PADDING_ID`; None if the plan divides no bag
    is_disordered: jax.Array  # whether the offsets are negative or decrease


class FaultBits(NamedTuple):
    """The bits of a batch's faults that `mark_ids` sets and reads."""

    bad_id: int  # 0 if bad ids are no fault
    spoils_all: int  # makes every position faulty


def out_of_order(offsets: jax.Array) -> jax.Array:
    """Marks the bags whose offsets are negative or decrease."""
    return (offsets[:-1] < 0) | (offsets[1:] < offsets[:-1])


def is_disordered(offsets: jax.Array) -> jax.Array:
    return out_of_order(offsets).any()


class Entries(NamedTuple):
    """Has one entry for each position of an id buffer.

    An entry adds the row with its key, times its per-id weight, to the output at its output offset.
    """

    keys: jax.Array
    output_offsets: jax.Array  # in the flattened output, counted in `LookupPlan.unit`s
    id_weights: jax.Array | None  # None for all ones


TIME_BUCKET_WIDTH = 0.301  # of HSTU's time bias, in the natural logarithm of the time between two events


class Attention(NamedTuple):
    """Describes `gain * activation(scale * (q @ k.T + bias)) @ v`, computed for each row and head.

    A bias has the shape `[rows, key_limit, query_limit]`, and is allowed only with one head.
    """

    query_limit: int  # later queries give zeros
    key_limit: int  # later keys are not seen
    scale: float
    gain: float
    mask: Literal["none", "causal", "upper"]  # "upper" drops earlier keys after the softmax, as FBGEMM does
    silu: bool  # whether the activation is SiLU rather than softmax
    precision: Any
    window: int = 0  # how far a query sees, or 0 for no limit
    context: int = 0  # how many of a row's first queries see all keys but the targets
    dropout: float = 0.0  # the share of the weights that is dropped; `gain` makes up for it


class AttentionInputs(NamedTuple):
    """The arrays that attention takes for a sequence recommender. See `ops/jagged/relations.py`."""

    biases: tuple[Any, Any] = (None, None)  # by relative position and by time bucket: `[heads or 1, size]`
    query_times: Any = None  # [capacity], with a bias by time
    key_times: Any = None
    num_targets: Any = None  # [rows]
    seed: Any = None  # two uint32, for dropout


class Squares(NamedTuple):
    """Describes square matrices, called blocks, that are flattened and packed into one buffer.

    A *line* is a row of a block. Every block lies within the buffer.
    """

    lines: jax.Array  # [blocks + 1]: the running total of their sides
    offsets: jax.Array

    def most_lines(self, capacity: int) -> int:
        """Returns an upper bound on the number of lines, which is reached when all blocks have one size."""
        return min(math.isqrt(capacity * (len(self.lines) - 1)), capacity)
