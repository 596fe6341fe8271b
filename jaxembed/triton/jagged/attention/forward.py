"""The forward kernel. A program owns a tile of queries, and keeps a tuple with the state of each head."""

import triton
import triton.language as tl

from jaxembed.triton.jagged.attention.biases import relative_biases
from jaxembed.triton.jagged.attention.masks import drop, open_row, plan_route, visit
from jaxembed.triton.jagged.attention.scores import head_of, read_head, read_pair, score, silu, write_head
from jaxembed.triton.jagged.products import dot
from jaxembed.triton.jagged.tiles import bounds, clear_padding, clear_tail, find_tile


@triton.jit
def _weigh(scores: tl.tensor, state: tl.tuple, HOW: tl.constexpr) -> tl.tuple:
    """Returns the weights, and for softmax each query's new peak, total and rescaled sums."""
    peak, total, sums = state
    if HOW.silu:
        weights = silu(scores, 0.0, HOW)[0]
    else:
        higher = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(higher == -float("inf"), 0.0, higher)
        weights = tl.exp2((scores - base[:, None]) * HOW.to_base_2)
        shrink = tl.exp2((peak - base) * HOW.to_base_2)
        peak, total, sums = higher, total * shrink + tl.sum(weights, 1), sums * shrink[:, None]
    return weights, peak, total, sums


@triton.jit
def attend_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tuple,
    offsets: tl.tensor,
    other_offsets: tl.tensor,
    rows: int,
    capacity: int,
    other_capacity: int,
    stride: int,
    per_row: int,
    output: tl.tensor,
    log_totals: tl.tensor,
    peaks: tl.tensor,
    HOW: tl.constexpr,
) -> None:
    number, start, length, first = find_tile(
        tl.program_id(0), offsets, rows, capacity, stride, per_row, HOW.rows
    )
    if first < length:
        row = open_row(number, (start, length), bounds(other_offsets, number, other_capacity), inputs, HOW)
        route, mine, count = plan_route(row, first, HOW), start + first, row.queries - first
        own, states, zeros = (), (), tl.zeros((HOW.rows,), tl.float32)
        for h in tl.static_range(HOW.together):
            own += (read_head(q, mine, head_of(h, HOW), count, HOW.dim, HOW.rows, HOW.depth, HOW),)
            states += ((zeros - float("inf"), zeros, tl.zeros((HOW.rows, HOW.v_depth), tl.float32)),)
        for step in tl.range(route.steps, num_stages=HOW.loop_stages):
            at, later = visit(route, step, HOW), ()
            relative = relative_biases(row, first, at, HOW)[0]
            for h in tl.static_range(HOW.together):
                head = head_of(h, HOW)
                k_tile, v_tile = read_pair(k, v, row.key_start + at, head, row.keys - at, HOW.width, HOW)
                scores = score(own[h], k_tile, bias, relative, row, first, at, HOW)
                weights, peak, total, sums = _weigh(scores, states[h], HOW)
                weights = drop(weights, row, head, first, at, HOW).to(v_tile.dtype)
                later += ((peak, total, dot(weights, v_tile, sums, HOW.arithmetic)),)
            states = later
        for h in tl.static_range(HOW.together):
            peak, total, sums = states[h]
            if HOW.silu:
                sums *= HOW.gain
            else:
                down = tl.arange(0, HOW.rows)
                each = (mine + down) * HOW.heads + head_of(h, HOW)
                if HOW.is_biased:
                    tl.store(peaks + each, tl.where(total == 0, 0.0, peak), down < count)
                    peak = zeros
                tl.store(log_totals + each, tl.where(total == 0, 0.0, peak + tl.log2(total)), down < count)
                sums *= (HOW.gain / tl.where(total == 0, 1.0, total))[:, None]
            write_head(output, sums, mine, head_of(h, HOW), count, length - first, HOW.v_dim, HOW)
        clear_tail(output, start, length, HOW.heads * HOW.v_dim, first, per_row, HOW.rows)
    clear_padding(output, offsets, rows, capacity, HOW.heads * HOW.v_dim)
