"""A pytest plugin that keeps a run without a GPU short, by running only some cases of each test function.

These always run:

- one case of every function, of its quickest kind, which is usually without a kernel, except that a
  function with only `slow` cases runs on about every fifth commit;
- every case without a kernel, of the functions that `COMPLETE` matches;
- the cases that are marked `pallas` or `gpu`, and the functions that are named on the command line.

Each other case runs with the probability in `SHARES`. The choice depends only on the case's id and on a seed,
which is the commit, so every worker and every machine makes the same choice, and each commit another.
"""

import collections
import functools
import hashlib
import re
import subprocess

import pytest

# By kind, from the quickest to the slowest. "plain" cases use XLA, or a backend that is not named here.
SHARES = {"plain": 1 / 40, "numba": 1 / 40, "triton": 1 / 40, "slow": 1 / 100, "pallas": 1 / 100}
INTERPRETED = ("triton", "pallas")
# Searched for in "path::function".
COMPLETE = re.compile(
    r"fbgemm"  # comparisons with FBGEMM's recorded results
    r"|mistakes|_errors?|bad_|explained|refused|^tests/data/"  # these compile little, and take milliseconds
    r"|^tests/backends/(?!test_gpus)|kernels_compile_for_an_h100"  # these guard every kernel
    r"|test_manual|_in_the_docs_"  # and these every page
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case, as a run on a GPU does")
    parser.addoption("--seed", help="chooses the cases to run; by default, the current commit")


@functools.cache
def default_seed(folder):
    """Returns the current commit. Outside a git checkout, such as in a source archive, it returns "0"."""
    try:
        result = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True)
    except OSError:  # git is not installed
        return "0"
    return result.stdout[:12] if result.returncode == 0 else "0"


def seed_of(config):
    return config.option.seed or default_seed(config.rootpath)


def implementation_of(item):
    return item.callspec.params.get("implementation") if hasattr(item, "callspec") else None


def kind_of(item):
    kinds = ["plain", implementation_of(item), item.get_closest_marker("slow") and "slow"]
    return next(kind for kind in reversed(SHARES) if kind in kinds)


def always_runs(item, function, arguments):
    if item.get_closest_marker("gpu") or item.get_closest_marker("pallas"):
        return True
    if any(
        argument.partition("[")[0].endswith(f"::{function.rpartition('::')[2]}") for argument in arguments
    ):
        return True
    return bool(COMPLETE.search(function)) and implementation_of(item) not in INTERPRETED


def choose(items, seed, arguments):
    """Returns the set of the items that should run."""

    def draw(item):
        return int.from_bytes(hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest()[:6]) / 2**48

    functions = collections.defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    chosen = set()
    for function, cases in functions.items():
        chosen.update(x for x in cases if always_runs(x, function, arguments) or draw(x) < SHARES[kind_of(x)])
        if runnable := [x for x in cases if not x.get_closest_marker("gpu")]:
            quickest = min(runnable, key=lambda x: (list(SHARES).index(kind_of(x)), draw(x)))
            if kind_of(quickest) != "slow" or draw(cases[0]) < 1 / 5:
                chosen.add(quickest)
    return chosen


@pytest.hookimpl(trylast=True)  # after -k and -m, so that each function that they leave keeps a case
def pytest_collection_modifyitems(config, items):
    if not config.option.exhaustive:
        chosen = choose(items, seed_of(config), config.args)
        config.hook.pytest_deselected(items=[x for x in items if x not in chosen])
        items[:] = [x for x in items if x in chosen]


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.exhaustive:
        seed = seed_of(config)
        terminalreporter.write_line(
            f"Some cases were left out: repeat with --seed={seed}, or use --exhaustive."
        )
