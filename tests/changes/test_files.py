"""Changes as files."""

import os

import numpy as np
import pytest
import safetensors.numpy
from changes_cases import recorded_tables
from helpers import ROOT, assert_same_bits, column

import jaxembed as je
from jaxembed.changes import Changes, Mark, Replica, export, files

FIXTURE = ROOT / "tests/fixtures/changes_1.safetensors"


def test_the_recorded_file_still_applies_and_is_still_what_is_written(tmp_path):
    before, after = recorded_tables()
    changes = Changes.load(FIXTURE)
    served = Replica.of(before, 3).apply(changes).tables
    assert served.read("t", [5, -7, 2**40]).tolist() == [[0, 0], [2, 2], [3, 4]]
    assert served.read("plain", [1, 2]).tolist() == [[0.5] * 3, [1, 2, 3]]
    assert changes.tables["t"].removed_keys.tolist() == [5]
    export(after, 5, since=Mark.of(before, 3))[0].save(tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == FIXTURE.read_bytes()


@pytest.mark.parametrize("rows", [[], [1]])
def test_safetensors_reads_what_is_saved(tmp_path, rows):
    changes, _ = export(column(1, 2 + len(rows)), 1, since=Mark.of(column(1, 2), 0))
    changes.save(tmp_path / "x")
    expected = {"t.rows": np.int32(rows), "t.values": np.full((len(rows), 1), 3, "f")}
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "x"), expected)
    loaded = Changes.load(tmp_path / "x")
    assert (loaded.since, loaded.until) == (changes.since, changes.until)
    assert_same_bits(loaded.tables["t"][1:], changes.tables["t"][1:])


def test_damage_anywhere_is_an_error(tmp_path):
    data, path = FIXTURE.read_bytes(), tmp_path / "x"
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flipped, b"", data[:100], data[:-1], data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"is damaged|not a whole safetensors file"):
            Changes.load(path)


def test_other_files_are_refused(tmp_path, monkeypatch):
    je.checkpoint.save_safetensors(tmp_path / "tables", column(1))
    with pytest.raises(ValueError, match="does not hold changes"):
        Changes.load(tmp_path / "tables")
    with pytest.raises(FileNotFoundError, match="not a file"):
        Changes.load(tmp_path)
    changes = Changes.load(FIXTURE)
    with pytest.raises(FileNotFoundError, match="folder that exists"):
        changes.save(tmp_path / "none" / "x")
    with monkeypatch.context() as patch:
        patch.setattr(files, "_FORMATS", (1, 2))
        changes.save(tmp_path / "newer")
    with pytest.raises(ValueError, match=r"has format 2.*upgrade"):
        Changes.load(tmp_path / "newer")


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        Changes.load(FIXTURE).save(tmp_path / "x")
    assert list(tmp_path.iterdir()) == []
