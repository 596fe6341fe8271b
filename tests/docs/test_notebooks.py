"""Runs each notebook, whose cells assert what its text claims, and checks the outputs stored with it."""

import json
import re

import jax
import pytest
from helpers import ROOT, user_environment

pytestmark = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.stem)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def kinds_of_output(notebook):
    """Warnings are a "stderr" stream, and so show here too."""
    return [[x.get("name") or sorted(x["data"]) for x in cell["outputs"]] for cell in code_cells(notebook)]


@pytest.mark.slow
def test_it_runs_and_shows_what_is_stored(path):
    for package in ("ipykernel", "matplotlib", "nbclient"):
        pytest.importorskip(package, reason=f'needs {package}: pip install ".[dev]"')
    from scripts import run_notebooks

    # On a CPU, compiling takes longer than running, except for the many steps that admit keys.
    quickly = jax.default_backend() == "cpu" and path.stem != "managed"
    fresh = run_notebooks.run(path, user_environment() | {"JAX_DISABLE_MOST_OPTIMIZATIONS": str(quickly)})
    stored = json.loads(path.read_text("utf-8"))
    # What machines log differs: drivers, font caches, busy cores. Python's own warnings name a category.
    for cell in code_cells(fresh):
        assert not [x for x in cell["outputs"] if re.search(r"\wWarning: ", x.get("text", ""))]
        cell["outputs"] = [x for x in cell["outputs"] if x.get("name") != "stderr"]
    assert kinds_of_output(fresh) == kinds_of_output(stored), "run `make notebooks`"


def test_the_stored_outputs_are_clean(path):
    notebook = json.loads(path.read_text("utf-8"))
    cells = code_cells(notebook)
    assert path.stat().st_size < 250_000
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "".join(cells[0]["outputs"][0]["text"]).startswith("Run on ")
    outputs = [x for cell in cells for x in cell["outputs"]]
    assert not [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"]
    assert sum("image/png" in x.get("data", ()) for x in outputs) >= 2
    for x in outputs:
        text = "".join(x.get("text") or x["data"]["text/plain"])
        assert not re.search(r"(?<![\w.])/\w+/|[A-Z]:\\|0x[0-9a-f]{6}", text)  # a path or an address
    for cell in notebook["cells"]:
        for link in re.findall(r"\]\(([\w./]+\.(?:md|ipynb))", "".join(cell["source"])):
            assert (path.parent / link).exists()
