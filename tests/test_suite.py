"""Tests of the test suite itself: which cases a run selects, and that it works without Triton."""

import os
import re
import subprocess
import sys

import pytest
from case_selection import choose
from helpers import ROOT

SUITE = """
import pytest

many = pytest.mark.parametrize("case", range(12))
everywhere = pytest.mark.parametrize("implementation", ["xla", "triton", "pallas"])

def test_single(): ...

@everywhere
@many
def test_many(implementation, case): ...

@everywhere
@many
def test_matches_fbgemm(implementation, case): ...

@many
def test_errors(case): ...

@pytest.mark.slow
@many
def test_slow(case): ...

@pytest.mark.parametrize("implementation", ["pallas", "triton"])
def test_kernels_only(implementation): ...

@pytest.mark.pallas
@pytest.mark.parametrize("implementation", ["pallas"])
@many
def test_pallas(implementation, case): ...

@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.gpu), 2])
def test_partly_on_a_gpu(size): ...
"""


def selected(pytester, *options):
    return pytester.inline_run("--collect-only", *options).getcall("pytest_collection_finish").session.items


@pytest.fixture
def run(pytester, monkeypatch):
    """Returns a function that gives the names of the cases of `SUITE` that pytest would run."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(pytester.path.parent))
    pytester.makepyfile(test_made_up=SUITE)
    pytester.makeini("[pytest]\naddopts = -p case_selection\nmarkers = slow\n pallas\n gpu")

    return lambda *options: {item.name for item in selected(pytester, *options)}


def functions_of(names):
    return {name.partition("[")[0] for name in names}


def test_every_quick_function_and_every_comparison_with_fbgemm_runs_with_any_seed(run):
    everything = run("--exhaustive")
    required = {x for x in everything if re.search(r"fbgemm.*xla|_errors|_pallas|_gpu|only.triton", x)}
    assert len(required) == 39
    for seed in range(10):
        chosen = run(f"--seed={seed}")
        assert functions_of(chosen) | {"test_slow"} == functions_of(everything)
        assert required <= chosen
        assert any(re.match("test_many.*xla", x) for x in chosen)
        assert len(chosen - required) < len(everything - required) / 3


def test_a_slow_function_runs_with_at_least_a_fifth_of_the_seeds(pytester, run):
    items = selected(pytester, "--exhaustive")
    assert (
        60 < sum("test_slow" in functions_of(x.name for x in choose(items, n, [])) for n in range(300)) < 250
    )


def test_the_other_cases_rotate_until_all_have_run(pytester, run):
    items = selected(pytester, "--exhaustive")
    assert set().union(*(choose(items, seed, []) for seed in range(1000))) == set(items)
    assert run("--seed=a") == run("--seed=a") != run("--seed=b")


def test_a_named_test_runs_whole_and_a_filter_keeps_a_case_of_each_function(run):
    assert len(run("test_made_up.py::test_many")) == 36
    assert len(run("test_made_up.py::test_slow[3]", "test_made_up.py::test_slow[4]")) == 2
    assert functions_of(run("-k", "triton")) == {"test_many", "test_matches_fbgemm", "test_kernels_only"}


def test_the_seed_is_the_commit_and_is_printed(pytester, run):
    def printed_run(*options):
        output = pytester.runpytest_subprocess("-v", *options).stdout.str()
        return re.search(r"--seed=(\w+)", output)[1], set(re.findall(r"::(test_\S+)", output))

    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
        env = {name: x for name, x in os.environ.items() if not name.startswith("GIT_")}
        return subprocess.check_output(["git", *identity, *arguments], cwd=pytester.path, env=env, text=True)

    assert printed_run() == ("0", run("--seed=0"))
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message=first")
    seed, chosen = printed_run("-p", "xdist", "-n", "2")
    assert git("rev-parse", "HEAD").startswith(seed)
    assert chosen == run(f"--seed={seed}")


def test_without_triton_the_suite_collects_and_skips_visibly():
    """Triton has no build for macOS. This collects the whole suite, and runs only its Triton cases."""
    code = "import sys, pytest; sys.modules.update(triton=None, jax_triton=None); sys.exit(pytest.main())"
    options = ["-q", "-p", "no:cacheprovider", "--exhaustive", "-m", "not gpu", "-k", "[triton"]
    result = subprocess.run([sys.executable, "-c", code, *options], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    skips = re.findall(r"SKIPPED \[(\d+)\] .*triton cannot run: triton is not installed", result.stdout)
    assert sum(map(int, skips)) > 100
