"""A feature's pooling goes with its tables through every kind of file."""

import flax.serialization
import jax
import numpy as np
import pytest
from checkpoint_cases import two_tables

import jaxembed as je
import jaxembed.linen  # registers the tables with flax.serialization
from jaxembed.changes import Changes, Mark, Replica, export
from jaxembed.checkpoint import load_safetensors, restore, save, save_safetensors


def pooled_by(pooling, plus=0):
    return two_tables(plus, [je.FeatureSpec("user", "user"), je.FeatureSpec("item", "item", pooling)])


def test_max_pooling_survives_checkpoints_safetensors_and_changes(tmp_path):
    before, after = pooled_by("max"), pooled_by("max", 1)
    export(after, 1, since=Mark.of(before, 0))[0].save(tmp_path / "changes")
    served = Replica.of(before, 0).apply(Changes.load(tmp_path / "changes")).tables
    save(tmp_path / "run", 0, {"tables": after, "head": np.ones(4)})
    save_safetensors(tmp_path / "floats", after)
    save_safetensors(tmp_path / "served", served)
    stored = flax.serialization.to_bytes(after)
    ids, lookup = je.KeyedJagged.from_dict({"user": [[0, 1]], "item": [[3, 1, 2]]}), jax.jit(je.lookup)
    for tables in (
        restore(tmp_path / "run", {"tables": before, "head": np.zeros(4)})["tables"],
        load_safetensors(tmp_path / "floats"),
        load_safetensors(tmp_path / "served"),
        flax.serialization.from_bytes(before, stored),
    ):
        assert lookup(tables, ids).tolist() == [[4, 6, -1, -2]]
    with pytest.raises(ValueError, match="max"):
        restore(tmp_path / "run", {"tables": pooled_by("sum"), "head": np.zeros(4)})
    with pytest.raises(ValueError, match="max"):
        flax.serialization.from_bytes(pooled_by("sum"), stored)
