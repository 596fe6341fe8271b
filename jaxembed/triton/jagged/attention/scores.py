"""One head's part in a pair of tiles: its values, its scores and their activation."""

import math

import triton
import triton.language as tl

from jaxembed.triton.jagged.attention.instructions import tanh
from jaxembed.triton.jagged.attention.masks import Row, along, hide
from jaxembed.triton.jagged.products import dot, read, write

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def head_of(NUMBER: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    """Returns one of this program's heads."""
    return tl.program_id(1) * HOW.together + NUMBER


@triton.jit
def read_head(
    x: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tensor:
    """Reads one head of `ROWS` values from position `at`, with zeros after the first `count`."""
    return read(x + (at * HOW.heads + head) * DIM, count, DIM, HOW.heads * DIM, ROWS, DEPTH)


@triton.jit
def read_pair(
    x: tl.tensor,
    y: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tuple:
    """Reads a tile of `x`, which has the dim of the keys, and of `y`, which has that of the values."""
    return (
        read_head(x, at, head, count, HOW.dim, ROWS, HOW.depth, HOW),
        read_head(y, at, head, count, HOW.v_dim, ROWS, HOW.v_depth, HOW),
    )


@triton.jit
def write_head(
    target: tl.tensor,
    x: tl.tensor,
    at: tl.tensor,
    head: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    HOW: tl.constexpr,
) -> None:
    write(target + (at * HOW.heads + head) * DIM, x, kept, count, DIM, HOW.heads * DIM)


@triton.jit
def of_queries(
    x: tl.tensor, row: Row, head: tl.tensor, first: tl.tensor, OTHER: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """Reads one number for each query of a tile, if there is such an array."""
    result = 0.0
    if x is not None:
        query = tl.arange(0, HOW.tile_queries)
        source = x + (row.query_start + first) * HOW.heads + head
        result = tl.load(source + query * HOW.heads, query < row.queries - first, OTHER)
        result = result[None, :] if HOW.owns_keys else result[:, None]
    return result


@triton.jit
def in_bias(row: Row, queries: tl.tensor, keys: tl.tensor, HOW: tl.constexpr) -> tl.tuple:
    """Returns flat indices into the dense bias, and their mask. Every row then has `query_limit` queries."""
    query, key = along(queries, False, HOW), along(keys, True, HOW)
    index = (row.number.to(tl.int64) * HOW.key_limit + key) * HOW.query_limit + query
    return index, (key < row.keys) & (query < HOW.query_limit)


@triton.jit
def score(
    own: tl.tensor,
    other: tl.tensor,
    bias: tl.tensor,
    relative: tl.tensor,
    row: Row,
    queries: tl.tensor,
    keys: tl.tensor,
    HOW: tl.constexpr,
) -> tl.tensor:
    """Returns the masked scores of the tiles that start at `queries` and `keys`, times `HOW.to_score`."""
    if bias is None:
        scores = dot(own, tl.trans(other), None, HOW.arithmetic) * HOW.to_score
    else:  # added afterwards, the bias would pull the scores out of the tensor cores' layout
        index, is_inside = in_bias(row, queries, keys, HOW)
        start = tl.load(bias + index, is_inside, 0.0).to(tl.float32)
        scores = dot(own, tl.trans(other), start, HOW.arithmetic) * HOW.to_score
    if HOW.position_heads or HOW.time_heads:
        scores += relative
    return hide(scores, row, queries, keys, HOW)


@triton.jit
def silu(half: tl.tensor, given: tl.tensor, HOW: tl.constexpr) -> tl.tuple:
    """Returns `silu(2 * half)`, and `given` times its derivative by `half`."""
    if HOW.is_exact:
        twice = tl.fdiv(2.0, 1.0 + tl.exp2(half * (-2 * _LOG2_E)))  # the sigmoid
        weights = half * twice
        gradient = given * (twice + weights * (2.0 - twice))
    else:
        t = tanh(half)
        weights = half * t + half
        gradient = given * (half * (1.0 - t * t) + t) + given
    return weights, gradient


@triton.jit
def weights_and_gradient(scores: tl.tensor, given: tl.tensor, kept: tl.tuple, HOW: tl.constexpr) -> tl.tuple:
    """Returns the attention weights, and the gradient of the scores if that of the weights is `given`.

    `kept` has what softmax needs of each query: its peak, its log-sum-exp, and the weighted mean of `given`.
    """
    if HOW.silu:
        weights, gradient = silu(scores, given, HOW)
    else:
        peak, log_total, mean = kept
        if HOW.is_biased:
            scores = (scores - peak) * _LOG2_E
        weights = tl.exp2(scores - log_total)
        gradient = weights * (given - mean)
    return weights, gradient
