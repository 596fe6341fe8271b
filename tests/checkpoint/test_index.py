"""State dicts in several safetensors files, under a Hugging Face index."""

import json

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_cases import two_tables
from helpers import assert_same_bits

import jaxembed as je
from jaxembed.checkpoint import load_safetensors, save_safetensors, tensor_index

ARRAYS = {"user": np.arange(12, dtype="f").reshape(6, 2), "item": -np.arange(12, dtype="f").reshape(6, 2)}
SPECS = [je.TableSpec(name, 6, 2) for name in ARRAYS]
SHARDS = {"user": "a.safetensors", "item": "more/b.safetensors"}


def index(folder, shards=SHARDS):
    (path := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return path


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").joinpath("more").mkdir(parents=True)
    safetensors.numpy.save_file({"user": ARRAYS["user"], "item": 0 * ARRAYS["item"]}, folder / SHARDS["user"])
    safetensors.numpy.save_file({"item": ARRAYS["item"]}, folder / SHARDS["item"])
    return folder


def test_each_tensor_comes_from_the_shard_that_the_index_names(folder):
    assert_same_bits(dict(load_safetensors(str(index(folder)), SPECS).to_arrays()), ARRAYS)
    with pytest.raises(ValueError, match="does not record the order"):
        load_safetensors(index(folder))


def test_a_cache_of_links_to_blobs_opens(folder, tmp_path):
    (snapshot := tmp_path / "snapshots/main").joinpath("more").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for at, name in enumerate([index(folder).name, *SHARDS.values()]):
        (snapshot / name).symlink_to((folder / name).rename(tmp_path / f"blobs/{at}"))
    tables = load_safetensors(snapshot / "model.safetensors.index.json", SPECS)
    assert_same_bits(dict(tables.to_arrays()), ARRAYS)


def test_our_own_files_keep_their_features_and_checksums_under_an_index(folder):
    for name, feature in zip(ARRAYS, two_tables().features, strict=True):
        save_safetensors(folder / SHARDS[name], je.Tables.from_arrays({name: ARRAYS[name]}, [feature]))
    tables = load_safetensors(index(folder))
    assert tables.features == two_tables().features
    assert_same_bits(dict(tables.to_arrays()), ARRAYS)
    (shard := folder / SHARDS["item"]).write_bytes(shard.read_bytes()[:-1] + b"\0")
    with pytest.raises(ValueError, match=r"b\.safetensors is damaged"):
        load_safetensors(index(folder))


def test_a_missing_shard_or_tensor_is_named(folder):
    (folder / "link").symlink_to("unfinished")
    for shard in ("c.safetensors", "link", "more", ""):
        with pytest.raises(FileNotFoundError, match=rf"shards \['{shard}'\], which are missing"):
            load_safetensors(index(folder, SHARDS | {"item": shard}), SPECS)
    with pytest.raises(ValueError, match=r"puts the tensors \['user'\] in b\.safetensors, which does not"):
        load_safetensors(index(folder, SHARDS | {"user": SHARDS["item"]}), SPECS)
    with pytest.raises(ValueError, match="Table 'item' is not in the file"):
        load_safetensors(index(folder, {"user": SHARDS["user"]}), SPECS)


def test_a_shard_outside_the_folder_is_refused(folder, tmp_path):
    safetensors.numpy.save_file({"item": ARRAYS["item"]}, outside := tmp_path / "c")
    for shard in ("../c", "more/../../c", str(outside), r"..\c", "C:c"):
        with pytest.raises(ValueError, match="which is outside its folder"):
            load_safetensors(index(folder, SHARDS | {"item": shard}), SPECS)


def test_a_file_that_is_no_index_is_refused(folder, monkeypatch):
    path = index(folder)
    for text in (b"", b"\x80", b"[]", b"{}", b'{"weight_map": {}}', b'{"weight_map": {"user": 1}}'):
        path.write_bytes(text)
        with pytest.raises(
            ValueError, match=r"is not a safetensors index: (it is not JSON|its `weight_map`)"
        ):
            load_safetensors(path)
    monkeypatch.setattr(tensor_index, "_MAX_INDEX_BYTES", 10)
    with pytest.raises(ValueError, match="past the limit of 10 bytes"):
        load_safetensors(index(folder))
