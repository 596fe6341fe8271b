"""The example that ships changes from a drifting stream."""

import json

import pytest
from helpers import ROOT, run_python


def test_the_served_copies_learn_and_the_managed_one_learns_more(tmp_path):
    pytest.importorskip("matplotlib")
    options = "--quick", "--json", "--plot", tmp_path / "auc.png"
    result = run_python(ROOT / "examples/drifting_stream.py", *options, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    report = json.loads(result.stdout.splitlines()[-1])
    managed, hashed = report["managed"], report["hashed"]
    assert managed["aucs"][0] == hashed["aucs"][0] == 0.5  # nothing has been shipped yet
    assert 0.6 < hashed["auc"] < managed["auc"] < report["true logits"]["auc"]
    assert managed["training_bytes"] == pytest.approx(hashed["training_bytes"], rel=0.001)
    assert (tmp_path / "auc.png").read_bytes().startswith(b"\x89PNG")
