"""Managed tables in checkpoints."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, apply, assert_same_bits
from managed_cases import DictTable, contents, dict_step, one_table, random_keys, train_on
from stored_key_cases import KEYS, RULE, SPECS, TX, assert_serves, changed, create, filled, rows_of

import jaxembed as je
from jaxembed.backends.buckets import BUCKET, SEEN, USES, home_of, key_hash
from jaxembed.checkpoint import manifests, restore, save, shards, streaming, wait
from jaxembed.tables.managed.key_map import Header

RESIZE = {"resize_tables": ["t"]}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW", 800)


def with_state(tables):
    return {"tables": tables, "state": TX.init(tables)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tree = with_state(filled(create()))
    save(folder := tmp_path_factory.mktemp("saved"), 0, tree)
    return folder, tree


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    tx, rng = je.fused(je.optim.rowwise_adagrad(0.1)), np.random.default_rng(0)
    spec, keys = je.TableSpec("t", 40, 2, ids=je.Managed("lfu", ttl=2, admit_after=2)), random_keys(0, 30)
    bags, target = [rng.choice(keys, (2, 8)).tolist() for _ in range(8)], np.ones((2, 2), "f")

    @jax.jit
    def step(run, ids):
        _, grads = je.value_and_grad(lambda x: ((je.lookup(x, ids) - target) ** 2).sum() / 2)(run[0])
        return apply(tx, *run, grads)

    def start():
        return (tables := create([spec])), tx.init(tables)

    unbroken, resumed, model = start(), start(), DictTable(spec)
    for at, bag in enumerate(bags):
        ids = je.Jagged(je.split_keys(np.ravel(bag)), [0, 8, 16])
        unbroken, resumed = step(unbroken, ids), step(resumed, ids)
        dict_step({"t": model}, unbroken[0].features, {"t": bag}, target)
        if at in (3, 5):
            save(tmp_path, at, resumed, background=at == 3)
            resumed = restore(tmp_path, jax.eval_shape(start))
    assert_same_bits(jax.tree.leaves(resumed), jax.tree.leaves(unbroken))
    assert resumed[0].key_counts()["t"].admissions > len(model.rows) + 5  # some keys expired
    np.testing.assert_equal(contents(resumed[0]).keys(), model.rows.keys())
    np.testing.assert_allclose([contents(resumed[0])[x] for x in model.rows], [*model.rows.values()], 1e-5)


@pytest.mark.parametrize("placement", ["row", "table"])
def test_keys_move_between_meshes_and_orders(saved, tmp_path, placement):
    folder, tree = saved
    moved = restore(folder, jax.eval_shape(lambda: with_state(create(SPECS[::-1], placement, 4, seed=1))))
    assert_serves(moved["tables"])
    assert moved["tables"].key_counts() == tree["tables"].key_counts()
    save(tmp_path, 0, moved, background=True)
    wait()
    assert_same_bits(jax.tree.leaves(restore(tmp_path, jax.eval_shape(lambda: tree))), jax.tree.leaves(tree))


def test_skipped_tables_keep_the_targets_keys(saved):
    target = filled(create(seed=1), own := {"b": KEYS["b"] // 2 + 9})
    tables = restore(saved[0], with_state(target), skip_tables=["b"], skip_state=["a"])["tables"]
    assert_serves(tables, KEYS | own)
    lines = [saved[1]["tables"].key_map.header[0], target.key_map.header[1]]
    np.testing.assert_array_equal(tables.key_map.header, lines)


def test_tables_are_added_and_removed(saved):
    target = jax.eval_shape(lambda: create([dataclasses.replace(SPECS[2], name="c"), *SPECS[:2]]))
    target = jax.tree.map(lambda x: np.full(x.shape, 1, x.dtype), target)
    tables = restore(saved[0], {"tables": target}, skip_tables=["b", "c"])["tables"]
    for new, old, added in zip(tables.key_map, saved[1]["tables"].key_map, [BUCKET] * 3 + [1], strict=True):
        assert (new[:added] == 1).all()
        np.testing.assert_array_equal(new[added:][:300], old[:-added][:300])


def test_quantized_tables_keep_their_keys(saved, tmp_path):
    save(tmp_path, 0, quantized := saved[1]["tables"].quantize("int8"))
    assert_same_bits(
        jax.tree.leaves(restore(tmp_path, jax.eval_shape(lambda: quantized))), jax.tree.leaves(quantized)
    )
    larger, smaller = (
        jax.eval_shape(lambda x=x: create(changed("a", rows=x)).quantize("int8")) for x in (700, 200)
    )
    assert_serves(restore(tmp_path, larger, resize_tables=["a"]), atol=0.5)
    with pytest.raises(ValueError, match="290 keys, and quantized tables have no scores"):
        restore(tmp_path, smaller, resize_tables=["a"])


def test_float_formats_pass_between_quantized_and_other_tables(saved, tmp_path):
    served = restore(saved[0], {"tables": jax.eval_shape(lambda: create().quantize("float32"))})["tables"]
    save(tmp_path, 0, served)
    assert_same_bits(jax.tree.leaves(restore(tmp_path, create())), jax.tree.leaves(saved[1]["tables"]))


def test_nnx_models_are_restored_and_resized(tmp_path):
    def start(tables):
        model = nnx.Dict(bags=je.nnx.EmbeddingBags.from_tables(tables), head=nnx.Param(np.ones(2, "f")))
        return model, nnx.Optimizer(model, je.optimizer(RULE, optax.sgd(0.1, 0.9)), wrt=nnx.Param)

    save(tmp_path, 0, start(filled(create())))
    for specs in (SPECS, changed("a", rows=700)):
        je.nnx.restore(tmp_path, target := start(create(specs)), resize_tables=["a"])
        assert_serves(target[0].bags.tables)


@pytest.mark.parametrize("ttl", [None, 50])
def test_an_expired_key_does_not_come_back_with_a_longer_ttl(tmp_path, ttl):
    # Key 1 expires, and returns to another row. Key 2 expires for good.
    run = train_on(one_table(5, ttl=2), [1, 2], [3], [3], [1, 3], tx=TX)
    expected, target = contents(run[0]), one_table(5, ttl=ttl)
    assert expected.keys() == {1, 3}
    for step in range(2):  # a second checkpoint still knows which rows were used
        save(tmp_path, step, run)
        run = restore(tmp_path, (target, TX.init(target)))
        np.testing.assert_equal(contents(run[0]), expected)
        assert run[0].find("t", [1, 2]).tolist() == [3, -1]
        with pytest.raises(ValueError, match="has 1 unused rows"):
            run[0].assign("t", [8, 9], np.zeros((2, 1)))
    if ttl is None:
        tables, state = train_on(run[0], [7, 8, 9], tx=TX, state=run[1])
        sums = je.optim.state_by_table(state)["t"]["sum_of_squares"][tables.find("t", [7, 8, 9]), 0]
        assert (sums.tolist(), tables.key_counts()["t"].evictions) == ([1.25] * 3, 0)
        np.testing.assert_allclose(tables.read("t", [7, 8, 9]), 0.5 + 0.1 / 1.25**0.5, 1e-6)


def scored(rows, count, seed=0, **policy):
    """A table at step 1000 with its state, and the keys in it. Each has its own scores and state."""
    keys, rng = random_keys(seed, count), np.random.default_rng(seed)
    tables = filled(one_table(rows, 2, **policy), {"t": keys})
    at, entries, sums = (
        np.asarray(tables.find("t", keys)),
        np.array(tables.key_map.entries),
        np.ones((rows, 2)),
    )
    entries[at, SEEN], entries[at, USES] = rng.permutation(1000)[:count] + 1, rng.integers(1, 9, count)
    sums[at] = rows_of(keys) + 1
    key_map = tables.key_map._replace(
        entries=entries, header=tables.key_map.header.at[0, Header.STEP].set(1000)
    )
    state = je.optim.set_state_by_table(TX.init(tables), {"t": {"sum_of_squares": sums}})
    tree = {"params": dataclasses.replace(tables, key_map=key_map), "state": state}
    return tree, dict(zip(keys.tolist(), entries[at, SEEN:].tolist(), strict=True))


def fresh(rows, placement=None, **policy):
    tables = create([je.TableSpec("t", rows, 2, ids=je.Managed(**policy))], placement)
    return {"params": tables, "state": TX.init(tables)}


def assert_resized(tree, scores):
    tables, keys = tree["params"], np.array(list(scores))
    assert_serves(tables, {"t": keys})
    at, sums = (
        np.asarray(tables.find("t", keys)),
        je.optim.state_by_table(tree["state"])["t"]["sum_of_squares"],
    )
    expected = np.full(sums.shape, 0.25)
    expected[at] = rows_of(keys) + 1
    np.testing.assert_array_equal(sums, expected)
    assert np.asarray(tables.key_map.entries)[at, SEEN:].tolist() == list(scores.values())
    assert np.count_nonzero(np.asarray(tables.key_map.digests)) == len(keys)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    tree, scores = scored(700, 700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "WINDOW", 800)
        save(folder := tmp_path_factory.mktemp("full"), 0, tree, background=True)
        wait()
    return folder, scores


@pytest.mark.parametrize(("rows", "placement"), [(701, None), (2000, "row"), (701, "column")])
def test_a_full_table_grows_without_loss(full, rows, placement, monkeypatch):
    sizes, read = [], shards.Stored.__getitem__
    monkeypatch.setattr(shards.Stored, "__getitem__", lambda *x: sizes.append(read(*x).nbytes) or read(*x))
    assert_resized(restore(full[0], fresh(rows, placement), **RESIZE), full[1])
    assert max(sizes) <= streaming.WINDOW


def test_state_may_be_resized_by_a_second_call(full):
    target = fresh(701)
    tree = restore(full[0], {"params": jax.eval_shape(lambda: target["params"])}, **RESIZE)
    assert_resized(tree | restore(full[0], {"state": target["state"]}, **RESIZE), full[1])


def test_a_smaller_table_loses_no_key_that_fits(full):
    recent = {key: x for key, x in full[1].items() if x[0] > 1000 - 400}
    assert_resized(restore(full[0], fresh(len(recent), ttl=400), **RESIZE), recent)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_smaller_table_keeps_the_best_keys_of_each_bucket(full, evict):
    folder, scores = full
    ranked = sorted(scores, key=lambda x: scores[x][::-1] if evict == "lfu" else scores[x], reverse=True)
    homes = home_of(key_hash(*np.array(ranked).view(np.int32).reshape(-1, 2).T), np.array([300]))
    best = [x for home in (0, 128, 256) for x in np.array(ranked)[homes == home][: min(BUCKET, 300 - home)]]
    with pytest.warns(RuntimeWarning, match="400 of its 700 saved keys were evicted") as caught:
        tree = restore(folder, fresh(300, evict=evict), **RESIZE)
    assert [x.filename for x in caught] == [__file__]
    assert_resized(tree, {int(key): scores[key] for key in best})
    assert (tree["params"].key_counts()["t"].evictions, tree["params"].key_map.header[0, Header.REACH]) == (
        400,
        0,
    )


def test_resizing_drops_expired_keys_and_gives_out_no_row_that_the_target_used(tmp_path):
    tree, scores = scored(700, 700, ttl=100)
    save(tmp_path, 0, tree)
    live = {key: x for key, x in scores.items() if x[0] > 900}
    assert_resized(restore(tmp_path, fresh(701), **RESIZE), live)
    tables = restore(tmp_path, scored(701, 701, seed=1)[0], **RESIZE)["params"]
    assert_serves(tables, {"t": np.array(list(live))})
    with pytest.raises(ValueError, match="has 0 unused rows"):
        tables.assign("t", [1], [[0, 0]])


def test_resized_state_follows_its_own_tables(tmp_path):
    (ours, scores), other = scored(700, 700), scored(700, 700, seed=1)[0]
    save(tmp_path, 0, {"first": other, "second": ours | {"average": ours["params"]}})
    assert_resized(restore(tmp_path, {"second": fresh(701)}, **RESIZE)["second"], scores)
    for step, tree, message in [
        (1, ours | {"older": other["params"]}, "could belong to the tables at 'older' or at 'params'"),
        (2, {"state": ours["state"]}, "keys, which the checkpoint lacks"),
    ]:
        save(tmp_path, step, tree)
        with pytest.raises(ValueError, match=message):
            restore(tmp_path, {"state": fresh(701)["state"]}, **RESIZE)


def test_saving_warns_of_a_table_that_is_too_small_until_it_grows(tmp_path):
    tables = one_table(5)
    key_map = tables.key_map._replace(header=tables.key_map.header.at[0, Header.REFUSALS].set(9))
    with pytest.warns(RuntimeWarning, match="'t' is too small") as caught:
        save(tmp_path, 0, dataclasses.replace(tables, key_map=key_map))
    assert [x.filename for x in caught] == [__file__]
    assert restore(tmp_path, one_table(6), **RESIZE).key_counts()["t"].refusals == 0


def test_mistakes_are_explained(saved, tmp_path):
    def shapes(specs):
        return jax.eval_shape(lambda: with_state(create(specs)))

    for target, options, message in [
        (
            shapes(changed("b", ids=None)),
            {},
            "table 'b' in 'tables' was saved with managed ids, but has plain",
        ),
        ({"state": shapes(changed("b", ids=None))["state"]}, {}, "saved with managed ids"),
        (shapes(changed("plain", ids=je.Managed())), {}, "saved with plain ids, but has managed"),
        (shapes(changed("b", rows=8)), {}, r"to move its keys to new rows, pass resize_tables=\['b'\]"),
        (shapes(changed("b", rows=6)), {"resize_tables": ["b"]}, "only a shape for the optimizer state"),
    ]:
        with pytest.raises(ValueError, match=message):
            restore(saved[0], target, **options)
    with pytest.raises(TypeError, match="has a key map of"):
        save(tmp_path, 0, dataclasses.replace(saved[1]["tables"], key_map=None))


def test_a_bad_map_with_right_checksums_is_refused(saved, tmp_path):
    tables = saved[1]["tables"]
    for step, reach in enumerate([-1, 3, 2**31 - 1]):
        key_map = tables.key_map._replace(header=tables.key_map.header.at[0, Header.REACH].set(reach))
        save(tmp_path, step, dataclasses.replace(tables, key_map=key_map))
        with pytest.raises(ValueError, match=f"damaged.*the reach {reach}"):
            restore(tmp_path, tables)
    file = shutil.copytree(saved[0], tmp_path / "copy") / "step_0/jaxembed/metadata"
    text = file.read_bytes()
    for change in (
        lambda x: x.pop("table:tables:a:keys"),
        lambda x: x["table:tables:a:keys"].update(shape=[9, 4]),
    ):
        change((manifest := manifests.decode(text))["arrays"])
        file.write_text(manifests.encode(manifest))
        with pytest.raises(ValueError, match="damaged"):
            restore(tmp_path / "copy", saved[1])


def test_format_4_still_opens_and_only_managed_tables_need_it(saved, tmp_path):
    target = {"tables": create(), "served": jax.eval_shape(lambda: create().quantize("int8"))}
    tree = restore(ROOT / "tests/fixtures/checkpoint_4", target)
    assert_serves(tree["tables"])
    assert_serves(tree["served"], atol=0.5)
    save(tmp_path, 0, create(SPECS[1:2]))
    texts = [(x / "step_0/jaxembed/metadata").read_text() for x in (tmp_path, saved[0])]
    assert [json.loads(x)["format"] for x in texts] == [3, 4]
