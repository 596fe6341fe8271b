"""Managed tables in safetensors files and in flax.serialization."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from checkpoint_cases import two_tables
from flax import serialization
from helpers import ROOT, assert_same_bits
from managed_cases import constant, contents, one_table, train_on
from stored_key_cases import KEYS, SPECS, TX, assert_serves, changed, create, filled, rows_of

import jaxembed as je
from jaxembed import linen  # noqa: F401 (registers the tables with Flax)
from jaxembed.checkpoint import load_safetensors, save_safetensors, streaming, tensor_files
from jaxembed.tables.initializers import scaled_normal
from jaxembed.tables.managed.key_map import Header

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def tables():
    return filled(create())


@pytest.mark.parametrize("format", [None, "int8"])
def test_keys_go_with_the_rows(tables, tmp_path, monkeypatch, format):
    monkeypatch.setattr(streaming, "WINDOW", 800)
    saved = tables.quantize(format) if format else tables
    save_safetensors(path := tmp_path / "x", saved)
    for options in ({}, {"tensor_name": "{name}"}, {"specs": iter(SPECS)}):
        loaded = load_safetensors(path, **options)
        assert loaded.specs == tuple(SPECS)
        assert_same_bits(jax.tree.leaves(loaded), jax.tree.leaves(saved))
    assert_serves(load_safetensors(path, SPECS[2:]), {"b": KEYS["b"]}, atol=0.5 * bool(format))


def test_any_reader_can_use_the_keys_of_sharded_tables(tmp_path):
    save_safetensors(tmp_path / "x", filled(create(SPECS, "row", 4)), tensor_name="{name}.weight")
    tensors = safetensors.numpy.load_file(tmp_path / "x")
    for name, expected in KEYS.items():
        keys = tensors[f"{name}.weight.keys"]
        assert sorted(keys[keys != -1]) == sorted(expected)
        np.testing.assert_array_equal(tensors[f"{name}.weight"][keys != -1], rows_of(keys[keys != -1]))
    assert_serves(load_safetensors(tmp_path / "x"))


def test_loaded_tables_train_on_with_the_right_init(tmp_path):
    trained, _ = train_on(one_table(5, ttl=2), [1, 2], [3], [3], [1, 3])
    save_safetensors(path := tmp_path / "x", trained)
    with pytest.raises(ValueError, match="'t' was made with its own `init`"):
        train_on(load_safetensors(path), [4])
    spec = dataclasses.replace(trained.specs[0], init=constant)
    assert contents(train_on(load_safetensors(path, [spec]), [4], [4])[0]) == {4: 2.5}
    assert contents(load_safetensors(path, changed("t", [spec], ids=je.Managed()))) == {1: 1.5, 3: 3.5}
    save_safetensors(path, default := one_table(5, init=scaled_normal))
    assert load_safetensors(path).layout == default.layout


def test_files_of_managed_tables_still_open_and_others_have_not_changed(tmp_path):
    assert_serves(load_safetensors(FIXTURES / "tables_5.safetensors"))
    assert_serves(load_safetensors(FIXTURES / "tables_5_quantized.safetensors"), atol=0.5)
    save_safetensors(tmp_path / "x", two_tables())
    assert (tmp_path / "x").read_bytes() == (FIXTURES / "tables_4.safetensors").read_bytes()


def test_mistakes_are_explained(tmp_path):
    for specs, message in [
        (changed("b", ids=None), r"'b' is managed in the file.*ids=Managed\(evict='lru'"),
        (changed("plain", ids=je.Managed()), "the file has no keys for it"),
        ([dataclasses.replace(SPECS[2], name="c")], "'c' is not in the file"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_safetensors(FIXTURES / "tables_5.safetensors", specs)
    with pytest.raises(ValueError, match="would have the name of another table's tensor"):
        save_safetensors(tmp_path / "x", create([*SPECS, je.TableSpec("b.keys", 1, 2)]))


def set_header(column, value):
    return lambda _, about: about["a"]["header"].__setitem__(column, value)


@pytest.mark.parametrize(
    "change",
    [
        *(set_header(Header.REACH, x) for x in (-1, 3, 2**31, 0.5)),
        set_header(Header.STEP, -1),
        lambda _, about: about["a"]["header"].pop(),
        lambda _, about: about["a"]["policy"].update(ttl=0),
        lambda _, about: about.clear(),
        lambda tensors, _: tensors.pop("a.keys"),
        lambda tensors, _: tensors.update({"a.keys": tensors["a.keys"][:-1]}),
        lambda tensors, _: tensors.update({"a.keys": np.roll(tensors["a.keys"], 256)}),
        lambda tensors, _: tensors.update({"a.scores": tensors["a.scores"] + 1}),
        lambda tensors, _: tensors.update({"a.scores": tensors["a.scores"] - 1}),
    ],
)
def test_a_bad_map_with_right_checksums_is_refused(tmp_path, change):
    with safetensors.safe_open(FIXTURES / "tables_5.safetensors", "numpy") as file:
        about = json.loads(file.metadata()["jaxembed"])
    change(tensors := safetensors.numpy.load_file(FIXTURES / "tables_5.safetensors"), about["managed"])
    sources = {name: tensor_files.Source(x.shape, x.dtype, [x]) for name, x in tensors.items()}
    tensor_files.write(tmp_path / "x", sources, json.dumps(about))
    with pytest.raises(ValueError, match="is damaged"):
        load_safetensors(tmp_path / "x")


def test_flax_bytes_hold_the_keys(tables):
    tree = {"tables": tables, "served": tables.quantize("int8"), "state": TX.init(tables)}
    target, data = jax.eval_shape(lambda: tree), serialization.to_bytes(tree)
    assert_same_bits(jax.tree.leaves(serialization.from_bytes(target, data)), jax.tree.leaves(tree))
    stored = serialization.from_bytes(target, (FIXTURES / "tables_3.msgpack").read_bytes())
    assert_serves(stored["tables"])
    assert_serves(stored["served"], atol=0.5)
    assert json.loads(serialization.to_state_dict(tables)["layout"].tobytes())["format"] == 3


def test_flax_bytes_of_other_tables_are_refused(tables):
    def state_of(*arguments):
        return serialization.to_state_dict(jax.eval_shape(lambda: create(*arguments)))

    plain, state = [dataclasses.replace(x, ids=None) for x in SPECS], serialization.to_state_dict(tables)
    header = tables.key_map.header.at[0, Header.REACH].set(3)
    for target, saved, message in [
        ((plain,), state, "saved with the keys of managed tables"),
        ((SPECS,), state_of(plain), "saved without the keys of managed tables"),
        ((changed("b", ids=None),), state, "as they were"),
        ((changed("a", ids=je.Managed("lfu", admit_after=2)),), state, "'ttl': None.* where .*'ttl': 3"),
        ((SPECS, "replicated", 2), state_of(SPECS, "replicated", 4), "another sharding plan"),
        ((SPECS,), state | {"key_map": state["key_map"] | {"header": header}}, "damaged.*reach 3"),
        ((SPECS,), state | {"key_map": state["key_map"] | {"digests": np.zeros(1, "B")}}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            serialization.from_state_dict(jax.eval_shape(lambda x=target: create(*x)), saved)
