"""Inputs and small loops that several test files use."""

import os
import pathlib
import socket
import subprocess
import sys
from collections import OrderedDict

import jax
import numpy as np
import optax
import pytest

import jaxembed as je
from jaxembed.backends import registry

ROOT = pathlib.Path(__file__).parents[2]
with_kernels = pytest.mark.parametrize("implementation", registry.KERNELS, indirect=True)
with_pallas = pytest.mark.parametrize("implementation", ["pallas"], indirect=True)

# Two stacks, all four poolings, and a shared table whose features are not adjacent.
SHAPES = {"a": (7, 4), "b": (3, 6), "c": (30, 4)}
FEATURES = [
    je.FeatureSpec("a1", "a", "sum"),
    je.FeatureSpec("b", "b", "mean"),
    je.FeatureSpec("a2", "a", "sqrtn"),
    je.FeatureSpec("c", "c", "weighted_mean"),
]


def random_arrays(rng, shapes=SHAPES, dtype=np.float32):
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def random_bags(rng, arrays, features=FEATURES, batch=3, longest=4):
    """Bags that may be empty, with some ids of -1."""
    return {
        f.name: [
            rng.integers(-1, len(arrays[f.table]), rng.integers(longest + 1)).tolist() for _ in range(batch)
        ]
        for f in features
    }


def random_weights(rng, bags):
    return {
        name: [rng.uniform(0.5, 2, len(bag)).astype("f").tolist() for bag in rows]
        for name, rows in bags.items()
    }


def pack(rows, padding, capacity=56):
    """A KeyedJagged whose padding holds `padding`."""
    x = je.KeyedJagged.from_dict(rows, capacity)
    return je.KeyedJagged(x.keys, np.where(np.arange(capacity) < x.offsets[-1], x.values, padding), x.offsets)


def column(*values):
    """A one-table Tables of dim 1."""
    return je.Tables.from_arrays({"t": np.array(values, np.float32)[:, None]})


def apply(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def explicit_step(tx):
    @jax.jit
    def step(tables, state, ids, cotangent, weights=None):
        return apply(tx, tables, state, je.SparseGrad.from_cotangent(tables, ids, cotangent, weights))

    return step


def densified(grads):
    def is_sparse(x):
        return isinstance(x, je.SparseGrad)

    return jax.tree.map(
        lambda g: g.to_dense(implementation="xla") if is_sparse(g) else g, grads, is_leaf=is_sparse
    )


def by_name(tree):
    """With plain dicts for ordered ones, so that their entries are compared by key."""

    def plain(x):
        return {key: by_name(value) for key, value in x.items()} if isinstance(x, OrderedDict) else x

    return jax.tree.map(plain, tree, is_leaf=lambda x: isinstance(x, OrderedDict))


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = by_name((actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(by_name(actual)), jax.tree.leaves(by_name(expected)), strict=True):
        assert (a.dtype, a.shape, np.asarray(a).tobytes()) == (b.dtype, b.shape, np.asarray(b).tobytes())


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def user_environment():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT), str(ROOT / "tests/support"), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return env


def run_python(*args, returncode=0, **environment):
    """Runs Python as a user would, outside Triton's interpreter."""
    command, env = [sys.executable, *map(str, args)], user_environment()
    result = subprocess.run(command, env=env | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == returncode, result.stderr[-4000:]
    return result
