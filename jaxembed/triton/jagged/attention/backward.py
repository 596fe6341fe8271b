"""The two backward kernels. A program owns a tile of one side, and keeps tuples with a part for each head."""

import triton
import triton.language as tl

from jaxembed.triton.jagged.attention import bias_gradients
from jaxembed.triton.jagged.attention.biases import relative_biases
from jaxembed.triton.jagged.attention.masks import drop, open_row, plan_route, visit
from jaxembed.triton.jagged.attention.scores import (
    head_of,
    in_bias,
    of_queries,
    read_head,
    read_pair,
    score,
    weights_and_gradient,
    write_head,
)
from jaxembed.triton.jagged.products import dot
from jaxembed.triton.jagged.tiles import bounds, clear_padding, clear_tail, find_tile

_NO_WEIGHT = tl.constexpr(float("inf"))  # as the log-sum-exp of a query past the end of its row


@triton.jit
def attend_to_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tuple,
    output: tl.tensor,
    log_totals: tl.tensor,
    peaks: tl.tensor,
    cotangent: tl.tensor,
    key_spans: tl.tensor,
    offsets: tl.tensor,
    other_offsets: tl.tensor,
    rows: int,
    capacity: int,
    other_capacity: int,
    stride: int,
    per_row: int,
    for_position: tl.tensor,
    for_time: tl.tensor,
    for_q: tl.tensor,
    means: tl.tensor,
    HOW: tl.constexpr,
) -> None:
    number, start, length, first = find_tile(
        tl.program_id(0), offsets, rows, capacity, stride, per_row, HOW.rows
    )
    if first < length:
        row = open_row(number, (start, length), bounds(other_offsets, number, other_capacity), inputs, HOW)
        route, mine, count = plan_route(row, first, HOW), start + first, row.queries - first
        own, kept, sums = (), (), ()
        for h in tl.static_range(HOW.together):
            head, mean = head_of(h, HOW), 0.0
            own += (read_pair(q, cotangent, mine, head, count, HOW.rows, HOW),)
            if not HOW.silu:  # the other kernel needs the means too
                result = read_head(output, mine, head, count, HOW.v_dim, HOW.rows, HOW.v_depth, HOW)
                down = tl.arange(0, HOW.rows)
                mean = tl.sum(result.to(tl.float32) * own[h][1].to(tl.float32), 1) / HOW.gain
                tl.store(means + (mine + down) * HOW.heads + head, mean, down < count)
                mean = mean[:, None]
            peak = of_queries(peaks, row, head, first, 0.0, HOW)
            kept += ((peak, of_queries(log_totals, row, head, first, _NO_WEIGHT, HOW), mean),)
            sums += (tl.zeros((HOW.rows, HOW.depth), tl.float32),)
        if HOW.time_heads:
            span = bias_gradients.query_span(row, first, HOW)
            by_bucket = tl.zeros((HOW.rows // 16, 128), tl.float32)
        for step in tl.range(route.steps, num_stages=HOW.loop_stages):
            at, later = visit(route, step, HOW), ()
            if HOW.time_heads:
                present = bias_gradients.bucket_range(span, key_spans, row, at, HOW)
            relative, buckets = relative_biases(row, first, at, HOW)
            total = tl.zeros((HOW.rows, HOW.width), tl.float32)
            for h in tl.static_range(HOW.together):
                head = head_of(h, HOW)
                k_tile, v_tile = read_pair(k, v, row.key_start + at, head, row.keys - at, HOW.width, HOW)
                scores = score(own[h][0], k_tile, bias, relative, row, first, at, HOW)
                given = dot(own[h][1], tl.trans(v_tile), None, HOW.arithmetic)
                given = drop(given, row, head, first, at, HOW)
                gradient = weights_and_gradient(scores, given, kept[h], HOW)[1]
                later += (dot(gradient.to(k_tile.dtype), k_tile, sums[h], HOW.arithmetic),)
                total = total + gradient if h else gradient
            sums = later
            if HOW.time_heads:
                by_bucket = bias_gradients.add_by_bucket(by_bucket, total, buckets, present, HOW)
            if HOW.position_heads:
                bias_gradients.add_position_gradient(
                    for_position, total.to(k_tile.dtype), row, first, at, HOW
                )
        for h in tl.static_range(HOW.together):
            write_head(
                for_q, sums[h] * HOW.to_gradient, mine, head_of(h, HOW), count, length - first, HOW.dim, HOW
            )
        clear_tail(for_q, start, length, HOW.heads * HOW.dim, first, per_row, HOW.rows)
        if HOW.time_heads:
            bias_gradients.add_time_gradient(for_time, by_bucket, HOW)
    clear_padding(for_q, offsets, rows, capacity, HOW.heads * HOW.dim)


@triton.jit
def attend_to_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tuple,
    log_totals: tl.tensor,
    peaks: tl.tensor,
    means: tl.tensor,
    cotangent: tl.tensor,
    offsets: tl.tensor,
    other_offsets: tl.tensor,
    rows: int,
    capacity: int,
    other_capacity: int,
    stride: int,
    per_row: int,
    for_bias: tl.tensor,
    for_k: tl.tensor,
    for_v: tl.tensor,
    HOW: tl.constexpr,
) -> None:
    number, start, length, first = find_tile(
        tl.program_id(0), offsets, rows, capacity, stride, per_row, HOW.rows
    )
    if first < length:
        row = open_row(number, bounds(other_offsets, number, other_capacity), (start, length), inputs, HOW)
        route, mine, count = plan_route(row, first, HOW), start + first, row.keys - first
        own, sums = (), ()
        for h in tl.static_range(HOW.together):
            own += (read_pair(k, v, mine, head_of(h, HOW), count, HOW.rows, HOW),)
            sums += (
                (tl.zeros((HOW.rows, HOW.depth), tl.float32), tl.zeros((HOW.rows, HOW.v_depth), tl.float32)),
            )
        for step in tl.range(route.steps, num_stages=HOW.loop_stages):
            at, later = visit(route, step, HOW), ()
            relative = relative_biases(row, at, first, HOW)[0]
            for h in tl.static_range(HOW.together):
                head, left = head_of(h, HOW), row.queries - at
                q_tile, for_output = read_pair(q, cotangent, row.query_start + at, head, left, HOW.width, HOW)
                kept = (
                    of_queries(peaks, row, head, at, 0.0, HOW),
                    of_queries(log_totals, row, head, at, _NO_WEIGHT, HOW),
                    of_queries(means, row, head, at, 0.0, HOW),
                )
                scores = score(own[h][0], q_tile, bias, relative, row, at, first, HOW)
                given = dot(own[h][1], tl.trans(for_output), None, HOW.arithmetic)
                given = drop(given, row, head, at, first, HOW)
                weights, gradient = weights_and_gradient(scores, given, kept, HOW)
                if bias is not None:
                    index, is_inside = in_bias(row, at, first, HOW)
                    tl.store(for_bias + index, gradient * HOW.to_gradient, is_inside)
                weights = drop(weights, row, head, at, first, HOW).to(q_tile.dtype)
                v_sums = dot(weights, for_output, sums[h][1], HOW.arithmetic)
                later += ((dot(gradient.to(q_tile.dtype), q_tile, sums[h][0], HOW.arithmetic), v_sums),)
            sums = later
        for h in tl.static_range(HOW.together):
            head = head_of(h, HOW)
            write_head(for_k, sums[h][0] * HOW.to_gradient, mine, head, count, length - first, HOW.dim, HOW)
            write_head(for_v, sums[h][1] * HOW.gain, mine, head, count, length - first, HOW.v_dim, HOW)
        clear_tail(for_k, start, length, HOW.heads * HOW.dim, first, per_row, HOW.rows)
        clear_tail(for_v, start, length, HOW.heads * HOW.v_dim, first, per_row, HOW.rows)
    clear_padding(for_k, offsets, rows, capacity, HOW.heads * HOW.dim)
    clear_padding(for_v, offsets, rows, capacity, HOW.heads * HOW.v_dim)
