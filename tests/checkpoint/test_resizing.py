"""Restoring tables into another number of rows."""

import jax
import numpy as np
import optax
import pytest
from checkpoint_cases import FEATURES
from flax import nnx
from helpers import ROOT, apply, assert_same_bits
from sharding_cases import cpu_mesh

import jaxembed as je
from jaxembed.checkpoint import restore, save, shards, streaming

RULE = je.optim.partial_rowwise_adam(0.1)
TX, SAVED, RESIZED = je.fused(RULE), {"a": 21, "b": 30, "c": 9}, {"a": 34, "b": 13, "c": 9}
BOTH = {"resize_tables": ["a", "b"]}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW", 100)
    monkeypatch.setattr("jaxembed.offload.stored_tables._BLOCK_BYTES", 300)


def specs_of(rows):
    return [je.TableSpec(name, count, 4) for name, count in rows.items()]


def tables_of(rows, seed, placement=None, devices=2):
    rng = np.random.default_rng(seed)
    plan = placement and je.plan_sharding(specs_of(rows), cpu_mesh(devices), placement=placement)
    return je.Tables.from_arrays({x: rng.random((n, 4), "f") for x, n in rows.items()}, sharding=plan)


def run_of(rows, seed, *sharding):
    """Tables and state in which every value is different, and the step is `seed`."""
    tables, rng = tables_of(rows, seed, *sharding), np.random.default_rng(seed + 100)
    values = {x: {"step": seed, "mu": rng.random((n, 4)), "nu": rng.random(n)} for x, n in rows.items()}
    return tables, je.optim.set_state_by_table(TX.init(tables), values)


def contents(run):
    return jax.device_get((dict(run[0].to_arrays()), je.optim.state_by_table(run[1])))


def joined(saved, target):
    return jax.tree.map(
        lambda x, y: np.concatenate([x[: len(y)], y[len(x) :]]) if x.ndim else x, saved, target
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "WINDOW", 100)
        save(path := tmp_path_factory.mktemp("saved"), 0, run_of(SAVED, 1, "row", 3))
    return path


@pytest.mark.parametrize(
    "placement", [None, "row", "column", {"a": "table", "b": "table", "c": "replicated"}]
)
def test_saved_rows_are_kept_and_new_ones_are_the_targets(folder, placement, monkeypatch):
    sizes, read = [], shards.Stored.__getitem__
    monkeypatch.setattr(shards.Stored, "__getitem__", lambda *x: sizes.append(read(*x).nbytes) or read(*x))
    target = run_of(RESIZED, 2, placement)
    restored = restore(folder, target, **BOTH)
    assert_same_bits(contents(restored), joined(contents(run_of(SAVED, 1)), contents(target)))
    assert restored[0].stacks[0].sharding == target[0].stacks[0].sharding
    assert max(sizes) <= streaming.WINDOW


def test_a_smaller_table_needs_only_its_shape(folder):
    target = run_of(SAVED | {"b": 13}, 2)
    restored = restore(folder, jax.eval_shape(lambda: target), **BOTH)
    assert_same_bits(contents(restored), joined(contents(run_of(SAVED, 1)), contents(target)))


def test_a_resized_table_may_keep_the_targets_state(folder):
    target = run_of(RESIZED, 1)
    arrays, state = contents(restore(folder, target, skip_state=["a"], **BOTH))
    assert_same_bits(arrays, joined(contents(run_of(SAVED, 1)), contents(target))[0])
    assert_same_bits(state["a"], contents(target)[1]["a"])


@pytest.mark.parametrize("on_disk", [False, True])
def test_offloaded_tables_are_resized(folder, tmp_path, on_disk):
    def whole(step):
        save(tmp_path / "whole", step, run, cache=cache)
        return contents(restore(tmp_path / "whole", run_of(RESIZED, 0)))

    options = {"fraction": 0.3, "directory": tmp_path / "store" if on_disk else None}
    with je.TableCache(specs_of(RESIZED), jax.random.key(0), rule=RULE, **options) as cache:
        tables = cache.create_tables()
        batch = je.KeyedJagged.from_dict({"a": [[3, 22, 33]], "b": [[1]], "c": [[]]})
        run, ids = cache.load((tables, TX.init(tables)), batch)
        step = jax.jit(
            lambda x, s, ids: apply(TX, x, s, je.SparseGrad.from_cotangent(x, ids, np.ones((1, 12), "f")))
        )
        run = restore(folder, step(*run, ids), cache=cache, **BOTH)  # the trained rows are only in slots
        tables = je.Tables.create(specs_of(RESIZED), jax.random.key(0))
        target = contents(step(tables, TX.init(tables), batch))
        actual, expected = whole(0), joined(contents(run_of(SAVED, 1)), target)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), actual, expected)


def test_quantized_tables_are_resized_unless_pruned(tmp_path):
    saved, target = (tables_of(*x).quantize("int4") for x in ((SAVED, 1), (RESIZED, 2)))
    pruned = tables_of(SAVED, 1).quantize("int4", keep={"a": np.arange(21) < 5})
    save(tmp_path, 0, {"whole": saved, "pruned": pruned})
    restored = restore(tmp_path, {"whole": target}, **BOTH)["whole"]
    assert_same_bits(restored.to_arrays(), joined(saved.to_arrays(), target.to_arrays()))
    pruned = tables_of(RESIZED, 1).quantize("int4", keep={"a": np.arange(34) < 5})
    with pytest.raises(ValueError, match="cannot resize a pruned table"):
        restore(tmp_path, {"pruned": pruned}, **BOTH)


def test_nnx_models_are_resized_with_a_dense_optimizers_state(tmp_path):
    def start(rows, seed):
        model = je.nnx.EmbeddingBags.from_tables(tables_of(rows, seed))
        return model, nnx.Optimizer(model, optax.adagrad(0.1, seed), wrt=nnx.Param)

    save(tmp_path, 0, start(SAVED, 1))
    je.nnx.restore(tmp_path, target := start(RESIZED, 2), **BOTH)
    expected = joined(tables_of(SAVED, 1).to_arrays(), tables_of(RESIZED, 2).to_arrays())
    assert_same_bits(target[0].tables.to_arrays(), expected)
    assert jax.tree.leaves(target[1].opt_state)[0][:, 0].tolist() == [1] * 21 + [2] * 13 + [1] * 22


@pytest.mark.parametrize("format", [1, 2, 3])
def test_every_format_is_resized(format):
    path = ROOT / f"tests/fixtures/checkpoint_{format}"
    shapes, features = {
        1: (dict.fromkeys(["adagrad", "rowwise", "adam", "lamb", "lars", "counter"], (2, 3)), None),
        2: ({"user": (5, 2), "item": (3, 2)}, None),
        3: ({"user": (6, 2), "item": (6, 2)}, FEATURES),
    }[format]

    def read(arrays, **options):
        tree = {"tables": je.Tables.from_arrays(arrays, features)}
        restored = restore(path, {"params": tree} if format == 1 else tree, **options)
        return dict(restored.get("params", restored)["tables"].to_arrays())

    saved = read({name: np.zeros(shape) for name, shape in shapes.items()})
    target = {x: np.full((n + (-1) ** at, dim), 99, "f") for at, (x, (n, dim)) in enumerate(shapes.items())}
    assert_same_bits(read(target, resize_tables=list(shapes)), joined(saved, target))


def test_mistakes_are_explained(folder):
    target = run_of(RESIZED, 2)
    wider = (je.Tables.from_arrays({name: np.zeros((40, 5)) for name in SAVED}),)
    for tree, options, message in [
        (target, {}, r"float32\[21, 4\], but is float32\[34, 4\].*resize_tables=\['a'\]"),
        (target, {"resize_tables": ["a"]}, r"resize_tables=\['b'\]"),
        (target, {"resize_tables": "a"}, "must be a list of names"),
        (target, {"resize_tables": ["z"]}, r"`resize_tables` names \['z'\]"),
        (target, {"skip_tables": ["a"], **BOTH}, r"both name \['a'\]"),
        (jax.eval_shape(lambda: target), BOTH, "only a shape for table 'a'.*which grows"),
        (wider, BOTH, "changes only the number of rows"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            restore(folder, tree, **options)
