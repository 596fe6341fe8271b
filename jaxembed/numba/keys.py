"""Finds keys in the key map of managed tables."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numba
import numpy as np

from jaxembed.backends.buckets import BUCKET, HIGH, LOW, SEEN, Keys, key_hash
from jaxembed.numba import threads
from jaxembed.numba.launch import BYTES, INTS, MATRIX, compiled, launch
from jaxembed.numba.vectors import claim, equal_bytes, lowest_bit, prefetch

_JOB, _AHEAD = 4096, 16  # keys


@functools.cache
def _kernel() -> Callable[..., None]:
    def search_buckets(
        counter: Any, entries: Any, digests: Any, facts: Any, words: Any, tables: Any, hashes: Any, rows: Any
    ) -> None:
        while True:
            job = claim(counter)
            if job < 0:
                break
            for at in range(job * _JOB, min((job + 1) * _JOB, len(tables))):
                later = min(at + _AHEAD, len(tables) - 1)
                size, first, _, start = facts[max(tables[later] - 1, 0), :4]
                home = (np.int64(hashes[later]) * size >> 32) & -BUCKET
                prefetch(np.int64(digests.ctypes.data) + start + home - first, BUCKET)
                if tables[at] <= 0:
                    continue
                size, first, held, start, reach, oldest = facts[tables[at] - 1, :6]
                bucket, digest = (np.int64(hashes[at]) * size >> 32) & -BUCKET, max(hashes[at] & 255, 1)
                rows[at] = -1
                for _ in range(reach + 1):
                    for half in range(0, BUCKET if 0 <= bucket - first < held else 0, 64):
                        position = start + bucket - first + half
                        matches = equal_bytes(np.int64(digests.ctypes.data) + position, digest)
                        while matches:
                            lane = lowest_bit(matches)
                            entry, matches = position + lane, matches & (matches - 1)
                            is_same = (
                                entries[entry, LOW] == words[2 * at]
                                and entries[entry, HIGH] == words[2 * at + 1]
                            )
                            if is_same and (entries.shape[1] <= SEEN or entries[entry, SEEN] >= oldest):
                                rows[at] = bucket + half + lane
                    bucket = bucket + BUCKET if bucket + BUCKET < size else 0

    types = MATRIX, BYTES, MATRIX, INTS, numba.int16[::1], numba.uint32[::1], INTS
    return compiled(search_buckets, (), *types)


def find_keys(
    entries: jax.Array, digests: jax.Array, facts: jax.Array, keys: Keys, rows: jax.Array
) -> jax.Array:
    kernel = _kernel()

    def run(given: Any, rows: Any) -> None:
        threads.run([threads.Launch(kernel, -(-len(rows) // _JOB), (*given, rows))])

    hashes = key_hash(*keys.words.reshape(-1, 2).T)
    return launch(run, {"given": (entries, digests, facts, *keys, hashes)}, {"rows": rows})[0]
