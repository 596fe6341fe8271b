"""Saving and restoring training state."""

import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoint_cases import FEATURES, two_tables, with_state
from flax import nnx
from flax.training.train_state import TrainState
from helpers import ROOT, apply, assert_close, assert_same_bits, column

import jaxembed as je
from jaxembed.checkpoint import latest_step, restore, save

A, B, C = je.TableSpec("a", 5, 4), je.TableSpec("b", 3, 4), je.TableSpec("c", 4, 2)
KEY = jax.random.key(0)


def batch(step, specs=(A, B, C)):
    return je.KeyedJagged.from_dict(
        {s.name: np.array([[step, 1], [2 * step, step + 1]]) % s.rows for s in specs}
    )


def schedule(count):
    return 0.1 / (1 + count).astype(np.float32)


class Run:
    def __init__(self, specs=(A, B, C), rule=None, dtype=jnp.float32, seed=0, implementation=None):
        self.specs = specs
        self.tx = je.optimizer(
            rule or je.optim.adam(schedule), optax.adam(0.1), seed=seed, implementation=implementation
        )
        params = {
            "tables": je.Tables.create(specs, jax.random.key(seed), dtype=dtype),
            "scale": jnp.float32(1),
        }
        self.start = {"params": params, "state": self.tx.init(params)}

        @jax.jit(donate_argnums=0)
        def step(tree, ids):
            def loss(params):
                return (
                    jnp.sin(je.lookup(params["tables"], ids, implementation=implementation)).sum()
                    * params["scale"]
                )

            grads = je.value_and_grad(loss)(tree["params"])[1]
            return dict(
                zip(("params", "state"), apply(self.tx, tree["params"], tree["state"], grads), strict=True)
            )

        self.step = step

    def train(self, steps, tree=None):
        tree = tree or jax.tree.map(jnp.copy, self.start)
        for step in steps:
            tree = self.step(tree, batch(step, self.specs))
        return tree


def by_name(tree, names):
    arrays, states = tree["params"]["tables"].to_arrays(), je.optim.state_by_table(tree)
    return [(arrays[name], states[name]) for name in names]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory, tree = tmp_path_factory.mktemp("saved"), Run().train(range(2))
    save(directory, 2, tree)
    return directory, tree


def test_a_resumed_run_has_the_same_bits(implementation, tmp_path):
    counting = je.optim.counter_adagrad(schedule, rate_mode="tail_increase", refresh_every=2)
    rules = je.optim.per_table(
        {"a": je.optim.with_state_dtype(je.optim.adam(schedule))},
        je.optim.with_lazy_decay(counting, schedule, 0.5),
    )
    run, other = (
        Run(rule=rules, dtype=jnp.bfloat16, seed=seed, implementation=implementation) for seed in (1, 2)
    )
    save(tmp_path, 3, run.train(range(3)))
    resumed = other.train(range(3, 6), restore(tmp_path, jax.eval_shape(lambda: other.start)))
    assert_same_bits(resumed, run.train(range(6)))


def test_tables_may_be_reordered(saved):
    directory, tree = saved
    run = Run((C, B, A), seed=1)
    restored = restore(directory, run.start)
    assert_same_bits(by_name(restored, "abc"), by_name(tree, "abc"))
    assert_close(by_name(run.train([2], restored), "abc"), by_name(Run().train(range(3)), "abc"))


@pytest.mark.parametrize("dim", [4, 7])
def test_tables_may_be_added_and_removed(saved, dim):
    directory, tree = saved
    run = Run((je.TableSpec("new", 2, dim), B, A))
    with pytest.raises(
        ValueError, match=r"(?s)table 'new'.* is not in the checkpoint.*table 'c' is in the checkpoint"
    ):
        restore(directory, run.start)
    restored = restore(directory, run.start, skip_tables=["new", "c"])
    assert_same_bits(by_name(restored, "ab"), by_name(tree, "ab"))
    ((weights, state),) = by_name(restored, ["new"])
    assert_same_bits(weights, run.start["params"]["tables"].to_arrays()["new"])
    assert (state["mu"].any(), state["step"], state["count"]) == (False, 2, 2)
    with pytest.raises(ValueError, match="only a shape for table 'new'"):
        restore(directory, jax.eval_shape(lambda: run.start), skip_tables=["new", "c"])


def test_a_tables_rule_may_change(saved):
    directory, tree = saved
    run = Run(
        rule=je.optim.per_table(
            {"a": je.optim.adagrad(0.1), "b": None}, je.optim.adam(schedule, weight_decay=1)
        )
    )
    with pytest.raises(ValueError, match=r"'sum_of_squares' of table 'a' is not in .*skip_state=\['a'\]"):
        restore(directory, run.start)
    restored = restore(directory, run.start, skip_state=["a"])
    assert_same_bits((restored["params"], by_name(restored, "c")), (tree["params"], by_name(tree, "c")))


def test_a_part_can_be_restored_to_the_host(saved):
    directory, tree = saved
    restored = restore(directory, {"params": jax.device_get(Run().start["params"])})
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(restored))
    assert_same_bits(restored, tree["params"])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (
            lambda: Run((A, je.TableSpec("b", 9, 4), C)).start,
            {},
            r"table 'b'.* float32\[3, 4\], but is float32\[9, 4\]",
        ),
        (lambda: Run(dtype=jnp.float16).start, {}, r"table 'a'.* is float16\[5, 4\]"),
        (lambda: Run().start["params"], {}, r"table 'a' in 'tables' is not in .*'params/tables/a'"),
        (lambda: Run().start | {"extra": jnp.ones(2)}, {}, r"skip_paths=\['extra'\]"),
        (lambda: {"state": Run([je.TableSpec("z", 1, 1)]).start["state"]}, {}, "'mu' of table 'z' is not in"),
        (lambda: Run().start, {"skip_tables": ["z"]}, r"Cannot skip \['z'\]"),
        (lambda: Run().start, {"skip_tables": "a"}, r"pass \['a'\]"),
        (lambda: Run().start, {"skip_paths": ["sclae"]}, r"`skip_paths` names \['sclae'\]"),
        (lambda: Run().start, {"step": 1}, r"`step` is 1.*\[2\]"),
    ],
)
def test_what_does_not_fit_is_named(saved, target, options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        restore(saved[0], target(), **options)


def test_a_missing_or_misplaced_target_is_explained(tmp_path):
    tables = column(1, 2)
    save(tmp_path, 0, {"tables": tables})
    with pytest.raises(ValueError, match=r"`target`.*got None.*eval_shape"):
        restore(tmp_path, None)
    with pytest.raises(ValueError, match="nest `target` as the saved tree was"):
        restore(tmp_path, tables)
    with pytest.raises(TypeError, match="`directory` must be the path"):
        restore(tables, tmp_path)


def test_donated_tables_are_not_saved(tmp_path):
    tables = column(1, 2)
    tables.stacks[0].delete()
    with pytest.raises(ValueError, match="`tree` has been donated"):
        save(tmp_path, 0, tables)
    with pytest.raises(ValueError, match="`tables` has been donated"):
        je.checkpoint.save_safetensors(tmp_path / "tables", tables)


def test_steps_that_tables_would_share_must_agree(tmp_path):
    run = Run((A, B), je.optim.per_table({"a": je.optim.adam(0.1)}, je.optim.adam(0.1)))
    fused = run.start["state"].inner_states["sparse"].inner_state
    save(tmp_path, 0, jax.tree.map(lambda x: x + 1 if x is fused.inner[1][0][0].step else x, run.start))
    with pytest.raises(ValueError, match=r"different values.*skip_state=\['b'\]"):
        restore(tmp_path, Run((A, B), je.optim.adam(0.1)).start)


def test_dense_optimizer_state_follows_its_tables(tmp_path):
    def state(specs):
        tables = je.Tables.create(specs, KEY)
        with jax.numpy_dtype_promotion("standard"):  # which Optax's bias correction needs
            return optax.adam(0.1).update(tables, optax.adam(0.1).init(tables))[1]

    save(tmp_path, 0, state([A, B]))
    assert_same_bits(restore(tmp_path, jax.eval_shape(lambda: state([B, A]))), state([B, A]))


def test_any_names_and_leaves(tmp_path):
    names = ["a.b", "a/b", "a%2Eb", "A.B", "", "../up", "<b>ü:\n", "x" * 300]
    tree = {
        "tables": je.Tables.from_arrays({name: np.full((1, 2), at) for at, name in enumerate(names)}),
        "key": jax.random.split(jax.random.key(5, impl="rbg")),
        "rest": [0.1, 2**40, True, None, np.arange(2.0), np.int8(3), jnp.zeros((0, 3)), jnp.array([True])],
    }
    save(tmp_path / "new" / "folder", 0, tree)
    blank = jax.tree.map(lambda x: x * 0 if isinstance(x, int | float | np.ndarray | np.generic) else x, tree)
    blank |= jax.eval_shape(lambda: {"tables": tree["tables"], "key": tree["key"]})
    restored = restore(tmp_path / "new" / "folder", blank)
    assert (restored["key"] == tree["key"]).all()
    assert_same_bits(*(jax.tree.map(np.asarray, (x["tables"], x["rest"])) for x in (restored, tree)))


def test_the_targets_devices_are_kept(tmp_path):
    save(tmp_path, 0, {"tables": column(1, 2)})
    device = jax.devices("cpu")[2]
    assert (
        restore(tmp_path, jax.device_put({"tables": column(0, 0)}, device))["tables"].stacks[0].device
        == device
    )


def test_steps_are_kept_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert latest_step("run") is None
    with pytest.raises(FileNotFoundError, match="no jaxembed checkpoint"):
        restore("run", column(0))
    for step in (0, 9, 10):
        save("run", step, column(step), keep=2)
    with pytest.raises(ValueError, match="already has step 10"):
        save("run", 10, column(0))
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == ["step_10", "step_9"]
    assert latest_step("run") == 10
    assert_same_bits([restore("run", column(0)), restore("run", column(0), step=9)], [column(10), column(9)])


def test_a_skipped_path_is_skipped_whole(saved):
    start = Run().start
    assert_same_bits(restore(saved[0], start, skip_paths=["state"]), saved[1] | {"state": start["state"]})


@pytest.mark.parametrize("damage", ["a flipped bit", "*/arrays", "*/arrays/ocdbt.process_0", "jaxembed"])
def test_damage_is_reported_with_the_steps_that_remain(tmp_path, damage):
    tables = je.Tables.create([je.TableSpec("t", 3000, 8)], KEY)
    for step in (1, 2):
        save(tmp_path, step, tables)
    if damage == "a flipped bit":
        largest = max(tmp_path.glob("step_2/*/arrays/ocdbt.process_0/d/*"), key=lambda x: x.stat().st_size)
        content = bytearray(largest.read_bytes())
        content[len(content) // 2] ^= 1
        largest.write_bytes(content)
    else:
        next(tmp_path.glob(f"step_2/{damage}")).rename(tmp_path / "lost")
    with pytest.raises(ValueError, match=r"(?s)Step 2 .* is damaged.*one of \[1\]"):
        restore(tmp_path, tables)
    assert_same_bits(restore(tmp_path, tables, step=1), tables)


def test_a_path_that_orbax_would_misread_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot save under a path with"):
        save(tmp_path / "layers=[64, 32]" / "run", 0, column(1))
    save(tmp_path / "lr=0.1, {ü} #1 50%", 0, column(1))
    assert_same_bits(restore(tmp_path / "lr=0.1, {ü} #1 50%", column(0)), column(1))


@pytest.mark.parametrize(
    ("number", "dtype"),
    [
        *[(x, "int32") for x in (0.7, 2**40, np.nan)],
        *[(x, "float32") for x in (2**24 + 1, 1.7e9 + 0.5, 1e300, 1e-60, 1 / 3)],
        (-1, "uint32"),
        (2, "bool"),
        (257, "bfloat16"),
    ],
)
def test_a_number_is_never_cut_to_fit(tmp_path, number, dtype):
    save(tmp_path, 0, {"n": number})
    with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
        restore(tmp_path, {"n": jnp.zeros((), dtype)})


def test_a_number_goes_into_a_dtype_that_holds_it(tmp_path):
    save(tmp_path, 0, numbers := [3, 0.1, np.inf, np.nan, True])
    assert_same_bits(restore(tmp_path, jax.eval_shape(lambda: numbers)), list(map(jnp.asarray, numbers)))
    with pytest.raises(ValueError, match="saved as a number"):
        restore(tmp_path, [KEY])


@pytest.mark.parametrize("value", [2**40 + 1, np.uint64(2**63 + 1), 1 / 3, 1j / 3])
def test_64_bits_are_never_cut(tmp_path, value):
    save(tmp_path, 0, wide := [np.array([value]), np.array(value)])
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in wide]
    assert_same_bits(restore(tmp_path, shapes), wide)
    with pytest.raises(ValueError, match="make them agree"):
        restore(tmp_path, jax.eval_shape(lambda x: x, wide))
    placed = [x.update(sharding=KEY.sharding) for x in shapes]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        restore(tmp_path, placed)
    with jax.enable_x64():
        assert_same_bits(restore(tmp_path, placed), wide)


@pytest.mark.parametrize(
    "features",
    [
        FEATURES[::-1],
        FEATURES[1:],
        [FEATURES[0], je.FeatureSpec("seen", "item", "sum", key="items")],
        [FEATURES[0], je.FeatureSpec("seen", "item", "mean")],
        [FEATURES[0], je.FeatureSpec("seen", "user", "mean", key="items")],
    ],
)
def test_layers_are_not_restored_onto_other_columns(features):
    directory, target = ROOT / "tests/fixtures/checkpoint_3", with_state(two_tables(9, features))
    with pytest.raises(ValueError, match=r"stands where .* 'head', would get other columns"):
        restore(directory, target)
    for way in ({"skip_paths": ["head"]}, {"allow_changed_features": True}):
        assert_same_bits(restore(directory, target, **way), with_state(two_tables()))


def test_a_feature_may_be_renamed_or_appended():
    features = [FEATURES[0], je.FeatureSpec("items", "item", "mean"), je.FeatureSpec("new", "item")]
    restored = restore(ROOT / "tests/fixtures/checkpoint_3", with_state(two_tables(9, features)))
    assert_same_bits(restored, with_state(two_tables()))


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"name": "text"}, "'text' at 'name'"),
        ({"n": 2**64}, "at most 64 bits"),
        ({"x": np.ma.masked_equal([1, 2], 2)}, "only plain arrays"),
        ({}, "must hold arrays"),
        ({"a": {"b": 1}, "a/b": 2}, "both named 'a/b'"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save(tmp_path, 0, tree)


class Model(nnx.Module):
    def __init__(self, specs, seed):
        rngs = nnx.Rngs(seed)
        self.bags = je.nnx.EmbeddingBags(specs, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(self.bags.tables.output_dim, 1, rngs=rngs)
        self.tied = self.head


def nnx_run(seed, specs=(A, B, C)):
    model = Model(specs, seed)
    return model, nnx.Optimizer(model, je.optimizer(je.optim.adam(schedule), optax.adam(0.1)), wrt=nnx.Param)


@nnx.jit(donate_argnums=(0, 1))
def nnx_step(model, optimizer, ids):
    optimizer.update(model, je.nnx.value_and_grad(lambda m: m.tied(m.dropout(m.bags(ids))).sum())(model)[1])


def test_nnx(tmp_path):
    run, resumed, grown = nnx_run(0), nnx_run(1), nnx_run(1, (A, B, C, je.TableSpec("new", 2, 4)))
    nnx_step(*run, batch(0))
    save(tmp_path, 1, run)
    je.nnx.restore(tmp_path, grown, skip_tables=["new"], skip_paths=["head", "tied"])
    assert_same_bits(je.optim.state_by_table(grown)["b"], je.optim.state_by_table(run)["b"])
    je.nnx.restore(tmp_path, resumed)
    assert resumed[0].tied is resumed[0].head
    for pair in (run, resumed):
        nnx_step(*pair, batch(1))
    assert_same_bits(*((nnx.state(model, nnx.Param), optimizer) for model, optimizer in (resumed, run)))
    with pytest.raises(TypeError, match="Pass the optimizer itself"):
        save(tmp_path, 2, nnx.state(run[1]))
    with pytest.raises(ValueError, match="other columns of the pooled output"):
        je.nnx.restore(tmp_path, nnx_run(1, (B, A, C)))


def test_linen(tmp_path):
    def start(seed):
        model = nn.Sequential([je.linen.EmbeddingBags([A, B, C]), nn.Dense(1)])
        params = model.init(jax.random.key(seed), batch(0))
        return TrainState.create(
            apply_fn=model.apply, params=params, tx=je.optimizer(je.optim.adam(0.1), optax.adam(0.1))
        )

    @jax.jit
    def step(state):
        return state.apply_gradients(
            grads=je.value_and_grad(lambda p: state.apply_fn(p, batch(0)).sum())(state.params)[1]
        )

    state = step(start(0))
    save(tmp_path, 1, state)
    assert_same_bits(step(restore(tmp_path, start(1))), step(state))


def stored_tree():
    """What `fixtures/checkpoint_1` holds: every rule's state, with values that differ in each array."""
    optim = je.optim
    rules = {
        "adagrad": optim.adagrad(schedule),
        "rowwise": optim.with_lazy_decay(optim.rowwise_adagrad(0.1), 0.1, 0.1),
        "adam": optim.with_state_dtype(optim.adam(0.1, rowwise_bias_correction=True)),
        "lamb": optim.partial_rowwise_lamb(0.1),
        "lars": optim.lars(0.1),
        "counter": optim.counter_adagrad(0.1, rate_mode="tail_increase"),
    }
    params = {"tables": je.Tables.from_arrays(dict.fromkeys(rules, np.zeros((2, 3)))), "bias": jnp.zeros(2)}
    leaves, tree = jax.tree.flatten(
        {"params": params, "state": je.optimizer(optim.per_table(rules), optax.adam(0.1)).init(params)}
    )
    return jax.tree.unflatten(
        tree, [(jnp.arange(x.size).reshape(x.shape) + at).astype(x.dtype) for at, x in enumerate(leaves)]
    )


def test_format_3_still_opens():
    tree = with_state(two_tables())
    assert_same_bits(restore(ROOT / "tests/fixtures/checkpoint_3", jax.tree.map(lambda x: 0 * x, tree)), tree)


def test_format_1_still_opens_and_a_newer_one_says_so(tmp_path):
    directory, tree = shutil.copytree(ROOT / "tests/fixtures/checkpoint_1", tmp_path / "copy"), stored_tree()
    assert_same_bits(restore(directory, jax.eval_shape(lambda: tree)), tree)
    manifest = directory / "step_7/jaxembed/metadata"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 5}))
    with pytest.raises(ValueError, match=r"format 5.*upgrade jaxembed"):
        restore(directory, tree)
