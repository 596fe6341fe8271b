"""Exchanging tables as safetensors."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_cases import two_tables
from helpers import ROOT, assert_same_bits, column

import jaxembed as je
from jaxembed.checkpoint import load_safetensors, save_safetensors

ARRAYS = {
    "user": np.arange(6, dtype="f").reshape(3, 2),
    "item": np.arange(4).reshape(1, 4).astype(jnp.bfloat16),
    "tag": np.arange(4).reshape(2, 2).astype(np.float16),
    "a.{b}/ü": -np.ones((2, 2), "f"),
}
FEATURES = [je.FeatureSpec("clicks", "item", "mean"), je.FeatureSpec("user", "user")]
USER, ITEM = je.TableSpec("user", 3, 2), je.TableSpec("item", 1, 4)
PREFIX = "model.sparse_arch.embedding_bag_collection.embedding_bags."
TORCHREC = {f"{PREFIX}{name}.weight": ARRAYS[name] for name in ("user", "item")} | {
    "model.dense_arch.user.weight": np.ones((3, 2), "f"),
    "model.dense_arch.bias": np.ones(3, "f"),
}


def write(path, tensors, metadata=None):
    safetensors.numpy.save_file(tensors, path, metadata)
    return path


def assert_holds(tables, *names):
    assert [spec.name for spec in tables.specs] == list(names)
    assert_same_bits(tables.to_arrays(), {name: ARRAYS[name] for name in names})


@pytest.mark.parametrize("key", ["{name}", "embedding_bags.{name}.weight"])
def test_round_trip(tmp_path, key, monkeypatch):
    monkeypatch.setattr("jaxembed.checkpoint.streaming.WINDOW", 16)
    path = tmp_path / "tables.safetensors"
    save_safetensors(path, je.Tables.from_arrays(ARRAYS, FEATURES), tensor_name=key)
    assert_same_bits(
        safetensors.numpy.load_file(path), {key.replace("{name}", n): x for n, x in ARRAYS.items()}
    )
    for options in ({}, {"tensor_name": key}, {"specs": load_safetensors(path).specs}):
        assert_holds(load_safetensors(str(path), **options), *ARRAYS)
        assert load_safetensors(path, **options).features == tuple(FEATURES)
    assert load_safetensors(path, [ITEM]).features == tuple(FEATURES[:1])
    assert_holds(load_safetensors(path, [ITEM, USER]), "item", "user")
    assert list(tmp_path.iterdir()) == [path]
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_format_1_still_opens():
    tables = load_safetensors(ROOT / "tests/fixtures/tables_1.safetensors")
    assert_holds(tables, *ARRAYS)
    assert tables.features == tuple(FEATURES)


def test_format_4_still_opens():
    quantized = two_tables().quantize({"user": "int8", "item": "float16"}, keep={"user": np.arange(6) != 2})
    for name, expected in (("tables_4", two_tables()), ("tables_4_quantized", quantized)):
        tables = load_safetensors(ROOT / f"tests/fixtures/{name}.safetensors")
        assert (tables.specs, tables.features) == (expected.specs, expected.features)
        assert_same_bits(tables, expected)


def test_the_library_may_rewrite_a_file_but_not_change_it_unnoticed(tmp_path):
    save_safetensors(path := tmp_path / "x", je.Tables.from_arrays(ARRAYS))
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert_holds(load_safetensors(write(path, ARRAYS, metadata)), *ARRAYS)
    with pytest.raises(ValueError, match=r"checksum of 'user' is wrong.*leave out jaxembed's metadata"):
        load_safetensors(write(path, ARRAYS | {"user": -ARRAYS["user"]}, metadata))


def test_a_torchrec_state_dict(tmp_path):
    path = write(tmp_path / "model.safetensors", TORCHREC, {"format": "pt"})
    shards = [write(tmp_path / str(at), {name: x}) for at, (name, x) in enumerate(TORCHREC.items())]
    for files in (path, shards):
        assert_holds(load_safetensors(files, [USER, ITEM]), "user", "item")
        for options in ({}, {"tensor_name": PREFIX + "{name}.weight"}):
            tables = load_safetensors(files, features=FEATURES[::-1], **options)
            assert_holds(tables, "item", "user")
            assert tables.features == tuple(FEATURES[::-1])
            with pytest.raises(ValueError, match=r"does not record the order.*TableSpec\('user', 3, 2\)"):
                load_safetensors(files, **options)


def test_plain_tensors_in_float64(tmp_path):
    assert_holds(
        load_safetensors(write(tmp_path / "x", {"user.weight": ARRAYS["user"].astype(float)})), "user"
    )
    for value in (1e300, 2.0**40 + 1):
        with pytest.raises(ValueError, match="float32 cannot hold"):
            load_safetensors(write(tmp_path / "x", {"user": np.array([[value]])}))


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        (TORCHREC, {"specs": [je.TableSpec("tag", 2, 2)]}, "Table 'tag' is not in the file"),
        (
            TORCHREC,
            {"specs": [je.TableSpec("user", 4, 2)]},
            r"'user' has shape \[3, 2\] in the file, but \[4, 2\]",
        ),
        (TORCHREC, {"tensor_name": "weight"}, "`tensor_name` must hold"),
        (TORCHREC, {"tensor_name": "other.{name}"}, "do not name one set of tables"),
        (TORCHREC | {"old.embedding_bags.user.weight": ARRAYS["user"]}, {}, "do not name one set of tables"),
        (TORCHREC | {"old.embedding_bags.user.weight": ARRAYS["user"]}, {"specs": [USER]}, "could be any of"),
        ({"bias": np.ones(3, "f")}, {}, r"'bias' is F32\[3\]"),
        ({"user": np.ones((3, 2), np.uint8)}, {}, "records neither their dims nor their formats"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, tensors, options, message):
    with pytest.raises(ValueError, match=message):
        load_safetensors(write(tmp_path / "x", tensors), **options)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "x"
    for content in (b"", pickle.dumps(ARRAYS), safetensors.numpy.save(ARRAYS)[:-1]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole safetensors file"):
            load_safetensors(path)
    for metadata, message in (('{"format": 6}', "upgrade jaxembed"), ("[", "damaged")):
        with pytest.raises(ValueError, match=message):
            load_safetensors(write(path, ARRAYS, {"jaxembed": metadata}))
    with pytest.raises(FileNotFoundError, match="not a file"):
        load_safetensors(tmp_path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_):
        raise OSError("no space")

    save_safetensors(tmp_path / "x", column(1))
    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        save_safetensors(tmp_path / "x", column(2))
    assert_same_bits(load_safetensors(tmp_path / "x"), column(1))
    assert len(list(tmp_path.iterdir())) == 1
