"""Runs the Pallas kernels in Pallas's GPU interpreter, with stand-ins for the instructions that they inline.

The stand-ins move numbers as a GPU would, and report an access that is out of bounds or misaligned, and a
number that one warp writes and another touches.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxembed.backends import registry
from jaxembed.pallas import launch, threads

_WORKER = concurrent.futures.ThreadPoolExecutor(1)  # the interpreter's memory is a global
_RUN = jax.jit(launch.run, static_argnums=0)
_FAULTS = []
_LAST_USE = {}  # for each ref: the warp that wrote each number, and the lowest and highest that read it


def _indices(ref, layout, ways, writes, program, row, column, mask):
    """The flat index of each number that moves, and which do, with the ways along the last axis."""
    name, shape, itemsize = ref
    layout, width = layout.to_mgpu(), math.prod(shape[1:])
    count = threads.numbers_per_access(layout.vector_length * ways, width, itemsize)
    index = (row.astype(np.int64) * width + column * ways)[..., None] + np.arange(ways)
    first = index.reshape(-1, count)[:, :1]
    moves = np.repeat(mask, ways).reshape(-1, count)[:, :1]
    if (moves & ((first < 0) | (first + count > math.prod(shape)) | (first % count != 0))).any():
        _FAULTS.append("a stray memory access")
        moves = moves & False
    index = (first + np.arange(count)).reshape(index.shape)
    moves = np.repeat(moves, count).reshape(index.shape)

    rows = layout.base_tile_shape[0]
    warp = program * 4 + np.arange(len(row)) % rows * 4 // rows
    warp, at = np.broadcast_to(warp, index.T.shape).T[moves], index[moves]
    writer, low, high = _LAST_USE.setdefault(name, np.full((3, math.prod(shape)), -1))
    others = [writer[at], low[at], high[at]] if writes else [writer[at]]
    if writes:
        writer[at] = warp
        others.append(writer[at])
    else:
        low[at] = np.where(low[at] < 0, warp, low[at])
        np.minimum.at(low, at, warp)
        np.maximum.at(high, at, warp)
    if any(((other >= 0) & (other != warp)).any() for other in others):
        _FAULTS.append("a race between warps")
    return index, moves


def _on_host(function, types, ref, layout, writes, row, column, mask, parts):
    where = functools.partial(_indices, (id(ref), ref.shape, ref.dtype.itemsize), layout, len(parts), writes)

    def call(*arguments):
        data, parts, *operands = jax.tree.map(np.array, arguments)
        return function(data, np.stack(parts, -1), *where(*operands))

    return jax.pure_callback(call, types, ref[...], list(parts), lax.axis_index("program"), row, column, mask)


def _load(ref, row, column, mask, fills, layout):
    def read(data, numbers, index, moves):
        numbers[moves] = data.ravel()[index[moves]]
        return list(np.moveaxis(numbers, -1, 0))

    types = [jax.ShapeDtypeStruct(row.shape, ref.dtype)] * len(fills)
    return _on_host(read, types, ref, layout, False, row, column, mask, fills)


def _store(ref, row, column, mask, values, layout):
    def write(data, numbers, index, moves):
        data.ravel()[index[moves]] = numbers[moves]
        return data

    ref[...] = _on_host(
        write, jax.ShapeDtypeStruct(ref.shape, ref.dtype), ref, layout, True, row, column, mask, values
    )


@contextlib.contextmanager
def installed():
    def interpret(how, arrays):
        _FAULTS.clear()
        _LAST_USE.clear()
        with (
            pytest.MonkeyPatch.context() as patch,
            plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()),
        ):
            patch.setattr(threads, "load", _load)
            patch.setattr(threads, "store", _store)
            patch.setattr(threads, "warp_max", lambda x, _: x.max())
            results = jax.tree.map(np.asarray, _RUN(how, *arrays))
        # Warps of screen_ids that meet on one bag all store a 1, and none reads it.
        faults = [x for x in _FAULTS if (how.kernel.__name__, x) != ("screen_ids", "a race between warps")]
        assert not faults, f"{how.kernel.__name__} has {faults[0]}"
        return results

    def from_host(how, reads, updated):
        types = dict(how.new) | jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), updated)
        return jax.pure_callback(
            lambda *arrays: _WORKER.submit(interpret, how, jax.tree.map(np.asarray, arrays)).result(),
            types,
            dict(reads),
            updated,
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "run", from_host)
        interpreted = dataclasses.replace(registry.BACKENDS["pallas"], is_interpreted=lambda: True)
        patch.setitem(registry.BACKENDS, "pallas", interpreted)
        yield
    _RUN.clear_cache()  # Linux limits a process's memory maps, and each compiled kernel takes hundreds
