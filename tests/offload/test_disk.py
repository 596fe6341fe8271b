"""A store on disk keeps its last flush, whatever happens to the program, and goes on as an unbroken run."""

import contextlib
import errno
import io
import json
import mmap
import os
import select
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, assert_close, assert_same_bits
from offload_cases import ADAM, TINY, ids_of, tiny, tiny_optimizer, tiny_step, tiny_train, tiny_weights

import jaxembed as je
from jaxembed.offload import disk, disk_table
from jaxembed.offload.cache_groups import Column

GLOROT = jax.nn.initializers.glorot_uniform()
SCHEDULED = je.optim.sgd(lambda step: 0.3 / (1 + jnp.float32(step)))


def stored(folder, rule=None, **options):
    cache, run = tiny(rule, directory=folder, existing="open", **options)
    with cache:
        return cache.to_arrays(run)["t"]


def files(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def folder(tmp_path):
    """After 3 steps."""
    cache, run = tiny(directory=tmp_path / "store")
    with cache:
        cache.flush(tiny_train(cache, run, range(3)))
    return tmp_path / "store"


@pytest.mark.parametrize(("rule", "donate"), [(ADAM, True), (ADAM, False), (SCHEDULED, True)])
def test_closing_keeps_the_cached_rows_and_the_step_count(rule, donate, tmp_path):
    for steps, existing in ((range(3), "error"), ((), "open"), (range(3, 5), "open"), (range(5, 8), "open")):
        cache, run = tiny(rule, directory=tmp_path, existing=existing)
        with cache:
            cache.flush(run)  # must not take the fresh state's count for the store's
            run = tiny_train(cache, run, steps, rule, donate)
    assert run[1].step == 8
    assert_close(stored(tmp_path), tiny_weights(8, rule))


def test_closing_keeps_what_nnx_trained_and_what_was_assigned(tmp_path):
    @nnx.jit(donate_argnums=(0, 1))
    def step(bags, optimizer, ids):
        optimizer.update(bags, je.nnx.value_and_grad(lambda x: jnp.square(x(ids) - 1).sum())(bags)[1])

    tx = je.optimizer(ADAM)
    for at, existing in enumerate(("error", "open")):
        cache, (tables, _) = tiny(directory=tmp_path, existing=existing)
        with cache:
            bags = je.nnx.EmbeddingBags.from_tables(tables)
            run = bags, nnx.Optimizer(bags, tx, wrt=nnx.Param)
            step(*run, cache.load(run, ids_of(*range(2 * at, 2 * at + 4)))[1])
            cache.assign(run, "t", [30], [[7, 7]])
    assert_close(stored(tmp_path), np.where(np.arange(40)[:, None] == 30, 7, tiny_weights(2)))


def test_the_step_count_passes_from_a_store_to_a_checkpoint_and_on_to_another(folder, tmp_path):
    cache, run = tiny(directory=folder, existing="open")
    with cache:
        je.checkpoint.save(tmp_path / "saved", 3, run, cache=cache)
    cache, run = tiny(directory=tmp_path / "other")
    with cache:
        je.checkpoint.restore(tmp_path / "saved", run, cache=cache)
    cache, run = tiny(directory=tmp_path / "other", existing="open")
    with cache:
        run = tiny_train(cache, run, range(3, 5))
    assert_close(stored(tmp_path / "other"), tiny_weights(5))


def test_only_reading_changes_no_file(folder):
    before = files(folder)
    cache, run = tiny(directory=folder, existing="open")
    with cache:
        for first in (0, 4, 0):
            run, _ = cache.load(run, ids_of(*range(first, first + 4)))
            assert files(folder) == before
    assert files(folder) == before


def test_closing_after_a_flush_neither_goes_back_nor_misses_a_step(folder):
    for at, flushes_first in ((3, False), (4, True)):
        cache, run = tiny(directory=folder, existing="open")
        with cache:
            loaded, ids = cache.load(run, ids_of(*np.arange(2 * at, 2 * at + 4) % 9))
            earlier = jax.tree.map(jnp.copy, loaded)
            if flushes_first:
                cache.flush(earlier)
            run = tiny_step(ADAM, False)(loaded, ids)
            if not flushes_first:
                cache.flush(run)
        assert_close(stored(folder), tiny_weights(at + 1))


@pytest.mark.parametrize("kept", ["nothing", "no state", "rivals"])
def test_closing_says_so_if_it_cannot_find_the_trained_rows(kept, folder):
    cache, run = tiny(directory=folder, existing="open")
    run = tiny_train(cache, run, range(3, 6))
    if kept == "rivals":
        run = run, jax.tree.map(lambda x: x.at[0].add(1), run[0])
    else:
        run = run[0] if kept == "no state" else None
    with pytest.raises(ValueError, match=r"Call cache\.flush\(tree\) before closing"):
        cache.close()
    if kept == "rivals":
        cache.flush(run[0])
    cache.close()
    assert_close(stored(folder), tiny_weights(6 if kept == "rivals" else 3))


def test_an_exception_leaves_the_last_flush(folder):
    cache, run = tiny(directory=folder, existing="open")
    with pytest.raises(FloatingPointError, match="closed without a flush"), cache:
        run = tiny_train(cache, run, range(3, 9))
        raise FloatingPointError
    assert_close(stored(folder), tiny_weights(3))


def test_a_full_disk_leaves_the_last_flush(folder, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache, run = tiny(directory=folder, existing="open")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="keeps its last flush"), cache:
        patch.setattr(os, "posix_fallocate", fill_up, raising=False)
        cache.flush(tiny_train(cache, run, range(3, 6)))
    assert_close(stored(folder), tiny_weights(3))


def test_a_run_goes_on_from_a_store_and_the_rest_of_a_checkpoint(tmp_path):
    for steps, existing in ((range(3), "error"), (range(3, 5), "open")):
        cache, run = tiny(directory=tmp_path / "store", existing=existing)
        with cache:
            if existing == "open":
                run = je.checkpoint.restore(tmp_path / "saved", run, cache=cache, skip_tables=["t"])
            run = tiny_train(cache, run, steps)
            je.checkpoint.save(tmp_path / "saved", steps.stop, run, cache=cache)
    assert_close(stored(tmp_path / "store"), tiny_weights(5))


def test_state_from_another_step_or_none_is_refused(folder, tmp_path):
    cache, (tables, state) = tiny(directory=folder, existing="open")
    run = tables, jax.tree.map(lambda x: x + 2 * (x.dtype == jnp.int32), state)
    with cache:
        for call in (lambda: cache.load(run, ids_of(0)), lambda: cache.flush(run)):
            with pytest.raises(ValueError, match=r"is at step 2, but the store's rows of .* are at step 3"):
                call()
    cache, (tables, _) = tiny(SCHEDULED, directory=tmp_path / "other")
    with cache, pytest.raises(ValueError, match="lacks the optimizer state"):
        cache.load(tables, ids_of(0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_holds_no_lock(tmp_path):
    """Not even when its parent ends without unlocking."""
    store, (started, start), (stopped, stop) = open_store(tmp_path, "error"), os.pipe(), os.pipe()
    if not (worker := os.fork()):
        os.write(start, b"x")
        select.select([stopped], [], [], 60)
        os._exit(0)
    try:
        os.read(started, 1)
        with pytest.raises(BlockingIOError, match="in use"):
            open_store(tmp_path, "open")
        store._folder._unlock.detach()
        os.close(store._folder._descriptor)
        open_store(tmp_path, "open").close()
    finally:
        os.write(stop, b"x")
        os.waitpid(worker, 0)
        for descriptor in (started, start, stopped, stop):
            os.close(descriptor)


def test_a_store_of_format_2_opens_and_goes_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/store_2", tmp_path / "store")
    assert json.loads((folder / "store.json").read_text())["jaxembed_store"] == 2
    assert_close(stored(folder, init=GLOROT), np.load(ROOT / "tests/fixtures/store_2.npy"), 1e-6)
    cache, run = tiny(directory=folder, existing="open", init=GLOROT)
    with cache:
        run = tiny_train(cache, run, range(3, 5))
    tables = je.Tables.create(TINY, jax.random.key(0), init=GLOROT)
    whole, _ = tiny_train(None, (tables, tiny_optimizer(ADAM).init(tables)), range(5))
    assert_close(stored(folder, init=GLOROT), whole.to_arrays()["t"])


def test_a_quantized_store_of_format_2_opens(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/store_2_int4", tmp_path / "store")
    assert_close(stored(folder, formats="int4"), np.load(ROOT / "tests/fixtures/store_2_int4.npy"), 1e-6)


def test_a_store_of_format_1_keeps_its_unused_rows_also_once_it_is_trained_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/store_1_glorot", tmp_path / "store")
    before, expected = files(folder), np.load(ROOT / "tests/fixtures/store_1_glorot.npy")
    assert_close(stored(folder, init=GLOROT), expected, 1e-6)
    assert files(folder) == before
    cache, (tables, state) = tiny(directory=folder, existing="open", init=GLOROT)
    with cache:
        with pytest.raises(ValueError, match=r"tree_set\(state, step=jnp.int32\(steps\)\)"):
            cache.load((tables, state), ids_of(0))
        run = tiny_train(cache, (tables, optax.tree_utils.tree_set(state, step=jnp.int32(3))), [3])
    assert json.loads((folder / "store.json").read_text())["jaxembed_store"] == 2
    changed = np.abs(stored(folder, ADAM, init=GLOROT) - expected).max(1) > 1e-6
    assert np.flatnonzero(changed).tolist() == [0, 6, 7, 8]
    cache, run = tiny(directory=folder, existing="open", init=GLOROT)
    with cache:
        (_, state), _ = cache.load(run, ids_of(0))
    assert [int(x) for x in jax.tree.leaves(state.inner) if not x.ndim] == [4]


@pytest.mark.parametrize("rule", [ADAM, je.optim.with_state_dtype(ADAM)])
def test_a_store_with_float16_state_moves_on_through_a_checkpoint(tmp_path, rule):
    folder = shutil.copytree(ROOT / "tests/fixtures/store_1_float16", tmp_path / "store")
    before, expected = files(folder), np.load(ROOT / "tests/fixtures/store_1_float16.npy")
    cache, (tables, state) = tiny(rule, directory=folder, existing="open", init=GLOROT)
    with cache:
        with pytest.raises(ValueError, match="how many steps"):
            je.checkpoint.save(tmp_path / "saved", 3, (tables, state), cache=cache)
        run = tables, optax.tree_utils.tree_set(state, step=jnp.int32(3))
        with pytest.raises(ValueError, match="Save a checkpoint from this cache"):
            cache.load(run, ids_of(0))
        je.checkpoint.save(tmp_path / "saved", 3, run, cache=cache)
    tables = je.Tables.create(TINY, jax.random.key(0))
    tables, state = je.checkpoint.restore(tmp_path / "saved", (tables, je.fused(rule).init(tables)))
    assert_close(tables.to_arrays()["t"], expected, 1e-6)
    nu, saved = je.optim.state_by_table(state)["t"]["nu"], np.fromfile(folder / "0.2.rows", "<f2")
    assert saved.any()
    assert_same_bits(nu, saved.reshape(40, 2).astype(nu.dtype))
    assert files(folder) == before


@pytest.mark.parametrize("rule", [ADAM, je.optim.with_state_dtype(ADAM)])
@pytest.mark.parametrize("window", [16, 2**20])
def test_float16_state_in_a_checkpoint_is_restored_wider(tmp_path, monkeypatch, rule, window):
    monkeypatch.setattr("jaxembed.checkpoint.streaming.WINDOW", window)
    tables = je.Tables.create(TINY, jax.random.key(0))
    tables, state = tiny_train(None, (tables, je.fused(ADAM).init(tables)), range(2))
    state = jax.tree.map(lambda x: x.astype("float16") if x.ndim else x, state)
    je.checkpoint.save(tmp_path / "old", 2, (tables, state))
    cache, run = tiny(rule)
    je.checkpoint.save(
        tmp_path / "new", 2, je.checkpoint.restore(tmp_path / "old", run, cache=cache), cache=cache
    )
    target = tables, je.fused(rule).init(tables)
    expected = jax.tree.map(
        lambda x, like: x.astype(like.dtype), jax.tree.leaves(state), jax.tree.leaves(target[1])
    )
    for name in ("old", "new"):
        assert_same_bits(jax.tree.leaves(je.checkpoint.restore(tmp_path / name, target)[1]), expected)


# The rest drives a store by itself, which takes no compiling, against plain arrays.

COLUMNS = Column(None, (3,), np.dtype("float16")), Column("sum", (), np.dtype("float32"))
CONTENTS = {je.TableSpec("a", 12, 3): COLUMNS, je.TableSpec("b", 12, 3): COLUMNS}
OLD = ("upgrade", "replace format 1")
EMPTY = np.zeros((2, 12, 4), np.float32)  # each row's weights and state, or zeros if it is not stored


def open_store(folder, existing, read_only=False):
    contents = {table: columns[: 2 - read_only] for table, columns in CONTENTS.items()}
    return disk.DiskStore(folder, contents, set(), lambda _: {"a": [1.0], "b": [2.0]}, existing, read_only)


def change(store, model, rng):
    model = model.copy()
    store.begin_changes()
    for at in (0, 1, 0):
        rows = rng.choice(12, 4, replace=False)
        model[at, rows] = rng.integers(1, 1000, (4, 4))
        store.tables[at].write(rows, [model[at, rows, :3].astype(np.float16), model[at, rows, 3]])
    store.shared["a"] = {"step": int(model.sum())}
    return model


def read(store, width=4):
    found = np.zeros_like(EMPTY)
    for at, table in enumerate(store.tables):
        into = [np.zeros((12, 3), np.float16), np.zeros(12, np.float32)][: width - 2]
        written = table.read(np.arange(12), into)
        found[at, written, :width] = np.column_stack(into)[written]
    return found


def contents_of(folder):
    """As a reader sees them, and then a writer. None if the folder holds no store."""
    try:
        with contextlib.closing(open_store(folder, "open", read_only=True)) as store:
            weights = read(store, 3)
    except FileNotFoundError:
        return None
    with contextlib.closing(open_store(folder, "open")) as store:
        whole, record = read(store), store.shared["a"]
    np.testing.assert_array_equal(weights[..., :3], whole[..., :3])
    assert not record or record["step"] == whole.sum()
    return whole


@contextlib.contextmanager
def at_each_file_call(action):
    def watch(_, event, function):
        owner = getattr(function, "__self__", None)
        is_file = isinstance(owner, io.IOBase | mmap.mmap)
        if event == "c_call" and (is_file or function.__module__ in ("posix", "_io", "fcntl")):
            action()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def write_format_1(folder, model):
    columns = [{"field": x.field, "shape": list(x.shape), "dtype": x.dtype.name} for x in COLUMNS]
    tables = [{"name": x, "rows": 12, "columns": columns, "sample": [1.0 + at]} for at, x in enumerate("ab")]
    (folder / "store.json").write_text(json.dumps({"jaxembed_store": 1, "tables": tables}))
    (folder / "whole").touch()
    for at, table in enumerate(model):
        table[:, :3].astype(np.float16).tofile(folder / f"{at}.0.rows")
        table[:, 3].tofile(folder / f"{at}.1.rows")
        table.any(1).tofile(folder / f"{at}.written")


def killed_at_each_call(folder, work):
    """Every distinct state in which a kill, which loses nothing in the page cache, would leave the folder."""
    states = []
    with at_each_file_call(lambda: states.append(files(folder))):
        result = work()
    states = list({tuple(sorted(x.items())): x for x in [*states, files(folder)]}.values())
    for at, state in enumerate(states):
        (copy := folder.with_name(f"killed {at}")).mkdir()
        for name, data in state.items():
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_bytes(data)
    return result, [folder.with_name(f"killed {at}") for at in range(len(states))]


@pytest.mark.parametrize(
    "work",
    ["create", "flush", "replace", "upgrade", pytest.param("replace format 1", marks=pytest.mark.slow)],
)
def test_a_kill_at_any_file_system_call_leaves_the_last_flush(work, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)  # a kill, unlike a power cut, loses nothing without it
    rng, folder, before = np.random.default_rng(0), tmp_path / "store", None
    folder.mkdir()
    if work != "create":
        with contextlib.closing(open_store(tmp_path / "model" if work in OLD else folder, "error")) as store:
            before = change(store, EMPTY, rng)
            store.commit()
    if work in OLD:
        write_format_1(folder, before)
    mine = [".notes"] if work == "create" else [".notes", "notes.txt", "2024.added", "7.0.rows"]
    for name in mine:
        (folder / name).write_text("mine")

    def run():
        existing = {"create": "error", "flush": "open", "upgrade": "open"}.get(work, "replace")
        with contextlib.closing(open_store(folder, existing)) as store:
            model = change(store, before if existing == "open" else EMPTY, rng)
            store.commit()
        return model

    after, copies = killed_at_each_call(folder, run)
    stages = [before, after] if work in ("flush", "upgrade") else [before, None, EMPTY, after]
    reached = []
    for copy in copies:
        found = contents_of(copy)
        reached.append(next(at for at, x in enumerate(stages) if np.array_equal(x, found)))
        with contextlib.closing(open_store(copy, "error" if found is None else "open")) as store:
            expected = change(store, EMPTY if found is None else found, rng)
            store.commit()
        np.testing.assert_array_equal(contents_of(copy), expected)
        assert files(copy).keys() == files(folder).keys()
        assert all((copy / name).read_text() == "mine" for name in mine)
    assert len(reached) > 15
    assert reached == sorted(reached)
    assert (reached[0], reached[-1]) == (0, len(stages) - 1)


def test_a_flush_that_is_interrupted_anywhere_can_be_followed_by_more_work(tmp_path, monkeypatch):
    rng, store, calls = np.random.default_rng(0), open_store(tmp_path, "error"), []

    def fsync(_):
        if calls and not calls.pop():
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    model = EMPTY
    for count in range(6):
        model = change(store, model, rng)
        calls[:] = range(count + 1)
        with pytest.raises(KeyboardInterrupt):
            store.commit()
        np.testing.assert_array_equal(read(store), model)
    store.commit()
    store.close()
    np.testing.assert_array_equal(contents_of(tmp_path), model)


def test_damage_to_any_file_gives_our_error_or_changes_nothing(tmp_path, monkeypatch):
    """Of a store that was killed with its journals still to be copied."""
    monkeypatch.setattr(os, "fsync", os.fstat)
    rng, store = np.random.default_rng(0), open_store(tmp_path / "store", "error")
    model = change(store, EMPTY, rng)
    store.commit()
    older, model = files(tmp_path / "store"), change(store, model, rng)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(disk_table.DiskTable, "settle", lambda _: 1 / 0)
        store.commit()
    store.close()
    whole, noticed = files(tmp_path / "store"), set()
    for name, data in whole.items():
        flips = [(at, bytes([data[at] ^ 1 << rng.integers(8)])) for at in rng.integers(len(data), size=4)]
        versions = [data[:at] + byte + data[at + 1 :] for at, byte in flips]
        for version in (*versions, bytes(len(data)), data[: len(data) // 2]):
            for each, its in (whole | {name: version}).items():
                (tmp_path / "store" / each).write_bytes(its)
            try:
                np.testing.assert_array_equal(contents_of(tmp_path / "store"), model)
            except ValueError as error:
                assert "damaged or half-copied" in str(error) or "upgrade it" in str(error)
                noticed.add(name)
    assert noticed == whole.keys() > older.keys()


def test_the_journal_follows_the_rows_that_changed(tmp_path):
    contents = {je.TableSpec("a", 100_000, 3): COLUMNS}
    store = disk.DiskStore(tmp_path, contents, set(), lambda _: {"a": [1.0]}, "error", False)

    def write(count, value):
        store.tables[0].write(np.arange(count), [np.full((count, *x.shape), value, x.dtype) for x in COLUMNS])
        return sum(x.stat().st_size for x in tmp_path.iterdir() if x.suffix in (".added", ".changed"))

    assert write(100_000, 1) <= 100_000 * 12 * 1.25  # a row's number and its checksums
    store.commit()
    assert write(100_000, 1) == 0
    assert 0 < max(write(100, value) for value in range(2, 50)) <= 100 * 22 * 1.25
    store.close()
