"""What the tests of stored managed tables share."""

import dataclasses

import jax
import numpy as np
from managed_cases import constant, random_keys
from sharding_cases import cpu_mesh

import jaxembed as je

RULE = je.optim.adagrad(0.1, initial_accumulator_value=0.25)
TX = je.fused(RULE)
SPECS = [
    je.TableSpec("a", 300, 2, ids=je.Managed("lfu", ttl=3, admit_after=2)),
    je.TableSpec("plain", 5, 2),
    je.TableSpec("b", 7, 2, ids=je.Managed()),
]
KEYS = {"a": random_keys(1, 290), "b": np.array([0, -2, 2**32 - 1, -(2**32), 2**63 - 1])}


def create(specs=SPECS, placement=None, devices=2, seed=0, **options):
    plan = placement and je.plan_sharding(specs, cpu_mesh(devices), placement=placement)
    return je.Tables.create(specs, jax.random.key(seed), sharding=plan, **({"init": constant} | options))


def changed(name, specs=SPECS, **fields):
    return [dataclasses.replace(x, **fields) if x.name == name else x for x in specs]


def rows_of(keys):
    """A row that tells which key it belongs to."""
    return np.stack([keys % 251, keys % 241], 1).astype("f")


def filled(tables, keys=KEYS):
    for name, own in keys.items():
        tables = tables.assign(name, own, rows_of(own))
    return tables


def assert_serves(tables, keys=KEYS, atol=0):
    """Asserts that the tables hold exactly these keys, and that a search finds the row of each."""
    arrays = tables.to_arrays()
    for name, own in keys.items():
        assert arrays[name].keys.tolist() == sorted(own.tolist())
        expected = np.concatenate([rows_of(own), [[0, 0]]])
        np.testing.assert_allclose(tables.read(name, np.append(own, 12345)), expected, atol=atol)
