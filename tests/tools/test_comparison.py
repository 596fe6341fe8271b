"""The commands in benchmarks/, which compare jaxembed with others."""

import argparse
import json
import os
import statistics
import sys
import types
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

from benchmarks import chart, command, report
from benchmarks.sparse import command as sparse_command
from jaxembed.tools.bench.catalog import HEADLINE


@pytest.fixture
def in_threads(monkeypatch):
    """Is quicker than processes. They share one module, so each contender needs a wave of its own."""
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("gc.collect", int)  # which is slow after other tests


@pytest.mark.slow
def test_the_benchmark_writes_json_and_a_table(tmp_path):
    output, names = tmp_path / "results.json", ["narrow", "adam", "learned", "variable", "sequence"]
    options = [
        "--tiny",
        "--workloads",
        *names,
        "--contenders",
        "jaxembed",
        "plain-jax",
        "sharded",
        "--output",
        output,
    ]
    table = run_python("-m", "benchmarks", *options).stdout
    assert all(f"| tiny {name} |" in table for name in names)
    for contender in json.loads(output.read_text())["contenders"].values():
        assert contender["problems"]["tiny narrow"]["step"]["wall_ms"] > 0


@pytest.mark.slow
def test_the_jagged_benchmark_checks_and_times_its_ops(tmp_path):
    names = ["jagged_dense_bmm", "jagged_index_select"]
    options = ["--tiny", "--shapes", "even", "--ops", *names, "--output", tmp_path / "results.json"]
    table = run_python("-m", "benchmarks.jagged", *options, "--contenders", "jaxembed").stdout
    assert all(table.count(f"| {name} |") == 2 for name in names)
    found = json.loads((tmp_path / "results.json").read_text())["contenders"]["jaxembed"]["problems"]
    assert all(found[f"{name}, even"]["both"]["wall_ms"] > 0 for name in names)


@pytest.mark.slow
def test_the_quantization_benchmark_checks_and_times_its_ops(tmp_path):
    options = ["--tiny", "--formats", "mx4", "int4", "--workloads", "dlrm", "--contenders", "jaxembed"]
    table = run_python("-m", "benchmarks.quantized", *options, "--output", tmp_path / "results.json").stdout
    assert [table.count(f"| {name} |") for name in ("mx4", "int4", "dlrm, int4")] == [2, 2, 1]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["least_bytes"]["mx4"]["quantize"] == 64 * 4 * (32 * 4 + 17)
    assert results["contenders"]["jaxembed"]["problems"]["dlrm, int4"]["lookup"]["wall_ms"] > 0


@pytest.mark.slow
def test_the_whole_model_benchmark_checks_and_times_its_loops(tmp_path):
    options = ["--tiny", "--contenders", "jaxembed", "--output", tmp_path / "results.json"]
    assert "| tiny parquet | jaxembed, NNX |" in run_python("-m", "benchmarks.model", *options).stdout
    found = json.loads((tmp_path / "results.json").read_text())["contenders"]["jaxembed"]["problems"]
    for loops in found.values():
        assert loops["NNX"]["loss"] == pytest.approx(loops["jax.jit"]["loss"], abs=1e-3)
        assert loops["NNX"]["wall_ms"] > 0


def test_the_packing_benchmark_checks_and_times_its_cases():
    assert "| Hashed int64 arrays | 856 |" in run_python("-m", "benchmarks.packing", "--batch", 4).stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_checkpoint_benchmark_runs():
    assert "| `restore` |" in run_python("-m", "benchmarks.checkpoint", "--gib", 0.001).stdout


@pytest.mark.slow
def test_the_offload_benchmark_checks_and_times_its_steps(tmp_path):
    options = ["--tiny", "--contenders", "jaxembed", "--output", tmp_path / "results.json"]
    assert "| tiny zipf |" in run_python("-m", "benchmarks.offload", *options).stdout
    found = json.loads((tmp_path / "results.json").read_text())["contenders"]["jaxembed"]["problems"]
    step = found["tiny zipf"]["step"]
    assert 0 < step["hit_rate"] < 1
    assert step["bytes_in"] == step["bytes_out"] > 0  # so the cache was full


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cores", "order"),  # with many cores, the problems are dealt out to two processes
    [(2, ("permute", "bucketize", "select", "regroup")), (16, ("permute", "select", "bucketize", "regroup"))],
)
def test_the_sparse_benchmark_checks_and_times_its_ops(
    cores, order, tmp_path, monkeypatch, capsys, in_threads
):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    options = ["--tiny", "--workloads", "zipf", "--contenders", "xla", "--output", str(tmp_path / "out.json")]
    monkeypatch.setattr("sys.argv", ["benchmarks.sparse", *options])
    sparse_command.main()
    timings = json.loads((tmp_path / "out.json").read_text())["contenders"]["xla"]["problems"]
    assert list(timings) == [f"{op}, zipf" for op in order]
    table = capsys.readouterr().out
    assert all(f"| {name} |" in table and x["forward"]["wall_ms"] > 0 for name, x in timings.items())


@pytest.mark.slow
def test_the_cpu_benchmark_keeps_its_results_when_fbgemm_cannot_start(tmp_path):
    options = ["--tiny", "--workloads", "dlrm", "--threads", 1, "--output", tmp_path / "results.json"]
    result = run_python("-m", "benchmarks.cpu", *options, "--fbgemm-python", "false", returncode=1)
    assert result.stdout.count("| Workload | jaxembed | nnx | Over nnx |") == 2
    assert "FAILED: fbgemm, dlrm" in result.stdout


def compare(tmp_path, monkeypatch, prepare, contenders, serial):
    monkeypatch.setattr(command, "_describe", lambda _: {"device": "abacus", "versions": {}})
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    args = argparse.Namespace(contenders=list(contenders), serial=serial, output=tmp_path / "out.json")
    problems = {name: types.SimpleNamespace(least_bytes=lambda: {"forward": 1}) for name in "abc"}
    command.compare(args, contenders, prepare, problems, lambda x: report.render_plainly({"forward": ""}, x))


def test_a_failure_is_reported_and_loses_no_other_result(tmp_path, monkeypatch, capsys, in_threads):
    def prepare(contender, name, _):
        def run():
            assert (contender, name) != ("first", "b"), "wrong lookup"
            return {"forward": {"wall_ms": 2.0, "device_ms": 1.0}}

        return 1 / 0 if (contender, name) == ("first", "a") else run

    with pytest.raises(SystemExit, match="listed above: 2"):
        compare(tmp_path, monkeypatch, prepare, dict.fromkeys(["first", "second"]), serial=True)
    results = json.loads((tmp_path / "out.json").read_text())
    assert [list(x["problems"]) for x in results["contenders"].values()] == [["c"], ["a", "b", "c"]]
    assert [x["reason"].split(":")[0] for x in results["failed"]] == ["ZeroDivisionError", "AssertionError"]
    printed = capsys.readouterr().out
    assert "| c | 1.000 (2.000) | 1.000 (2.000) |" in printed
    assert "FAILED: first, b: AssertionError: wrong lookup" in printed


def test_what_runs_out_of_memory_on_a_shared_card_runs_again_alone(tmp_path, monkeypatch, in_threads):
    timed = []

    def prepare(_, name, __):
        def run():
            timed.append(name)
            if name == "c" or timed == ["a"]:
                raise RuntimeError("RESOURCE_EXHAUSTED")
            return {"forward": {"wall_ms": 2.0, "device_ms": 1.0}}

        return run

    with pytest.raises(SystemExit, match="listed above: 1"):
        compare(tmp_path, monkeypatch, prepare, {"only": command.Contender("", 3)}, serial=False)
    assert timed == ["a", "b", "c", "a", "c"]
    assert set(json.loads((tmp_path / "out.json").read_text())["contenders"]["only"]["problems"]) == {
        "a",
        "b",
    }


def results_with(ours, theirs):
    def contender(times):
        steps = {name: {"step": {"device_ms": x}} for name, x in zip(HEADLINE, times, strict=False)}
        return {"device": "<$abacus$>", "versions": {"fbgemm-gpu": "0"}, "problems": steps}

    return {"format": 2, "contenders": {"jaxembed": contender(ours), "fbgemm": contender(theirs)}}


def test_the_headline_chart_shows_the_results_losses_included(tmp_path):
    ours, theirs = [1, 2, 4, 1, 1], [3, 3, 2, 1, 8]
    chart.draw(results_with(ours, theirs), tmp_path / "chart.svg")
    title = ElementTree.parse(tmp_path / "chart.svg").find("{*}title").text
    assert f"{statistics.geometric_mean([3, 1.5, 0.5, 1, 8]):.2f}" in title
    text = (tmp_path / "chart.svg").read_text()
    assert "4.00  (0.50" in text
    assert "#ffffff" not in text


@pytest.mark.parametrize("results", [[], results_with([1] * 5, [1] * 4), results_with([None] * 5, [1] * 5)])
def test_the_headline_chart_needs_a_whole_run_on_a_gpu(tmp_path, results):
    with pytest.raises(ValueError, match="python -m benchmarks"):
        chart.draw(results, tmp_path / "chart.svg")
    assert not list(tmp_path.iterdir())
