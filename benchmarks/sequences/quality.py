"""Trains the next-item example's two models and their padded twins on MovieLens, with three seeds each."""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import pathlib
import sys

import numpy as np

from benchmarks.sequences.padded import Padded
from examples import next_item
from jaxembed.data.display import text

MODELS = {"jagged": next_item.Model, "padded": Padded}
SEEDS = 3


def train(events: next_item.Events, steps: int, kind: str, layout: str, seed: int) -> dict[str, float]:
    args = argparse.Namespace(model=kind, seed=seed, steps=steps, exclude_seen=False)
    return next_item.fit(events, args, MODELS[layout])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequences.quality", description=__doc__)
    parser.add_argument("path", type=pathlib.Path, help="the ratings, as for examples/next_item.py")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    args, rows = parser.parse_args(), []
    sys.path.append(str(pathlib.Path(next_item.__file__).parent))  # the example imports its neighbour
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TQDM_DISABLE": "1"}  # for the workers
    events, cases = next_item.movielens_events(args.path), list(itertools.product(["hstu", "sasrec"], MODELS))
    with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {x: [pool.submit(train, events, args.steps, *x, seed) for seed in range(SEEDS)] for x in cases}
        for (kind, layout), futures in runs.items():
            rows.append({"Model": kind, "Layout": layout})
            for name, title in {
                "validation_ndcg": "Validation NDCG@10",
                "hit_rate": "HR@10",
                "ndcg": "NDCG@10",
            }.items():
                scores = [x.result()[name] for x in futures]
                rows[-1][title] = f"{np.mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"
    print(text.table(rows, "github"))


if __name__ == "__main__":
    main()
