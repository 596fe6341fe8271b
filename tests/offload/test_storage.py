"""Stores on disk and checkpoints of offloaded tables, whole and damaged."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from helpers import ROOT, assert_close, assert_same_bits, run_python, user_environment
from offload_cases import as_resident, draw, make_cache, start, train

import jaxembed as je
from jaxembed.offload import store, stored_tables

SCRIPT = ROOT / "tests/support/offload_cases.py"


def resident_after(steps):
    return train(start(), range(steps))[0]


def weights_after(steps):
    return resident_after(steps)["params"]["tables"].to_arrays()


def offloaded_part(arrays):
    return {name: x for name, x in arrays.items() if name != "small"}


@pytest.fixture
def folder(tmp_path):
    """A flushed store, after 8 steps."""
    with make_cache(directory=tmp_path / "störe [1]") as cache:
        cache.flush(train(start(cache), range(8), cache)[0])
    return tmp_path / "störe [1]"


@pytest.mark.slow
def test_a_run_moves_between_resident_tables_and_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tables, "_BLOCK_BYTES", 3000)
    je.checkpoint.save(tmp_path / "saved", 5, resident_after(5))
    first = make_cache(seed=1, directory=tmp_path / "store")
    run = je.checkpoint.restore(tmp_path / "saved", jax.eval_shape(lambda: start(first)), cache=first)
    je.checkpoint.save(tmp_path / "saved", 10, train(run, range(5, 10), first)[0], cache=first)

    second = make_cache(policy="lfu", fraction=0.3, resident=["b"])
    run, _ = train(start(second), range(50, 55), second)  # to be forgotten
    run, _ = train(je.checkpoint.restore(tmp_path / "saved", run, cache=second), range(10, 15), second)
    assert_close(as_resident(second, run, tmp_path / "last"), resident_after(15))

    serving = make_cache(None, seed=2)
    target = {"params": {"tables": serving.create_tables()}}
    served = je.checkpoint.restore(tmp_path / "last", target, cache=serving)
    assert_close(serving.to_arrays(served), weights_after(15))


def test_what_a_restore_skips_keeps_its_latest_values(tmp_path):
    je.checkpoint.save(tmp_path / "saved", 3, resident_after(3))
    cache, skips = make_cache(), {"skip_tables": ["b"], "skip_paths": ["state"]}
    run = je.checkpoint.restore(
        tmp_path / "saved", train(start(cache), range(9), cache)[0], cache=cache, **skips
    )
    expected = je.checkpoint.restore(tmp_path / "saved", resident_after(9), **skips)
    assert_close(as_resident(cache, run, tmp_path / "last"), expected)


def test_a_damaged_checkpoint_changes_no_row(tmp_path):
    cache = make_cache()
    run, _ = train(start(cache), range(3), cache)
    je.checkpoint.save(tmp_path, 3, run, cache=cache)
    run, _ = train(run, range(3, 6), cache)
    (file,) = tmp_path.rglob("0.bin")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        je.checkpoint.restore(tmp_path, run, cache=cache)
    assert_close(cache.to_arrays(run), weights_after(6))


def test_an_interrupted_restore_must_be_repeated(tmp_path, monkeypatch):
    je.checkpoint.save(tmp_path, 3, resident_after(3))
    cache = make_cache()
    run = start(cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.StoredTable, "write", interrupt)
        je.checkpoint.restore(tmp_path, run, cache=cache)
    with pytest.raises(ValueError, match="interrupted while restoring"):
        cache.load(run, draw(0))
    assert_close(cache.to_arrays(je.checkpoint.restore(tmp_path, run, cache=cache)), weights_after(3))


def test_a_flushed_store_opens_for_training_or_for_many_readers(folder, tmp_path):
    expected = resident_after(8)
    before = {x.name: x.read_bytes() for x in folder.iterdir()}
    with (
        make_cache(None, directory=folder, existing="open") as reader,
        make_cache(None, directory=folder, existing="open", resident=["small"]),
    ):
        with pytest.raises(BlockingIOError, match="in use"):
            make_cache(directory=folder, existing="replace")
        je.checkpoint.save(tmp_path / "saved", 8, expected)
        target = {"params": {"tables": reader.create_tables()}}
        with pytest.raises(ValueError, match="reading only"):
            je.checkpoint.restore(tmp_path / "saved", target, cache=reader)
        tree = je.checkpoint.restore(tmp_path / "saved", target, cache=reader, skip_tables=["a", "b", "c"])
        for seed in range(10):
            tree, ids = reader.load(tree, draw(seed)["ids"])
            actual = je.lookup(tree["params"]["tables"], ids)
            assert_close(actual, je.lookup(expected["params"]["tables"], draw(seed)["ids"]))
    assert {x.name: x.read_bytes() for x in folder.iterdir()} == before

    with make_cache(directory=folder, existing="open") as cache:
        je.checkpoint.save(tmp_path / "reopened", 0, start(cache), cache=cache)
    # The resident table is not in the store, so its step count has started again.
    whole = je.checkpoint.restore(tmp_path / "reopened", start(), skip_state=["small"])
    ours, theirs = (je.optim.state_by_table(x["state"])["b"]["nu"] for x in (whole, expected))
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("1.2.rows", b"short", "half-copied"),
        ("0.sums", None, "half-copied"),
        ("store.json", b'{"jaxembed_store": 1, "tab', "damaged"),
        ("store.json", b"[]", "damaged"),
        ("store.json", b'{"jaxembed_store": 3}', "upgrade"),
        ("store.json", None, "holds no store"),
    ],
)
def test_a_damaged_store_does_not_open(folder, name, contents, message):
    (folder / name).unlink() if contents is None else (folder / name).write_bytes(contents)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        make_cache(directory=folder, existing="open")


def test_a_store_is_not_opened_as_another_or_deleted_by_accident(folder):
    for options, message in (
        ({"seed": 1}, "another `key` or `init`"),
        ({"rule": je.optim.sgd(0.1)}, "`rule` that it was made with"),
        ({"dtype": "float16"}, "`dtype`"),
        ({"resident": []}, "but not 'small'"),
        ({"existing": "error"}, "already holds a store"),
        ({"existing": "replace", "directory": folder.parent}, "holds other files"),
        ({"directory": folder / "store.json"}, "is the file"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            make_cache(**{"directory": folder, "existing": "open"} | options)
    with make_cache(directory=folder, existing="open") as cache:
        assert_close(*map(offloaded_part, (cache.to_arrays(start(cache)), weights_after(8))))
    (folder / "notes.txt").write_text("mine")
    make_cache(directory=folder, existing="replace").close()
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_store_that_the_disk_cannot_hold_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    with pytest.raises(OSError, match="Free some space"):
        je.TableCache(
            [je.TableSpec("t", 2 * 10**9, 10**6)],
            jax.random.key(0),
            rule=None,
            fraction=0.1,
            directory=tmp_path,
        )

    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", fill_up, raising=False)
    with pytest.raises(OSError, match="Free some space"):
        make_cache(directory=tmp_path)
    assert not list(tmp_path.iterdir())


def check_what_survived(root, at_least):
    step = je.checkpoint.latest_step(root / "saved")
    assert step >= at_least
    assert_close(je.checkpoint.restore(root / "saved", start()), resident_after(step))
    cache = make_cache(directory=root / "store", existing="open")
    # A save flushes first, so the store may be one save ahead.
    found = offloaded_part(cache.to_arrays(start(cache)))
    cache.close()
    is_current = np.allclose(found["a"], weights_after(step)["a"], atol=1e-4)
    assert_close(found, offloaded_part(weights_after(step if is_current else step + 2)))


@pytest.mark.parametrize("seed", range(12))
def test_a_kill_at_any_moment_leaves_the_last_checkpoint(tmp_path, seed):
    command = [sys.executable, SCRIPT, tmp_path / "store", tmp_path / "saved", "0"]
    with subprocess.Popen(command, env=user_environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            done = [int(process.stdout.readline()) for _ in range(3)]
            time.sleep(random.Random(seed).uniform(0, 0.3))
        finally:
            process.kill()
        done += map(int, process.stdout)
    check_what_survived(tmp_path, done[-1])


@pytest.mark.slow
def test_a_disk_that_fills_up_leaves_the_last_checkpoint(tmp_path):
    result = run_python(SCRIPT, tmp_path / "store", tmp_path / "saved", 8000, returncode=1)
    assert "File too large" in result.stderr
    check_what_survived(tmp_path, 2)


def test_a_store_of_format_1_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/store_1", tmp_path / "store")
    assert json.loads((folder / "store.json").read_text())["jaxembed_store"] == 1
    specs, rule = [je.TableSpec("user", 6, 2), je.TableSpec("item", 4, 3)], je.optim.rowwise_adagrad(1.0, 0.0)
    options = {"fraction": 0.5, "directory": folder, "existing": "open", "init": jax.nn.initializers.ones}
    with je.TableCache(specs, jax.random.key(0), rule=rule, **options) as cache:
        tables = cache.create_tables()
        je.checkpoint.save(tmp_path / "saved", 0, (tables, je.fused(rule).init(tables)), cache=cache)
    whole = je.Tables.create(specs, jax.random.key(0))
    tables, state = je.checkpoint.restore(tmp_path / "saved", (whole, je.fused(rule).init(whole)))
    # From ones, one step with gradients of 2 for user 4 and item 1.
    for spec, row in zip(specs, (4, 1), strict=True):
        touched = (np.arange(spec.rows) == row).astype(np.float32)
        assert_same_bits(tables.to_arrays()[spec.name], np.repeat(1 - touched[:, None], spec.dim, 1))
        assert_same_bits(je.optim.state_by_table(state)[spec.name]["sum_of_mean_squares"], 4 * touched)
