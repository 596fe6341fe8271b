"""Damage to anything stored gives our error or does no harm. It never gives other numbers."""

import copy
import json
import random
import re
import shutil

import jax
import optax
import pytest
from checkpoint_cases import two_tables, with_state
from flax import serialization
from helpers import ROOT, assert_same_bits

import jaxembed as je
from jaxembed import linen  # noqa: F401 (registers the tables with Flax)
from jaxembed.checkpoint import load_safetensors, restore

FIXTURES = ROOT / "tests/fixtures"
OURS = "damaged|upgrade jaxembed|does not fit|stands where|not a whole safetensors|does not record the order"
MISTYPED = [None, "x", -1, 1.5, True, [], {}, [[1]]]


def flips_and_cuts(data, rng, count):
    for at in rng.sample(range(len(data)), min(count, len(data))):
        yield data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    yield from (data[:size] for size in {0, len(data) // 2, len(data) - 1} if data)


def edits(value):
    """Copies of some JSON, each with one field missing or mistyped."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        del (without := copy.copy(value))[key]
        yield without
        for other in [*(x for x in MISTYPED if type(x) is not type(value[key])), *edits(value[key])]:
            (changed := copy.copy(value))[key] = other
            yield changed


def is_refused(read, expected, errors=OURS):
    try:
        found = read()
    except ValueError as error:
        assert re.search(errors, str(error))
        return True
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same_bits(found, expected)
    return False


def target_of(version):
    if version == 3:
        return with_state(two_tables())
    tables = je.Tables.create([je.TableSpec("user", 5, 2), je.TableSpec("item", 3, 2)], jax.random.key(0))
    return {"tables": tables, "state": je.fused(optax.adagrad(0.1)).init(tables)}


@pytest.mark.parametrize("version", [2, 3])
def test_a_damaged_checkpoint(tmp_path, version):
    folder, rng = shutil.copytree(FIXTURES / f"checkpoint_{version}", tmp_path / "copy"), random.Random(0)
    expected, refusals = restore(folder, target := target_of(version)), []
    for file in sorted(x for x in folder.rglob("*") if x.is_file()):
        data, is_ours = file.read_bytes(), file.name in ("metadata", "0.json", "0.bin")
        versions = list(flips_and_cuts(data, rng, 25 if is_ours else 1))
        if file.name in ("metadata", "0.json"):
            versions += [json.dumps(x).encode() for x in rng.sample(list(edits(json.loads(data))), 40)]
        for damaged in [None, *versions]:
            file.unlink() if damaged is None else file.write_bytes(damaged)
            refusals.append(is_refused(lambda: restore(folder, target), expected))
            assert refusals[-1] or not (is_ours and version == 3), damaged
        file.write_bytes(data)
    assert sum(refusals) > 140


def with_header(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


@pytest.mark.parametrize("name", ["tables_4", "tables_4_quantized"])
def test_a_damaged_safetensors_file(tmp_path, name):
    data, rng = (FIXTURES / f"{name}.safetensors").read_bytes(), random.Random(0)
    expected, end = load_safetensors(FIXTURES / f"{name}.safetensors"), 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    headers = [x for x in edits(header) if x.get("__metadata__")]  # with none, it is another program's file
    for entry, text in header["__metadata__"].items():
        changed = (header["__metadata__"] | {entry: json.dumps(x)} for x in edits(json.loads(text)))
        headers += [header | {"__metadata__": x} for x in changed]
    refusals = []
    for damaged in [*flips_and_cuts(data, rng, 400), *(with_header(x, data[end:]) for x in headers)]:
        (tmp_path / "file").write_bytes(damaged)
        refusals.append(is_refused(lambda: load_safetensors(tmp_path / "file"), expected))
    assert sum(refusals) > 0.98 * len(refusals)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_older_safetensors_file_with_damaged_metadata(tmp_path, version):
    """These have no checksums, so a table may pass for one of another name."""
    data = (FIXTURES / f"tables_{version}.safetensors").read_bytes()
    end, refusals = 8 + int.from_bytes(data[:8], "little"), 0
    header = json.loads(data[8:end])
    for about in edits(json.loads(header["__metadata__"]["jaxembed"])):
        metadata = {"__metadata__": {"jaxembed": json.dumps(about)}}
        (tmp_path / "file").write_bytes(with_header(header | metadata, data[end:]))
        try:
            load_safetensors(tmp_path / "file")
        except ValueError as error:
            assert re.search(f"{OURS}|must be .rows, dim. floats", str(error)), about
            refusals += 1
    assert refusals > 100


def test_flax_bytes_whose_description_is_damaged():
    tables, rng = two_tables(), random.Random(0)
    state = serialization.to_state_dict(tables)
    layouts = [*flips_and_cuts(state["layout"].tobytes(), rng, 100)]
    layouts += [json.dumps(x).encode() for x in edits(json.loads(state["layout"].tobytes()))]
    for damaged in [*(state | {"layout": x} for x in layouts), {"layout": state["layout"]}, None]:
        is_refused(
            lambda x=damaged: serialization.from_state_dict(tables, x), tables, "damaged|upgrade|saved"
        )
