"""Tables for the tests of exported changes, and comparisons of served tables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from managed_cases import constant

import jaxembed as je
from jaxembed.tables.managed.key_map import Header


def a_step_later(tables):
    header = tables.key_map.header.at[:, Header.STEP].add(1)
    return dataclasses.replace(tables, key_map=tables.key_map._replace(header=header))


def recorded_tables():
    """The tables before and after the changes in `tests/fixtures`. Key 5 expires, and 2**40 arrives."""
    specs = [
        je.TableSpec("t", 200, 2, ids=je.Managed(ttl=2)),
        je.TableSpec("plain", 4, 3, dtype=jnp.bfloat16),
    ]
    tables = je.Tables.create(specs, jax.random.key(0), [je.FeatureSpec("t", "t")], init=constant)
    before = a_step_later(tables.assign("t", [5], [[1, 1]])).assign("t", [-7], [[2, 2]])
    after = a_step_later(before).assign("t", [2**40], [[3, 4]])
    return before, after.assign("plain", [2], [[1, 2, 3]])


def served_bytes(tables):
    """Every table's rows as lookups see them, with the keys of managed ones."""
    return {
        name: [np.asarray(x).tobytes() for x in jax.tree.leaves(x)] for name, x in tables.to_arrays().items()
    }


def snapshot(replica):
    return [np.array(x).tobytes() for x in jax.tree.leaves(replica)]


def follow(replica, mark, tables):
    """Exports one step's changes, and applies them."""
    changes, mark = je.changes.export(tables, mark.step + 1, since=mark)
    return replica.apply(changes), mark, changes


def begin(tables, *formats, **options):
    return je.changes.Replica.of(tables, 0, *formats, **options), je.changes.Mark.of(tables, 0)
