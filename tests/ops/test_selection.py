"""Merging blocks of scores into the best so far, against a stable sort in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxembed.ops import selection

SHAPE = (5, 3, 20 * selection.RUN)  # queries, blocks, scores
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
DRAWS = {
    "normal": lambda rng: rng.normal(size=SHAPE),
    "rising": lambda rng: np.arange(np.prod(SHAPE)).reshape(SHAPE),
    "ties": lambda rng: rng.geometric(0.7, SHAPE),
    "special": lambda rng: np.where(rng.random(SHAPE) < 0.02, rng.choice(SPECIAL, SHAPE), -1),
    "few": lambda rng: np.where(rng.random(SHAPE) < 0.01, rng.normal(size=SHAPE), -np.inf),
}


@pytest.mark.parametrize("k", [1, 30, 700])
def test_the_best_are_those_of_a_stable_sort(k):
    add = jax.jit(selection.add_scores)
    for name, draw in DRAWS.items():
        scores = draw(np.random.default_rng(k)).astype("f")
        best = jnp.full((len(scores), k), -np.inf, "f"), jnp.full((len(scores), k), -1, "int32")
        for at in range(SHAPE[1]):
            best = add(best, scores[:, at], at * SHAPE[2])
        scores = scores.reshape(len(scores), -1)
        ids = np.argsort(np.where(np.isnan(scores), -np.inf, -np.nan_to_num(scores)), kind="stable")[:, :k]
        highest = np.take_along_axis(scores, ids, 1)
        np.testing.assert_array_equal(best[0], highest, name)
        np.testing.assert_array_equal(best[1], np.where(highest == -np.inf, -1, ids), name)


def test_scores_that_cannot_be_kept_are_never_sorted(monkeypatch):
    """A device that holds none of a table's rows has only -inf, for ids below zero."""
    monkeypatch.setattr(selection, "best_of", lambda *_: pytest.fail("sorted"))
    nothing = jnp.full((1, 9), -np.inf, "f"), jnp.full((1, 9), -1, "int32")
    with jax.disable_jit():
        assert (selection.add_scores(nothing, jnp.full((1, 64), -np.inf, "f"), -64)[1] == -1).all()
