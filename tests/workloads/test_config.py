"""Configs, and their files as we, FBGEMM and people write them."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from workload_cases import FEATURES, FIXTURES, SPECS, STORED, TWINS, bags_of, ids_and_lengths

import jaxembed as je
from jaxembed.workloads import Config, Zipf, config_file, generate

FACTS = json.loads((FIXTURES / "fbgemm_facts.json").read_text())
GONE = object()


def edited(name, changes):
    """A fixture's JSON, with new values at dotted paths."""
    data = json.loads((FIXTURES / f"{name}.json").read_text())
    for path, value in changes.items():
        *parents, key = (int(x) if x.isdigit() else x for x in path.split("."))
        inner = data
        for parent in parents:
            inner = inner[parent]
        inner[key] = value
        if value is GONE:
            del inner[key]
    return data


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return Config.load(path)

    return load


def test_fbgemm_configs_mean_here_what_they_mean_there():
    plain = Config.load(FIXTURES / "fbgemm_plain.json")
    specs = [je.TableSpec(f"table_{at}", 1000, 16) for at in range(3)]
    features = [je.FeatureSpec(f"feature_{at}", f"table_{at}") for at in range(3)]
    assert plain == Config(specs, features, batch_size=32, bag_size=5, ids=Zipf(1.1, 2, [0.25, 0.125]))

    ranges = Config.load(FIXTURES / "fbgemm_ranges.json")
    assert [spec.dim for spec in ranges.specs] == [20, 28, 36, 44]
    batches = list(generate(ranges, 30))
    assert {int(x) for batch in batches for x in np.ravel(batch.batch_sizes)} == set(range(4, 13))
    assert all(set(lengths) == set(range(2, 8)) for _, lengths in ids_and_lengths(batches, 4))
    assert batches[0].batch_sizes.shape == (4, 2)
    assert batches[0].weights is not None


@pytest.mark.parametrize("name", FACTS["reports"])
def test_an_fbgemm_report_gives_batches_like_the_one_it_saw(name):
    config, seen = Config.load(FIXTURES / f"fbgemm_{name}.json"), FACTS["reports"][name]
    assert [(spec.rows, spec.dim) for spec in config.specs] == [(3000, 8), (701, 16)]
    assert [feature.table for feature in config.features] == ["table_0", "table_1", "table_0"]
    assert list(config.batch_size) == seen["bags"]
    np.testing.assert_allclose(np.multiply(config.batch_size, config.bag_size), seen["ids"])
    if name == "report":  # its sigma_L is 9, but only because the features differ
        assert (config.bag_spread, config.ranks) == ((0, 0, 0), None)
        for (ids, _), distinct in zip(bags_of(next(generate(config, 1)), 3), seen["distinct"], strict=True):
            assert len(set(ids)) == pytest.approx(distinct, rel=0.3)  # its fit is loose
    else:
        assert config.bag_spread == pytest.approx([np.arange(13).std()] * 3, rel=0.1)


@pytest.mark.parametrize("name", ["plain", "ranges", "report", "report_variable"])
def test_a_config_from_fbgemm_runs(name):
    config = Config.load(FIXTURES / f"fbgemm_{name}.json")
    arrays = {spec.name: np.ones((spec.rows, spec.dim), np.float32) for spec in config.specs}
    tables, batch = je.Tables.from_arrays(arrays, config.features), next(generate(config, 1))
    dims = [arrays[feature.table].shape[1] for feature in config.features]

    @jax.jit
    def total(tables, batch):
        if batch.batch_sizes is None:
            return je.lookup(tables, batch.ids, implementation="xla").sum()
        room = len(batch.ids.offsets) * max(dims)
        arguments = tables, batch.ids, batch.batch_sizes
        return je.lookup_variable_batch(*arguments, capacity=room, implementation="xla").values.sum()

    # An id outside its table would add nothing.
    assert float(total(tables, batch)) == np.dot([len(ids) for ids, _ in bags_of(batch, len(dims))], dims)


@pytest.mark.parametrize("name", STORED)
def test_stored_configs_load_and_fbgemm_ran_what_we_write(name, tmp_path):
    config, theirs = STORED[name], FACTS["ours"][f"format_2_{name}.json"]
    for version in (1, 2):
        assert Config.load(FIXTURES / f"format_{version}_{name}.json") == config
    config.save(tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == (FIXTURES / f"format_2_{name}.json").read_text()
    assert json.loads((tmp_path / "config.json").read_text()) == theirs["read"]
    tables = [next(spec for spec in config.specs if spec.name == x.table) for x in config.features]
    assert (theirs["rows"], theirs["dims"]) == ([x.rows for x in tables], [x.dim for x in tables])
    if config.ranks:
        assert np.shape(theirs["batch_sizes"]) == (len(tables), config.ranks)
    else:
        assert theirs["output"] == [config.batch_size[0], sum(x.dim for x in tables)]
    if name == "ranges":
        assert theirs["lengths"] == [2, 7]
        assert 10 <= np.min(theirs["batch_sizes"]) <= np.max(theirs["batch_sizes"]) <= 30
    # FBGEMM cannot keep to part of a table, and is given a steeper law instead.
    if name in ("plain", "vocabulary"):
        ids, _ = ids_and_lengths(generate(config, 8), len(tables))[0]
        assert theirs["distinct_in_first"] == pytest.approx(np.mean([len(set(x)) for x in ids]), rel=0.1)


def assert_fbgemm_takes(data):
    """FBGEMM's `from_dict` passes each object to a dataclass as keyword arguments."""
    objects = [("TBEDataConfig", data), ("BatchParams", data["batch_params"])]
    objects += [("PoolingParams", data["pooling_params"]), ("IndicesParams", data["indices_params"])]
    for kind, keys in objects + [("IndicesParams", x) for x in data["indices_params_list"] or []]:
        assert sorted(keys) == sorted(FACTS["arguments"][kind])
    assert not data["use_cpu"]


def test_our_entries_and_fbgemms_can_be_edited_side_by_side(load):
    text = (FIXTURES / "format_2_shared.json").read_text()
    assert_fbgemm_takes(json.loads(text))
    changed = text.replace('"B": 32', '"B": 8').replace('"use_cpu": 0', '"use_cpu": true')
    assert load(changed.encode()) == dataclasses.replace(STORED["shared"], batch_size=8)
    assert load(text.replace('"history"', '"seen"').encode()).features[2].name == "seen"
    for old, new, message in [
        ('"format": 2', '"format": 3', "`jaxembed.format` is 3"),
        ('"T": 4', '"jaxembed": {"format": 1}, "T": 4', "'jaxembed' is given 2 times"),
        ('"T": 4', '"use_cpu": true, "T": 4', "'use_cpu' is given 2 times"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(text.replace(old, new).encode())
    with pytest.raises(ValueError, match="has lost its `jaxembed` entries"):
        load(json.dumps(json.loads(text)).encode())


@st.composite
def configs(draw):
    sizes = st.tuples(st.sampled_from([1, 7, 2**31]), st.sampled_from([1, 8]))
    names = draw(st.lists(st.text(max_size=3), min_size=1, max_size=3, unique=True))
    specs = [je.TableSpec(name, *draw(sizes)) for name in names]
    read = draw(st.lists(st.sampled_from(names), min_size=1, max_size=3))
    poolings = st.sampled_from(["sum", "sqrtn", "max"])
    features = [je.FeatureSpec(f"{at}", x, draw(poolings)) for at, x in enumerate(read)]

    def each(values):
        return draw(values | st.lists(values, min_size=len(read), max_size=len(read)))

    ranks, fields = draw(st.sampled_from([None, 1, 3])), {}
    for kind, scale in [("bag", 1), ("batch", ranks or 1)]:
        if draw(st.booleans()):
            size, spread = st.integers(2, 9).map(lambda x, scale=scale: x * scale), st.integers(0, 2)
            fields[f"{kind}_distribution"] = "uniform"
        elif kind == "bag" or draw(st.booleans()):
            size, spread = st.floats(0, 99), st.floats(0 if kind == "bag" else 0.01, 99)
        else:
            size, spread = st.integers(0, 99), st.just(0)
        fields |= {f"{kind}_size": each(size), f"{kind}_spread": each(spread)}
    hitters = st.lists(st.floats(0, 0.25), max_size=4)
    exponent, support = st.just(0) | st.floats(0.01, 9), st.none() | st.integers(1, 9)
    ids = st.builds(Zipf, exponent, st.floats(0.01, 1e6), hitters, support, st.integers(0, 9))
    reuse, weighted = each(st.floats(0, 1)), draw(st.booleans())
    return Config(specs, features, ids=each(ids), reuse=reuse, weighted=weighted, ranks=ranks, **fields)


@settings(max_examples=60)
@given(config=configs())
def test_any_config_survives_its_file_and_gives_valid_batches(config, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "any.json"
    config.save(path)
    assert Config.load(path) == config == dataclasses.replace(config)
    data = json.loads(path.read_text())
    assert_fbgemm_takes(data)
    positive = [data["batch_params"]["B"], data["pooling_params"]["L"], data["indices_params"]["zipf_s"]]
    assert min(positive + (data["batch_params"]["Bs"] or [])) > 0  # or FBGEMM would refuse it
    rows = {spec.name: spec.rows for spec in config.specs}
    batches = list(generate(config, 2))
    for feature, (ids, _) in zip(config.features, ids_and_lengths(batches, data["T"]), strict=True):
        assert all(0 <= x < rows[feature.table] for x in np.concatenate(ids).tolist())
    fitted = je.workloads.fit(batches, config.specs, config.features)
    fitted.save(path)
    assert Config.load(path) == fitted


def test_the_least_file_in_the_docs_loads(load):
    (text,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/workloads.md").read_text(), re.DOTALL)
    config = load(text.encode())
    assert (config.batch_size, config.bag_size, config.ids) == ((4096,) * 4, (20,) * 4, (Zipf(1.05),) * 4)


def test_files_as_people_save_them_load_alike(load):
    text = (FIXTURES / "fbgemm_report_variable.json").read_text()
    clean, data = load(text.encode()), json.loads(text)
    for encoding in ("utf-8-sig", "utf-16"):
        assert load(text.replace("\n", "\r\n").encode(encoding)) == clean
    assert load(json.loads(text, parse_int=float)) == clean
    moved = {"Bs": data["batch_params"]["Bs"], "Ls": data["pooling_params"]["Ls"]}
    for changes in [
        moved,
        moved | {"batch_params.Bs": GONE, "pooling_params.Ls": None},
        {"embedding_specs": None},
        {"Es": None, "Ds": GONE, "use_cpu": GONE},
        {"E": data["Es"], "D": data["Ds"], "Es": None, "Ds": None, "embedding_specs": None},
        {"E": 2233.67, "max_indices": 6700, "indices_params.index_dtype": None},
    ]:
        assert load(edited("fbgemm_report_variable", changes)) == clean, changes


def test_lists_that_fbgemms_generator_ignores_are_heeded(load):
    changes = {"Es": [2, 50, 9000], "batch_params.Bs": [400, 0, 100], "pooling_params.Ls": [0.9, 3, 2.5]}
    config = load(edited("fbgemm_plain", changes))
    (small, short), _, (_, long) = bags_of(batch := next(generate(config, 1)), 3)
    assert batch.batch_sizes.tolist() == [[400], [0], [100]]
    assert set(small) == {0, 1}
    assert [short.mean(), long.mean()] == pytest.approx([0.9, 2.5], rel=0.05)


BAD_FILES = [
    ({"T": GONE}, "`T` is missing"),
    ({"T": 10**12}, "`T` must lie between"),
    ({"T": 2.5}, "`T` must be a whole"),
    ({"T": 2}, "`batch_params.Bs` has 3 entries for 2"),
    ({"E": "1000"}, "`E` must be a number"),
    ({"D": True}, "`D` must be a number"),
    ({"Es.1": 10**400}, "`Es[1]` must lie between"),
    ({"Es.2": 2999}, "`Es[2]` is 2999"),
    ({"Ds.0": 0}, "`Ds[0]` must lie between"),
    ({"Ds": 8}, "`Ds` must be a list"),
    ({"es": [1, 2, 3]}, "`es` is not a key of a TBEDataConfig; did you mean `Es`?"),
    ({"weighted": "false"}, "`weighted` must be true or false"),
    ({"max_indices": 5}, "`max_indices` is 5"),
    ({"embedding_specs.0": [3000]}, "`embedding_specs[0]` must be a pair"),
    ({"embedding_specs": []}, "`embedding_specs` is empty"),
    ({"feature_table_map": None}, "add `feature_table_map`"),
    ({"feature_table_map.1": 2}, "`feature_table_map[1]` must lie between 0 and 1"),
    ({"feature_table_map.1": 2, "embedding_specs": None}, "`feature_table_map` leaves out table 1"),
    ({"Bs": [1, 2, 3]}, "`Bs` and `batch_params.Bs` differ"),
    ({"batch_params": 512}, "`batch_params` must be an object"),
    ({"batch_params.L": 1}, "`batch_params.L` is not a key"),
    ({"batch_params.Bs": [2**27] * 3}, "402,653,184 bags, past the limit"),
    ({"batch_params.vbe_num_ranks": 0}, "`batch_params.vbe_num_ranks` must lie"),
    ({"pooling_params.Ls.0": 10**6}, "ids, past the limit"),
    ({"pooling_params.Ls.0": float("nan")}, "`pooling_params.Ls[0]` must lie"),
    ({"pooling_params.length_distribution": "poisson"}, "`pooling_params.length_distribution` must be one"),
    (
        {"pooling_params": {"L": 9, "sigma_L": 2, "length_distribution": "uniform"}},
        "`pooling_params.L` is the least and `sigma_L` the greatest",
    ),
    ({"indices_params.heavy_hitters": [0.7, 0.7]}, "`indices_params.heavy_hitters` adds up to 1.4"),
    ({"indices_params.index_dtype": "float"}, "`indices_params.index_dtype` must be one"),
    ({"indices_params_list.2.zipf_q": 0}, "`indices_params_list[2].zipf_q` must lie"),
    ({"jaxembed": {"format": 3, "new": 1}}, "`jaxembed.format` is 3, but this version reads (1, 2); upgrade"),
    ({"jaxembed": {"format": 1, "tables": ["a"]}}, "`jaxembed.tables` has 1 names for 2"),
    ({"jaxembed": {"format": 1, "reuse": [0, 2, 0]}}, "reuse[1]` must lie between 0 and 1"),
]


def test_a_bad_file_gets_an_error_that_names_the_file_and_the_key(load, monkeypatch):
    cases = [(edited("fbgemm_report", changes), message) for changes, message in BAD_FILES]
    cases += [(text, "is not JSON") for text in (b"", b'{"T": 1,}', b"\x80\x04\x95\xff", b"[" * 10**6)]
    cases += [(b"[]", "must be an object"), (b'{"T": 1, "T": 2}', "'T' is given 2 times")]
    for content, message in cases:
        with pytest.raises(ValueError, match=r"config\.json: .*" + re.escape(message)):
            load(content)
    monkeypatch.setattr(config_file, "_MAX_BYTES", 100)
    with pytest.raises(ValueError, match="past the limit of 100 bytes"):
        load(edited("fbgemm_report", {}))


def test_no_value_of_any_key_gets_past_the_checks(load):
    def paths(data, prefix):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data[:1]):
            yield f"{prefix}{key}"
            yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict | list) else ()

    for path in paths(edited("format_1_shared", {}), ""):
        key = next(x for x in reversed(path.split(".")) if not x.isdigit())
        for value in ({"x": 1}, -1, [[[]]]):
            with pytest.raises(ValueError, match=rf"`[\w.\[\]]*{key}\b"):
                load(edited("format_1_shared", {path: value}))


def test_an_edit_that_our_own_key_would_undo_is_refused(load):
    assert load(edited("format_1_plain", {"batch_params.B": 8, "E": 7})).batch_size == (8, 8)
    with pytest.raises(ValueError, match=r"`jaxembed\.batch_size` .* `batch_params\.Bs`"):
        load(edited("format_1_variable", {"batch_params.Bs.0": 800}))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"specs": SPECS[0]}, TypeError, "`specs` must be a list"),
        ({"specs": [je.TableSpec("a", 2**31 + 1, 4)]}, ValueError, "`rows of 'a'` must lie"),
        ({"features": FEATURES}, ValueError, "reads table 'item'"),
        ({"batch_size": 2.5}, ValueError, "`batch_size of 'a'` must be a whole"),
        ({"batch_size": [1, 2, 3]}, ValueError, "3 entries for 2 features"),
        ({"bag_size": {"a": 1, "B": 2}}, ValueError, "`bag_size` must have a key for each feature"),
        ({"bag_size": 2**26}, ValueError, "past the limit"),
        ({"bag_spread": 2, "bag_distribution": "uniform"}, ValueError, "from -1 to 3"),
        ({"ids": 1.05}, TypeError, "such as Zipf(1.05)"),
        ({"reuse": 20}, ValueError, "`reuse` must lie between 0 and 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        Config(**{"specs": TWINS, "batch_size": 8} | arguments)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    path = tmp_path / "new" / "config.json"
    STORED["plain"].save(path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        STORED["shared"].save(path)
    assert list(path.parent.iterdir()) == [path]
    assert Config.load(path) == STORED["plain"]
