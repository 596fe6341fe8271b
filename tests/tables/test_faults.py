"""A faulty batch is an error. Under jit its bags are NaN, and the step changes nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import nnx
from helpers import apply, assert_close, assert_same_bits, column, with_pallas
from hypothesis import given, settings
from hypothesis import strategies as st
from sharding_cases import cpu_mesh, mesh_for

import jaxembed as je

ARRAYS = {"a": np.arange(48, dtype="f").reshape(12, 4), "b": -np.arange(24, dtype="f").reshape(6, 4)}
SPECS = [je.TableSpec(name, *x.shape) for name, x in ARRAYS.items()]
FEATURES = [je.FeatureSpec("a", "a"), je.FeatureSpec("b", "b", "mean")]
BAGS = {"a": [[1, 2], [11], [], [3, -1]], "b": [[0], [5, -1, 4], [2], [1, 1]]}
EXPECTED = oracle.pooled(ARRAYS, FEATURES, BAGS)
GOOD = je.KeyedJagged.from_dict(BAGS)
ONES = je.KeyedJagged(GOOD.keys, np.ones(GOOD.capacity, "f"), GOOD.offsets + 0)
jitted_lookup = jax.jit(je.lookup, static_argnames="implementation")


def edited(x, values=None, offsets=None):
    """`x` with some entries replaced, unchecked, as an op under jit might leave it."""
    leaves = [np.array(x.values), np.array(x.offsets)]
    for leaf, changes in zip(leaves, (values or {}, offsets or {}), strict=True):
        leaf[list(changes)] = list(changes.values())
    return jax.tree.unflatten(jax.tree.structure(x), map(jnp.asarray, leaves))


EVERY_BAG = [(sample, feature) for sample in range(4) for feature in range(2)]
# The ids, their weights, the (sample, feature) of each bag that is spoilt, and what the error says.
FAULTS = {
    "past the table": (edited(GOOD, {2: 12}), ONES, [(1, 0)], r"'a' has 1 outside \[0, 12\)"),
    "negative": (edited(GOOD, {6: -2}), ONES, [(1, 1)], r"'b' has 1 outside \[0, 6\)"),
    "overflow": (edited(GOOD, None, {8: 13}), edited(ONES, None, {8: 13}), [(3, 1)], "past its capacity"),
    "disorder": (edited(GOOD, None, {2: 1}), edited(ONES, None, {2: 1}), EVERY_BAG, "negative or decrease"),
    "other lengths": (GOOD, edited(ONES, None, {1: 1}), [(0, 0), (1, 0)], "row lengths"),
}


def with_nan(bags):
    expected = EXPECTED.copy().reshape(4, 2, 4)
    expected[*zip(*bags, strict=True)] = np.nan
    return expected.reshape(4, 8)


def tables_of(kind, implementation="xla"):
    if kind in ("table", "row", "column", "replicated"):
        plan = je.plan_sharding(SPECS, mesh_for(implementation), FEATURES, placement=kind)
        return je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan)
    tables = je.Tables.from_arrays(ARRAYS, FEATURES)
    if kind == "plain":
        return tables
    keep = {"a": np.arange(12) != 7} if kind == "pruned" else None
    return tables.quantize("float16" if keep else kind, keep=keep)


@pytest.mark.parametrize("kind", ["plain", "row", "int8", "pruned", "table", "column", "replicated"])
def test_the_bags_of_a_fault_are_nan_under_jit(implementation, kind):
    tables = tables_of(kind, implementation)
    lookup = jax.jit(functools.partial(je.lookup, implementation=implementation))
    assert_close(lookup(tables, GOOD, ONES), EXPECTED, 0.02)
    for ids, weights, spoilt, _ in FAULTS.values():
        np.testing.assert_allclose(lookup(tables, ids, weights), with_nan(spoilt), atol=0.02)


@pytest.mark.parametrize("kind", ["plain", "row", "pruned"])
def test_a_fault_is_named_at_once_or_on_request_under_jit(kind):
    tables, asking = tables_of(kind), jax.jit(functools.partial(je.lookup, bad_ids="error"))
    for ids, weights, _, message in FAULTS.values():
        with pytest.raises(ValueError, match=message):
            je.lookup(tables, ids, weights)
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
            jax.block_until_ready(asking(tables, ids, weights))


def test_skipping_bad_ids_hides_no_other_fault():
    lookup = jax.jit(functools.partial(je.lookup, bad_ids="skip"))
    for name in ("overflow", "disorder", "other lengths"):
        ids, weights, spoilt, _ = FAULTS[name]
        np.testing.assert_allclose(lookup(tables_of("plain"), ids, weights), with_nan(spoilt), atol=1e-5)


@pytest.mark.parametrize("kind", ["plain", "row", "int8", "table", "column"])
def test_faults_in_a_sequence_lookup(implementation, kind):
    tables = tables_of(kind, implementation)
    lookup = jax.jit(functools.partial(je.lookup_sequence, implementation=implementation))
    tables_of_ids = "a" * 5 + "b" * 7
    rows = np.array([ARRAYS[t][i] * int(i != -1) for t, i in zip(tables_of_ids, GOOD.values, strict=True)])
    spoilt = [[2], [6], range(5, 12), range(12), range(5)]
    for (ids, weights, _, _), positions in zip(FAULTS.values(), spoilt, strict=True):
        expected = rows.copy()
        expected[list(positions)] = np.nan
        np.testing.assert_allclose(lookup(tables, ids, weights).values, expected, atol=0.02)


def test_faults_in_a_variable_batch(implementation):
    @functools.partial(jax.jit, static_argnums=3)
    def lookup(ids, sizes, weights, capacity=32):
        ids, weights = (je.Jagged(x.values, x.offsets) for x in (ids, weights))
        options = {"capacity": capacity, "implementation": implementation}
        return je.lookup_variable_batch(tables_of("plain"), ids, sizes, weights, **options)

    for ids, weights, spoilt, _ in FAULTS.values():
        blocks = lookup(ids, np.array([4, 4]), weights).values.reshape(2, 4, 4)
        np.testing.assert_allclose(blocks.swapaxes(0, 1).reshape(4, 8), with_nan(spoilt), atol=1e-5)
    for sizes, capacity in (([4, 5], 32), ([4, -1], 32), ([4, 4], 28)):
        blocks = lookup(GOOD, np.array(sizes), ONES, capacity)
        assert np.isnan(blocks.values[:16]).all()
        assert blocks.offsets[-1] > capacity


def test_faults_in_a_key_that_two_features_read():
    features = [*FEATURES, je.FeatureSpec("c", "a", key="b")]
    tables, again = je.Tables.from_arrays(ARRAYS, features), [je.FeatureSpec("b", "a")]
    for ids, weights, spoilt, _ in FAULTS.values():
        third = oracle.pooled(ARRAYS, again, BAGS)
        third[[sample for sample, feature in spoilt if feature == 1]] = np.nan
        expected = np.concatenate([with_nan(spoilt), third], 1)
        np.testing.assert_allclose(jax.jit(je.lookup)(tables, ids, weights), expected, atol=1e-5)


def test_faults_in_keys_that_are_not_read_do_no_harm(implementation):
    for name in ("negative", "overflow"):
        pooled = je.lookup(tables_of("plain"), FAULTS[name][0], features=["a"], implementation=implementation)
        assert_close(pooled, EXPECTED[:, :4])


def test_ids_cut_to_no_capacity_are_a_fault():
    @jax.jit
    def lookup(padded):
        return je.lookup(column(1, 2), je.Jagged.from_padded(padded, capacity=0))

    assert np.isnan(lookup(np.array([[1]]))).all()


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_bad_ids_and_padding_are_found_anywhere(implementation, pooling, seed):
    """Several of a kernel's blocks, bags that cross their edges, and garbage outside the bags."""
    rng = np.random.default_rng(seed)
    features = [je.FeatureSpec(name, name, pooling) for name in ARRAYS]
    lengths = rng.multinomial(1500, rng.dirichlet(np.full(40, 0.3)))
    offsets, row_counts = np.cumsum([20, *lengths]), np.repeat([12, 6], 20)
    values = np.pad(rng.integers(np.repeat(row_counts, lengths)), (20, 80), constant_values=99)
    values[rng.integers(1600, size=rng.integers(4))] = rng.choice([-1, -1, -2, 6, 12, 2**31 - 1])
    ids = je.Jagged(values, offsets, padded=True)
    tables = je.Tables.from_arrays(ARRAYS, features)
    bags = ids.to_lists()
    expected = oracle.pooled(ARRAYS, features, {"a": bags[:20], "b": bags[20:]}).reshape(20, 2, 4)
    is_bad = [any(not -1 <= x < rows for x in bag) for bag, rows in zip(bags, row_counts, strict=True)]
    expected[np.reshape(is_bad, (2, 20)).T] = np.nan
    pooled = jitted_lookup(tables, ids, implementation=implementation)
    np.testing.assert_allclose(pooled, expected.reshape(20, 8), rtol=1e-5)


@with_pallas
@pytest.mark.pallas
def test_pallas_finds_a_fault(implementation):
    ids, weights, spoilt, _ = FAULTS["negative"]
    lookup = jax.jit(functools.partial(je.lookup, implementation=implementation))
    np.testing.assert_allclose(lookup(tables_of("plain"), ids, weights), with_nan(spoilt), atol=1e-5)


def trainer(implementation, differentiate=je.value_and_grad):
    """The faulty batch goes to one of two Tables, and the loss hides its NaN."""
    tx = je.optimizer(je.optim.adam(0.1, weight_decay=0.1), optax.adam(0.1), implementation=implementation)
    tx = optax.chain(je.optim.clip_by_global_norm(1.0, implementation=implementation), tx)

    def loss(params, ids, weights):
        pooled = je.lookup(params["tables"], ids, weights, implementation=implementation)
        other = je.lookup(params["other"], je.Jagged.from_lists([[0]]), implementation=implementation)
        return (jnp.nan_to_num(pooled) * params["gain"][None]).sum() + other.sum()

    @jax.jit
    def step(params, state, ids, weights):
        value, grads = differentiate(loss)(params, ids, weights)
        return apply(tx, params, state, grads), value

    return tx, step


def start(tx, tables):
    params = {"tables": tables, "gain": jnp.ones(8), "other": column(1, 2)}
    if mesh := getattr(tables.stacks[0].sharding, "mesh", None):
        rest = jax.device_put(
            {key: params[key] for key in ("gain", "other")}, jax.NamedSharding(mesh, jax.P())
        )
        params |= rest
    return params, tx.init(params)


@pytest.mark.parametrize("kind", ["row", "plain", "replicated"])
def test_a_step_with_a_faulty_batch_changes_nothing(implementation, kind):
    tx, step = trainer(implementation)
    first = start(tx, tables_of(kind, implementation))
    carry, loss = step(*first, GOOD, ONES)
    assert loss == pytest.approx(EXPECTED.sum() + 1)
    assert not np.array_equal(carry[0]["tables"].to_arrays()["a"], ARRAYS["a"])
    for ids, weights, _, _ in FAULTS.values():
        after, loss = step(*carry, ids, weights)
        assert np.isnan(loss)
        assert_same_bits(after, carry)


def test_a_faulty_batch_spares_offloaded_tables(implementation):
    rule, (tx, step) = je.optim.adam(0.1, weight_decay=0.1), trainer(implementation)
    cache = je.TableCache(SPECS, jax.random.key(0), FEATURES, rule=rule, fraction={"a": 0.5, "b": 1.0})
    carry = start(tx, cache.create_tables())
    for name, rows in ARRAYS.items():
        cache.assign(carry, name, np.arange(len(rows)), rows)
    for ids, weights, spoilt, message in FAULTS.values():
        carry, ids = cache.load(carry, ids)
        pooled = jitted_lookup(carry[0]["tables"], ids, weights, implementation=implementation)
        np.testing.assert_allclose(pooled, with_nan(spoilt), atol=1e-5)
        with pytest.raises(ValueError, match=message):
            je.lookup(carry[0]["tables"], ids, weights)
        after, loss = step(*carry, ids, weights)
        assert np.isnan(loss)
        assert_same_bits(after, carry)
    assert_same_bits(cache.to_arrays(after), ARRAYS)


@pytest.mark.parametrize("headroom", [None, 1.0])
def test_one_device_with_a_faulty_batch_stops_them_all(headroom):
    options = {"headroom": headroom, "bag_size": 2} if headroom else {}
    plan = je.plan_sharding(SPECS, cpu_mesh(), FEATURES, placement="row", **options)
    tx, step = trainer("xla")
    carry = start(tx, je.Tables.from_arrays(ARRAYS, FEATURES, sharding=plan))
    # With headroom, the fault is that too many ids go to one device.
    bags = BAGS | {"a": [[1], [0] * 40 if headroom else [12], [], [3]]}
    splitter = je.plan_sharding(SPECS, cpu_mesh(), FEATURES, placement="row")
    after, loss = step(*carry, splitter.split(je.KeyedJagged.from_dict(bags)), None)
    assert np.isnan(loss)
    assert_same_bits(after, carry)


def test_split_weights_must_have_the_lengths_of_their_ids():
    tables = tables_of("row")
    ids, weights = je.plan_sharding(SPECS, cpu_mesh(), FEATURES, placement="row").split(
        (GOOD, FAULTS["other lengths"][1]), 8
    )
    assert np.isnan(jax.jit(je.lookup)(tables, ids, weights)).any(1).tolist() == [True, True, False, False]


def test_one_faulty_microbatch_stops_the_step():
    tx, step = trainer("xla", lambda loss: je.optim.accumulate(je.value_and_grad(loss)))
    carry = start(tx, tables_of("plain"))
    batches = jax.tree.map(lambda *x: jnp.stack(x), (GOOD, ONES), FAULTS["negative"][:2])
    after, loss = step(*carry, *batches)
    assert np.isnan(loss)
    assert_same_bits(after, carry)


def test_one_faulty_shard_of_a_users_shard_map_stops_the_step():
    tx, tables = je.optimizer(je.optim.adam(0.1)), column(1, 2)

    @jax.jit
    @jax.shard_map(mesh=cpu_mesh(), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def step(carry, ids):
        def loss(tables):
            return je.lookup(tables, je.Jagged.from_padded(ids)).sum()

        return apply(tx, *carry, je.value_and_grad(loss)(carry[0])[1])

    carry = tables, tx.init(tables)
    assert_same_bits(step(carry, np.array([[0], [1], [2], [1]])), carry)


@pytest.mark.parametrize(("ids", "label"), [(GOOD, np.nan), (FAULTS["negative"][0], 1.0)])
def test_a_nan_loss_spares_an_nnx_model_and_its_statistics(ids, label):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(je.nnx.EmbeddingBags(SPECS, FEATURES, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    optimizer = nnx.Optimizer(model, je.optimizer(je.optim.adam(0.1), optax.adam(0.1)), wrt=nnx.Param)
    before = jax.tree.map(jnp.copy, (nnx.state(model), optimizer.opt_state))

    @nnx.jit
    def step(model, optimizer, ids, label):
        optimizer.update(model, je.nnx.value_and_grad(lambda model: (model(ids) * label).sum())(model)[1])

    step(model, optimizer, ids, label)
    assert_same_bits((nnx.state(model), optimizer.opt_state), before)
    step(model, optimizer, GOOD, 1.0)
    assert model.layers[1].mean[...].all()


def test_no_gradient_of_a_faulty_batch_looks_right():
    tables, ids = tables_of("plain"), FAULTS["past the table"][0]
    tx = je.optim.apply_if_finite(je.fused(je.optim.sgd(1.0)), 3)

    @jax.jit
    def gradients(ids):
        sparse = je.SparseGrad.from_cotangent(tables, ids, jnp.ones((4, 8)))
        dense = jax.grad(lambda x: je.lookup(x[0], ids, x[1]).sum())((tables, ONES.values))
        return (dense, sparse.to_dense(), je.optim.global_norm(sparse)), apply(
            tx, tables, tx.init(tables), sparse
        )

    numbers, (after, state) = gradients(ids)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(numbers))
    assert_same_bits(after, tables)
    assert state.total_notfinite == 1
    with pytest.raises(ValueError, match="Bad ids"):
        je.SparseGrad.from_cotangent(tables, ids, jnp.ones((4, 8)))
    skipped = je.SparseGrad.from_cotangent(tables, ids, jnp.ones((4, 8)), bad_ids="skip")
    assert skipped.to_dense().to_arrays()["a"][:, 0].tolist() == [0, 1, 1, 1] + [0] * 8


@pytest.mark.parametrize("bad_ids", [None, "skip"])
@pytest.mark.parametrize("pooling", ["mean", "weighted_mean", "sqrtn"])
def test_minus_one_does_not_count_in_a_mean(pooling, bad_ids):
    tables = je.Tables.from_arrays({"t": np.array([[4.0]])}, [je.FeatureSpec("t", "t", pooling)])
    ids = je.KeyedJagged.from_dict({"t": np.array([[0, -1, -1], [-1, -1, -1]])})
    for weights in (None, jnp.array([1, 5, np.nan, 1, 1, 1])):
        assert je.lookup(tables, ids, weights, bad_ids=bad_ids).tolist() == [[4], [0]]
