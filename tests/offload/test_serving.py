"""Quantized rows behind a cache, and giving offloaded rows a fresh start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from helpers import apply, assert_close, assert_same_bits
from offload_cases import ADAM, FEATURES, SPECS, draw, make_cache

import jaxembed as je
from jaxembed.offload import quantizing

FORMATS = {"a": "int8", "small": "int4", "b": "fp8", "c": "float16"}
KEY = jax.random.key(0)
look_up = jax.jit(lambda tables, batch: je.lookup(tables, batch["ids"], batch["weights"]))


def resident(key=KEY):
    return je.Tables.create(SPECS, key, FEATURES).quantize(FORMATS)


def check_serves(cache, expected, tables=None):
    tables = cache.create_tables() if tables is None else tables
    for seed in range(12):
        tables, batch = cache.load(tables, draw(seed))
        assert_close(look_up(tables, batch), look_up(expected, draw(seed)), 1e-5)
    assert cache.stats().evictions > 0
    return tables


@pytest.mark.parametrize("where", ["memory", "disk", pytest.param("threads", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_quantized_cache_serves_what_resident_tables_would(where, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxembed.offload.stored_tables._BLOCK_BYTES", 1600)
    options = {"memory": {}, "threads": {"pin_memory": False}, "disk": {"directory": tmp_path}}[where]
    trained = make_cache(None)
    with trained.quantize(trained.create_tables(), FORMATS, fraction=0.1, **options) as cache:
        assert_same_bits(cache.to_arrays(check_serves(cache, resident())), resident().to_arrays())
    if where == "disk":
        with make_cache(None, 9, formats=FORMATS, resident=(), existing="open", **options) as cache:
            check_serves(cache, resident())
        with pytest.raises(ValueError, match="`formats`"):
            make_cache(None, formats=FORMATS | {"a": "int2"}, resident=(), existing="open", **options)


def test_a_store_whose_quantizing_was_cut_short_does_not_open(tmp_path, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    trained, options = make_cache(None), {"fraction": 0.1, "directory": tmp_path}
    monkeypatch.setattr(quantizing, "encode", fail)
    with pytest.raises(KeyboardInterrupt):
        trained.quantize(trained.create_tables(), FORMATS, **options)
    with pytest.raises(ValueError, match="another `key` or `init`"):
        make_cache(None, formats=FORMATS, resident=(), existing="open", **options)


@pytest.mark.slow
def test_checkpoints_pass_between_resident_and_offloaded_quantized_tables(tmp_path):
    other, cache = resident(jax.random.key(1)), make_cache(None, formats=FORMATS)
    tables = check_serves(cache, resident())
    je.checkpoint.save(tmp_path, 0, tables, cache=cache)
    assert_same_bits(je.checkpoint.restore(tmp_path, other), resident())
    je.checkpoint.save(tmp_path, 1, other, background=True)  # which puts every table in chunks
    assert_same_bits(je.checkpoint.restore(tmp_path, resident()), other)
    check_serves(cache, other, je.checkpoint.restore(tmp_path, tables, cache=cache))


@pytest.mark.slow
def test_assigning_quantized_rows_through_an_nnx_module():
    cache, expected = make_cache(None, formats=FORMATS), resident()
    bags = je.nnx.EmbeddingBags.from_tables(cache.create_tables())
    cache.load(bags, draw(0))
    for name, dim in ("a", 4), ("b", 6):
        rows = np.linspace(-2, 2, 3 * dim).reshape(3, dim)
        cache.assign(bags, name, [0, 5, 0], rows)
        expected = expected.assign(name, [0, 5, 0], rows)
    _, batch = cache.load(bags, draw(0))
    assert_close(nnx.jit(lambda bags: look_up(bags.tables, batch))(bags), look_up(expected, draw(0)))
    assert_close(cache.to_arrays(bags), expected.to_arrays())
    report = je.memory_report(bags)
    assert report.host == 200 * (4 + 4 + 1) + 160 * (8 + 1) + 120 * (8 + 1)
    with pytest.raises(ValueError, match=r"`rows\[0\]` holds 1000"):
        cache.assign(bags, "b", [0], np.full((1, 6), 1000))


def test_what_a_quantized_cache_refuses():
    trained, cache = make_cache(None), make_cache(None, formats=FORMATS)
    with pytest.raises(TypeError, match=r"cannot be trained.*rule=None"):
        make_cache(formats="int8")
    with pytest.raises(TypeError, match="cannot be pruned"):
        trained.quantize(trained.create_tables(), "int8", keep={"a": np.ones(200, bool)})
    with pytest.raises(ValueError, match="`formats`"):
        cache.load(make_cache(None, formats=FORMATS | {"a": "int2"}).create_tables(), draw(0))
    old, _ = cache.load(cache.create_tables(), draw(0))
    stale = jax.tree.map(jnp.copy, old)
    assert np.isnan(look_up(stale, cache.load(old, draw(1))[1])).all()
    trained.assign(trained.create_tables(), "b", [7], np.full((1, 6), 1000))
    with pytest.raises(ValueError, match="Row 7 of table 'b' holds 1000"):
        trained.quantize(trained.create_tables(), "fp8", fraction=0.1)


@pytest.mark.parametrize("key", [None, 3])
def test_resetting_rows_matches_resident_tables(key):
    key, tx, ids = key and jax.random.key(key), je.fused(ADAM), {"a": [0, -1, 199, 1], "b": np.arange(160)}

    @jax.jit
    def step(run, batch):
        return apply(tx, *run, je.value_and_grad(lambda x: jnp.square(look_up(x, batch)).sum())(run[0])[1])

    cache = make_cache()
    whole, cached = ((x, tx.init(x)) for x in (je.Tables.create(SPECS, KEY, FEATURES), cache.create_tables()))
    for seed in range(8):
        whole, cached = step(whole, draw(seed % 4)), step(*cache.load(cached, draw(seed % 4)))
        if seed == 3:
            whole = je.optim.reset_rows(tx, *whole, ids, key)
            cache.reset_rows(cached, ids, key)
    assert_close(cache.to_arrays(cached), whole[0].to_arrays(), 1e-4)
    with pytest.raises(ValueError, match="`ids` names 'small', but the offloaded tables"):
        cache.reset_rows(cached, {"small": [0]})


def test_a_stored_table_is_not_replaced_by_a_new_resident_one(tmp_path):
    trained = make_cache(None)
    trained.quantize(trained.create_tables(), FORMATS, fraction=0.1, directory=tmp_path).close()
    with pytest.raises(ValueError, match=r"`resident` names \['small'\], whose rows are in the store"):
        make_cache(None, formats=FORMATS, directory=tmp_path, existing="open")


def test_a_quantized_copy_keeps_the_initializer_and_the_other_formats():
    source = make_cache(None, formats=FORMATS, init=jax.nn.initializers.ones)
    cache = source.quantize(source.create_tables(), {"a": "int4"}, fraction=0.1)
    tables = cache.create_tables()
    assert tables.formats == FORMATS | {"a": "int4"}
    cache.reset_rows(tables, {"b": [3]}, KEY)
    assert (cache.to_arrays(tables)["b"] == 1).all()


def test_flax_does_not_serialize_the_state_of_the_slots_alone():
    assert je.linen  # which registers the types
    with pytest.raises(TypeError, match="through their slots"):
        serialization.to_bytes(je.fused(ADAM).init(make_cache().create_tables()))
