"""Compiles launches on threads, so that the kernels of one op do not wait for one another.

jax-triton compiles a kernel while JAX lowers its call. Here, tracing a launch starts a thread that lowers
that launch alone, or finds it on disk. The result is the launch's *payload*: the kernel's PTX, its grid and
its scalars. The real program's lowering waits for the payload, and emits the same call as jax-triton.
"""

import collections
import concurrent.futures
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxembed.triton import kernel_cache
from jaxembed.triton.compat import CALL_TARGET

_THREADS = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="jaxembed-compiler")
_turns: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)


def call(
    function: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[Any],
    new: Sequence[Any],
    updated: Sequence[int],
    kernel: Any,
    others: Any,
) -> list[jax.Array]:
    """Returns `function(*arrays)`, where `function` passes `arrays` in order to one `triton_call`.

    Args:
      function: returns the new buffers, and then the arrays that the kernel updates in place.
      arrays: the kernel's operands.
      new: the types of the new buffers.
      updated: the indices in `arrays` of those that are updated.
      kernel: describes the function that is compiled, with its constants and options.
      others: describes all else that `function` depends on, such as its grid.
    """
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, arrays)]
    results = (*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in new), *(types[at] for at in updated))
    # JAX's settings belong to a thread, so they are read here.
    device, folder = jax.sharding.get_abstract_mesh().abstract_device, kernel_cache.folder()
    key = kernel_cache.key_of(
        device, kernel, others, updated, [(x.shape, x.dtype) for x in (*types, *results)]
    )
    # Launches that may share a kernel take turns, so that all but the first find it in jax-triton's memory.
    turn = _turns[kernel_cache.key_of(device, kernel, [x.dtype for x in (*types, *results)])]

    def find_or_compile() -> bytes:
        with turn:
            if (payload := kernel_cache.read(folder, key)) is None:
                kernel_cache.write(folder, key, payload := _payload(_lower(function, types, device)))
            return payload

    aliases = tuple(zip(updated, range(len(new), len(results)), strict=True))
    return _launch_p.bind(*arrays, payload=_THREADS.submit(find_or_compile), results=results, aliases=aliases)


def _lower(function: Callable[..., Any], types: Sequence[Any], device: Any) -> jax.stages.Lowered:
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), jax.enable_x64(True):  # so that every dtype stays as it is
        # Looking for unused values would call a rule of jax-triton 0.4.1 that fails with jax 0.12.1.
        return jax.jit(function, keep_unused=True).trace(*types).lower(lowering_platforms=("cuda",))


def _payload(lowered: jax.stages.Lowered) -> bytes:
    module: Any = lowered.compiler_ir()
    (found,) = [
        x.attributes["mhlo.backend_config"]["opaque"].value_bytes
        for function in module.body.operations
        for x in function.regions[0].blocks[0].operations
        if "call_target_name" in x.attributes and x.attributes["call_target_name"].value == CALL_TARGET
    ]
    return found


def _emit(
    ctx: Any, *operands: Any, payload: concurrent.futures.Future[bytes], results: Any, aliases: Any
) -> Any:
    rule = jax.ffi.ffi_lowering(CALL_TARGET, operand_output_aliases=dict(aliases))
    return rule(ctx, *operands, opaque=payload.result())


def _run(*arrays: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_launch_p.bind, **params))(*arrays)


_launch_p = Primitive("jaxembed_triton_launch")
_launch_p.multiple_results = True
_launch_p.def_impl(_run)
_launch_p.def_abstract_eval(
    lambda *_, results, **__: [jax.core.ShapedArray(x.shape, x.dtype) for x in results]
)
mlir.register_lowering(_launch_p, _emit, platform="cuda")
