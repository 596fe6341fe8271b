"""What the tests of checkpoints and files share."""

import contextlib
import types

import jax
import numpy as np
import optax
import pytest
from orbax.checkpoint.path import atomicity_defaults

import jaxembed as je

FEATURES = [je.FeatureSpec("user", "user"), je.FeatureSpec("seen", "item", "mean", key="items")]


@contextlib.contextmanager
def protocol(name):
    """For "bucket", makes Orbax choose for a local folder the protocol that it chooses for a bucket."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "bucket":
            patch.setattr(atomicity_defaults, "gcs_utils", types.SimpleNamespace(is_gcs_path=lambda _: True))
        yield


def two_tables(plus=0, features=FEATURES, order=("user", "item")):
    """What the newer fixtures hold. The tables have one shape, so each could pass for the other."""
    arrays = {"user": np.arange(12, dtype="f").reshape(6, 2), "item": -np.arange(12, dtype="f").reshape(6, 2)}
    return je.Tables.from_arrays({name: arrays[name] + plus for name in order}, features)


def with_state(tables):
    """Every array of the state has other values."""
    leaves, structure = jax.tree.flatten(je.fused(optax.adagrad(0.1)).init(tables))
    values = [(np.arange(x.size).reshape(x.shape) + at).astype(x.dtype) for at, x in enumerate(leaves)]
    return {"tables": tables, "state": jax.tree.unflatten(structure, values), "head": np.arange(4.0)}
