"""`sorted_entries` gives the same bits on every implementation, and so does Triton's radix sort."""

import functools
import importlib

import jax
import numpy as np
import pytest
from helpers import assert_same_bits

from jaxembed.backends.descriptors import UNREAD, Divisor, FeatureLayout, LookupPlan, VariableBatch
from jaxembed.ops.sort import sorted_entries

MILLION = 10**6
# The stack, first row and rows that each feature reads.
TABLES = {
    "one pass": [(0, 0, 3), (0, 3, 1), (1, 0, 700)],
    "two passes": [(1, 0, 2 * MILLION), (0, 0, 5), None, (0, 5, 70_000)],
    "three passes": [(0, 9, 40 * MILLION), (0, 0, 9)],
    "shared": [None, (0, 0, 5000), (1, 0, 9), (0, 0, 5000), (0, 4100, 7), (0, 4000, 3000), (1, 9, 0)],
    "nothing read": [None, (0, 0, 0)],
}


def plan_for(tables, form):
    rows = [max([1, *(x[1] + x[2] for x in tables if x and x[0] == stack)]) for stack in range(2)]
    features = tuple(
        FeatureLayout(*x, 8 * at * (form == "pooled"), Divisor.ONE) if x else UNREAD
        for at, x in enumerate(tables)
    )
    shapes = (rows[0], 4), (rows[1], 8)
    if form == "variable":
        return LookupPlan(features, shapes, 4, True, flat_rows=2**18)
    return LookupPlan(features, shapes, 8 * len(tables), form == "pooled")


def draw(rng, plan, form, batch, longest, ids="skewed", scaled=""):
    """Returns the op's operands. There are empty and long bags, bad ids, and padding at both ends."""
    count = len(plan.features)
    sizes = rng.integers(0, 2 * batch, count) if form == "variable" else np.full(count, batch)
    features = np.repeat(np.arange(count, dtype=np.int32), sizes)
    lengths = rng.integers(0, longest + 1, len(features)) * (rng.random(len(features)) < 0.8)
    lengths[len(lengths) // 2] = batch * longest // 2
    lengths[: batch * 3 // 4] = 0
    offsets = np.cumsum([3, *lengths], dtype=np.int32)
    rows = np.array([x.rows for x in plan.features])[np.repeat(features, lengths)]
    values = (rng.random(len(rows)) ** (9 if ids == "skewed" else 1) * rows).astype(np.int64)
    values = values * 2654435761 % np.maximum(rows, 1)
    if ids == "equal":
        values[:] = 0
    else:
        bad = rng.choice([-1, -(2**31), 2**31 - 1], len(rows))
        values = np.choose(rng.choice(4, len(rows), p=[0.9, 0.04, 0.03, 0.03]), [values, bad, rows, rows - 1])
    values = np.pad(values, (3, len(values) // 5)).astype(np.int32)
    weights = rng.normal(size=len(values)).astype(np.float32) if "weights" in scaled else None
    divisors = 2 ** rng.integers(0, 5, len(lengths)).astype(np.float32) if "divisors" in scaled else None
    variable_batch = None
    if form == "variable":
        places = np.maximum(rng.permutation(len(lengths)).astype(np.int32) - 5, -1)
        variable_batch = VariableBatch(np.cumsum([0, *sizes], dtype=np.int32), features, places)
    if form == "sequence":
        offsets = offsets[::batch]
    return values, offsets, weights, divisors, variable_batch, np.zeros(1, np.int32)


def oracle(plan, ids, offsets, weights, divisors, variable_batch, faults):
    entries, batch = [], (len(offsets) - 1) // len(plan.features)
    for bag in range(0 if faults[0] else len(offsets) - 1):
        feature = plan.features[variable_batch.features[bag] if variable_batch else bag // batch]
        for at in range(offsets[bag], offsets[bag + 1]):
            place = ((bag % batch if plan.pooled else at) * plan.width + feature.column) // plan.unit
            place = variable_batch.output_offsets[bag] if variable_batch else place
            weight = (1 if weights is None else weights[at]) / (1 if divisors is None else divisors[bag])
            if 0 <= ids[at] < feature.rows and place >= 0:
                entries.append((plan.first_keys[feature.stack] + feature.first_row + ids[at], place, weight))
    entries = sorted(entries, key=lambda x: x[0]) + [(plan.no_key, 0, 0)] * (len(ids) - len(entries))
    columns = map(np.array, zip(*entries, strict=True), (np.int32, np.int32, np.float32))
    return list(columns)[: 2 if weights is None and divisors is None else 3]


def sorter(plan, implementation):
    return jax.jit(functools.partial(sorted_entries, plan=plan, implementation=implementation))


@pytest.fixture
def by_radix(monkeypatch, implementation):
    """Makes Triton use its radix sort, whatever the size."""
    if implementation == "triton":
        monkeypatch.setattr(importlib.import_module("jaxembed.triton.sort"), "_pays", lambda *_: True)


CASES = [
    ("one pass", "pooled", "equal", ""),
    ("two passes", "pooled", "skewed", "weights divisors"),
    ("two passes", "variable", "uniform", "divisors"),
    ("three passes", "sequence", "uniform", "weights"),
    ("shared", "pooled", "uniform", ""),
    ("nothing read", "pooled", "uniform", ""),
]


@pytest.mark.usefixtures("by_radix")
@pytest.mark.parametrize(("tables", "form", "ids", "scaled"), CASES)
def test_entries_are_sorted_stably(implementation, tables, form, ids, scaled):
    plan = plan_for(TABLES[tables], form)
    operands = draw(np.random.default_rng(0), plan, form, 1500, 7, ids, scaled)
    assert_same_bits(jax.tree.leaves(sorter(plan, implementation)(*operands)), oracle(plan, *operands))


@pytest.mark.usefixtures("by_radix")
def test_a_faulty_lookup_has_no_entries(implementation):
    plan = plan_for(TABLES["one pass"], "pooled")
    operands = *draw(np.random.default_rng(0), plan, "pooled", 9, 7, scaled="weights")[:-1], np.int32([4])
    assert_same_bits(jax.tree.leaves(sorter(plan, implementation)(*operands)), oracle(plan, *operands))


@pytest.mark.usefixtures("by_radix")
@pytest.mark.parametrize("batch", [40, pytest.param(40_000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kept", ["nothing", "the features' edges"])
def test_garbage_offsets_give_sorted_entries_within_the_output(implementation, kept, batch):
    rng, plan = np.random.default_rng(0), plan_for(TABLES["two passes"], "pooled")
    ids, offsets, *others = draw(rng, plan, "pooled", batch, 30)
    garbage = rng.integers(-9, len(ids) + 9, len(offsets), dtype=np.int32)
    garbage[1::7], garbage[2::7] = 2**31 - 1, -(2**31)
    if kept != "nothing":
        garbage[::batch] = offsets[::batch]
    sort = sorter(plan, implementation)
    keys, output_offsets, _ = entries = jax.device_get(sort(ids, garbage, *others))
    assert (np.diff(keys, prepend=0, append=plan.no_key) >= 0).all()
    assert ((output_offsets >= 0) & (output_offsets < batch * plan.width // plan.unit)).all()
    assert_same_bits(sort(ids, garbage, *others), entries)


@pytest.mark.gpu
@pytest.mark.usefixtures("by_radix")
@pytest.mark.parametrize("longest", [2, 60])
@pytest.mark.parametrize(("tables", "form", "ids", "scaled"), [*CASES, ("two passes", "pooled", "equal", "")])
def test_large_batches_sort_alike_every_time(implementation, tables, form, ids, scaled, longest):
    plan = plan_for(TABLES[tables], form)
    operands = jax.device_put(draw(np.random.default_rng(1), plan, form, 30_000, longest, ids, scaled))
    sort, expected = sorter(plan, implementation), sorter(plan, "xla")(*operands)
    for _ in range(10):
        assert_same_bits(sort(*operands), expected)
