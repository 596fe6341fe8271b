"""The ops that list a step's misses, and group and rank their keys, against Python loops."""

import jax.numpy as jnp
import numpy as np
import pytest
from managed_cases import random_keys

from jaxembed.backends import buckets
from jaxembed.backends.arithmetic.rounding import scramble
from jaxembed.data.keys import to_words
from jaxembed.ops import bitmaps, new_keys

SCALES = [1, pytest.param(200, marks=pytest.mark.gpu)]


def with_one_hash(count):
    """The words of distinct keys that all have the same hash."""
    high = np.arange(count, dtype=np.uint32)
    words = np.stack([scramble(high + np.uint32(buckets.SALT)), high], 1).view(np.int32)
    assert len(set(buckets.key_hash(*words.T))) == 1
    return words


@pytest.mark.parametrize("scale", SCALES)
def test_marks_are_listed_in_order_from_any_number(implementation, scale):
    mask = np.random.default_rng(0).random(40_001 * scale) < 0.01
    mask[16_350:16_420] = mask[-1] = True
    marks, size = bitmaps.Marks.of(bitmaps.bitmap_of(jnp.asarray(mask))), 300 * scale
    expected = np.pad(np.flatnonzero(mask), (0, 2 * size), constant_values=2**31 - 1)
    assert marks.total == mask.sum()
    for first in (0, 190, size, mask.sum()):
        found = bitmaps.marked_positions(marks, jnp.int32(first), size=size, implementation=implementation)
        assert found.tolist() == expected[first : first + size].tolist()


@pytest.mark.parametrize("scale", SCALES)
def test_only_equal_keys_of_one_table_share_a_first_position(implementation, scale):
    rng, known = np.random.default_rng(0), {}
    choices = np.concatenate([with_one_hash(9), to_words(random_keys(0, 60 * scale))])
    words = choices[(rng.random(300 * scale) ** 3 * len(choices)).astype(int)]
    tables = rng.integers(3, size=len(words), dtype=np.int16)
    keys = buckets.Keys(jnp.asarray(words.ravel()), jnp.asarray(tables))
    assert new_keys.first_positions(keys, implementation=implementation).tolist() == [
        known.setdefault((table, *key), at) if table else at
        for at, (table, key) in enumerate(zip(tables, words.tolist(), strict=True))
    ]


@pytest.mark.parametrize("scale", SCALES)
def test_a_key_ranks_after_the_lower_keys_of_its_bucket(implementation, scale):
    rng, words = np.random.default_rng(0), to_words(random_keys(0, 300 * scale))
    words[::3, buckets.LOW] = 5
    homes = np.maximum(rng.integers(-60 * scale, 40 * scale, len(words), np.int32), 0) * buckets.BUCKET
    homes[::10] = -1
    expected, counts = np.full(len(words), -1), dict.fromkeys(homes, 0)
    for at in sorted(np.flatnonzero(homes >= 0), key=lambda at: words[at].tolist()):
        expected[at] = min(counts[homes[at]], buckets.BUCKET)
        counts[homes[at]] += 1
    assert counts[0] > buckets.BUCKET
    ranks = new_keys.rank_keys(jnp.asarray(words.ravel()), jnp.asarray(homes), implementation=implementation)
    assert ranks.tolist() == expected.tolist()
