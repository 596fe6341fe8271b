"""Numba's kernels run only when they are named. These tests cover how they live in a process."""

import functools
import importlib
import json
import os
import platform
import signal
import threading
import time

import jax
import numpy as np
import pytest
from helpers import explicit_step, run_python
from sharding_cases import cpu_mesh

import jaxembed as je
from jaxembed.backends import registry

pytest.importorskip("numba")
MANY = 4096
CALLBACK = "xla_buffer_python_cpu_callback"
lookup = functools.partial(je.lookup, implementation="numba")


@pytest.fixture(autouse=True)
def on_a_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def problem(ids, rows=9, dim=16):
    tables = je.Tables.from_arrays({"t": np.arange(rows * dim, dtype="f").reshape(rows, dim)})
    return tables, je.Jagged.from_lengths(np.arange(ids) % 9, np.full(8, ids // 8))


def lowered_step(implementation, **shape):
    (tables, batch), tx = problem(MANY, **shape), je.fused(je.optim.sgd(0.1), implementation=implementation)
    cotangent = np.ones((8, tables.stacks[0].shape[1]), "f")
    return jax.jit(explicit_step(tx), donate_argnums=(0, 1)).lower(tables, tx.init(tables), batch, cotangent)


def test_the_default_has_no_callback_in_which_an_interrupt_would_lose_the_tables():
    assert CALLBACK in lowered_step("numba").as_text()
    assert (
        "callback" not in lowered_step(None).as_text() + jax.jit(je.lookup).lower(*problem(2**20)).as_text()
    )


def test_a_dim_past_the_limit_is_refused():
    with pytest.raises(NotImplementedError, match="dims up to 2048, but got 2049"):
        lowered_step("numba", dim=2049)


def test_an_old_numba_is_an_obstacle(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.60.0rc1")
    assert "0.63 or later, but got 0.60.0rc1" in registry.obstacle("numba", "cpu")
    assert registry.choose("cpu") == "xla"


def test_the_kernels_run_under_shard_map():
    (tables, ids), mesh = problem(MANY), cpu_mesh(4)
    mapped = jax.jit(jax.shard_map(lookup, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    assert CALLBACK in mapped.lower(tables, ids).as_text()
    np.testing.assert_array_equal(mapped(tables, ids), je.lookup(tables, ids, implementation="xla"))


def test_a_step_updates_in_place_with_scratch_that_ignores_the_table():
    small, large = (lowered_step("numba", rows=x).compile().memory_analysis() for x in (10**4, 10**6))
    assert small.temp_size_in_bytes == large.temp_size_in_bytes < 2**18
    assert large.alias_size_in_bytes >= 10**6 * 16 * 4


@pytest.mark.parametrize("implementation", ["numba"], indirect=True)  # so that XLA routes the ids
def test_64_bit_mode_gives_the_kernels_32_bit_indices(implementation):
    specs, lengths = [je.TableSpec("t", 30_000, 8)], np.full(8, MANY // 4)
    with jax.enable_x64(True):
        ids = je.Jagged.from_lengths(np.arange(2 * MANY), lengths)
        plan = je.plan_sharding(specs, cpu_mesh(2), placement="table")
        plain, sharded = (je.Tables.create(specs, jax.random.key(0), sharding=x) for x in (None, plan))
        expected = je.lookup(plain, ids, implementation="xla")
        variable = je.lookup_variable_batch(plain, ids, [8], implementation="numba")
        np.testing.assert_array_equal(variable.values, expected.ravel())
        np.testing.assert_array_equal(lookup(sharded, plan.split(ids)), expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="F16C is an extension of x86")
def test_a_target_without_16_bit_floats_is_declined(monkeypatch):
    monkeypatch.setattr("numba.config.CPU_FEATURES", "")  # as NUMBA_CPU_NAME=generic does
    with pytest.raises(NotImplementedError, match="F16C"):
        importlib.import_module("jaxembed.numba.launch").compiled(lambda _: None, ())


def test_an_interrupt_waits_for_the_running_kernels():
    threads, finished = importlib.import_module("jaxembed.numba.threads"), []

    def kernel(_):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        finished.append(True)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run([threads.Launch(kernel, 1, ())])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished


PROGRAM = """
import json, multiprocessing, sys, warnings
import jax, numpy as np, jaxembed as je
warnings.filterwarnings("ignore", "os.fork")
tables, ids = je.Tables.from_arrays({"t": np.ones((2, 16), "f")}), je.Jagged.from_lists([[0, 1]])
je.lookup(tables, ids)
assert "numba" not in sys.modules
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    lookup = jax.jit(lambda: je.lookup(tables, ids, implementation="numba"))
    total = float(lookup().sum())
pack = je.Packer([je.TableSpec("t", 2, 1)])
worker = multiprocessing.get_context("fork").Process(target=pack, args=({"t": [1]},))
worker.start(), worker.join(30)
print(json.dumps({"total": total, "compiled": bool(recorder.buffer), "worker": worker.exitcode}))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks a worker")
def test_a_second_process_finds_the_kernels_and_a_third_needs_no_folder(tmp_path):
    def run(**variables):
        return json.loads(run_python("-c", PROGRAM, JAX_PLATFORMS="cpu", **variables).stdout)

    assert run(NUMBA_CACHE_DIR=str(tmp_path)) == {"total": 32, "compiled": True, "worker": 0}
    assert run(NUMBA_CACHE_DIR=str(tmp_path)) == {"total": 32, "compiled": False, "worker": 0}
    (tmp_path / "file").touch()
    nowhere = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/x"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run(**nowhere) == {"total": 32, "compiled": True, "worker": 0}
