"""Fitting a config to batches, and the recorder that does so in a pipeline."""

import copy
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from workload_cases import FEATURES, SPECS, STORED, TWINS, bags_of, distinct_share, ids_and_lengths

import jaxembed as je
from jaxembed.tables.cache_slots import SlotIds
from jaxembed.tools.bench.catalog import HEADLINE, VARIANTS, WORKLOADS
from jaxembed.workloads import Batch, Config, Recorder, Zipf, fit, generate, replay

LAWS = {
    "uniform": Zipf(0),
    "mild": Zipf(0.5),
    "usual": Zipf(1.05),
    "shifted": Zipf(1.5, 50),
    "steep": Zipf(2),
    "hitters": Zipf(0, hitters=[0.3, 0.2, 0.1]),
    "plateau": Zipf(1, hitters=[0.008] * 100),
}
PAIR = je.KeyedJagged.from_dict({"a": [[1, 2], []], "b": [[3], [4]]})


def errors(config, batches, count=8):
    """By how much a config's batches differ from these in their share of distinct rows: for each feature,
    and then for each table."""

    def shares(batches):
        ids = [x for x, _ in ids_and_lengths(batches, len(config.features))]
        for spec in config.specs:
            readers = [x for x, f in zip(ids, config.features, strict=False) if f.table == spec.name]
            ids += [list(map(np.concatenate, zip(*readers, strict=True)))] * (len(readers) > 1)
        return np.array([distinct_share(x) or 1 for x in ids])

    return np.abs(shares(generate(config, count, seed=99)) / shares(batches) - 1)


def recorded(folder, batches, specs, features=None):
    recorder = Recorder(folder, specs, features, window=len(batches))
    for batch in batches:
        recorder.record(*batch)
    return Config.load(recorder.folder / "config_00000000.json")


@pytest.mark.parametrize("reuse", [0, 0.4])
@pytest.mark.parametrize("law", LAWS)
def test_recording_generated_batches_recovers_their_config(law, reuse, tmp_path):
    specs = [je.TableSpec(f"{rows}", rows, 8) for rows in (1, 3, 50, 5000, 10**6, 2**31)]
    bags = {"bag_size": [1, 0.5, 2, 8, 12.5, 8], "bag_spread": [0, 0, 3, 0, 6, 12]}
    config = Config(specs, batch_size=1024, **bags, ids=LAWS[law], reuse=reuse)
    batches = list(generate(config, 4))
    found = recorded(tmp_path, batches, specs)
    assert (found.specs, found.features, found.batch_size) == (config.specs, config.features, (1024,) * 6)
    assert (found.ranks, found.weighted) == (None, False)
    assert found.bag_size == pytest.approx(config.bag_size, rel=0.06)
    assert found.bag_spread == pytest.approx(config.bag_spread, rel=0.06)
    assert errors(found, batches, 4).max() < 0.1
    if law != "steep":  # which reads too few rows to tell
        assert found.reuse[-2:] == pytest.approx([reuse] * 2, abs=0.04)
    assert reuse or not any(found.reuse)
    if law == "uniform":
        assert set(found.ids) == {Zipf(0)}
    if law == "usual":
        assert found.ids[-1].exponent == pytest.approx(1.05, abs=0.02)
    if law == "hitters":
        assert found.ids[-1].hitters == pytest.approx([0.3, 0.2, 0.1], abs=0.015)


def test_variable_batches_and_empty_features_are_recovered(tmp_path):
    sizes = {"batch_size": [1000, 301, 2000, 0], "batch_spread": [60, 0, 200, 0], "bag_size": [3, 0, 2, 1]}
    config = Config(SPECS, FEATURES, ranks=4, **sizes, ids=Zipf(1.05), reuse=[0.5, 0, 0, 0], weighted=True)
    batches = list(generate(config, 40))
    found = recorded(tmp_path, batches, SPECS, FEATURES)
    assert (found.ranks, found.weighted, found.bag_size) == (4, True, (3, 0, 2, 0))
    assert found.batch_size == pytest.approx(config.batch_size, rel=0.1)
    assert found.batch_spread == pytest.approx(config.batch_spread, rel=0.15)
    assert found.reuse == pytest.approx(config.reuse, abs=0.08)
    assert errors(found, batches, 20).max() < 0.1


ROWS, SIZE = 10**7, 8192
FOREIGN = {
    "numpy_zipf": lambda rng: rng.zipf(1.2, SIZE) % ROWS,
    "lognormal": lambda rng: rng.lognormal(6, 2, SIZE),
    "geometric": lambda rng: rng.geometric(0.003, SIZE),
    "few_of_many": lambda rng: rng.integers(300, size=SIZE) * 1000,
    "some_of_many": lambda rng: rng.integers(6000, size=SIZE),
    "hot_and_cold": lambda rng: rng.integers(np.where(rng.random(SIZE) < 0.8, 500, ROWS)),
    "sessions": lambda rng: rng.integers(ROWS, size=SIZE // 8).repeat(8),
    "counter": lambda rng: rng.integers(ROWS - SIZE) + np.arange(SIZE),
    "same_every_time": lambda rng: np.arange(SIZE) // 2,
    "constant": lambda rng: np.full(SIZE, 7),
    "mostly_missing": lambda rng: rng.integers(ROWS, size=SIZE) * (rng.random(SIZE) < 0.02),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_ids_of_other_distributions_keep_their_share_of_distinct_rows(name):
    rng = np.random.default_rng(0)
    ids = [je.KeyedJagged.from_dict({"a": FOREIGN[name](rng).astype(int) % ROWS}) for _ in range(4)]
    assert errors(fit(ids, [je.TableSpec("a", ROWS, 4)]), list(map(Batch, ids))).max() < 0.1


@pytest.mark.parametrize("shifts", [(0, 0, 0), (0, 30, 0), (0, 3000, 6000), (0, 300_000, 600_000)])
@pytest.mark.parametrize("name", ["lognormal", "some_of_many"])
def test_features_of_one_table_have_as_many_rows_in_common(name, shifts):
    rng, keys = np.random.default_rng(0), dict(zip("abc", shifts, strict=True))
    ids = [{key: (FOREIGN[name](rng).astype(int) + x) % ROWS for key, x in keys.items()} for _ in range(2)]
    batches = [Batch(je.KeyedJagged.from_dict(x)) for x in ids]
    config = fit(batches, [je.TableSpec("t", ROWS, 4)], [je.FeatureSpec(key, "t") for key in keys])
    assert errors(config, batches, 2).max() < 0.1


@pytest.mark.parametrize(
    "name", [x if x == "small" else pytest.param(x, marks=pytest.mark.slow) for x in HEADLINE | VARIANTS]
)
def test_the_benchmarks_workloads_are_recovered(name):
    workload = WORKLOADS[name]
    specs = [je.TableSpec(f"{at}", *x) for at, x in enumerate(zip(workload.rows, workload.dims, strict=True))]
    drawn = [workload.draw(seed) for seed in range(4)]
    batches = [
        Batch(je.Jagged(x.ids, x.offsets), x.weights, x.sizes if workload.ranks else None) for x in drawn
    ]
    config = fit(batches, specs)
    assert config.bag_size == pytest.approx(workload.bag_sizes, rel=0.05)
    assert np.mean(config.batch_size) == pytest.approx(workload.batch_size, rel=0.1 * bool(workload.ranks))
    assert (config.ranks or 0, config.weighted, max(config.reuse)) == (workload.ranks, workload.weighted, 0)
    assert errors(config, batches, 4).max() < 0.1


def test_keys_are_matched_by_name_and_padding_and_bad_ids_are_left_out(tmp_path):
    values = [77, 5, 5, 5, -1, 1000, 6, 7, 8, 9, 9, 77]
    ids = je.KeyedJagged(["b", "other", "a"], values, [1, 2, 6, 6, 8, 9, 11], padded=True)
    reports = []
    recorder = Recorder(tmp_path, TWINS, window=1, keep_batches=True, callback=reports.append)
    config = recorder.record(ids, np.arange(12.0))
    assert (config.batch_size, config.bag_size, config.bag_spread) == ((2, 2), (1.5, 2.5), (0, 1.5))
    assert json.loads(json.dumps(reports)) == [
        {
            "batch": 0,
            "batches": 1,
            "path": str(tmp_path / "run_0/config_00000000.json"),
            "features": {
                "a": {"bags": 2, "ids": 3, "distinct_rows": 2, "bad_ids": 0},
                "b": {"bags": 2, "ids": 5, "distinct_rows": 1, "bad_ids": 1},
            },
        }
    ]
    (kept,) = replay(recorder.folder)
    assert (kept.ids.keys, kept.ids.offsets.tolist()) == (("a", "b"), [0, 1, 3, 4, 8])
    assert kept.ids.values.tolist() == [8, 9, 9, 5, 5, 5, -1, 1000]
    assert kept.weights.tolist() == [8, 9, 10, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", STORED)
def test_kept_batches_replay_as_they_were(name, tmp_path):
    config = STORED[name]
    batches = list(generate(config, 3))
    recorder = Recorder(tmp_path, config.specs, config.features, window=3, keep_batches=True)
    *_, found = (recorder.record(*batch) for batch in batches)
    jax.tree.map(np.testing.assert_array_equal, list(replay(recorder.folder)), batches)
    assert fit(replay(recorder.folder), config.specs, config.features) == found


def test_reports_follow_the_interval_and_describe_their_own_window(tmp_path):
    reports = []
    recorder = Recorder(tmp_path, TWINS[:1], interval=5, window=3, start=2, stop=14, callback=reports.append)
    returned = [recorder.record(je.Jagged.from_lists([[0] * size])) for size in range(20)]
    assert {at: x.bag_size for at, x in enumerate(returned) if x} == {4: (3,), 9: (8,), 13: (12.5,)}
    assert [(x["batch"], x["batches"]) for x in reports] == [(2, 3), (7, 3), (12, 2)]
    assert sorted(map(str, recorder.folder.iterdir())) == [x["path"] for x in reports]
    assert recorder.flush() is None


@pytest.mark.parametrize(("dtype", "last"), [(np.uint8, 255), (np.int16, -1), (np.uint32, -(2**31))])
def test_ids_of_any_integer_type(dtype, last, tmp_path):
    ids = je.Jagged(np.array([200, 3, 200, -1]).astype(dtype), [0, 1, 3, 4])
    reports, specs = [], [je.TableSpec("a", 2**31, 4)]
    recorder = Recorder(tmp_path, specs, window=1, keep_batches=True, callback=reports.append)
    recorder.record(ids)
    counts = {"bags": 3, "ids": 4, "distinct_rows": 2 + (last >= 0), "bad_ids": last < -1}
    assert reports[0]["features"]["a"] == counts
    assert next(replay(recorder.folder)).ids.values.tolist() == [200, 3, 200, last]


def test_batches_without_ids_or_without_samples():
    config = fit([je.Jagged.from_lists([[]] * 6), je.Jagged.from_lists([])], TWINS)
    assert config == Config(TWINS, batch_size=3, bag_size=0)
    assert [(len(ids), len(bags)) for ids, bags in bags_of(next(generate(config, 1)), 2)] == [(0, 3)] * 2


def test_restarts_forks_and_threads_overwrite_nothing(tmp_path, monkeypatch):
    def run(_):
        recorder = Recorder(tmp_path / "deep/folder", TWINS, interval=1, keep_batches=True)
        recorder.record(PAIR)
        return recorder

    with ThreadPoolExecutor(4) as threads:
        recorders = list(threads.map(run, range(4)))
        list(threads.map(recorders[0].record, [PAIR] * 7))
    assert len({recorder.folder for recorder in recorders}) == 4
    assert len(list(recorders[0].folder.iterdir())) == 16
    copy.deepcopy(recorders[0]).record(PAIR)  # as a worker process is given one
    monkeypatch.setattr("os.getpid", lambda: -1)
    recorders[0].record(PAIR)
    assert [len(list(x.iterdir())) for x in tmp_path.glob("deep/folder/run_[45]")] == [2, 2]


def test_a_full_disk_leaves_no_half_written_file_and_loses_no_report(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    recorder = Recorder(tmp_path, TWINS, interval=1, keep_batches=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full)
        recorder.record(PAIR)
    assert not list(recorder.folder.iterdir())
    recorder.record(PAIR)
    names = sorted(path.name for path in recorder.folder.iterdir())
    assert names == ["batch_00000001.npz", "config_00000000.json", "config_00000001.json"]


def test_misuse(tmp_path):
    recorder, plain = Recorder(tmp_path, TWINS, window=99), je.Jagged.from_lists([[1], [2], [3]])
    slots = SlotIds.tree_unflatten((PAIR.keys, (tuple(TWINS),)), (PAIR.values, PAIR.offsets, ()))
    recorder.record(PAIR)
    (tmp_path / "file").touch()
    for call, error, message in [
        (lambda: jax.jit(recorder.record)(PAIR), TypeError, "outside jit"),
        (lambda: recorder.record(Batch(PAIR)), TypeError, "record(*batch)"),
        (lambda: recorder.record({"a": [1]}), TypeError, "KeyedJagged.from_dict"),
        (lambda: recorder.record(slots), TypeError, "before TableCache.load"),
        (lambda: recorder.record(je.Jagged.from_lists([[1.5], [2.0]])), TypeError, "must be integers"),
        (lambda: recorder.record(PAIR, None, [2, 2]), TypeError, "Leave out `batch_sizes`"),
        (lambda: recorder.record(PAIR, [1.0]), ValueError, "one weight per id"),
        (
            lambda: recorder.record(je.KeyedJagged.from_dict({"a": [1]})),
            ValueError,
            "no key for the features ['b']",
        ),
        (lambda: recorder.record(plain), ValueError, "not a multiple of the 2 features"),
        (lambda: recorder.record(plain, None, [1, 2]), ValueError, "has 1 ranks, but had none"),
        (lambda: Recorder(tmp_path, TWINS, interval=0), ValueError, "`interval` must be at least 1"),
        (lambda: Recorder(tmp_path, TWINS, stop=-1), ValueError, "`stop` must be at least 1"),
        (lambda: Recorder(tmp_path, TWINS, callback="log"), TypeError, "`callback` must be a function"),
        (lambda: Recorder(tmp_path / "file", TWINS), NotADirectoryError, "pass a folder"),
        (lambda: Recorder("gs://bucket/runs", TWINS), ValueError, "pass a local path"),
        (lambda: fit(PAIR, TWINS), TypeError, "pass [batch]"),
        (lambda: fit(itertools.repeat(PAIR, 0), TWINS), ValueError, "`batches` is empty"),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            call()
    assert recorder.flush() == fit([PAIR], TWINS)
