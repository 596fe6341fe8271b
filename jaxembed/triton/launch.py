"""Runs a kernel on the GPU, or in Triton's interpreter when `TRITON_INTERPRET=1`."""

import concurrent.futures
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import triton.language as tl

from jaxembed.backends.in_place import counted_once
from jaxembed.backends.registry import triton_is_interpreted
from jaxembed.triton import compiling
from jaxembed.triton.compat import backend_options, compute_capability, triton_call

# The interpreter keeps the current program's index in a global, so it runs on one thread. That thread must
# not be started from one of XLA's: it would inherit their flushing of subnormals, which a GPU does not do.
_INTERPRETER = concurrent.futures.ThreadPoolExecutor(1)


def launch(
    kernel: Any,
    grid: int | tuple[int, ...],
    *,
    reads: Mapping[str, Any],
    writes: Mapping[str, Any],
    warps: int,
    stages: int = 1,
    registers: int | None = None,
    **constants: Any,
) -> list[Any]:
    """Calls `kernel` with arguments by name, and returns the final values of `writes` in order.

    Args:
      kernel: a `triton.jit` function.
      grid: how many programs to run.
      reads: arrays, numbers, or None.
      writes: a `ShapeDtypeStruct` for a new, uninitialised buffer; an array, or a tuple of them,
        to update in place; or None.
      warps: the number of warps in each program.
      stages: the depth of software pipelining, or how many iterations of a loop's loads are in flight.
      registers: the most that a thread may use, or None to let the assembler choose.
      constants: the `tl.constexpr` arguments.
    """
    grid = (grid,) if isinstance(grid, int) else grid
    constants |= {name: None for name, x in {**reads, **writes}.items() if x is None}
    reads = {name: x for name, x in reads.items() if x is not None}
    given = [name for name in kernel.arg_names if name not in constants]
    new = [name for name in given if isinstance(writes.get(name), jax.ShapeDtypeStruct)]
    if given[len(given) - len(new) :] != new:  # on a GPU, the buffers would be mixed up without an error
        raise TypeError(f"{kernel.__name__} must take its new buffers, {new}, after its other arguments.")
    if triton_is_interpreted():
        return _interpret(kernel, grid, reads, writes, constants)
    for_compiler = backend_options(compute_capability()) | {"maxnreg": registers}
    options = {"num_warps": warps, "num_stages": stages, "backend_options": for_compiler, **constants}

    def run(written: Sequence[Any]) -> list[Any]:
        named = reads | dict(zip(writes, written, strict=True))
        operands = {name: named[name] for name in given if name not in new}
        results = _compile(kernel, grid, operands, {name: writes[name] for name in new}, [*writes], options)
        return [results.get(name) for name in writes]

    return counted_once(run, [*writes.values()])


def _compile(
    kernel: Any,
    grid: tuple[int, ...],
    operands: dict[str, Any],
    new: dict[str, Any],
    written: list[str],
    options: dict[str, Any],
) -> dict[str, Any]:
    """Launches on the GPU, and returns the written buffers by name. `operands` are in the kernel's order."""
    paths, tree = jax.tree.flatten_with_path(list(operands.values()))
    names, leaves = list(operands), [x for _, x in paths]
    places = [at for at, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    numbers = [None if isinstance(x, jax.Array | np.ndarray) else x for x in leaves]
    updated = [index for index, at in enumerate(places) if names[paths[at][0][0].idx] in written]

    def alone(*arrays: jax.Array) -> list[jax.Array]:
        refs = {index: jax.new_ref(arrays[index]) for index in updated}
        buffers = {at: refs.get(index, arrays[index]) for index, at in enumerate(places)}
        values = jax.tree.unflatten(tree, [buffers.get(at, x) for at, x in enumerate(numbers)])
        named = dict(zip(names, values, strict=True)) | options
        outputs = triton_call(
            kernel=kernel, out_type=[*new.values()], grid=grid, name=kernel.__name__, **named
        )
        return [*outputs, *map(jax.freeze, refs.values())]

    arrays, others = [leaves[at] for at in places], (grid, names, str(tree), numbers)
    results = compiling.call(alone, arrays, [*new.values()], updated, (kernel, options), others)
    changed = {name: x for name, x in operands.items() if name in written}
    values = jax.tree.unflatten(jax.tree.structure([*new.values(), *changed.values()]), results)
    return dict(zip([*new, *changed], values, strict=True))


def _interpret(
    kernel: Any,
    grid: tuple[int, ...],
    reads: Mapping[str, Any],
    writes: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> list[Any]:
    numbers = {name: x for name, x in reads.items() if isinstance(x, int | float)}
    new = {name: x for name, x in writes.items() if isinstance(x, jax.ShapeDtypeStruct)}

    def on_host(arrays: dict[str, Any]) -> list[Any]:
        buffers = jax.tree.map(lambda x: np.array(x, order="C"), arrays)
        # All bits set is NaN or -1, so that a value the kernel forgets to write shows.
        buffers |= {
            name: np.full((x.size * x.dtype.itemsize), 255, np.uint8).view(x.dtype).reshape(x.shape)
            for name, x in new.items()
        }
        _run(kernel, grid, buffers, {**numbers, **constants})
        return [buffers.get(name) for name in writes]

    arrays = {name: x for name, x in {**reads, **writes}.items() if name not in {*numbers, *new, *constants}}
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(writes.values()))
    _INTERPRETER.submit(int)  # starts the thread
    return jax.pure_callback(
        lambda given: _INTERPRETER.submit(on_host, jax.tree.map(np.asarray, given)).result(), types, arrays
    )


def interpret_now(
    kernel: Any, grid: tuple[int, ...], buffers: Mapping[str, np.ndarray], **others: Any
) -> None:
    """Runs `kernel` in the interpreter, on NumPy arrays that it may change."""
    _INTERPRETER.submit(_run, kernel, grid, buffers, others).result()


def _run(kernel: Any, grid: tuple[int, ...], buffers: Mapping[str, Any], others: Mapping[str, Any]) -> None:
    with np.errstate(all="ignore"):
        kernel[grid](**pointers_to(buffers), **others)


def pointers_to(buffers: Mapping[str, np.ndarray | Sequence[np.ndarray]]) -> dict[str, Any]:
    """Wraps NumPy arrays as the pointers that the interpreter passes to a kernel."""
    from triton.runtime.interpreter import TensorHandle

    def pointer(array: np.ndarray) -> tl.tensor:
        kind = tl.pointer_type(getattr(tl, array.dtype.name))
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    return jax.tree.map(pointer, dict(buffers))
