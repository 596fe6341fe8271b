"""What the ops and their kernels need to know about a call, free of names."""

import dataclasses
import enum
import functools
import itertools
import math
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

PADDING_ID = -1  # adds nothing, trains nothing, and does not count in a mean


class Divisor(enum.IntEnum):
    """What a bag's sum is divided by. Its length leaves out `PADDING_ID`."""

    ONE = 0
    LENGTH = 1
    ROOT_OF_LENGTH = 2


class FeatureLayout(NamedTuple):
    """One feature of the input: which rows its ids name, and where its result goes."""

    stack: int
    first_row: int  # of its table, within the stack
    rows: int
    column: int
    divisor: Divisor


UNREAD = FeatureLayout(-1, 0, 0, 0, Divisor.ONE)  # a key of the input that no feature asks for


@dataclasses.dataclass(frozen=True)
class LookupPlan:
    """The static description of one lookup.

    A *stack* is one array holding all tables of one dim and dtype. A *key* numbers a row across all
    stacks, so that one sort serves them all. The output has `width` columns, and a row per sample when
    `pooled`, else per id. With variable batch sizes it is instead flat, as `flat_rows` rows of one unit,
    and a `Placement` says where each bag goes.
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
        """Every column offset is a multiple of this. Counting in it lets int32 address large outputs."""
        return math.gcd(*(dim for _, dim in self.shapes))

    @functools.cached_property
    def stacks_read(self) -> tuple[int, ...]:
        return tuple(sorted({feature.stack for feature in self.features} - {UNREAD.stack}))

    @functools.cached_property
    def divides(self) -> bool:
        return any(feature.divisor != Divisor.ONE for feature in self.features)

    def key_table(self) -> np.ndarray:
        """`[slots, 3]` int32: each slot's first key, height, and column in units."""
        rows = [
            (self.first_keys[s.stack] + s.first_row, s.rows, s.column // self.unit) for s in self.features
        ]
        return np.array(rows, np.int32)

    def feature_table(self, stack: int) -> np.ndarray:
        """`[n, 4]` int32, for the slots that read `stack`: number, first row, height and column."""
        rows = [
            (at, s.first_row, s.rows, s.column // self.unit)
            for at, s in enumerate(self.features)
            if s.stack == stack
        ]
        return np.array(rows, np.int32)


class VariableBatch(NamedTuple):
    """The bags of a lookup in which each feature has its own number of them."""

    edges: jax.Array  # [slots + 1]: the first bag of each slot
    features: jax.Array  # [bags]
    output_offsets: jax.Array  # [bags], as in `Entries`; -1 for a bag that is padding or does not fit


class Screening(NamedTuple):
    """What a pass over a batch's ids and offsets finds."""

    has_bad_id: jax.Array  # [bags]
    padding: jax.Array | None  # [bags]: how many of its ids are `PADDING_ID`; None if the plan divides no bag
    is_disordered: jax.Array  # whether the offsets are negative or decrease


class Entries(NamedTuple):
    """One entry per position of an id buffer: `factor * row[key]` goes to the output at `place`."""

    keys: jax.Array
    output_offsets: jax.Array  # in the flattened output, counted in `Plan.unit`s
    id_weights: jax.Array | None  # None for all ones


class Attention(NamedTuple):
    """`gain * weights(scale * (q @ k.T + bias)) @ v` for each row and head.

    A bias is `[rows, key_limit, query_limit]`, for one head.
    """

    query_limit: int  # later queries give zeros
    key_limit: int  # later keys are not seen
    scale: float
    gain: float
    mask: Literal["none", "causal", "upper"]  # "upper" drops earlier keys after the softmax, as FBGEMM does
    silu: bool  # in place of softmax
    precision: Any


class Squares(NamedTuple):
    """Flat square blocks that all lie within their buffer."""

    lines: jax.Array  # [blocks + 1]: the running total of their sides
    offsets: jax.Array

    def most_lines(self, capacity: int) -> int:
        """Blocks have the most lines when they are of one size."""
        return min(math.isqrt(capacity * (len(self.lines) - 1)), capacity)
