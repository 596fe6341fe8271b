"""Saves that are killed, that meet other saves, and that share a folder with the user's files."""

import builtins
import contextlib
import errno
import fcntl
import io
import multiprocessing
import os
import pathlib
import shutil
import signal
import threading

import numpy as np
import pytest
from checkpoint_cases import protocol, two_tables
from helpers import ROOT, assert_same_bits, run_python

from jaxembed.checkpoint import (
    folders,
    latest_step,
    load_safetensors,
    restore,
    save,
    save_safetensors,
    shards,
)
from jaxembed.host import drafts
from jaxembed.workloads import Config, batch_file

CALLS = {
    os: [
        "open",
        "mkdir",
        "rename",
        "replace",
        "remove",
        "unlink",
        "rmdir",
        "chmod",
        "utime",
        "listdir",
        "fsync",
    ],
    builtins: ["open"],
    io: ["open"],
    fcntl: ["flock"],
}
USERS = [
    "tensorboard/events",
    "notes.txt",
    "step_0/weights",
    "step_99/jaxembed/__init__.py",
    "step_2.orbax-checkpoint-tmp/weights",
    ".saving-mine/draft",
    f".jaxembed-{'0' * 24}",
    f".jaxembed-{'0' * 24}.draft/weights",
]
both_protocols = pytest.mark.parametrize("kind", ["local", "bucket"])


@contextlib.contextmanager
def before_each_call(listener):
    """Calls `listener(name, arguments)` before each file-system call that is not its own."""
    busy = threading.Lock()

    def heard(name, function):
        def call(*arguments, **options):
            if busy.acquire(blocking=False):
                try:
                    listener(name, arguments)
                finally:
                    busy.release()
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, names in CALLS.items():
            for name in names:
                patch.setattr(module, name, heard(name, getattr(module, name)))
        yield


def contents(folder):
    """The bytes of each file, and None for each folder."""
    found = {}
    for parent, names, files in os.walk(folder):
        for name in names + files:
            path = pathlib.Path(parent, name)
            with contextlib.suppress(FileNotFoundError):  # TensorStore renames files on its own threads
                found[str(path.relative_to(folder))] = path.read_bytes() if name in files else None
    return found


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir(exist_ok=True) if data is None else (folder / name).write_bytes(data)
    return folder


def after_each_kill(folder, work):
    """Yields a copy of each state in which a kill at some file-system call would leave the folder."""
    states = {}

    def note(*_):
        found = contents(folder)
        states.setdefault(frozenset(found.items()), found)

    with before_each_call(note):
        work()
    note()
    for at, state in enumerate(states.values()):
        yield fill(folder.with_name(f"killed_{at}"), state)


def files_in(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


def tree(step):
    rng = np.random.default_rng(step)
    return {"large": rng.random((40, 4), "f"), "small": rng.random(2)}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("jaxembed.checkpoint.streaming.WINDOW", 128)


@pytest.fixture
def only_chunks(monkeypatch):
    """Nothing is left for Orbax, which takes most of a small save's time."""
    monkeypatch.setattr("jaxembed.checkpoint.small._WINDOWS", 0)


@both_protocols
def test_a_checkpoint_survives_a_kill_at_every_call(tmp_path, kind, small_windows, only_chunks):
    def save_with_orbax():
        save(folder, 10, tree(10) | {"number": 10}, keep=1)

    users = dict.fromkeys([*USERS, "step_8/arrays/mine", "step_8/notes~"], b"mine")
    folder = tmp_path / "run"
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_2", folder)  # its step 7 is pruned too
    with protocol(kind):
        for step in (8, 9):
            save(folder, step, tree(step))
        seen = []
        for copy in after_each_kill(fill(folder, users), save_with_orbax):
            seen.append(last := latest_step(copy))
            for step in folders.finished_steps(folders.path_of(copy)):
                if step == 7:
                    assert files_in(copy / "step_7") == files_in(ROOT / "tests/fixtures/checkpoint_2/step_7")
                else:
                    assert_same_bits(restore(copy, tree(0), step=step), tree(step))
            if last == 10:
                assert restore(copy, {"number": 0}) == {"number": 10}
            save(copy, last + 1, tree(1))  # a run that resumes saves the step that was killed
            assert_same_bits(restore(copy, tree(0)), tree(1))
            save(copy, 12, tree(2), keep=1)
            assert {x: y for x, y in files_in(copy).items() if not x.startswith("step_12/")} == users
    assert seen == sorted(seen)
    assert min(seen.count(9), seen.count(10)) >= 8


def ids_file(number):
    ids = np.random.default_rng(number).integers(0, 99, 5000).astype(np.int32)
    return batch_file.HostBatch(None, ids, np.array([5000], np.int32), None, None)


def config(number):
    name = ["format_1_plain.json", "format_1_ranges.json", "format_1_shared.json"][number]
    return Config.load(ROOT / "tests/fixtures/workloads" / name)


FILES = {
    "safetensors": (
        lambda path, number: save_safetensors(path, two_tables(number)),
        lambda path, number: assert_same_bits(load_safetensors(path), two_tables(number)),
    ),
    "batch": (
        lambda path, number: batch_file.save(ids_file(number), path),
        lambda path, number: assert_same_bits(batch_file.load(path), ids_file(number)),
    ),
    "config": (
        lambda path, number: config(number).save(path),
        lambda path, number: np.testing.assert_equal(Config.load(path) == config(number), True),
    ),
}


@pytest.mark.parametrize("format", FILES)
def test_a_file_survives_a_kill_at_every_call(tmp_path, format):
    (write, check), users = FILES[format], dict.fromkeys(USERS, b"mine")
    folder = fill(tmp_path / "files", users)
    write(folder / "file", 0)
    old, seen = (folder / "file").read_bytes(), []
    for copy in after_each_kill(folder, lambda: write(folder / "file", 1)):
        seen.append(((copy / "file").read_bytes() != old, len(files_in(copy)) - len(users) - 1))
        check(copy / "file", int(seen[-1][0]))
        write(copy / "other", 2)
        check(copy / "other", 2)
        assert {x: y for x, y in files_in(copy).items() if x not in ("file", "other")} == users
    # Whether the file is new, and how many are left of the draft and its lock.
    assert set(seen) == {(False, 0), (False, 1), (False, 2), (True, 1), (True, 0)}


KILLED = """
import os, sys, numpy as np, jaxembed as je
from jaxembed import checkpoint
folder, tables = sys.argv[1], je.Tables.from_arrays({"t": np.ones((9, 2))})

def before_renaming(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("step_2"):
        checkpoint.save_safetensors(f"{folder}/tables", tables)
    if event == "os.rename" and str(arguments[1]).endswith("tables"):
        os.kill(os.getpid(), 9)

sys.addaudithook(before_renaming)
checkpoint.save(folder, 2, tables, keep=1)
"""


def test_a_real_kill_leaves_drafts_that_the_next_save_removes(tmp_path):
    save(tmp_path, 1, tree(1))
    run_python("-c", KILLED, tmp_path, returncode=-signal.SIGKILL)
    assert len(list(tmp_path.glob(".jaxembed-*"))) == 4  # two drafts, each with its lock
    assert_same_bits(restore(tmp_path, tree(0)), tree(1))
    save(tmp_path, 2, tree(2), keep=1)
    assert os.listdir(tmp_path) == ["step_2"]


@both_protocols
@pytest.mark.parametrize("other", [2, 3, 4])
def test_another_save_may_come_at_any_call(tmp_path, kind, other, only_chunks):
    """Step 3 is held up at each of its changes to the folder in turn, while another writer saves."""

    def attempt(step, value, saved):
        try:
            save(folder, step, tree(value), keep=1)
            saved.append((step, value))
        except (OSError, ValueError) as error:
            assert kind == "bucket" or "already has step" in str(error)

    def interrupt(event, arguments):
        only_reads = event == "open" and arguments[1] in ("rb", os.O_RDONLY)
        if event not in ("listdir", "fsync") and not only_reads:
            calls.append(event)
            if len(calls) == moment:
                attempt(other, 40, saved)

    with protocol(kind):
        for moment in range(1, 100):
            calls, saved, folder = [], [], tmp_path / str(moment)
            save(folder, 1, tree(1))
            with before_each_call(interrupt):
                attempt(3, 30, saved)
            if len(calls) < moment:
                break
            assert latest_step(folder) == max(saved)[0]
            for step in set(folders.finished_steps(folders.path_of(folder))) - {1}:
                found = restore(folder, tree(0), step=step)["large"].tobytes()
                assert found in [tree(value)["large"].tobytes() for at, value in saved if at == step]
    assert 10 < moment < 99


@both_protocols
def test_everything_is_synced_before_an_older_step_goes(tmp_path, kind, small_windows, monkeypatch):
    events, fsync = [], os.fsync

    def note_sync(descriptor):
        events.append(("sync", os.fstat(descriptor).st_ino, latest_step(tmp_path)))
        fsync(descriptor)

    with protocol(kind):
        save(tmp_path, 1, tree(1))
        old = contents(tmp_path / "step_1")
        monkeypatch.setattr(os, "fsync", note_sync)
        with before_each_call(lambda *_: contents(tmp_path / "step_1") == old or events.append("changed")):
            save(tmp_path, 2, tree(2), keep=1)
    synced, step = events[: events.index("changed")], tmp_path / "step_2"
    for path in (step, *step.rglob("*")):
        if path.name != "commit_success.txt":
            assert ("sync", path.stat().st_ino, 1) in synced  # before the step counts as finished
    for path in [tmp_path, step, step / "commit_success.txt"] if kind == "bucket" else [tmp_path]:
        assert ("sync", path.stat().st_ino, 2) in synced


@both_protocols
@pytest.mark.parametrize("name", ["step_2/weights", "step_2"])
def test_a_step_is_not_saved_over_something_else(tmp_path, kind, name):
    fill(tmp_path, {name: b"mine"})
    with protocol(kind), pytest.raises(ValueError, match="step_2, which is no jaxembed checkpoint"):
        save(tmp_path, 2, tree(2))
    assert files_in(tmp_path) == {name: b"mine"}


def test_a_linked_step_is_read_and_never_pruned(tmp_path):
    save(tmp_path / "pretrained", 1, tree(1))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step_1").symlink_to(tmp_path / "pretrained/step_1")
    save(tmp_path / "run", 2, tree(2), keep=1)
    assert_same_bits(restore(tmp_path / "run", tree(0), step=1), tree(1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_does_not_keep_a_draft_alive(tmp_path):
    context = multiprocessing.get_context("fork")
    started, stop = context.Event(), context.Event()
    worker = context.Process(target=lambda: (started.set(), stop.wait(60)))
    with drafts.writing(tmp_path / "file"):
        worker.start()
    try:
        assert started.wait(60)
        with (tmp_path / "file").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which raises if the worker holds it
    finally:
        stop.set()
        worker.join()


def test_without_locks_only_old_drafts_are_removed(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    old, new = (f".{drafts.new_name()}" for _ in range(2))
    os.utime(fill(tmp_path, {old: b"", new: b""}) / old, (0, 0))
    save(tmp_path, 1, tree(1))
    assert sorted(os.listdir(tmp_path)) == [new, "step_1"]


def test_a_draft_that_another_host_took_for_dead_is_not_published(tmp_path, monkeypatch):
    def after_another_hosts_save(*arguments, write=shards.write):
        save_safetensors(tmp_path / "tables", two_tables())
        return write(*arguments)

    save(tmp_path, 1, tree(1))
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as where each host has locks of its own
    monkeypatch.setattr(shards, "write", after_another_hosts_save)
    with pytest.raises(OSError, match="removed the draft"):
        save(tmp_path, 2, tree(2), keep=1)
    assert_same_bits(restore(tmp_path, tree(0)), tree(1))
