"""`jaxembed bench`, run as a user would, and the checks and the timing behind it."""

import dataclasses
import importlib.util
import json
import time
import tracemalloc
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed.tools import cli
from jaxembed.tools.bench import catalog, device, sources, timing
from jaxembed.tools.bench.tbe.problem import EPS, LR, TbeProblem
from jaxembed.workloads import Config, Recorder

SPECS = [je.TableSpec("a", 7, 4), je.TableSpec("unread", 3, 4), je.TableSpec("b", 30, 6)]
POOLINGS = {"a1": "sum", "b1": "mean", "a2": "sqrtn", "b2": "weighted_mean"}
FEATURES = [je.FeatureSpec(name, name[0], pooling) for name, pooling in POOLINGS.items()]
SMALL = ["--tables", 2, "--rows", 50, "--dim", 5, "--batch-size", 8, "--bag-size", 3]


@pytest.fixture
def bench(capsys, monkeypatch):
    """Gives the JSON, and all that was printed."""
    monkeypatch.setattr(timing, "_HOST_ROUND_S", 0)
    monkeypatch.setattr("gc.collect", int)  # which is slow after other tests

    def run(*options, fails=False):
        try:
            cli.main(["bench", *map(str, options), "--json"])
        except SystemExit as stop:
            assert fails and stop.code, stop.code
        else:
            assert not fails
        printed = capsys.readouterr()
        return json.loads(printed.out.splitlines()[-1]), printed

    return run


def timed(result):
    assert all(row["wall_ms"] > 0 for row in result["results"])
    return [f"{row['problem']} {row['measure']}" for row in result["results"]]


def test_a_config_is_timed_and_drawn(bench, tmp_path):
    config, chart = tmp_path / r"$\nonsense$ <b>--.json", tmp_path / "chart.svg"
    Config(SPECS[:2], FEATURES[::2], batch_size=8, bag_size=[3, 1], weighted=True).save(config)
    result, printed = bench("tbe", "--config", config, "--chart", chart, "--output", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == result
    assert {(row["contender"], row["implementation"]) for row in result["results"]} == {("jaxembed", "auto")}
    assert (result["format"], result["benchmark"], result["failed"]) == (1, "tbe", [])
    assert timed(result) == ["tables lookup", "tables step", "tables step_with_loss"]
    assert result["inputs"].items() >= {"tables": 2, "features": 2, "rows": 10, "bags": 16, "ids": 32}.items()
    # Ids and weights, offsets, the output, and each row that is read.
    assert result["results"][0]["least_bytes"] == 4 * (
        64 + 17 + 16 * 4 + result["inputs"]["distinct_rows"] * 4
    )
    assert "100%" in printed.err and "tables, step " in printed.out
    assert config.name in ElementTree.parse(chart).find("{*}title").text


def test_recorded_batches_are_replayed_as_they_were(bench, tmp_path):
    recorder = Recorder(tmp_path, [SPECS[0], SPECS[2]], interval=2, keep_batches=True)
    recorder.record(je.KeyedJagged.from_dict({"b": [[1]], "a": [[]]}))
    recorder.record(je.KeyedJagged.from_dict({"b": [[9, 9], [-1]], "a": [[7], [2, 3, 2]]}))
    (config,) = recorder.folder.glob("*.json")
    options = ["--config", config, "--replay", recorder.folder, "--ops", "permute", "bucketize"]
    result, printed = bench("sparse", *options)
    assert result["inputs"].items() >= {"bags": 4, "ids": 7, "distinct_rows": 3, "bad_ids": 1}.items()
    assert timed(result) == ["permute forward"]
    assert "14.3% of the ids lie outside" in printed.out and "Skipped: bucketize" in printed.out


def test_a_jagged_op_is_timed_with_its_gradient(bench):
    result, _ = bench("jagged", "--ops", "jagged_sum", "--batch-size", 4, "--max-length", 5, "--dim", 3)
    assert timed(result) == ["jagged_sum forward", "jagged_sum forward_backward"]


def test_a_wrong_result_is_not_timed_and_the_others_are(bench, monkeypatch):
    right = je.ops.dequantize_mx4
    monkeypatch.setattr(je.ops, "dequantize_mx4", lambda *args, **options: 2 * right(*args, **options))
    result, printed = bench("quantize", "--formats", "mx4", "int4", *SMALL, fails=True)
    assert timed(result) == ["int4 quantize", "int4 dequantize", "int4 tables lookup"]
    assert [x["problem"] for x in result["failed"]] == ["mx4"]
    assert "FAILED: mx4, jaxembed: AssertionError: wrong round trip" in printed.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["tbe"],
        ["jagged"],
        ["quantize"],
        ["sparse"],
        ["tbe", "--workload", "sequence", "--max-rows", 100, "--batch-size", 4, "--dtype", "bfloat16"],
        [
            "tbe",
            "--rows",
            3,
            "1e3",
            "--dim",
            1,
            7,
            "--ranks",
            3,
            "--batch-spread",
            9,
            "--optimizer",
            "adagrad",
        ],
        ["tbe", *SMALL, "--zipf", 2, "--reuse", 0.5, "--bag-spread", 3, "--weighted", "--optimizer", "sgd"],
        [
            "tbe",
            *SMALL,
            "--tables",
            1,
            "--rows",
            2,
            "--bag-size",
            500,
            "--batch-size",
            2000,
            "--optimizer",
            "sgd",
        ],
        ["quantize", *SMALL, "--ranks", 2, "--weighted", "--implementation", "auto", "xla"],
    ],
    ids=str,
)
def test_the_defaults_and_other_flags_run(bench, options):
    result, _ = bench(*options)
    assert len(timed(result)) >= 3 and not result["skipped"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "required"),
        ("tbe --config missing.json", "missing.json"),
        ("tbe --replay .", "Add --config"),
        ("tbe --workload zipf --dim 8 --weighted", "--workload already settles --dim, --weighted"),
        ("tbe --rows 5 6 --dim 1 2 3", "--rows has 2 values for 3 tables"),
        ("tbe --rows 2.5", "whole number from 1 up"),
        ("tbe --rows 1e9 --dim 1", "past the limit"),
        ("tbe --bag-size nan", "`bag_size[0]` must lie between"),
        ("tbe --rows 5 --bag-size 0", "no ids"),
        ("tbe --workload variable --max-rows 9 --batch-size 2", "no ids"),
        ("tbe --zipf -1", "`--zipf` must lie between"),
        ("tbe --rows 2e8 --dim 65536", "can be used. Lower --max-rows or --batch-size."),
        ("tbe --workload zipf --batch-size 1e15", "Lower --max-rows or --batch-size."),
        ("quantize --rows 2e8 --dim 65536", "Lower --max-rows"),
        ("sparse --dim 65536 --batch-size 1e7 --bag-size 1", "Lower --batch-size"),
        ("sparse --ranks 2", "one batch size"),
        ("jagged --max-length 500000", "Lower --batch-size, --max-length or --dim."),
        ("jagged --max-length 8 --median-length 9", "above --max-length"),
        ("tbe --chart chart.bmp", "must end in .png"),
        ("tbe --chart missing/chart.png", "create it first"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_allocated(
    capsys, monkeypatch, tmp_path, options, message
):
    monkeypatch.chdir(tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(SystemExit) as stop:
            cli.main(["bench", *options.split()])
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    printed = capsys.readouterr()
    assert message in printed.err + str(stop.value)
    assert not printed.out


@pytest.mark.parametrize("command", ["tbe", "quantize"])
def test_max_pooling_is_refused_by_name(tmp_path, command):
    Config(SPECS, [je.FeatureSpec("a", "a", "max")], batch_size=8).save(tmp_path / "config.json")
    with pytest.raises(SystemExit, match='pooling="max"'):
        cli.main(["bench", command, "--config", str(tmp_path / "config.json")])


def test_scratch_counts_towards_what_must_fit(bench, monkeypatch):
    work = catalog.HEADLINE["uniform"].resized(10, 4)
    monkeypatch.setattr(device, "device_bytes", lambda: TbeProblem(work).footprint.device + 1)
    result, _ = bench("tbe", "--workload", "uniform", "--max-rows", 10, "--batch-size", 4, fails=True)
    assert not result["results"] and "Lower --max-rows" in result["failed"][0]["reason"]


def test_a_chart_without_matplotlib_is_refused_at_once(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(SystemExit):
        cli.main(["bench", "tbe", "--chart", str(tmp_path / "chart.png")])
    assert "install the `plot` extra" in capsys.readouterr().err


def step_by_loops(problem, config):
    """The flat output of the first batch, and the tables after a step on it."""
    batch, optimizer = problem.batches[0], problem.workload.optimizer
    tables = {
        x.name: problem.values(np.arange(x.rows)[:, None] + problem.first_row(at), np.arange(x.dim))
        for at, x in enumerate(config.specs)
    }
    owners = [(at, rank, n) for (at, rank), size in np.ndenumerate(batch.sizes) for n in range(size)]
    order = (lambda at, rank, n: (rank, at, n)) if config.ranks else (lambda at, _, n: (n, at))
    output, gradients = [], {name: np.zeros_like(table) for name, table in tables.items()}
    for bag in sorted(range(len(owners)), key=lambda bag: order(*owners[bag])):
        feature, span = config.features[owners[bag][0]], slice(*batch.offsets[bag : bag + 2])
        ids, table = batch.ids[span], tables[feature.table]
        weights = batch.weights[span].astype(float) if config.weighted else np.ones(len(ids))
        divisors = {
            "sum": 1,
            "mean": len(ids),
            "weighted_mean": sum(weights),
            "sqrtn": sum(weights**2) ** 0.5,
        }
        weights = weights / (divisors[feature.pooling] or 1)
        cotangent = problem.cotangent[len(output) :][: table.shape[1]]
        np.add.at(gradients[feature.table], ids, np.outer(weights, cotangent))
        output += list(weights @ table[ids])
    for name, g in gradients.items():
        squares = (g**2).mean(1, keepdims=True) if optimizer == "rowwise_adagrad" else g**2
        tables[name] -= LR * g / (1 if optimizer == "sgd" else squares**0.5 + EPS)
    return np.array(output), list(tables.values())


@given(
    st.sampled_from(list(catalog.OPTIMIZERS)), st.booleans(), st.sampled_from([None, 1, 3]), st.integers(2, 9)
)
def test_the_checks_pass_a_right_step_and_catch_a_wrong_one(optimizer, weighted, ranks, batch):
    sizes = {"batch_size": batch, "bag_size": [2, 0, 3, 2], "bag_spread": [1, 0, 2, 0], "ranks": ranks}
    config = Config(SPECS, FEATURES, weighted=weighted, batch_spread=ranks or 0, **sizes)
    problem = TbeProblem(dataclasses.replace(sources.from_config(config), optimizer=optimizer))
    output, tables = step_by_loops(problem, config)
    problem.check_output(output)
    problem.check_update(lambda table, rows: tables[table][rows])
    for wrong in (output * 1.01, output * np.nan):
        with pytest.raises(AssertionError, match="wrong lookup"):
            problem.check_output(wrong)
    with pytest.raises(AssertionError, match="wrong update"):
        problem.check_update(lambda table, rows: tables[table][rows] + LR / 10)


def test_the_extreme_workloads_have_the_shapes_that_they_are_named_for():
    work = catalog.WORKLOADS["one-id"].resized(None, 8)
    assert work.distinct_rows(work.draw(0)).tolist() == [1] * 16
    lengths = np.sort(np.diff(catalog.WORKLOADS["one-long-bag"].draw(0).offsets))
    assert (len(lengths), *lengths[-2:]) == (8192, 64, 50_000)


def test_device_time_is_the_median_call():
    kernels = [timing.Kernel(at, "k", ms) for at, ms in enumerate([1, 2, 1, 3, 9, 9])]
    assert timing.per_call(kernels, 3) == 4


def test_a_slow_call_on_the_host_is_repeated_less_and_still_meets_new_inputs(monkeypatch):
    numbers = []
    monkeypatch.setattr(time, "perf_counter", lambda: len(numbers) * 2.0)  # each call takes two seconds
    assert timing.measure_on_host(numbers.append, 30)["wall_ms"] == 2000
    assert numbers[2:] == list(range(12))
