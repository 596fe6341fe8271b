"""Times managed tables on the `zipf` workload, with every id replaced by a random 64-bit key.

In "warm" the tables are half full, and 1% of each batch's distinct keys are new. In "full" those new keys
must each evict another. In "cold" the tables start empty, and every key of every batch is new. "large" is
"warm" with three times the rows. "fbgemm" is zero_collision_hash, without eviction, followed by the table
step. "plain" is jaxembed with row numbers for ids. It needs 55 GB of GPU memory.
"""

import argparse

from benchmarks.comparison import compare, fbgemm_contender, lazy, parse, shrink
from benchmarks.managed.problem import ManagedProblem
from jaxembed.tools.bench.catalog import HEADLINE
from jaxembed.tools.bench.runner import Benchmark, Contender

# The arguments of each `ManagedProblem`: the load, the share of new keys, a round's calls, and the growth.
STATES = {
    "warm": (0.5, 0.01, 30),
    "full": (1.5, 0.01, 30),
    "cold": (0.0, 1.0, 3),
    "large": (0.5, 0.01, 30, 3),
}


def _is_warm(name: str, _: ManagedProblem) -> bool:
    return name == "warm"


def _is_warm_or_cold(name: str, _: ManagedProblem) -> bool:
    return name in ("warm", "cold")


CONTENDERS = {
    "jaxembed": Contender(lazy("benchmarks.managed.with_jax:prepare"), "auto", processes=4),
    "plain": Contender(lazy("benchmarks.managed.with_jax:prepare_plain"), accepts=_is_warm),
    "fbgemm": fbgemm_contender("benchmarks.managed.with_fbgemm", accepts=_is_warm_or_cold),
}
_COLUMNS = {"Admissions": ("admissions", "{:,.0f}".format), "Evictions": ("evictions", "{:,.0f}".format)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.managed", description=__doc__)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    args = parse(parser, CONTENDERS, "managed.json")
    work = shrink(HEADLINE["zipf"]) if args.tiny else HEADLINE["zipf"]
    problems = {name: ManagedProblem(work, *STATES[name]) for name in args.states}
    compare(Benchmark("managed", CONTENDERS, problems, columns=_COLUMNS), args)
