"""The fused update. A job updates the rows whose *run* of sorted entries begins within one stretch of them.

A run's gradients are added in order. So that threads can share a hot row, a run of at least two *pieces* is
summed piece by piece beforehand. Pieces count from the start of their run, so a row's result depends on its
own entries alone.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxembed.backends.descriptors import Entries
from jaxembed.backends.optimizer_ir import RowRange, RuleInputs, is_narrow
from jaxembed.backends.registry import UnsupportedCase
from jaxembed.numba import threads
from jaxembed.numba.formats import BITS
from jaxembed.numba.launch import FLOATS, INT, INTS, LONGS, address, compiled, launch
from jaxembed.numba.rules import Column, Rewriting, prefetch_rows, rewrite_rows
from jaxembed.numba.vectors import add_scaled, claim, load_row, prefetch, store_row, width_for, zeros

MAX_DIM = 2048  # the code for a row is unrolled
PIECE = 2048  # entries
_JOB, _AHEAD = 1024, 16  # entries


@functools.cache
def _kernel(rule: str, format: str, width: int, is_whole: bool) -> Callable[..., None]:
    """`format` is the cotangent's dtype, and `is_whole` says that the dim equals `width`."""
    size = BITS[format] // 8
    row_bytes = min(width * size, 512)

    def update_runs(
        counter: Any,
        sums_pieces: int,
        keys: Any,
        output_offsets: Any,
        weights: Any,
        cotangent: int,
        unit: int,
        first_key: int,
        words: Any,
        starts: Any,
        ends: Any,
        first_pieces: Any,
        sums: int,
    ) -> None:
        """Takes the entries of one range. If `sums_pieces`, a job is a piece, and its sum goes to `sums`."""
        dim, count = width if is_whole else words[0], len(keys)
        while True:
            job = claim(counter)
            if job < 0:
                break
            piece = 0
            if sums_pieces:
                at, stop = starts[job], ends[job]
            else:
                at, stop, piece = job * _JOB, min((job + 1) * _JOB, count), first_pieces[job]
                while 0 < at < stop and keys[at] == keys[at - 1]:
                    at += 1
            while at < stop:
                key, total, end = keys[at], zeros(width), stop if sums_pieces else count
                if not sums_pieces and piece < len(starts) and starts[piece] == at:
                    while piece < len(starts) and keys[starts[piece]] == key:
                        total = add_scaled(
                            total, load_row("float32", width, sums + 4 * width * piece, dim, 0), 1.0
                        )
                        at, piece = ends[piece], piece + 1
                while at < end and keys[np.uint64(at)] == key:
                    here, later = np.uint64(at), np.uint64(min(at + _AHEAD, count - 1))
                    prefetch_rows(rule, words, keys[later] - first_key)
                    prefetch(cotangent + output_offsets[later] * unit * size, row_bytes)
                    gradient = load_row(format, width, cotangent + output_offsets[here] * unit * size, dim, 0)
                    total = add_scaled(total, gradient, weights[here] if len(weights) else np.float32(1))
                    at += 1
                if sums_pieces:
                    store_row("float32", sums + 4 * width * job, dim, total)
                else:
                    rewrite_rows(rule, words, key - first_key, dim, total)

    types = INT, INTS, INTS, FLOATS, INT, INT, INT, LONGS, LONGS, LONGS, LONGS, INT
    return compiled(update_runs, (rule, format, width, is_whole), *types)


class _Plan(NamedTuple):
    """What is known of a range before the program runs."""

    range: RowRange
    kernel: Callable[..., None]
    width: int
    literals: list[int]  # the bits of the numbers that were taken out of its rule


def _plan(own: RowRange, arrays: Sequence[jax.Array], rounds: bool, cotangent: jax.Array) -> _Plan:
    if own.dim > MAX_DIM:
        raise UnsupportedCase(f"the Numba update takes dims up to {MAX_DIM}, but got {own.dim}.")
    (rule, literals), width = own.rule.without_literals(), width_for(own.dim, MAX_DIM)
    columns = [Column(x.dtype.name, x.shape[1:] == (own.dim,), False) for x in arrays]
    columns = [x._replace(is_rounded=rounds and x.is_wide and is_narrow(x.format)) for x in columns]
    name = Rewriting(rule, tuple(columns), width).registered()
    kernel = _kernel(name, cotangent.dtype.name, width, own.dim == width)
    return _Plan(own, kernel, width, np.array(literals, np.float32).view(np.int32).tolist())


def _pieces(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the end of each piece, in order."""
    probes, bounds = keys[::PIECE], list[tuple[int, int]]()
    hot = np.unique(probes[1:][probes[1:] == probes[:-1]])
    for start, end in zip(keys.searchsorted(hot), keys.searchsorted(hot, "right"), strict=True):
        if end - start >= 2 * PIECE:
            bounds += [(at, min(at + PIECE, end)) for at in range(start, end, PIECE)]
    starts, ends = np.array(bounds, np.int64).reshape(-1, 2).T.copy()
    return starts, ends


def update_rows(
    stacks: Sequence[jax.Array],
    inputs: Sequence[RuleInputs],
    entries: Entries,
    cotangent: jax.Array,
    *,
    ranges: tuple[RowRange, ...],
    unit: int,
    sharers: int,
) -> list[Any]:
    plans = [
        _plan(own, [stacks[own.stack], *given.state], given.seed is not None, cotangent)
        for own, given in zip(ranges, inputs, strict=True)
    ]
    edges = np.array([(x.first_key, x.first_key + x.rows) for x in ranges], np.int32)

    def run(entries: Any, cotangent: Any, inputs: Any, stacks: Any, states: Any) -> None:
        summing, updating, scratch = [], [], []
        bounds = entries.keys.searchsorted(edges)
        for plan, (start, end), given, state in zip(plans, bounds, inputs, states, strict=True):
            own, (keys, *others) = plan.range, jax.tree.map(operator.itemgetter(slice(start, end)), entries)
            scalars = [int(x.view(np.int32) if x.dtype == np.float32 else x) for x in given.scalars]
            addresses = map(address, (stacks[own.stack][own.first_row :], *state))
            words = np.array([own.dim, int(given.seed or 0), *addresses, *scalars, *plan.literals], np.int64)
            starts, ends = _pieces(keys)
            first_pieces = starts.searchsorted(np.arange(0, len(keys), _JOB))
            scratch.append(sums := np.empty((len(starts), plan.width), np.float32))
            arguments = keys, *others, address(cotangent), unit, own.first_key, words
            arguments += (starts, ends, first_pieces, address(sums))
            summing.append(threads.Launch(plan.kernel, len(starts), (1, *arguments)))
            updating.append(threads.Launch(plan.kernel, len(first_pieces), (0, *arguments)))
        threads.run(summing)
        threads.run(updating)

    reads = {"entries": entries, "cotangent": cotangent, "inputs": [x._replace(state=[]) for x in inputs]}
    return launch(run, reads, {"stacks": list(stacks), "states": [x.state for x in inputs]})
