"""The examples that read data files, on made-up data in the real formats."""

import json
import runpy

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, run_python

from examples import metrics, next_item, ratings

CSV = "userId,movieId,rating,timestamp\n7,30,4.5,86400\n2,30,1,1000000\n7,5,3,0\n"
BARE = CSV.partition("\n")[2]
FILES = {
    "u.data": BARE.replace(",", "\t").encode(),
    "ratings.dat": BARE.replace(",", "::").encode(),
    "ratings.csv": CSV.encode(),
    "ml.inter": ("user_id:token,item_id:token,rating:float,timestamp:float\n" + BARE)
    .replace(",", "\t")
    .encode(),
    "bom and crlf.CSV": (CSV + "\n,,,\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "reordered.csv": b'n,Rating,"item", timestamp,USER\n0,4.5,30,1970-01-02 00:00:00,7\n'
    b"1,1,30,1970-01-12 13:46:40,2\n2,3,5,1970-01-01 00:00:00,7\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_alike(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    read = ratings.read_ratings(tmp_path / name if " " in name or "reordered" in name else tmp_path)
    assert [ratings.numbered(read[x]).tolist() for x in ("user", "item")] == [[0, 1, 0], [0, 0, 1]]
    assert read["rating"].to_pylist() == [4.5, 1, 3]
    assert read["timestamp"].cast(pa.int64()).to_pylist() == [86400, 1_000_000, 0]


def test_users_that_are_no_numbers_are_kept_and_rows_left_out_are_counted(tmp_path, capsys):
    (tmp_path / "u.data").write_text("ada\t1\t5\t0\n\t2\t4\t1\n7\t3\t\t2\n7\tN/A\t1\t3\n")
    read = ratings.read_ratings(tmp_path)
    assert (read["user"].to_pylist(), read["item"].to_pylist()) == (["ada", None, "7"], ["1", "2", None])
    assert ratings.numbered(read["user"]).tolist() == [0, -1, 1]
    assert "Left out 1 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "1,2,good,3\n", "invalid value 'good'"),
        ("a.csv", CSV + "1,2,45,3\n", "row 4 of the data is 45"),
        ("a.csv", CSV + "1,2\n", "Expected 4 columns, got 2: 1,2"),
        ("a.csv", CSV + "1,2,3,01/02/2024\n", "01/02/2024"),
        ("a.csv", CSV.replace(",", ";"), "separated by commas"),
        ("a.csv", "Films\n" + CSV, "header in the first line"),
        ("a.csv", BARE, "needs one column among"),
        ("a.csv", CSV.partition("\n")[0] + "\n", "no ratings"),
        ("u.data", CSV.replace(",", "\t"), "no header"),
        ("a.parquet", CSV, "Cannot read"),
        ("a.xlsx", "PK", "Pass one of u.data"),
    ],
)
def test_faults_are_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ratings.RatingsError, match=message):
        ratings.read_ratings(tmp_path / name)


def test_histories_are_timed_in_seconds(tmp_path, monkeypatch):
    def events(times):
        columns = {"user": [1] * 4, "item": [7, 8, 9, 6], "rating": [5] * 4, "timestamp": times}
        pq.write_table(pa.table(columns), tmp_path / "ratings.parquet")
        return next_item.movielens_events(tmp_path)

    monkeypatch.syspath_prepend(ROOT / "examples")
    days = np.array([60, 0, 1, 2])
    for times in (days * 86_400 + 10**9, days.astype("datetime64[D]"), days.astype("M8[D]").astype("M8[ms]")):
        found = events(times)
        assert (found.items.tolist(), (found.seconds / 86_400).tolist()) == ([1, 2, 3, 0], [0, 1, 2, 60])
    for times in (days * 86_400_000, [0, 1, 2, np.inf]):
        with pytest.raises(ValueError, match="give them in seconds"):
            events(times)


def test_auc_counts_pairs():
    rng = np.random.default_rng(0)
    labels, scores = rng.random(50) < 0.3, rng.integers(0, 5, 50)
    pairs = [(p > n) + (p == n) / 2 for p in scores[labels] for n in scores[~labels]]
    assert metrics.auc(labels, scores) == pytest.approx(np.mean(pairs))


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs an example in this process, expects the exit status 2, and returns its message."""

    def run(example, path):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [example, str(path)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(ROOT / "examples" / example, run_name="__main__")
        assert stop.value.code == 2
        return capsys.readouterr().err

    return run


def test_a_missing_file_gets_one_line(tmp_path, refusal):
    (line,) = refusal("movielens.py", tmp_path / "none").splitlines()
    assert "Cannot read" in line


@pytest.mark.slow
def test_the_example_learns_from_strings_and_nulls_as_its_dense_twin_does(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 40, (2, 5120))
    stars = np.where(items % 4 + users % 2 + rng.random(5120) > 2.5, 5, 2)
    ids = [pa.array(x.astype(str), mask=rng.random(5120) < 0.01) for x in (users, items)]
    table = pa.table([*ids, stars, rng.permutation(5120)], ["user", "item", "rating", "timestamp"])
    pq.write_table(table, tmp_path / "ratings.parquet")
    result = run_python(ROOT / "examples/movielens.py", tmp_path, "--twin", "--json")
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["auc"] > 0.85
    assert report["auc"] == pytest.approx(report["twin_auc"], abs=0.01)
    for format, row_bytes in {"float32": 4 * 32, "int8": 32 + 4, "int4": 16 + 4}.items():
        assert report["served"][format] == {
            "bytes": 64 * 80 * row_bytes,
            "auc": pytest.approx(report["auc"], abs=0.01),
        }


def dlrm(*options):
    small = ["--rows", 2000, "--dim", 4, "--json"]
    result = run_python(ROOT / "examples/dlrm.py", *small, *options)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.slow
def test_dlrm_learns_what_was_planted():
    report = dlrm("--batch-size", 512, "--steps", 300, "--lr", 0.02)
    assert report["auc"] > 0.75
    assert report["samples"] == 300 * 512
    assert report["samples_per_second"] > 0


@pytest.mark.slow
def test_dlrm_resumes_criteos_tsv_where_it_stopped(tmp_path):
    rng = np.random.default_rng(0)

    def line(number):
        cells = [
            *map(str, rng.integers(-2, 99, 13)),
            f"{number % 4:08x}",
            *(f"{x:08x}" for x in rng.integers(9, size=25)),
        ]
        return "\t".join([str(number % 2), *(x if rng.random() < 0.9 else "" for x in cells)]) + "\n"

    with pa.output_stream(path := tmp_path / "day_0.gz") as file:
        file.write("".join(map(line, range(1480))).encode())
    options = [path, "--batch-size", 64, "--held-out", 200, "--epochs", 2, "--lr", 0.05]
    unbroken = dlrm(*options)
    assert dlrm(*options, "--checkpoints", tmp_path / "run", "--steps", 25)["samples"] == 25 * 64
    resumed = dlrm(*options, "--checkpoints", tmp_path / "run")
    assert resumed["samples"] == unbroken["samples"] == 2 * 1280
    assert resumed["auc"] == pytest.approx(
        unbroken["auc"], abs=1e-6 if jax.default_backend() == "cpu" else 0.02
    )
    assert resumed["auc"] > 0.85


def test_dlrm_explains_a_file_that_will_not_do(tmp_path, refusal):
    pq.write_table(pa.table({"clicked": [1], "I1": [2], "user": [None]}), tmp_path / "b.pq")
    pd.DataFrame({"clicked": 1, "I1": 2, "user": 3}, index=[5, 1, 2]).to_parquet(tmp_path / "a.parquet")
    assert "['clicked', 'I1', 'user'], choose the labels with --label" in refusal("dlrm.py", tmp_path)
