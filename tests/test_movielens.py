"""The MovieLens example, on made-up ratings in the real formats."""

import importlib.util
import json

import numpy as np
import pytest
from helpers import ROOT, run_python

spec = importlib.util.spec_from_file_location("ratings", ROOT / "examples/ratings.py")
ratings = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ratings)

CSV = "userId,movieId,rating,timestamp\n7,30,4.5,86400\n2,30,1,1000000\n7,5,3,0\n"
BARE = CSV.partition("\n")[2]
FILES = {
    "u.data": BARE.replace(",", "\t").encode(),
    "ratings.dat": BARE.replace(",", "::").encode(),
    "ratings.csv": CSV.encode(),
    "ml.inter": ("user_id:token,item_id:token,rating:float,timestamp:float\n" + BARE)
    .replace(",", "\t")
    .encode(),
    "bom and crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "latin-1 title": ("Films notés\n\n" + CSV + ",,,\n").encode("latin-1"),
    "decimal commas": (
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("1000000", "1.000.000")
    ).encode(),
    "spaces": BARE.replace(",", "   ").encode(),
    "reordered": b',Rating,"Movie ID",Date,User\n0,4.5,30,1970-01-02,7\n'
    b"1,1,30.0,1e6,2\n2,3,5,1970-01-01T00:00Z,007\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_alike(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    read = ratings.read_ratings(tmp_path if "." in name else tmp_path / name)
    assert [x.tolist() for x in read] == [[0, 1, 0], [0, 0, 1], [4.5, 1, 3], [86400, 1e6, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "1,2,n/a,3\n", "line 5: the rating is 'n/a'"),
        (CSV + "1,2\n", "line 5: too few fields"),
        (CSV + ",2,3,4\n", "line 5: an id is missing"),
        (CSV + "#N/A,2,3,4\n", "line 5: an id is missing"),
        (CSV + "1,2,3,01/02/2024\n", "line 5: the timestamp"),
        ("1,2,n/a,3\n" + BARE, "line 1: the rating"),
        (BARE + "1,2,3,5,1000\n", "line 4: too many fields"),
        ("movieId,title,genres\n1,A film,Drama\n", "does not look like ratings"),
        ("PK\x03\x04", "unpack it"),
        (CSV.partition("\n")[0], "no ratings"),
    ],
)
def test_faults_are_located(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ratings.RatingsError, match=message):
        ratings.read_ratings(tmp_path / "file")


def test_a_missing_file_gets_one_line(tmp_path):
    result = run_python(ROOT / "examples/movielens.py", tmp_path / "none", returncode=2)
    assert "Cannot read" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_example_learns_as_its_dense_twin_does(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 40, (2, 5120))
    stars = np.where(items % 4 + users % 2 + rng.random(5120) > 2.5, 5, 2)
    np.savetxt(tmp_path / "u.data", np.stack([users, items, stars, rng.permutation(5120)], 1), "%d", "\t")
    result = run_python(ROOT / "examples/movielens.py", tmp_path, "--twin", "--json")
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["auc"] > 0.85
    assert report["auc"] == pytest.approx(report["twin_auc"], abs=0.01)
    for format, row_bytes in {"float32": 4 * 32, "int8": 32 + 4, "int4": 16 + 4}.items():
        assert report["served"][format] == {
            "bytes": 80 * row_bytes,
            "auc": pytest.approx(report["auc"], abs=0.01),
        }
