"""Training through a cache, against the same run with resident tables and a plain model of the policies."""

import ast
import collections
import functools
import re
import threading
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from helpers import apply, assert_close, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from offload_cases import ADAM, FEATURES, SPECS, as_resident, draw, ids_of, make_cache, start, train, trainer

import jaxembed as je
from jaxembed.host import memory
from jaxembed.offload import cache_groups, slot_maps, stamps, store, transfers
from jaxembed.tables.cache_slots import STAMP_ROWS

KEY = jax.random.key(0)
STEPS = range(40)


def assert_equal_runs(actual, expected):
    """A GPU adds a row's gradients in an order that depends on where the row lies."""
    (assert_same_bits if jax.default_backend() == "cpu" else assert_close)(actual, expected)


@functools.cache
def resident_run(rule=ADAM):
    return train(start(rule=rule), STEPS, rule=rule)


def one_table(rows=100, dim=2, **options):
    return je.TableCache([je.TableSpec("t", rows, dim)], KEY, **{"rule": None, "fraction": 0.1} | options)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", ["memory", "pinned", "disk"])
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_a_tenth_in_the_cache_trains_as_resident_tables_do(policy, place, overlap, tmp_path):
    folder = tmp_path / "store" if place == "disk" else None
    with make_cache(policy=policy, directory=folder, pin_memory=place == "pinned") as cache:
        run, losses = train(start(cache), STEPS, cache, overlap=overlap)
        assert_equal_runs((as_resident(cache, run, tmp_path / "saved"), losses), resident_run())
        assert_equal_runs(cache.to_arrays(run), resident_run()[0]["params"]["tables"].to_arrays())
    stats = cache.stats()
    assert stats.evictions == stats.misses - 48 > 4 * len(STEPS)
    assert stats.hits > 0
    assert stats.prefetched > 0.9 * stats.misses if overlap else stats.prefetched == 0


RULES = {
    "by table": je.optim.per_table({"a": optax.adagrad(0.1), "b": None}, je.optim.sgd(0.1)),
    "state that starts from the weights": optax.contrib.schedule_free(optax.sgd(0.1), 0.1),
    "integer state": je.optim.with_lazy_decay(je.optim.rowwise_adagrad(0.1), 0.1, 0.5),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.slow
def test_the_state_of_any_rule_moves_with_its_rows(name, tmp_path):
    rule, cache = RULES[name], make_cache(RULES[name])
    run, losses = train(start(cache, rule), STEPS, cache, rule)
    assert_equal_runs((as_resident(cache, run, tmp_path, rule), losses), resident_run(rule))


@pytest.mark.parametrize("implementation", ["triton", "pallas", "numba"], indirect=True)
@pytest.mark.slow
def test_the_kernels_train_through_a_cache(implementation):
    cache = make_cache()
    _, losses = train(start(cache, ADAM, implementation), STEPS[:12], cache, ADAM, implementation)
    assert_close(losses, resident_run()[1][:12])
    assert cache.stats().evictions


def test_a_row_that_returns_at_once_waits_for_its_slow_write(monkeypatch, tmp_path):
    write = store.StoredTable.write
    monkeypatch.setattr(store.StoredTable, "write", lambda *args: (time.sleep(0.01), write(*args)))
    cache = make_cache(policy="lfu", pin_memory=False)
    run, losses = train(start(cache), STEPS, cache)
    assert_equal_runs((as_resident(cache, run, tmp_path), losses), resident_run())


@pytest.mark.parametrize("delay", [0, 0.02])
def test_a_pinned_row_that_returns_at_once_is_read_after_its_write(delay, monkeypatch):
    """Rows 0 to 3 and 4 to 7 evict each other in every batch."""
    pinned = pytest.importorskip("jaxembed.offload.pinned")
    send_back = pinned.PinnedMover._send_back
    monkeypatch.setattr(pinned.PinnedMover, "_send_back", lambda *args: (time.sleep(delay), send_back(*args)))
    cache = one_table(8, fraction=0.5, rule=je.optim.sgd(1.0), init=nn.initializers.zeros, pin_memory=True)
    tables = cache.create_tables()
    for ids in cache.prefetch(ids_of(*range(at % 2 * 4, at % 2 * 4 + 4)) for at in range(7)):
        tables = jax.tree.map(lambda x: x.at[:4].add(1), cache.load(tables, ids)[0])
    assert cache.to_arrays(tables)["t"][:, 0].tolist() == [4] * 4 + [3] * 4


@pytest.mark.parametrize(
    ("dim", "dtype"), [(3, "bfloat16"), (128, "float32"), (300, "float32"), (1, "float16")]
)
def test_pinned_batches_that_grow_shrink_and_are_assigned_to(dim, dtype, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("jaxembed.offload.pinned"), "_FILL_BYTES", 1000 * dim)
    specs, rng = [je.TableSpec("t", 3001, dim), je.TableSpec("u", 7, dim)], np.random.default_rng(0)
    cache = je.TableCache(specs, KEY, dtype=dtype, rule=je.optim.sgd(1.0), fraction=0.5, pin_memory=True)
    tables, expected = cache.create_tables(), je.Tables.create(specs, KEY, dtype=dtype).to_arrays()
    expected = {name: np.array(x) for name, x in expected.items()}
    drawn = [rng.choice(3001, size, replace=False) for size in (9, 1400, 0, 1400, 9, 1400)]
    batches = (je.KeyedJagged.from_dict({"t": [x], "u": [[6]]}, 1401) for x in drawn)
    for number, ids in enumerate(cache.prefetch(batches)):
        cache.assign(tables, "t", [3000 - number], np.ones((1, dim)))
        expected["t"][3000 - number] = 1
        tables, slots = cache.load(tables, ids)
        read = je.lookup_sequence(tables, slots).values[: len(drawn[number])]
        assert_close(read, expected["t"][drawn[number]].astype(np.float32))
    assert cache.stats().evictions > 1000
    assert_close(cache.to_arrays(tables), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_no_write_is_lost_while_large_transfers_and_steps_overlap(policy):
    rows, count, rule = 2_000_000, 300_000, je.optim.sgd(1.0)
    specs, tx = [je.TableSpec("t", rows, 64)], je.fused(rule)
    cache = je.TableCache(specs, KEY, rule=rule, fraction=0.2, policy=policy, init=nn.initializers.zeros)
    assert type(cache._mover).__name__ == "PinnedMover"
    tables, drawn = cache.create_tables(), np.random.default_rng(0).integers(0, rows, (40, count))
    run = tables, tx.init(tables)

    @jax.jit(donate_argnums=0)
    def step(run, ids):
        return apply(tx, *run, je.SparseGrad.from_cotangent(run[0], ids, -jnp.ones((count, 64))))

    for ids in cache.prefetch([je.KeyedJagged.from_dict({"t": x}) for x in drawn]):
        run = step(*cache.load(run, ids))
    assert (cache.to_arrays(run)["t"] == np.bincount(drawn.ravel(), minlength=rows)[:, None]).all()


def test_the_next_batch_is_read_while_the_caller_works(monkeypatch):
    cache, reading = one_table(pin_memory=False), threading.Event()
    batches = cache.prefetch([ids_of(1), ids_of(2)])
    read, go_on = store.StoredTable.read, threading.Event()

    def held_up(self, rows, into):
        if 2 in rows:
            reading.set()
            assert go_on.wait(60)
        return read(self, rows, into)

    monkeypatch.setattr(store.StoredTable, "read", held_up)
    tables, _ = cache.load(cache.create_tables(), next(batches))
    assert reading.wait(60)
    go_on.set()
    cache.load(tables, next(batches))
    assert cache.stats() == (0, 2, 0, 1)


def test_evaluating_saving_and_stopping_do_not_upset_a_prefetch(tmp_path):
    cache = make_cache()
    run = start(cache)
    step = trainer(ADAM, None)[1]
    for number, batch in enumerate(cache.prefetch(map(draw, STEPS))):
        if number == 30:
            break
        run, _ = step(*cache.load(run, batch))
        if number % 3 == 0:
            run, _ = cache.load(run, draw(1000 + number))
        if number % 4 == 0:
            cache.flush(run)
    run, _ = train(run, STEPS[30:], cache)
    assert_equal_runs(as_resident(cache, run, tmp_path), resident_run()[0])


def test_unpinned_batches_of_many_chunks_and_pieces(monkeypatch):
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 2**15)
    specs, rule, rng = [je.TableSpec(x, 60_000, 2) for x in "st"], je.optim.sgd(1.0), np.random.default_rng(0)
    cache, tx = (
        je.TableCache(specs, KEY, rule=rule, fraction=0.4, init=nn.initializers.zeros, pin_memory=False),
        je.fused(rule),
    )
    tables, expected = cache.create_tables(), np.zeros((2, 60_000, 2), np.float32)
    run, drawn = (tables, tx.init(tables)), rng.integers(0, 60_000, (5, 2, 20_000))
    step = jax.jit(
        lambda run, ids: apply(tx, *run, je.SparseGrad.from_cotangent(run[0], ids, -jnp.ones((20_000, 4))))
    )
    for ids in cache.prefetch(je.KeyedJagged.from_dict({"s": s, "t": t}) for s, t in drawn):
        run = step(*cache.load(run, ids))
    np.add.at(expected, (np.arange(2)[:, None], drawn), 1)
    np.testing.assert_array_equal(list(cache.to_arrays(run).values()), expected)
    assert cache.stats().misses > 5 * transfers._FIRST_PIECE


@pytest.mark.parametrize("policy", ["lru", "lfu"])
@given(st.lists(st.lists(st.integers(-1, 12), min_size=4, max_size=4), min_size=8, max_size=30))
def test_the_policies_evict_what_a_plain_model_does(policy, batches):
    cache = one_table(12, fraction=5 / 12, policy=policy)
    tables, held, worth, counts = cache.create_tables(), [None] * 5, {None: 0}, collections.Counter()
    for number, batch in enumerate(batches, 1):
        wanted = {row for row in batch if 0 <= row < 12}
        counts["hits"] += len(wanted & set(held))
        spare = sorted((at for at in range(5) if held[at] not in wanted), key=lambda at: worth[held[at]])
        missing = sorted(wanted - set(held))
        for row, slot in zip(
            missing, sorted(spare[: len(missing)], key=lambda at: held[at] or 0), strict=True
        ):
            counts.update(misses=1, evictions=held[slot] is not None)
            held[slot] = row
        worth |= {row: number if policy == "lru" else worth.get(row, 0) + 1 for row in wanted}
        tables, ids = cache.load(tables, ids_of(*batch))
        assert ids.slots[0][0].tolist() == [held.index(row) if row in wanted else -1 for row in batch]
    assert cache.stats("t") == (counts["hits"], counts["misses"], counts["evictions"], 0)


@pytest.mark.parametrize(
    "size",
    [{"fraction": 0.01}, {"fraction": {"t": 0.01, "u": 1}}, {"fraction": None, "memory": 9000}],
    ids=str,
)
def test_a_batch_that_does_not_fit_gives_a_size_that_does(size):
    def make(size):
        return je.TableCache([je.TableSpec("t", 997, 8), je.TableSpec("u", 13, 2)], KEY, rule=None, **size)

    cache, ids = make(size), ids_of(*range(211), 0)
    tables = cache.create_tables()
    with pytest.raises(ValueError, match="211 distinct rows of table 't'") as error:
        cache.load(tables, ids)
    cache.load(tables, ids_of(3))  # nothing was lost
    name, value = re.search(r"with `?(\w+)`?[= ](.*) or more", str(error.value)).groups()
    value = ast.literal_eval(value)
    larger = make(size | {name: size[name] | value if isinstance(value, dict) else value})
    tables, _ = larger.load(larger.create_tables(), ids)
    assert 211 <= tables.specs[0].rows <= 213


def test_the_memory_report_tells_device_host_and_disk_apart(tmp_path):
    cache = make_cache(fraction=None, memory=6000)
    run = start(cache)
    report = je.memory_report(run["params"], run["state"])
    slots = run["params"]["tables"].specs[0].rows
    held = sum(x.nbytes for x in jax.tree.leaves(cache._slot_map[:4]))
    reserved = STAMP_ROWS * 10 * 12
    assert report.cache == (slots * 14 * 4, slots * 14 * 8, held + reserved)
    assert 6000 - 3 * 64 < sum(report.cache) <= 6000
    assert report.total == sum(x.nbytes for x in jax.tree.leaves(run)) + held
    assert (report.host, report.disk) == (320 * 49 + 160 * 73, 0)
    assert "In host memory: 26.7 KiB" in str(report)

    cache = make_cache(policy="lfu", directory=tmp_path)
    report = je.memory_report(*jax.eval_shape(lambda: start(cache)).values())
    files = sum(x.stat().st_size for x in tmp_path.glob("[0-9]*"))
    assert (report.host, report.disk) == (0, files)
    assert report.cache.bookkeeping == sum(x.nbytes for x in jax.tree.leaves(cache._slot_map[:4])) + reserved


def test_moving_rows_copies_neither_the_cache_nor_the_directory():
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((10**6, 8), (10**6,))]
    rows = [jnp.zeros((64, 8)), jnp.zeros(64)]
    swap = cache_groups.swap.lower((0, 0), arrays, jnp.zeros(64, int), rows)
    geometry, ids = slot_maps.Geometry((10**7,), (100,), (("t", 0),)), [ids_of(1, 2)]
    books = jax.eval_shape(lambda: slot_maps.empty(geometry, "lfu"))
    moves = slot_maps.plan.eval_shape(geometry, books, ids).moves
    for lowered in (
        swap,
        slot_maps.plan.lower(geometry, books, ids),
        slot_maps.commit.lower(geometry, books, moves, ids, True),
        stamps._write.lower(books.stamp, True, arrays[:1], arrays[1:]),
    ):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float16])
def test_serving_reads_what_resident_tables_give(dtype):
    cache = make_cache(None, dtype=dtype)
    tables, whole = cache.create_tables(), je.Tables.create(SPECS, KEY, FEATURES, dtype)
    look_up = jax.jit(lambda tables, ids: (je.lookup(tables, ids), je.lookup_sequence(tables, ids)))
    for number, ids in enumerate(cache.prefetch(draw(seed)["ids"] for seed in range(12))):
        if number % 4 == 3:  # rows that are cached, on their way, and neither
            rows, values = [-1, 3, *range(0, 200, 3), 1, 2], np.arange(71 * 4).reshape(71, 4) + number
            cache.assign(tables, "a", rows, values)
            whole = whole.assign("a", rows, values)
        tables, slots = cache.load(tables, ids)
        assert_close(look_up(tables, slots), look_up(whole, ids))
    assert_close(cache.to_arrays(tables), whole.to_arrays())


def test_assigned_rows_keep_their_optimizer_state(tmp_path):
    cache, rows, values = make_cache(), np.arange(0, 160, 2), np.ones((80, 6))
    (ours, _), (theirs, _) = train(start(cache), STEPS[:9], cache), train(start(), STEPS[:9])
    cache.assign(ours, "b", rows, values)
    theirs["params"]["tables"] = theirs["params"]["tables"].assign("b", rows, values)
    ours, theirs = train(ours, STEPS[9:15], cache)[0], train(theirs, STEPS[9:15])[0]
    assert_equal_runs(as_resident(cache, ours, tmp_path), theirs)


def test_several_sets_of_ids_stacked_ids_and_empty_ones():
    cache, whole = one_table(), je.Tables.create([je.TableSpec("t", 100, 2)], KEY)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), ids_of(5, 6), ids_of(99, 5))
    batch = [stacked, ids_of(), je.KeyedJagged.from_dict({"other": [50], "t": [[]]}), ids_of(70), "text"]
    tables, loaded = cache.load(cache.create_tables(), batch)
    assert_close(*(jax.vmap(je.lookup, (None, 0))(*x) for x in ((tables, loaded[0]), (whole, stacked))))
    for ours, theirs in zip(loaded[1:4], batch[1:4], strict=True):
        assert_close(je.lookup(tables, ours), je.lookup(whole, theirs))
    assert (loaded[2].values.tolist(), loaded[4], cache.stats().misses) == ([50], "text", 4)
    assert cache.load(tables, ids_of())[1].batch_size == 0


def test_a_step_may_donate_its_batch_and_compiles_once():
    cache, traces = one_table(), []
    tables = cache.create_tables()

    @jax.jit(donate_argnums=(0, 1))
    def step(tables, ids):
        traces.append(None)
        return tables, ids

    for row in (1, 1, 2):
        tables, _ = step(*cache.load(tables, ids_of(row)))
    assert len(traces) == 1
    assert not any(x.committed for x in jax.tree.leaves(tables))


def test_two_caches_serve_one_batch(tmp_path):
    caches = [je.TableCache([je.TableSpec(x, 50, 2)], KEY, rule=None, fraction=0.1) for x in "st"]
    tree, ids = [x.create_tables() for x in caches], je.KeyedJagged.from_dict({"s": [40], "t": [30]})
    for cache in caches:
        tree, ids = cache.load(tree, ids)
    je.checkpoint.save(tmp_path, 0, tree, cache=caches)
    whole = je.checkpoint.restore(tmp_path, [je.Tables.from_arrays({x: np.zeros((50, 2))}) for x in "st"])
    for tables, saved, (name, row) in zip(tree, whole, {"s": 40, "t": 30}.items(), strict=True):
        assert_close(je.lookup(tables, ids)[0], saved.to_arrays()[name][row])


def test_nnx_objects_change_in_place(tmp_path):
    @nnx.jit(donate_argnums=(0, 1))
    def step(bags, optimizer, ids):
        optimizer.update(bags, je.nnx.value_and_grad(lambda bags: jnp.square(bags(ids)).sum())(bags)[1])

    def begin(tables):
        bags = je.nnx.EmbeddingBags.from_tables(tables)
        return bags, nnx.Optimizer(bags, je.optimizer(ADAM), wrt=nnx.Param)

    cache, fresh = make_cache(), make_cache()
    ours, theirs = begin(cache.create_tables()), begin(je.Tables.create(SPECS, KEY, FEATURES))
    for ids in cache.prefetch(draw(seed)["ids"] for seed in range(12)):
        step(*ours, cache.load(ours, ids)[1])
        step(*theirs, ids)
    je.checkpoint.save(tmp_path, 12, ours, cache=cache)
    je.nnx.restore(tmp_path, resumed := begin(fresh.create_tables()), cache=fresh)
    assert_equal_runs(fresh.to_arrays(resumed), theirs[0].tables.to_arrays())


def test_a_train_state_goes_through_the_cache():
    def train_linen(tables, load):
        bags = je.linen.EmbeddingBags(tables.specs, tables.features)
        state = TrainState.create(apply_fn=bags.apply, params={"tables": tables}, tx=je.optimizer(ADAM))

        @jax.jit
        def step(state, ids):
            loss = je.value_and_grad(lambda params: jnp.square(bags.apply({"params": params}, ids)).sum())
            return state.apply_gradients(grads=loss(state.params)[1])

        for seed in range(12):
            state = step(*load(state, draw(seed)["ids"]))
        return state

    cache = make_cache()
    ours = train_linen(cache.create_tables(), cache.load)
    theirs = train_linen(je.Tables.create(SPECS, KEY, FEATURES), lambda *x: x)
    assert_equal_runs(cache.to_arrays(ours), theirs.params["tables"].to_arrays())


def test_a_bad_batch_or_a_failing_source_costs_no_good_batch():
    def batches():
        yield from (ids_of(1), "no ids", ids_of(2))
        raise OSError("the input broke")

    cache = one_table()
    source = cache.prefetch(batches())
    tables, _ = cache.load(cache.create_tables(), next(source))
    with pytest.raises(ValueError, match="holds no KeyedJagged"):
        cache.load(tables, next(source))
    cache.load(tables, next(source))
    with pytest.raises(OSError, match="the input broke"):
        next(source)


def test_slots_and_ids_cannot_be_taken_for_each_other():
    cache, other = one_table(), je.Tables.from_arrays({"t": np.arange(200).reshape(100, 2)})
    tables, (ids, counts) = cache.load(cache.create_tables(), (ids_of(1, 100), ids_of(2, 3)))
    for raw in (ids_of(1), ids["t"], ids.take([0])):
        with pytest.raises(TypeError, match=r"has not come from TableCache\.load"):
            je.lookup(tables, raw)
    assert (ids.values.tolist(), counts.to_dict()["t"].to_lists()) == ([1, 100], [[2], [3]])
    for unchanged in (counts, counts["t"]):
        assert_close(je.lookup(other, unchanged), np.array([[4, 5], [6, 7]]))
    with pytest.raises(TypeError, match="pack them as floats"):
        je.lookup(tables, ids, counts)
    with pytest.raises(ValueError, match=r"has 1 outside \[0, 100\)"):
        je.lookup(tables, ids, bad_ids="error")
    with pytest.raises(ValueError, match="has been loaded before"):
        cache.load(tables, ids)
    tables, _ = cache.load(tables, ids_of(4))
    with pytest.raises(ValueError, match="different calls of TableCache"):
        je.lookup(tables, ids)
    with pytest.raises(RuntimeError, match="deleted"):
        jax.jit(je.lookup)(tables, ids)


def test_slots_are_not_passed_off_as_whole_tables(tmp_path):
    run = start(make_cache())
    tables, tx = run["params"]["tables"], je.optimizer(ADAM, optax.adam(0.01))
    je.linen.EmbeddingBags(SPECS)  # registers with flax.serialization
    for misuse in (
        tables.to_arrays,
        lambda: tables.quantize("int8"),
        lambda: tables.assign("a", [150], np.ones((1, 4))),
        lambda: je.optim.reset_rows(tx, run["params"], run["state"], {"a": [150]}),
        lambda: je.optim.state_by_table(run["state"]),
        lambda: je.checkpoint.save_safetensors(tmp_path / "tables", tables),
        lambda: serialization.to_bytes(tables),
    ):
        with pytest.raises(TypeError, match="through their slots"):
            misuse()
    with pytest.raises(ValueError, match="pass the TableCache"):
        je.checkpoint.save(tmp_path, 0, run)
    assert tables.assign("small", [0], np.ones((1, 4))).specs == tables.specs


def test_a_tree_that_would_lose_training_is_refused():
    cache, batch = make_cache(), draw(0)
    run = start(cache)
    params = run["params"]
    for tree, message in (
        (params["head"], "does not hold the tables"),
        (params, "lacks the optimizer state"),
        ((params, optax.adam(0.1).init(params)), "a dense optimizer"),
        (start(cache, je.optim.adagrad(0.1)), "the optimizer's `rule`"),
        (start(cache, je.optim.per_table({"a": je.optim.adam(0.1)}, ADAM)), "groups them otherwise"),
    ):
        with pytest.raises(ValueError, match=message):
            cache.load(tree, batch)
    with pytest.raises(ValueError, match="would be lost"):
        make_cache(None).load(run, batch)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(cache.load)(run, batch)
    latest, _ = cache.load(run, batch)
    with pytest.raises(ValueError, match="has been donated"):
        cache.load(run, batch)
    with pytest.raises(ValueError, match="has loaded rows"):
        cache.create_tables()
    cache.close()
    with pytest.raises(ValueError, match="is closed"):
        cache.load(latest, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": None}, "one of `fraction` and `memory`"),
        ({"memory": 10**6}, "one of `fraction` and `memory`"),
        *(({"fraction": x}, "above 0 and up to 1") for x in (0, 20, np.nan, "0.2", True)),
        ({"fraction": {"u": 0.1}}, "the offloaded tables are"),
        ({"fraction": None, "memory": 100}, "Allow more"),
        ({"resident": ["u"]}, "the tables are"),
        ({"resident": ["t"]}, "names every table"),
        ({"pin_memory": "yes"}, "True, False or None"),
        ({"pin_memory": True, "directory": "store"}, "pass only one"),
        ({"pin_memory": True, "rows": 2 * 10**9, "dim": 10**5}, "Pass `directory`"),
        ({"policy": "fifo"}, "`policy` must be one of"),
        ({"existing": "open"}, "no `directory`"),
        ({"directory": "gs://bucket/store"}, "local folder"),
        ({"rule": je.fused(ADAM)}, "already fused"),
        ({"rule": je.optim.counter_adagrad(0.1, rate_mode="tail_increase")}, "largest count"),
        ({"rows": 2 * 10**9, "dim": 10**5}, "Pass `directory`"),
    ],
)
def test_bad_arguments_name_the_cure(options, message):
    with pytest.raises((TypeError, ValueError, MemoryError), match=message):
        one_table(**options)


@pytest.mark.parametrize("limit", ["max\n", "65536\n"])
def test_a_containers_limit_counts_as_the_hosts_memory(limit, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", (tmp_path / "missing", tmp_path / "memory.max"))
    if limit == "max\n":
        assert 0 < memory.spare_bytes() < memory.total_bytes()
    else:
        with pytest.raises(MemoryError, match=r"this host has (64\.0 KiB|0 Bytes)"):
            one_table(rows=10_000, dim=16)
