"""A replica that applies every export holds what a fresh copy of the tables would."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from changes_cases import begin, follow, served_bytes
from flax import nnx
from helpers import assert_close, assert_same_bits, column
from managed_cases import START, bag_of, contents, one_table, random_keys, train_on
from sharding_cases import ARRAYS, cpu_mesh, plan_for, tables_on

import jaxembed as je
from jaxembed.changes import Mark, Replica, applying, export, padding, scanning, transfers


def trained(tables, *batches):
    """Like `train_on`, with a larger buffer. Most tests here share one table's spec, and so one program."""
    return train_on(tables, *([*keys, *[-1] * (128 - len(keys))] for keys in batches))[0]


def by_row(specs):
    return je.plan_sharding(specs, cpu_mesh(2), placement="row")


@pytest.mark.parametrize("format", [None, "int8", "int4", "int2", "fp8", "float16", "bfloat16"])
def test_exactly_the_changed_rows_are_exported_and_served(format):
    rng = np.random.default_rng(0)
    arrays = {"a": rng.standard_normal((600, 5), "f"), "b": rng.standard_normal((9, 5)).astype(jnp.bfloat16)}
    replica, mark = begin(je.Tables.from_arrays(arrays), format)
    for count in (1, 0, 300, 17):
        rows = {"a": np.sort(rng.permutation(600)[:count]), "b": np.arange(count % 9)}
        for name, chosen in rows.items():
            arrays[name][chosen, rng.integers(5)] += 1
        replica, mark, changes = follow(replica, mark, tables := je.Tables.from_arrays(arrays))
        for name, chosen in rows.items():
            assert changes.tables[name].rows.tolist() == chosen.tolist()
            assert_same_bits(changes.tables[name].values, arrays[name][chosen])
    assert_same_bits(replica.tables, tables.quantize(format or {}))
    assert replica.version == mark.version == Mark.of(tables, 4).version


def test_the_smallest_changes_are_found():
    array = np.tile(np.float32([0, 1, 2, 2]), (6, 1))
    mark = Mark.of(je.Tables.from_arrays({"t": array}), 0)
    array[0, 0], array[1, 1] = -0.0, np.nextafter(np.float32(1), 2)
    array[2], array[3], array[4] = [1, 0, 2, 2], [0, 1, -2, -2], [0, 1, 3, 1]
    changes, _ = export(je.Tables.from_arrays({"t": array}), 1, since=mark)
    assert changes.tables["t"].rows.tolist() == [0, 1, 2, 3, 4]


def test_expired_keys_leave_the_replica_and_no_others_do():
    tables, model, last_step = one_table(200, ttl=3), collections.Counter(), {}
    (replica, mark), rng, keys = begin(tables), np.random.default_rng(0), random_keys(0, 30).tolist()
    served = set()
    for step in range(1, 25):
        batch = [keys[at] for at in rng.integers(step, step + 6, 4)]
        tables = trained(tables, batch)
        model.update(batch)
        last_step |= dict.fromkeys(batch, step)
        model = collections.Counter({key: x for key, x in model.items() if step - last_step[key] < 3})
        if step % 5 in (0, 1):
            replica, mark, changes = follow(replica, mark, tables)
            assert changes.tables["t"].removed_keys.tolist() == sorted(served - set(model))
            expected = [START + model[key] if key in model else 0 for key in keys]
            assert replica.tables.read("t", keys).ravel().tolist() == expected
            served = set(model)
    assert served


@pytest.mark.parametrize("sharding", [None, pytest.param(by_row, marks=pytest.mark.slow)])
def test_evicted_keys_leave_a_quantized_replica(sharding):
    tables = one_table(200, sharding=sharding, ttl=3)
    (replica, mark), keys, served, evicted = begin(tables, "int8"), random_keys(1, 2000), set(), set()
    for batches in np.random.default_rng(0).choice(keys, (4, 2, 128)):
        tables = trained(tables, *batches)
        replica, mark, changes = follow(replica, mark, tables)
        assert set(changes.tables["t"].removed_keys.tolist()) == served - set(contents(tables))
        served, evicted = set(contents(tables)), (evicted | served) - set(contents(tables))
    assert len(evicted) > 100 and tables.key_counts()["t"].evictions > 100
    assert (np.asarray(replica.tables.find("t", sorted(evicted))) == -1).all()
    fresh = tables.quantize("int8")
    assert served_bytes(replica.tables) == served_bytes(fresh)
    assert_same_bits(replica.tables.key_map, fresh.key_map)
    assert jax.tree.map(lambda x: x.sharding.device_set, replica.tables.key_map) == jax.tree.map(
        lambda x: x.sharding.device_set, fresh.key_map
    )


def test_assigned_keys_outside_their_home_bucket_are_served():
    tables, keys = one_table(200, ttl=3), random_keys(2, 200)
    replica, mark = begin(tables)
    replica, _, _ = follow(replica, mark, tables.assign("t", keys, np.arange(200)[:, None]))
    assert replica.tables.read("t", keys).ravel().tolist() == list(range(200))
    assert replica.tables.key_map.header[0, 1] > 0  # the reach


def test_a_new_key_with_the_values_of_the_old_one_is_a_change():
    old, new = (one_table(1).assign("t", [key], [[7]]) for key in (3, 4))
    replica, _, _ = follow(*begin(old), new)
    assert replica.tables.read("t", [3, 4]).ravel().tolist() == [0, 7]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharding_changes_neither_versions_nor_rows(axis_type, monkeypatch):
    monkeypatch.setattr(scanning, "BLOCK", 64)
    monkeypatch.setattr(padding, "BLOCK", 64)
    plan = plan_for("mixed", cpu_mesh(axis_types=(jax.sharding.AxisType[axis_type],)))
    (sharded, mark), (single, _) = begin(tables_on(plan)), begin(tables_on(None))
    arrays = {name: x + (np.arange(x.size) % 31 == 0).reshape(x.shape) for name, x in ARRAYS.items()}
    tables = je.Tables.from_arrays(arrays, single.tables.features, sharding=plan)
    sharded, mark, changes = follow(sharded, mark, tables)
    for name, x in changes.tables.items():
        assert x.rows.tolist() == np.flatnonzero((arrays[name] != ARRAYS[name]).any(1)).tolist()
    for replica in (sharded, single.apply(changes)):
        assert_close(replica.tables.to_arrays(), arrays, 0)
    assert mark.version == Mark.of(je.Tables.from_arrays(dict(reversed(arrays.items()))), 1).version
    for served, trained in zip(sharded.tables.stacks, tables.stacks, strict=True):
        assert served.sharding.is_equivalent_to(trained.sharding, 2)


def test_pruned_ids_stay_pruned_whatever_they_hold():
    tables, keep = je.Tables.from_arrays({"t": np.ones((4, 1))}), {"t": [False, True, False, True]}
    replica, mark = begin(tables, "float16", keep=keep)
    replica, _, _ = follow(replica, mark, tables.assign("t", [0, 2, 3], [[1e9], [5], [6]]))
    assert replica.tables.to_arrays()["t"].ravel().tolist() == [0, 1, 0, 6]


def test_applying_is_in_place_and_sizes_share_programs():
    array = np.ones((5000, 7), "f")
    replica, mark = begin(je.Tables.from_arrays({"t": array}), "int8")
    functions, counts = (transfers.take_block, transfers._put, applying._encode_block), set()
    for count in (1, 2, 50, 256):
        array[:count] += 1
        addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(replica.tables)]
        replica, mark, _ = follow(replica, mark, je.Tables.from_arrays({"t": array}))
        assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(replica.tables)] == addresses
        counts.add(sum(x._cache_size() for x in functions))
    assert len(counts) == 1


def test_both_sides_go_on_from_checkpoints(tmp_path):
    tables = trained(one_table(200, ttl=3), [1, 2])
    replica, mark = begin(tables, "int8")
    je.checkpoint.save(tmp_path, 0, {"mark": mark, "replica": replica})
    empty = one_table(200, ttl=3)
    target = {"mark": Mark.of(empty, 9), "replica": Replica(jax.eval_shape(lambda: empty.quantize("int8")))}
    restored = je.checkpoint.restore(tmp_path, target)
    tables = trained(tables, [2], [3], [3])
    replica, _, changes = follow(restored["replica"], restored["mark"], tables)
    assert changes.tables["t"].removed_keys.tolist() == [1]
    assert replica.tables.read("t", [1, 2, 3]).ravel().tolist() == [0, START + 2, START + 2]


def test_a_resumed_run_undoes_what_the_abandoned_one_shipped():
    replica, mark, _ = follow(*begin(column(1, 2)), column(9, 2))
    replica, _, _ = follow(replica, mark, column(1, 3))
    assert replica.tables.to_arrays()["t"].ravel().tolist() == [1, 3]


def test_an_nnx_module_exports_and_another_serves():
    bags = je.nnx.EmbeddingBags.from_tables(one_table(200, ttl=3))
    (replica, mark), traces = begin(bags.tables), []
    predict = nnx.jit(lambda served, ids: traces.append(1) or served(ids))
    for value in (3, 4):
        bags.assign("t", [2**40], [[value]])
        replica, mark, _ = follow(replica, mark, bags.tables)
        assert predict(je.nnx.EmbeddingBags.from_tables(replica.tables), bag_of([2**40])).item() == value
    assert len(traces) == 1
