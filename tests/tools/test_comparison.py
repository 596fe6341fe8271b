"""The commands in benchmarks/, which compare jaxembed with other libraries."""

import argparse
import importlib
import json
import os
import pickle
import statistics
import sys
import types
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from helpers import run_python

from benchmarks import chart, comparison
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import Benchmark, Contender
from jaxembed.tools.bench.timing import Measurement, Skipped


@pytest.fixture
def in_threads(monkeypatch):
    """Threads start sooner than processes. They share one module, so only one contender can be prepared."""
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("gc.collect", int)  # which is slow after other tests


@pytest.fixture
def tiny(tmp_path):
    """Runs a command. Returns its results by problem, measure, contender and variant, and what it printed."""

    def run(module, *options, returncode=0):
        output = tmp_path / "results.json"
        printed = run_python(
            "-m", module, "--tiny", "--output", output, *options, returncode=returncode
        ).stdout
        rows = json.loads(output.read_text())["results"]
        assert all(row["wall_ms"] > 0 and f"{row['problem']}, {row['measure']} " in printed for row in rows)
        keys = ("problem", "measure", "contender", "variant")
        return {tuple(row[key] for key in keys if row[key]): row for row in rows}, printed

    return run


@pytest.mark.slow
def test_the_benchmark_writes_json_and_a_table(tiny):
    others, contenders = ["adam", "learned", "variable", "sequence"], ["jaxembed", "plain-jax", "sharded"]
    found, printed = tiny("benchmarks", "--workloads", "narrow", *others, "--contenders", *contenders)
    headline = {("narrow", x, name) for x in ("lookup", "step", "step_with_loss") for name in contenders}
    assert set(found) == headline | {(name, x, "jaxembed") for name in others for x in ("lookup", "step")}
    assert "Over plain-jax" in printed


@pytest.mark.slow
def test_the_jagged_benchmark_checks_and_times_its_ops(tiny):
    ops = ["jagged_dense_bmm", "jagged_index_select"]
    found, _ = tiny("benchmarks.jagged", "--shapes", "even", "--ops", *ops, "--contenders", "jaxembed")
    assert list(found) == [
        (f"{op}, even", x, "jaxembed") for op in ops for x in ("forward", "forward_backward")
    ]


@pytest.mark.slow
def test_the_quantization_benchmark_checks_and_times_its_ops(tiny):
    options = ["--formats", "mx4", "int4", "--workloads", "dlrm", "--contenders", "jaxembed"]
    found, _ = tiny("benchmarks.quantized", *options)
    assert [key[0] for key in found] == ["mx4", "mx4", "int4", "int4", "dlrm, int4"]
    assert found["mx4", "quantize", "jaxembed"]["least_bytes"] == 64 * 4 * (32 * 4 + 17)


@pytest.mark.slow
def test_the_sparse_benchmark_checks_and_times_its_ops(tiny):
    found, _ = tiny("benchmarks.sparse", "--workloads", "zipf", "--contenders", "xla")
    assert list(found) == [
        (f"{op}, zipf", "forward", "xla") for op in ("permute", "bucketize", "select", "regroup")
    ]


@pytest.mark.slow
def test_the_whole_model_benchmark_checks_and_times_its_loops(tiny):
    found, _ = tiny("benchmarks.model", "--contenders", "jaxembed")
    for source in ("arrays", "parquet"):
        nnx, jit = (found[source, "step", "jaxembed", loop]["loss"] for loop in ("NNX", "jax.jit"))
        assert nnx == pytest.approx(jit, abs=1e-3)


@pytest.mark.slow
def test_the_offload_benchmark_checks_and_times_its_steps(tiny):
    step = tiny("benchmarks.offload", "--contenders", "jaxembed")[0]["zipf", "step", "jaxembed"]
    assert 0 < step["hit_rate"] < 1
    assert step["bytes_in"] == step["bytes_out"] > 0  # so the cache was full


@pytest.mark.slow
def test_the_managed_benchmark_checks_and_times_its_steps(tiny):
    found, _ = tiny("benchmarks.managed", "--states", "full", "--contenders", "jaxembed")
    step = found["full", "step", "jaxembed"]
    assert step["admissions"] == step["evictions"] > 0


@pytest.mark.slow
def test_the_cpu_benchmark_keeps_its_results_when_fbgemm_cannot_start(tiny):
    options = ["--workloads", "uniform", "--threads", 1, "--fbgemm-python", "false"]
    found, printed = tiny(
        "benchmarks.cpu", *options, "--contenders", "jaxembed", "fbgemm", "nnx", returncode=1
    )
    trained = {("uniform", x, name) for x in ("lookup", "step") for name in ("jaxembed", "nnx")}
    assert set(found) == trained | {(f"uniform, {x}", "lookup", "jaxembed") for x in ("int8", "int4")}
    assert "Over nnx" in printed and "FAILED: uniform, fbgemm" in printed


def test_the_packing_benchmark_checks_and_times_its_cases():
    printed = run_python("-m", "benchmarks.packing", "--batch-size", 4).stdout
    assert "| Hashed int64 arrays | 856 |" in " ".join(printed.split())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_checkpoint_benchmark_runs():
    assert "| `restore` " in run_python("-m", "benchmarks.checkpoint", "--gib", 0.001).stdout


@pytest.mark.parametrize("package", ["", ".jagged", ".model", ".offload", ".quantized", ".sparse"])
def test_contenders_can_be_sent_to_a_process_and_fbgemms_side_imports(package, monkeypatch):
    """PyTorch and FBGEMM are replaced by mocks, so this finds only broken names of our own."""
    contenders = importlib.import_module(f"benchmarks{package}.command").CONTENDERS
    pickle.dumps([(contender.prepare, contender.describe) for contender in contenders.values()])
    parts = ["sll", "split_embedding_configs", "triton", "triton.jagged"]
    for name in ("torch", "fbgemm_gpu", *(f"fbgemm_gpu.{part}" for part in parts)):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    module, function = contenders["fbgemm"].prepare.args[0].split(":")
    assert callable(getattr(importlib.import_module(module), function))


def contender(solve, implementation=None, **options):
    """`solve` takes a problem's name, and returns its findings."""
    description = {"device": "abacus", "versions": {}}
    return Contender(lambda problem: lambda: solve(problem.name), implementation, description.copy, **options)


def step(device_ms, wall_ms=9.0, variant=None):
    return Measurement("step", {"device_ms": device_ms, "wall_ms": wall_ms}, variant)


@pytest.fixture
def compare(tmp_path, monkeypatch, in_threads):
    def run(contenders, names="abc", serial=True, **options):
        flags = {
            "serial": serial,
            "tiny": False,
            "json": False,
            "chart": None,
            "output": tmp_path / "out.json",
        }
        problems = {name: types.SimpleNamespace(name=name, least_bytes=dict) for name in names}
        benchmark = Benchmark("tbe", contenders, problems, **options)
        comparison.compare(benchmark, argparse.Namespace(contenders=list(contenders), **flags))

    monkeypatch.setattr("os.cpu_count", lambda: 16)
    return run


def test_a_failure_is_reported_and_loses_no_other_result(tmp_path, capsys, compare):
    def solve(name):
        assert name != "b", "wrong lookup"
        return [step(1.0), Skipped("no such kernel")]

    broken = Contender(
        lambda _: 1 / 0, describe=contender(solve).describe, accepts=lambda name, _: name == "a"
    )
    with pytest.raises(SystemExit, match="listed above: 2"):
        compare(
            {"broken": broken, "ours": contender(solve), "absent": contender(solve, unavailable="not here")}
        )
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["problem"] for row in results["results"]] == ["a", "c"]
    assert [x["reason"].split(":")[0] for x in results["failed"]] == ["ZeroDivisionError", "AssertionError"]
    printed = capsys.readouterr().out
    assert "FAILED: b, ours: AssertionError: wrong lookup" in printed
    assert "Skipped: absent: not here" in printed and "Skipped: c, ours: no such kernel" in printed


@pytest.mark.parametrize(("clock", "ratios"), [("device_ms", ["3.00x", "0.75x"]), ("wall_ms", ["2.00x"] * 2)])
def test_speedups_are_over_the_fastest_variant_of_a_baseline(capsys, compare, clock, ratios):
    ours = contender(lambda name: [step({"zipf": 1.0, "dlrm": 4.0}[name], 4.0)], "auto")
    theirs = contender(lambda _: [step(3.0, 9.0, "cuda"), step(5.0, 8.0, "triton")])
    compare({"jaxembed": ours, "fbgemm": theirs}, ["zipf", "dlrm"], clock=clock)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines if ", step  jaxembed" in line] == ratios
    assert lines[-1].endswith(f"step: jaxembed over fbgemm: {'1.50x' if clock == 'device_ms' else '2.00x'}")


def test_what_runs_out_of_memory_on_a_shared_gpu_runs_again_alone(tmp_path, compare):
    timed = []

    def solve(name):
        timed.append(name)
        if name == "c" or timed == ["a"]:
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return [step(1.0)]

    with pytest.raises(SystemExit, match="listed above: 1"):
        compare({"only": contender(solve, processes=2)}, serial=False)
    assert timed == ["a", "c", "b", "a", "c"]  # the first process has "a" and "c"
    assert [row["problem"] for row in json.loads((tmp_path / "out.json").read_text())["results"]] == [
        "a",
        "b",
    ]


def results_with(ours, theirs, **inputs):
    rows = [
        {"problem": name, "measure": "step", "contender": contender, "device_ms": time}
        for contender, times in (("jaxembed", ours), ("fbgemm", theirs))
        for name, time in zip(HEADLINE, times, strict=False)
    ]
    about = {"device": "<$abacus$>", "versions": {"fbgemm-gpu": "0"}, "inputs": inputs}
    return {"format": 1, "benchmark": "tbe", "results": rows} | about


def test_the_headline_chart_shows_the_results_losses_included(tmp_path):
    ours, theirs = [1, 2, 4, 1, 1], [3, 3, 2, 1, 8]
    chart.draw(results_with(ours, theirs), tmp_path / "chart.svg")
    title = ElementTree.parse(tmp_path / "chart.svg").find("{*}title").text
    assert f"{statistics.geometric_mean([3, 1.5, 0.5, 1, 8]):.2f}" in title
    text = (tmp_path / "chart.svg").read_text()
    assert "4.00  (0.50" in text
    assert "#ffffff" not in text


@pytest.mark.parametrize(
    "results",
    [
        [],
        results_with([1] * 5, [1] * 4),
        results_with([None] * 5, [1] * 5),
        results_with([1] * 5, [1] * 5, scale="tiny"),
    ],
)
def test_the_headline_chart_needs_a_whole_run_on_a_gpu(tmp_path, results):
    with pytest.raises(ValueError, match="python -m benchmarks"):
        chart.draw(results, tmp_path / "chart.svg")
    assert not list(tmp_path.iterdir())
