"""Changes that do not fit a replica are refused, and leave it as it was."""

import dataclasses

import jax
import numpy as np
import pytest
from changes_cases import begin, follow, snapshot
from helpers import column

import jaxembed as je
from jaxembed.changes import Mark, Replica, export


def between(old, old_step, new, new_step):
    return export(column(*new), new_step, since=Mark.of(column(*old), old_step))[0]


@pytest.mark.parametrize(
    ("since", "until", "message"),
    [
        (([1, 1], 10), ([2, 1], 20), "already been applied"),
        (([0, 1], 0), ([1, 1], 10), "start before the replica's step"),
        (([3, 1], 30), ([4, 1], 40), "since step 20 are missing"),
        (([2, 1], 30), ([4, 1], 40), "since step 20 are missing"),
        (([2, 9], 20), ([3, 9], 30), "another training run"),
        (([1, 2], 20), ([3, 2], 30), "another training run"),
        (([1, 1], 10), ([2, 9], 20), "resumed from an older checkpoint"),
    ],
)
def test_changes_from_another_version_are_refused(since, until, message):
    replica = Replica.of(column(1, 1), 10).apply(between([1, 1], 10, [2, 1], 20))
    before = snapshot(replica)
    with pytest.raises(ValueError, match=message):
        replica.apply(between(*since, *until))
    assert snapshot(replica) == before
    replica = replica.apply(between([2, 1], 20, [7, 8], 30))
    assert replica.tables.to_arrays()["t"].ravel().tolist() == [7, 8]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [1], [300]], "row 2 of table 'b' holds 300, but fp8 holds"),
        ([[1e-4], [1e-4], [1]], "row 0 of table 'b' reaches only 0.0001"),
    ],
)
def test_values_outside_the_format_are_refused_before_any_table_is_written(rows, message):
    tables = je.Tables.from_arrays({"a": np.ones((3, 1)), "b": np.ones((3, 1))})
    replica, mark = begin(tables, "fp8")
    before, tables = snapshot(replica), tables.assign("a", [0], [[2]])
    with pytest.raises(ValueError, match=message):
        follow(replica, mark, tables.assign("b", [0, 1, 2], rows))
    assert snapshot(replica) == before
    replica, _, _ = follow(replica, mark, tables.assign("b", [0], [[1e-4]]))  # most rows still fit
    assert replica.tables.read("a", [0]).item() == 2


def test_mistakes_of_the_training_side():
    tables = column(1, 2)
    mark = Mark.of(tables, 5)
    cache = je.TableCache([je.TableSpec("t", 40, 1)], jax.random.key(0), rule=je.optim.sgd(1), fraction=0.5)
    with cache, pytest.raises(TypeError, match="Offloaded tables cannot be read"):
        Mark.of(cache.create_tables(), 0)
    for call, error, message in [
        (lambda: export(tables, 5, since=mark), ValueError, "`step` is 5, but must be later"),
        (lambda: export(tables, 6, since=5), TypeError, "`since` must be a Mark"),
        (lambda: export(tables, 6.5, since=mark), TypeError, "`step` must be an int"),
        (lambda: export(column(1, 2, 3), 6, since=mark), ValueError, "t: 3 rows.*t: 2 rows"),
        (lambda: export(column(1, np.nan), 6, since=mark), ValueError, "Row 1 of table 't' .* not finite"),
        (lambda: export({"t": tables}, 6, since=mark), TypeError, "pass bags.tables"),
        (lambda: Mark.of(tables.quantize({}), 0), TypeError, "must be the Tables that are trained"),
        (lambda: jax.jit(lambda x: Mark.of(x, 0))(tables), TypeError, "outside jit"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_mistakes_of_the_served_side():
    replica, changes = Replica.of(column(1, 2), 0), between([1, 2], 0, [3, 2], 1)
    resized = dataclasses.replace(replica, tables=column(1, 2, 3).quantize({}))
    for call, error, message in [
        (lambda: replica.apply((changes, None)), TypeError, "`changes` must be a Changes"),
        (lambda: replica.apply(changes, implementation="cuda"), ValueError, "implementation"),
        (lambda: Replica(replica.tables).apply(changes), ValueError, "contents are unknown"),
        (lambda: resized.apply(changes), ValueError, "t: 2 rows of 1.*t: 3 rows of 1"),
        (lambda: jax.jit(lambda x: x.apply(changes))(replica), TypeError, "outside jit"),
        (lambda: [replica.apply(changes) for _ in range(2)], ValueError, "replica has been donated"),
    ]:
        with pytest.raises(error, match=message):
            call()
