"""Configs that the workload tests share, and plain loops that measure batches."""

import itertools

import numpy as np
from helpers import ROOT

import jaxembed as je
from jaxembed.workloads import Config, Zipf

FIXTURES = ROOT / "tests/fixtures/workloads"
SPECS = [je.TableSpec("user", 900, 8), je.TableSpec("item", 5000, 4), je.TableSpec("flag", 2, 4)]
FEATURES = [
    je.FeatureSpec("item", "item"),
    je.FeatureSpec("user", "user"),
    je.FeatureSpec("history", "item", "mean"),
    je.FeatureSpec("flag", "flag"),
]
TWINS = [je.TableSpec("a", 1000, 8), je.TableSpec("b", 1000, 8)]

# Each is stored as "format_1_<name>.json" and "format_2_<name>.json", which FBGEMM has read and run.
STORED = {
    "plain": Config(TWINS, batch_size=64, bag_size=5),
    "ranges": Config(
        TWINS,
        batch_size=60,
        ranks=3,
        batch_spread=10,
        batch_distribution="uniform",
        bag_size=4.5,
        bag_spread=2.5,
        bag_distribution="uniform",
        ids=Zipf(1),
    ),
    "shared": Config(
        SPECS,
        FEATURES,
        batch_size=32,
        bag_size=[1, 1, 6.5, 0],
        bag_spread=[0, 0, 3, 0],
        ids=[Zipf(1.05, 3, [0.25, 0.125]), Zipf(0), Zipf(1.5, 16, offset=40), Zipf(0, hitters=[0.75])],
        reuse=[0, 0.5, 0.25, 0],
        weighted=True,
    ),
    "vocabulary": Config(TWINS[:1], batch_size=4096, ids=Zipf(0.5, support=600)),
    "variable": Config(SPECS, batch_size=[8, 40.5, 0], ranks=2, batch_spread=[0, 4, 0], bag_size=[2, 3, 1]),
}


def bags_of(batch, features):
    """For each feature, its ids and the lengths of its bags."""
    values, offsets = np.asarray(batch.ids.values), np.asarray(batch.ids.offsets)
    sizes = batch.batch_sizes
    sizes = [(len(offsets) - 1) // features] * features if sizes is None else np.asarray(sizes).sum(1)
    edges = np.cumsum([0, *sizes])
    return [
        (values[offsets[start] : offsets[stop]], np.diff(offsets[start : stop + 1]))
        for start, stop in itertools.pairwise(edges)
    ]


def ids_and_lengths(batches, features):
    """For each feature: a list of each batch's ids, and the lengths of all its bags."""
    by_feature = zip(*(bags_of(batch, features) for batch in batches), strict=True)
    return [([ids for ids, _ in parts], np.concatenate([x for _, x in parts])) for parts in by_feature]


def distinct_share(ids):
    """Of a list of batches' ids."""
    return sum(len(set(x.tolist())) for x in ids) / max(sum(map(len, ids)), 1)
