"""Raw keys outside training: packing them, reading and assigning by key, and serving."""

import functools
import hashlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_close, assert_same_bits, column
from managed_cases import START, bag_of, contents, one_table, random_keys, train_on
from sharding_cases import cpu_mesh

import jaxembed as je
from jaxembed.backends import buckets

SPECS = [je.TableSpec("t", 8, 1, ids=je.Managed()), je.TableSpec("plain", 5, 1)]
by_row = functools.partial(je.plan_sharding, mesh=cpu_mesh(), placement="row")


def keys_in(ids):
    return [[(low + (high << 32)) for low, high in bag] for bag in ids.to_lists()]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array([2**40, -1, -2]), [[2**40], [], [2**64 - 2]]),
        (np.array([2**63 + 1, 0, 2**64 - 2], np.uint64), [[2**63 + 1], [0], [2**64 - 2]]),
        (np.array([[-2, 3], [-1, -1], [1, 1]], np.int8), [[2**64 - 2, 3], [], [1, 1]]),
        (np.array([2**32 - 1, 3, 0], np.uint32), [[2**32 - 1], [3], [0]]),
        ([[2**63, -1], None, [5]], [[2**63], [], [5]]),
        (pa.array([[2**64 - 2, None], [], [1]], pa.list_(pa.uint64())), [[2**64 - 2], [], [1]]),
    ],
)
def test_the_packer_keeps_all_64_bits(given, expected):
    ids = pickle.loads(pickle.dumps(je.Packer(SPECS)))({"t": given, "plain": [4, -1, 0]})
    assert (keys_in(ids["t"]), keys_in(ids["plain"])) == (expected, [[4], [], [0]])


def test_a_string_is_the_same_key_in_every_container():
    tables = je.Tables.create(SPECS[:1], jax.random.key(0)).assign("t", ["tea", "7", 7], [[1], [2], [3]])
    for given in (["7", None, "tea"], pa.array(["7", None, "tea"]).dictionary_encode(), [b"7", -1, b"tea"]):
        assert je.lookup(tables, je.Packer(SPECS[:1])({"t": given})).ravel().tolist() == [2, 0, 1]
    assert je.split_keys(["tea"]).tobytes() == hashlib.blake2b(b"tea", digest_size=8).digest()


def test_narrow_ids_are_keys_too():
    tables = one_table(8).assign("t", [2**32 - 5, -5, 2**31 - 1], [[4], [1], [2]])
    assert je.lookup(tables, je.Jagged.from_lists([[-5, -1], [2**31 - 1]])).ravel().tolist() == [1, 2]


def test_a_plain_table_takes_split_ids_and_never_cuts_a_wide_one():
    assert je.lookup(column(1, 2, 4, 8), bag_of([3, -1, 1])).item() == 10
    for key in (2**32 + 3, -(2**32) + 3, 2**32 - 1):
        assert np.isnan(jax.jit(je.lookup)(column(1, 2, 4, 8), bag_of([key])))
        with pytest.raises(ValueError, match="Bad ids: feature 't' has 1 outside"):
            je.lookup(column(1, 2, 4, 8), bag_of([key]))


def test_a_batch_of_keys_can_be_reordered():
    tables = je.Tables.create(SPECS, jax.random.key(0)).assign("t", [2**40, 2**41], [[1], [2]])
    ids = je.Packer(SPECS)({"t": [[2**40], [2**41, 2**40]], "plain": [0, 1]})
    assert je.lookup(tables, ids.select(["plain", "t"]).take([1, 0]))[:, 0].tolist() == [3, 1]
    assert jax.jit(lambda x: je.lookup(tables, x["t"]))(ids).ravel().tolist() == [1, 3]


@pytest.mark.parametrize("sharding", [None, by_row])
def test_assign_fills_every_row_of_a_table(sharding):
    keys, rows = random_keys(0, 1000), np.arange(1000, dtype="f")[:, None]
    tables = one_table(1000, sharding=sharding).assign("t", keys[:600], -rows[:600])
    tables = tables.assign("t", [*keys, keys[0], -1], np.pad(rows, ((0, 2), (0, 0)), constant_values=9))
    assert_same_bits(tables.to_arrays()["t"], (np.sort(keys), rows[np.argsort(keys)]))
    assert_close(jax.jit(lambda x, y: x.read("t", y))(tables, je.split_keys(keys)), rows)
    assert tables.find("t", [5, -1]).tolist() == [-1, -1]
    assert tables.key_counts()["t"] == (1000, 1000, 0, 0, 1000, 0, 0)
    assert_close(train_on(tables, keys)[0].read("t", keys), rows + 1)
    with pytest.raises(ValueError, match="1 keys that are new to table 't', which has 0 unused rows"):
        tables.assign("t", [5], [[1]])


def test_an_assigned_key_counts_as_just_used():
    tables, state = train_on(one_table(4, ttl=2), [1], [])
    tables, _ = train_on(tables.assign("t", [1, 9], [[5], [6]]), [], state=state)
    assert contents(tables) == {1: 5, 9: 6}


def test_assign_refuses_to_put_keys_where_they_would_slow_every_miss():
    keys = random_keys(0, 20_000)
    crowded = keys[buckets.key_hash(*je.split_keys(keys).T) < 2**32 / 10]
    with pytest.raises(ValueError, match="4,096 unused rows, too far from those keys' buckets"):
        one_table(4096).assign("t", crowded, np.ones((len(crowded), 1)))


@pytest.mark.parametrize("sharding", [None, by_row])
@pytest.mark.slow
def test_quantized_tables_serve_by_key(sharding):
    keys = random_keys(0, 50)
    tables, _ = train_on(one_table(200, 8, jax.random.normal, sharding), keys)
    served = tables.quantize("int8").assign("t", ["new"], np.ones((1, 8)))
    assert_close(je.lookup_sequence(served, bag_of(keys)).values, tables.read("t", keys), 0.02)
    assert_close(served.read("t", ["new", "unknown"]), np.array([[1] * 8, [0] * 8]), 1e-3)
    assert contents(served).keys() - contents(tables).keys() == {je.split_keys(["new"]).view(np.int64).item()}
    assert sum(x.nbytes for x in jax.tree.leaves(served.key_map[:3])) == 9 * len(served.key_map.digests)


def test_a_lookup_changes_nothing_and_a_missing_key_counts_in_a_mean():
    tables = je.Tables.create(SPECS, jax.random.key(0), [je.FeatureSpec("t", "t", "mean")])
    assert je.lookup(tables.assign("t", [1], [[6]]), bag_of([1, 2, -1])).item() == 3
    assert "'t': float32[8, 1] with managed ids" in repr(tables)


def test_plain_and_pruned_tables_are_read_by_id_too():
    tables = column(1, 2, 4)
    assert tables.read("t", [2, -1]).ravel().tolist() == [4, 0]
    assert np.isnan(jax.jit(lambda ids: tables.read("t", ids))(jnp.array([3, 0]))).tolist() == [
        [True],
        [False],
    ]
    pruned = tables.quantize("float16", keep={"t": [False, True, True]})
    assert (pruned.find("t", [0, 2]).tolist(), pruned.read("t", [0, 2]).tolist()) == ([-1, 1], [[0], [4]])


def test_reset_rows_goes_by_key():
    tx = je.fused(je.optim.rowwise_adagrad(1.0))
    tables, state = je.optim.reset_rows(tx, *train_on(one_table(8), [2**40, 0], tx=tx), {"t": [2**40, 3]})
    assert_close(contents(tables), {0: np.array([START + 1]), 2**40: np.zeros(1)})
    (sums,) = (x for x in je.optim.state_by_table(state)["t"].values() if x.ndim)
    assert sums[tables.find("t", [0, 2**40])].tolist() == [1, 0]


MISTAKES = {
    "`evict` must be": lambda: je.Managed("fifo"),
    "`ttl`": lambda: je.Managed(ttl=0),
    "`admit_after` is 256, past the limit": lambda: je.Managed(admit_after=256),
    "must be None or a Managed": lambda: je.TableSpec("t", 1, 1, ids=je.Managed),
    "`hashed` names 't', but table 't' has managed ids": lambda: je.Packer(SPECS, hashed=["t"]),
    r"the key 2\*\*64 - 1 in sample 1": lambda: je.split_keys(np.array([1, 2**64 - 1], np.uint64)),
    "floats lose digits": lambda: je.Packer(SPECS[:1])({"t": np.array([2.0**60])}),
    "table 'plain' has rows 0 to 4": lambda: je.Packer(SPECS)({"t": [1], "plain": [2**32]}),
    "must be a vector of keys": lambda: one_table(8).find("t", [[1, 2]]),
    "like the result of split_keys": lambda: je.Packer(SPECS[:1])({"t": je.split_keys([2**40])}),
    "half of a key": lambda: je.lookup(one_table(8), je.KeyedJagged.from_dict({"t": je.split_keys([2**40])})),
    "has a key map of": lambda: jax.tree.map(lambda x: x / 1, one_table(8)).to_arrays(),
    "or replace its leaves": lambda: jax.tree.map(lambda x: x / 1, one_table(8)).quantize("int8"),
    "JAX cuts int64": lambda: jax.jit(lambda keys: one_table(8).read("t", keys))(np.array([2**40])),
    "outside jit": lambda: jax.jit(lambda x: x.assign("t", [1], [[1]]))(one_table(8)),
    "Do not cast, average": lambda: je.lookup(jax.tree.map(jnp.float32, one_table(8)), bag_of([1])),
    "fill it with tables.assign": lambda: je.Tables.from_arrays(one_table(8).to_arrays()),
    "cannot be pruned": lambda: one_table(1).quantize("int8", keep={"t": [True]}),
    "FBGEMM's bytes have no keys": lambda: one_table(1).quantize("int8").to_fbgemm(),
    "cannot be offloaded": lambda: je.TableCache(SPECS, jax.random.key(0), rule=None),
    "cannot have a headroom": lambda: je.plan_sharding(SPECS, cpu_mesh(), headroom=2, bag_size=1),
    "use optim.global_norm": lambda: je.SparseGrad.from_cotangent(
        one_table(1), bag_of([1]), [[1]]
    ).to_dense(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
