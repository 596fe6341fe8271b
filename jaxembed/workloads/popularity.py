"""How often each row of a table is read, described without an array of the table's size."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxembed.workloads import checks

_FINE = 1.002  # ids are drawn from blocks of ranks, each this much wider than the one before
_CHUNK = 2**20  # ids drawn at once, which bounds the scratch memory


@dataclasses.dataclass(frozen=True)
class Zipf:
    """A distribution of ids, by their rank in popularity.

    Rank `i` has probability `hitters[i]` if there is one. The other ranks share what is left, in proportion
    to `(i + shift) ** -exponent`. If no ranks are left, the hitters are scaled to add up to 1. A fixed
    permutation then scatters the ranks over the table.

    Args:
      exponent: 0 gives uniform ids. Click logs have about 1.
      shift: flattens the curve over about this many ranks.
      hitters: the probabilities of the most popular rows.
      support: the number of ranks, where only part of a table is in use. By default, its rows.
      offset: added to each rank. Features of one table favour the same rows unless their offsets differ.

    >>> Zipf(1.05, hitters=[0.2, 0.1])
    Zipf(exponent=1.05, shift=1, hitters=(0.2, 0.1), support=None, offset=0)
    """

    exponent: float
    shift: float = 1
    hitters: Sequence[float] = ()
    support: int | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        given = {name: x for name, x in vars(self).items() if not (name == "support" and x is None)}
        vars(self).update({name: FIELDS[name](name, value) for name, value in given.items()})


check_exponent = functools.partial(checks.number, most=100)
check_shift = functools.partial(checks.number, least=1e-9, most=10**12)


def check_hitters(name: str, values: Sequence[float]) -> tuple[float, ...]:
    hitters = checks.each(name, values, checks.fraction)
    if (total := math.fsum(hitters)) > 1 + 1e-4:  # FBGEMM keeps them as float32
        raise ValueError(
            f"`{name}` adds up to {total:.6g}; they are probabilities, so keep the sum within 1."
        )
    return hitters


FIELDS: dict[str, checks.Check] = {  # the check of each field of `Zipf`
    "exponent": check_exponent,
    "shift": check_shift,
    "hitters": check_hitters,
    "support": checks.rows,
    "offset": functools.partial(checks.count, most=checks.MAX_TABLE_ROWS),
}
UNIFORM = Zipf(0)


def block_edges(first: int, stop: int, growth: float) -> np.ndarray:
    """Cuts ranks into blocks that widen geometrically, so that a block's ranks are about equally popular."""
    steps = growth ** np.arange(math.log(stop - first + 1, growth) + 2)
    return np.unique(np.minimum(first - 1 + np.floor(steps), stop))


def block_probabilities(
    edges: np.ndarray, exponent: np.ndarray | float, shift: np.ndarray | float
) -> np.ndarray:
    """Returns each block's probability under a power law. The parameters broadcast against the last axis."""
    middles = (edges[:-1] + edges[1:] - 1) / 2
    masses = np.diff(edges) * ((middles + shift) / (middles[0] + shift)) ** -exponent
    return masses / masses.sum(-1, keepdims=True)


def draw_ranks(rng: np.random.Generator, ids: Zipf, rows: int, size: int) -> np.ndarray:
    """Draws independent popularity ranks, without adding the distribution's offset."""
    rows = min(ids.support or rows, rows)
    if not ids.exponent and not ids.hitters:
        return rng.integers(rows, size=size)
    cumulative, edges = quantiles(ids, rows)
    return np.minimum(np.interp(rng.random(size), cumulative, edges).astype(np.int64), rows - 1)


def draw(rng: np.random.Generator, ids: Zipf, rows: int, out: np.ndarray) -> None:
    """Fills `out` with independent ids."""
    stride = _stride(rows)
    for start in range(0, len(out), _CHUNK):
        part = out[start : start + _CHUNK]
        part[:] = (draw_ranks(rng, ids, rows, len(part)) + ids.offset % rows) * stride % rows


@functools.lru_cache(maxsize=256)
def quantiles(ids: Zipf, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cumulative probability at each edge between blocks of ranks, and those edges."""
    probabilities = np.array(ids.hitters[:rows], float)
    edges = np.arange(len(probabilities) + 1.0)
    if len(probabilities) < rows:
        tail = block_edges(len(probabilities), rows, _FINE)
        left = max(1 - probabilities.sum(), 0)
        probabilities = np.concatenate(
            [probabilities, left * block_probabilities(tail, ids.exponent, ids.shift)]
        )
        edges = np.concatenate([edges, tail[1:]])
    cumulative = np.pad(np.cumsum(probabilities if probabilities.any() else probabilities + 1), (1, 0))
    return cumulative / cumulative[-1], edges


def _stride(rows: int) -> int:
    """Returns a stride that maps ranks to rows one to one. The golden ratio scatters nearby ranks evenly."""
    stride = round(rows * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, rows) > 1:
        stride += 1
    return stride
