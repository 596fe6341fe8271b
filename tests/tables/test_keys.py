"""Features that read a key of another name or share one, one key of a batch, and the order of tables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import ROOT, assert_close, explicit_step, pack, random_arrays, random_weights
from sharding_cases import mesh_for

import jaxembed as je

SHAPES = {"wide": (40, 2), "deep": (40, 4), "user": (40, 4)}
SPECS = [je.TableSpec(name, *shape) for name, shape in SHAPES.items()]
ARRAYS = random_arrays(np.random.default_rng(0), SHAPES)
FEATURES = [
    je.FeatureSpec("wide", "wide", key="clicks"),
    je.FeatureSpec("who", "user", "sqrtn", key="user"),
    je.FeatureSpec("deep", "deep", "mean", key="clicks"),
    je.FeatureSpec("tags", "deep"),
    je.FeatureSpec("wide tags", "wide", key="tags"),
    je.FeatureSpec("deep again", "deep", "weighted_mean", key="clicks"),
]
TABLES = je.Tables.from_arrays(ARRAYS, FEATURES)


def draw(seed, batch=4):
    """Bags and weights by key, and the gradient of the output."""
    rng = np.random.default_rng(seed)
    keys = ["clicks", "unread", "user", "tags"]
    bags = {key: [rng.integers(40, size=rng.integers(3)).tolist() for _ in range(batch)] for key in keys}
    return bags, random_weights(rng, bags), rng.standard_normal((batch, TABLES.output_dim), "f")


def by_feature(by_key):
    return {f.name: by_key[f.input_key] for f in FEATURES}


def gradients(tables, ids, weights, cotangent, implementation):
    def loss(params):
        output = je.lookup(params[0], ids, params[1], implementation=implementation)
        return (output * cotangent).sum(), output

    (_, output), (sparse, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights))
    return output, sparse.to_dense(implementation=implementation), for_weights


@pytest.mark.parametrize("batch", [4, 1, 0])
def test_features_that_share_a_key(implementation, batch):
    bags, weights, cotangent = draw(1, batch)
    arguments = TABLES, pack(bags, 1), pack(weights, np.nan).values, cotangent, implementation
    output, gradient, for_weights = jax.jit(gradients, static_argnums=4)(*arguments)
    problem = ARRAYS, FEATURES, by_feature(bags)
    assert_close(output, oracle.pooled(*problem, by_feature(weights)) if batch else cotangent)
    assert_close(gradient.to_arrays(), oracle.dense_gradient(*problem, cotangent, by_feature(weights)))
    each = iter(oracle.weight_gradient(*problem, cotangent, by_feature(weights)))
    expected = {key: np.zeros(sum(map(len, rows))) for key, rows in bags.items()}
    for f in FEATURES:
        expected[f.input_key] += [next(each) for _ in expected[f.input_key]]
    expected = np.concatenate(list(expected.values()))
    assert_close(for_weights, np.pad(expected, (0, len(for_weights) - len(expected))), 1e-4)


@pytest.mark.parametrize("split", [False, True])
def test_sharded_tables_share_a_key(split):
    placement = {"wide": "replicated", "deep": "row", "user": "table"}
    plan = je.plan_sharding(SPECS, mesh_for("xla"), FEATURES, placement=placement)
    bags, _, cotangent = draw(2)
    ids = plan.split(pack(bags, 1)) if split else jax.device_get(pack(bags, 1))
    tables = je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan)
    output, gradient, _ = jax.jit(gradients, static_argnums=4)(tables, ids, None, cotangent, "xla")
    assert_close(output, oracle.pooled(ARRAYS, FEATURES, by_feature(bags)))
    assert_close(gradient.to_arrays(), oracle.dense_gradient(ARRAYS, FEATURES, by_feature(bags), cotangent))


@pytest.mark.parametrize("resident", [[], ["wide"]])
@pytest.mark.slow
def test_offloaded_tables_share_a_key(resident):
    rule, key = je.optim.sgd(0.5), jax.random.key(0)
    tx, plain = je.fused(rule), je.Tables.create(SPECS, key, FEATURES)
    with je.TableCache(SPECS, key, FEATURES, rule=rule, fraction=0.35, resident=resident) as cache:
        step, runs = explicit_step(tx), [(x, tx.init(x)) for x in (cache.create_tables(), plain)]
        for bags, weights, cotangent in map(draw, range(6)):
            run, slots = cache.load(runs[0], ids := pack(bags, 1))
            for features in (["wide", "tags"], ["deep", "wide tags"]):
                pairs = (run[0], slots), (runs[1][0], ids)
                assert_close(*(je.lookup_sequence(*x, features=features).values for x in pairs))
            rest = cotangent, pack(weights, np.nan)
            runs = [step(*run, slots, *rest), step(*runs[1], ids, *rest)]
        assert cache.stats().evictions > 0
        assert_close(cache.to_arrays(runs[0]), runs[1][0].to_arrays())


def test_a_sequence_lookup_takes_one_feature_for_each_key():
    ids = je.KeyedJagged.from_dict({"user": [3], "clicks": [[1, 2]]})
    assert_close(je.lookup_sequence(TABLES, ids.select(["user"])).values, ARRAYS["user"][[3]])
    assert_close(je.lookup_sequence(TABLES, ids, features=["deep"]).values[1:], ARRAYS["deep"][[1, 2]])
    with pytest.raises(ValueError, match=r"'wide' and 'deep' both read the key 'clicks'.*`features=`"):
        je.lookup_sequence(TABLES, ids)
    with pytest.raises(ValueError, match=r"features \['who'\], which read \['user'\]"):
        je.lookup(TABLES, ids.select(["clicks"]), features=["who"])


def test_a_recorder_reads_keys_and_reports_features(tmp_path):
    ids = je.KeyedJagged.from_dict({"tags": [[]], "user": [3], "clicks": [[1, 2]]})
    recorder = je.workloads.Recorder(tmp_path, SPECS, FEATURES, interval=1)
    config = recorder.record(ids)
    assert config.bag_size == (2, 1, 2, 0, 0, 2)
    assert je.workloads.Config.load(next(recorder.folder.glob("*.json"))) == config
    with pytest.raises(ValueError, match="no key for the features"):
        recorder.record(ids["user"])


def test_safetensors_keep_the_keys(tmp_path):
    stored = je.checkpoint.load_safetensors(ROOT / "tests/fixtures/tables_3.safetensors")
    assert stored.features == (je.FeatureSpec("a", "t"), je.FeatureSpec("b", "t", "mean", key="a"))
    assert stored.to_arrays()["t"].tolist() == [[0, 1], [2, 3]]
    for tables in (TABLES, TABLES.quantize("int8")):
        je.checkpoint.save_safetensors(tmp_path / "file", tables)
        loaded, ids = je.checkpoint.load_safetensors(tmp_path / "file"), pack(draw(3)[0], 1)
        assert (type(loaded), loaded.features) == (type(tables), tuple(FEATURES))
        expected = oracle.pooled(jax.device_get(tables.to_arrays()), FEATURES, by_feature(draw(3)[0]))
        assert_close(je.lookup(loaded, ids), expected)


TWO = je.Tables.from_arrays({"user": np.arange(10)[:, None], "item": np.arange(100, 110)[:, None]})
BATCH = je.KeyedJagged.from_dict({"user": [[1], [2]], "item": [[3, 4], [5]]})


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_one_key_of_a_batch_is_read_as_its_feature(wrap):
    lookup = wrap(je.lookup)
    assert lookup(TWO, BATCH["user"]).tolist() == [[1], [2]]
    assert lookup(TWO, BATCH.to_dict()["item"]).tolist() == [[207], [105]]
    assert lookup(TWO, jax.device_get(BATCH)["item"]).tolist() == [[207], [105]]
    assert lookup(TWO, je.ops.jagged_slice(BATCH["item"], -1, None)).tolist() == [[104], [105]]
    assert wrap(lambda ids: je.lookup(TWO, ids["item"]))(BATCH).tolist() == [[207], [105]]
    assert wrap(je.lookup_sequence)(TWO, BATCH["item"]).to_lists() == [[[103], [104]], [[105]]]
    assert lookup(TWO, je.Jagged.from_lists([[1], [2]])).tolist() == [[1, 102]]


def test_one_key_stays_itself_through_edits():
    candidates, item = je.Jagged.from_lists([[0], [0]]), BATCH["item"]
    assert je.lookup(TWO, je.ops.jagged_concatenate([item, candidates], 1)).tolist() == [[307], [205]]
    assert je.lookup(TWO, dataclasses.replace(item, values=item.values + 1)).tolist() == [[209], [106]]
    in_turn = je.ops.jagged_concatenate([BATCH["user"], candidates], 0)
    assert je.lookup(TWO, in_turn).tolist() == [[1, 100], [2, 100]]
    with pytest.raises(ValueError, match="`features=`"):
        je.lookup(TWO, je.ops.jagged_concatenate([item, BATCH["user"]], 1))


def test_a_renamed_feature_reads_its_new_name():
    assert dataclasses.replace(je.FeatureSpec("clicks", "item"), name="views").input_key == "views"


def test_restoring_into_another_key_is_reported(tmp_path):
    def tree(key):
        return je.Tables.from_arrays({"t": np.ones((2, 1))}, [je.FeatureSpec("f", "t", key=key)]), np.ones(1)

    je.checkpoint.save(tmp_path, 0, tree("a"))
    assert je.checkpoint.restore(tmp_path, tree("a"))[0].features[0].key == "a"
    with pytest.raises(ValueError, match=r"key='f'.*stands where.*key='a'"):
        je.checkpoint.restore(tmp_path, tree(None))


def test_one_key_can_be_sent_to_another_feature():
    assert je.lookup(TWO, BATCH["user"], features=["item"]).tolist() == [[101], [102]]
    assert je.lookup(je.Tables.from_arrays({"t": np.arange(5)[:, None]}), BATCH["user"]).tolist() == [
        [1],
        [2],
    ]
    bags = draw(4)[0]
    readers = [f for f in FEATURES if f.input_key == "tags"]
    assert_close(je.lookup(TABLES, pack(bags, 1)["tags"]), oracle.pooled(ARRAYS, readers, by_feature(bags)))
    with pytest.raises(ValueError, match=r"`ids` names \['item'\].*`features=`"):
        je.lookup(TABLES, BATCH["item"])
    with pytest.raises(ValueError, match=r"no key for the features \['item'\]"):
        je.lookup(TWO, BATCH["user"], features=["user", "item"])
    with pytest.raises(ValueError, match="one key 'user'"):
        je.ops.batched_unary_embeddings(jnp.ones((1, 20)), [0, 10, 20], BATCH["user"])


def test_names_keep_their_order_through_jax():
    specs = TWO.specs
    with je.TableCache(specs, jax.random.key(0), rule=None, fraction=0.5) as cache:
        offloaded = cache.to_arrays(cache.create_tables())
    quantized, pooled = TWO.quantize("int8"), TWO.by_feature(je.lookup(TWO, BATCH))
    for by_name in (
        *(TWO.to_arrays(), offloaded, quantized.to_arrays(), quantized.to_fbgemm()),
        *(BATCH.to_dict(), pooled.to_dict(), je.ops.jagged_to_padded_dense(BATCH, 2)),
    ):
        assert list(jax.device_get(by_name)) == ["user", "item"]
    assert jax.jit(je.Tables.from_arrays)(TWO.to_arrays()).specs == specs
