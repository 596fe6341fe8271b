"""The benchmarks of sequence recommenders, each of which checks its results, and the padded twins."""

import jax
import pytest
from flax import nnx
from helpers import assert_close, run_python

from benchmarks.sequences import training
from benchmarks.sequences.padded import Padded
from examples.next_item import Model, Size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "row"), [("attention", "| both |"), ("training", "| Padded |"), ("retrieval", "| top_k, int8 |")]
)
def test_each_part_runs(part, row):
    assert row in " ".join(run_python("-m", "benchmarks.sequences", part, "--tiny").stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hstu", "sasrec"])
def test_a_twin_computes_what_its_model_does(kind):
    batch = training.draw(6, 24)[0]
    models = (x(training.ITEMS, kind, nnx.Rngs(0), Size(8, 2, 2, 24)) for x in (Model, Padded))
    assert_close(*(jax.jit(nnx.view(x, deterministic=True).__call__)(batch).values for x in models))
