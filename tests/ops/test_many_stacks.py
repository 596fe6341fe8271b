"""XLA's lookups in several stacks, whose ids and bags are too many or too uneven for one chunk."""

from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_close, pack, random_arrays, random_bags, random_weights
from jax import lax

import jaxembed as je
from jaxembed.ops import segments

# The dims have no common divisor, one table is never read, and the features of a stack are not adjacent.
ARRAYS = random_arrays(np.random.default_rng(0), {"a": (7, 3), "b": (5, 4), "unused": (2, 9), "c": (9, 3)})
FEATURES = [
    je.FeatureSpec("a1", "a", "mean"),
    je.FeatureSpec("b", "b"),
    je.FeatureSpec("c", "c"),
    je.FeatureSpec("a2", "a"),
]
NAMES, CAPACITY = [feature.name for feature in FEATURES], 90
OPTIONS = {"features": NAMES, "implementation": "xla"}


@pytest.fixture(params=["cpu", "cuda"], autouse=True)
def platform(request, monkeypatch):
    """Runs that platform's algorithm wherever the test runs, with chunks as short as a large batch's are."""
    monkeypatch.setattr(lax, "platform_dependent", lambda **x: x.get(request.param, x["default"])())
    monkeypatch.setattr(segments, "_SHORTEST_CHUNK", 1)
    monkeypatch.setattr(segments, "_CHUNK", 20)


def tables():
    return je.Tables.from_arrays(ARRAYS, [*FEATURES, je.FeatureSpec("unused", "unused")])


def draw(seed, sizes, heavy):
    """Bags in which the feature `heavy` has most of the ids, and their weights."""
    rng, bags = np.random.default_rng(seed), {}
    for feature, size in zip(FEATURES, sizes, strict=True):
        bags |= random_bags(rng, ARRAYS, [feature], size, 1)
    bags[heavy][-1] = [-1, *rng.integers(0, 5, 60).tolist()]
    return bags, random_weights(rng, bags)


def test_each_member_of_a_vmap_takes_its_own_chunks():
    cotangent = np.random.default_rng(0).standard_normal((3, 13), "f")

    def run(ids, weights):
        output, pullback = jax.vjp(lambda w: je.lookup(tables(), ids, w, **OPTIONS), weights)
        return output, *pullback(cotangent), je.lookup_sequence(tables(), ids, weights, **OPTIONS).values

    cases = [draw(seed, [3] * 4, heavy) for seed, heavy in enumerate(["b", "a2"])]
    packed = [(pack(bags, 1, CAPACITY), pack(weights, np.nan, CAPACITY).values) for bags, weights in cases]
    ids, weights = packed[0]
    garbage = np.random.default_rng(0).choice([-(2**31), -1, 5, 70, 2**31 - 1], 13).astype(np.int32)
    packed.append((jax.tree.unflatten(jax.tree.structure(ids), [ids.values, garbage]), weights))
    outputs, for_weights, rows = jax.jit(jax.vmap(run))(*jax.tree.map(lambda *x: jnp.stack(x), *packed))
    assert np.isnan(outputs[2]).all() and np.isnan(for_weights[2]).all()
    for at, (bags, weights) in enumerate(cases):
        assert_close(outputs[at], oracle.pooled(ARRAYS, FEATURES, bags, weights))
        expected = oracle.weight_gradient(ARRAYS, FEATURES, bags, cotangent, weights)
        assert_close(for_weights[at], np.pad(expected, (0, CAPACITY - len(expected))), 1e-4)
        expected, position = np.zeros((CAPACITY, 4)), 0
        for feature in FEATURES:
            table = ARRAYS[feature.table]
            for row, weight in zip(chain(*bags[feature.name]), chain(*weights[feature.name]), strict=True):
                expected[position, : table.shape[1]] = table[row] * weight * (row >= 0)
                position += 1
        assert_close(rows[at], expected)


def test_a_stack_may_have_most_of_a_variable_batch_or_none_of_it():
    run = jax.jit(lambda *x: je.lookup_variable_batch(tables(), *x, capacity=70, **OPTIONS).values)
    for sizes, heavy in (([[1, 0], [6, 7], [0, 0], [0, 1]], "b"), ([[2, 3], [0, 0], [4, 0], [1, 2]], "c")):
        bags, _ = draw(0, np.sum(sizes, 1), heavy)
        rows = list(chain(*bags.values()))
        ids = je.Jagged.from_lists(rows + [[0]] * (16 - len(rows)), CAPACITY)
        expected = np.concatenate(oracle.variable_batch(ARRAYS, FEATURES, bags, sizes))
        assert_close(run(ids, np.array(sizes)), np.pad(expected, (0, 70 - len(expected))))
