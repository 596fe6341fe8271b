"""Runs the suite over every implementation. Without a GPU, kernels run in their interpreters."""

import contextlib
import dataclasses
import gc
import itertools
import os
import re
import unittest.mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start other processes

import hypothesis
import jax
import numpy as np
import pallas_interpreter
import pytest
from case_selection import implementation_of

from jaxembed.backends import dispatch, registry

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
ON_GPU = registry.default_platform() == "cuda"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)  # compiling takes far longer than running

NUMBA_KERNELS = {
    *("screen", "mark_ids", "locate", "pool", "gather", "dots", "find_keys"),
    *("sorted_entries", "sort_entries", "update_rows"),
}
FINISHED = itertools.count(1)  # the tests of this process
gc.set_threshold(200_000, 50, 100)  # tracing and interpreting make many small objects, and few cycles

hypothesis.settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    config.option.exhaustive |= ON_GPU


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_teardown():
    """Each compiled program holds several memory mappings, and XLA crashes at Linux's limit of 65,530."""
    if next(FINISHED) % 250 == 0:
        jax.clear_caches()
        gc.collect()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    name = implementation_of(item)
    if name == "numba" and not re.match("tests/ops/(?!.*(serving|lookups))", item.nodeid):
        setting = xla_where_numba_has_no_kernel()
    else:
        setting = (
            pallas_interpreter.installed() if name == "pallas" and not ON_GPU else contextlib.nullcontext()
        )
    try:
        with setting:
            return (yield)
    except (
        NotImplementedError
    ) as error:  # these cover some ops and dtypes; for Pallas, marked tests say which
        is_expected = name in ("pallas", "numba") and re.search("has no kernel for|^the Pallas ", str(error))
        if item.get_closest_marker("pallas") or not is_expected:
            raise
        pytest.skip(str(error).splitlines()[0])


@contextlib.contextmanager
def xla_where_numba_has_no_kernel():
    """Lets a test of tables get past such ops as quantizing and admitting keys, as the default does."""
    call = dispatch.Op.__call__

    def choose(op, *args, implementation, **static):
        lacks = implementation == "numba" and op.xla.__name__ not in NUMBA_KERNELS
        return call(op, *args, implementation="xla" if lacks else implementation, **static)

    with unittest.mock.patch.object(dispatch.Op, "__call__", choose):
        yield


@pytest.fixture(scope="session", params=registry.NAMES)
def implementation(request):
    if request.param == "pallas" and not ON_GPU:
        return request.param
    if reason := registry.obstacle(request.param, registry.default_platform()):
        pytest.skip(f"{request.param} cannot run: {reason}")
    if request.param == "triton" and not ON_GPU:
        request.getfixturevalue("checked_memory")
        request.getfixturevalue("quick_interpreter")
    return request.param


@pytest.fixture(scope="session")
def quick_interpreter():
    """Speeds up Triton's interpreter: it skips unused overflow checks, and patches `tl` once per launch."""
    from triton.runtime import interpreter

    patch_lang, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once_per_module(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_lang(function)
        return scopes[function.__module__]

    def run(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once_per_module)
        patch.setattr(interpreter.GridExecutor, "__call__", run)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture(scope="session")
def checked_memory():
    """Makes every load and store of an interpreted kernel fail if it leaves the kernel's buffers."""
    from triton.runtime.interpreter import InterpreterBuilder

    from jaxembed.triton import launch

    spans = []
    pointers_to = launch.pointers_to

    def remember(buffers):
        spans[:] = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in jax.tree.leaves(buffers)]
        return pointers_to(buffers)

    def checked(access, mask_position):
        def run(builder, pointers, *args):
            addresses = pointers.data[
                np.broadcast_to(args[mask_position].data.astype(bool), pointers.data.shape)
            ]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < stop for start, stop in spans), "a stray memory access"
            return access(builder, pointers, *args)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "pointers_to", remember)
        for name, mask_position in (("create_masked_load", 0), ("create_masked_store", 1)):
            patch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_position))
        yield
