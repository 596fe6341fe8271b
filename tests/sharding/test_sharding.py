"""Sharded tables give what tables on one device do, whatever the placement."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
import sharding_cases as cases
from flax import nnx
from flax.training.train_state import TrainState
from helpers import apply, assert_close, assert_same_bits, with_kernels
from sharding_cases import ARRAYS, FEATURES, PLACEMENTS, SPECS, TX, cpu_mesh, plan_for, tables_on

import jaxembed as je

KEY = jax.random.key(0)
split_or_whole = pytest.mark.parametrize("split", [True, False], ids=["split", "whole"])
LENGTHS = {feature.name: 2 for feature in FEATURES}


@pytest.fixture(autouse=True)
def on_the_cpu(request):
    """So that on a GPU host, the single device to compare with is one of the mesh's."""
    with jax.default_device(None if "implementation" in request.fixturenames else jax.devices("cpu")[0]):
        yield


@functools.cache
def on_one_device():
    carry, losses = cases.train(TX, cases.start(TX, None), cases.batches(20))
    return losses, cases.learned(carry)


@pytest.mark.parametrize(("devices", "split"), [(4, False), (8, True)])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_twenty_steps_match_one_device(placement, devices, split):
    plan = plan_for(placement, cpu_mesh(devices))
    carry, losses = cases.train(TX, cases.start(TX, plan), cases.batches(20, plan if split else None))
    np.testing.assert_allclose(losses, on_one_device()[0], rtol=1e-4)
    assert_close(cases.learned(carry), on_one_device()[1])

    touched = [row for seed in range(20) for bag in cases.draw(seed)[0]["c"] for row in bag]
    untouched = np.setdiff1d(np.arange(130), touched)
    assert len(untouched)
    assert_same_bits(carry[0]["tables"].to_arrays()["c"][untouched], ARRAYS["c"][untouched])
    for stack, placement in zip(carry[0]["tables"].stacks, carry[0]["tables"].layout.placements, strict=True):
        assert stack.sharding.is_equivalent_to(placement.sharding(stack.shape), 2)
        assert (
            placement.kind != "replicated"
            or len({np.asarray(x.data).tobytes() for x in stack.addressable_shards}) == 1
        )


def check_against_numpy(plan, split, batch=8, weighted=True, implementation=None):
    bags, weights, cotangent = cases.draw(1, batch)
    weights = weights if weighted else None
    ids, packed_weights, _ = cases.packed(bags, weights, cotangent)
    inputs = plan.split((ids, packed_weights), cases.CAPACITY) if split else (ids, packed_weights)

    @jax.jit
    def run(tables, ids, weights):
        def loss(params):
            output = je.lookup(params[0], ids, params[1], implementation=implementation)
            return (output * cotangent).sum(), output

        (_, output), grads = je.value_and_grad(loss, has_aux=True)((tables, weights and weights.values))
        return output, grads[0].to_dense(implementation=implementation), grads[1]

    output, gradient, for_weights = run(tables_on(plan), *inputs)
    assert_close(output, oracle.pooled(ARRAYS, FEATURES, bags, weights))
    assert_close(gradient.to_arrays(), oracle.dense_gradient(ARRAYS, FEATURES, bags, cotangent, weights))
    if weighted:
        expected = np.pad(
            oracle.weight_gradient(ARRAYS, FEATURES, bags, cotangent, weights), (0, ids.capacity)
        )
        expected = je.KeyedJagged(ids.keys, expected[: ids.capacity], ids.offsets, padded=True)
        assert_close(for_weights, (plan.split(expected, cases.CAPACITY) if split else expected).values, 1e-4)


@split_or_whole
@pytest.mark.slow
def test_outputs_and_gradients_match_numpy_on_an_explicit_mesh_of_two_axes(split):
    mesh = jax.make_mesh(
        (2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        check_against_numpy(plan_for("mixed", mesh, bag_size=LENGTHS, headroom=4), split)


@pytest.mark.parametrize("samples", [0, 8])
def test_a_batch_with_no_ids_changes_no_row(samples):
    plan, names = plan_for(), [feature.name for feature in FEATURES]
    ids = plan.split(je.KeyedJagged(names, np.zeros(0, int), np.zeros(samples * len(names) + 1, int)), None)
    batch = ids, None, np.ones((samples, cases.WIDTH), "f")
    carry, _ = cases.train(TX, cases.start(TX, plan), [batch])
    np.testing.assert_equal(carry[0]["tables"].to_arrays(), ARRAYS)


def test_a_batch_that_the_devices_cannot_share_equally():
    check_against_numpy(plan_for(), split=False, batch=3, weighted=False)


@with_kernels
@pytest.mark.parametrize("split", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_the_kernels_do_the_local_work(implementation, split):
    check_against_numpy(plan_for("mixed", cases.mesh_for(implementation)), split, 2, True, implementation)


@pytest.mark.gpu
@with_kernels
def test_the_kernels_train_sharded_tables(implementation):
    plan = plan_for("mixed", cases.mesh_for(implementation))
    tx = je.optimizer(je.optim.rowwise_adagrad(0.3), optax.adam(0.01), implementation=implementation)
    loss = functools.partial(cases.loss_of, implementation=implementation)
    carry, _ = cases.train(tx, cases.start(tx, plan), [plan.split(x, 160) for x in cases.batches(20)], loss)
    assert_close(cases.learned(carry), on_one_device()[1])


def test_a_mean_is_divided_once_by_the_whole_length():
    specs, features = [je.TableSpec("t", 4, 1)], [je.FeatureSpec("t", "t", "mean")]
    plan = je.plan_sharding(specs, cpu_mesh(2), features, placement="row")
    tables = je.Tables.from_arrays({"t": [[1], [2], [4], [8]]}, features, sharding=plan)
    assert je.lookup(tables, je.Jagged.from_lists([[0, 1, -1, 3, 9], []]), bad_ids="skip").tolist() == [
        [2.75],
        [0],
    ]
    assert je.lookup(tables, je.Jagged.from_lists([[], []])).tolist() == [[0], [0]]


@split_or_whole
def test_sequences(split):
    plan, (bags, weights, _) = plan_for(bag_size=LENGTHS, headroom=4), cases.draw(2)
    ids, weights, _ = cases.packed(bags, weights, None)
    rng, size = np.random.default_rng(0), cases.CAPACITY - 1
    ids, weights = (je.KeyedJagged(x.keys, x.values[:size], x.offsets, padded=True) for x in (ids, weights))
    batch = ids, weights, je.KeyedJagged(ids.keys, rng.standard_normal((size, 16), "f"), ids.offsets)

    @jax.jit
    def run(tables, ids, weights, cotangent):
        def loss(params):
            rows = je.lookup_sequence(params[0], ids, params[1], features=["e", "a2", "b", "c"])
            return (rows.values * cotangent.values).sum(), rows

        (_, rows), (gradient, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights.values))
        return gradient.to_dense(), (
            rows,
            jax.tree.unflatten(jax.tree.structure(ids), [for_weights, ids.offsets]),
        )

    gradient, by_id = run(tables_on(plan), *(plan.split(batch, size) if split else batch))
    expected, expected_by_id = run(tables_on(None), *batch)
    assert_close(gradient.to_arrays(), expected.to_arrays())
    assert_close(by_id, plan.split(expected_by_id, size) if split else expected_by_id)


def test_created_tables_have_the_values_of_one_device(monkeypatch):
    monkeypatch.setattr("jaxembed.tables.initializers._BLOCK", 56)
    sharded = je.Tables.create(SPECS, KEY, FEATURES, jnp.bfloat16, sharding=plan_for(mesh=cpu_mesh(8)))
    assert_same_bits(sharded.to_arrays(), je.Tables.create(SPECS, KEY, FEATURES, jnp.bfloat16).to_arrays())
    assert "'a': bfloat16[37, 8] placed as 'row'" in repr(sharded)


def test_clipping_skipping_accumulating_and_rules_by_table():
    lazy = je.optim.with_lazy_decay(je.optim.adam(0.1), 0.1, 0.5)
    curbed = optax.chain(
        optax.stateless(lambda g, _: jax.tree.map(jnp.tanh, g)), optax.sgd(lambda n: 1 / (n + 1))
    )
    rules = je.optim.per_table({"a": lazy, "b": None, "e": je.optim.lamb(0.1)}, curbed)
    inner = optax.chain(je.optim.clip_by_global_norm(0.5), je.optimizer(rules, optax.sgd(0.1)))
    tx = je.optim.apply_if_finite(inner, 9)

    @jax.jit
    def step(params, state, halves):
        loss = functools.partial(cases.loss_of, decay=je.optim.pending_decay(state))
        return apply(tx, params, state, je.optim.accumulate(je.value_and_grad(loss))(params, halves)[1])

    def run(plan):
        carry, whole = cases.start(tx, plan), cases.batches(10)
        whole[4][2][5, 0] = np.inf
        batches = jax.device_get([plan.split(x, 60) for x in whole]) if plan else whole
        for pair in zip(batches[::2], batches[1::2], strict=True):
            carry = step(*carry, jax.tree.map(lambda *x: np.stack(x), *pair))
        assert carry[1].total_notfinite == 1
        return cases.learned(carry)

    assert_close(run(plan_for()), run(None))


@pytest.mark.slow
def test_other_ways_to_a_gradient():
    (bags, _, cotangent), plan = cases.draw(3), plan_for()
    ids = cases.packed(bags, None, None)[0]

    @jax.jit
    def run(tables):
        def loss(tables):
            return (je.lookup(tables, ids) * cotangent).sum()

        def mapped(tables):
            return jax.vmap(lambda share: share * jax.checkpoint(loss)(tables))(jnp.array([0.25, 0.75])).sum()

        sparse = je.SparseGrad.from_cotangent(tables, ids, cotangent), je.value_and_grad(mapped)(tables)[1]
        return jax.grad(loss)(tables), *(x.to_dense() for x in sparse)

    for gradient in run(tables_on(plan)):
        assert_close(gradient.to_arrays(), oracle.dense_gradient(ARRAYS, FEATURES, bags, cotangent))


def test_replicas_of_16_bit_tables_round_alike():
    specs, tx = [je.TableSpec("t", 500, 8)], je.fused(je.optim.sgd(1e-3))
    plan = je.plan_sharding(specs, cpu_mesh(), placement="replicated")
    tables = je.Tables.from_arrays({"t": np.ones((500, 8), jnp.bfloat16)}, sharding=plan)
    ids = plan.split(je.KeyedJagged.from_dict({"t": np.arange(16)}), None)
    step = jax.jit(lambda t: apply(tx, t, tx.init(t), je.SparseGrad.from_cotangent(t, ids, np.ones((16, 8)))))
    first, *others = (np.asarray(x.data, "f") for x in step(tables)[0].stacks[0].addressable_shards)
    assert set(first[:16].ravel()) == {1, 1 - 2**-8}
    assert all((x == first).all() for x in others)


def test_writing_and_resetting_rows():
    tx = je.optimizer(optax.adagrad(0.1), optax.sgd(0.1))

    @jax.jit
    def change(params, state):
        state = jax.tree.map(lambda x: x + 1, state)
        params, state = je.optim.reset_rows(tx, params, state, {name: [2, -1, 0] for name in "abde"}, KEY)
        for name, (rows, dim) in cases.SHAPES.items():
            new = jnp.arange(3.0 * dim).reshape(3, dim)
            params["tables"] = params["tables"].assign(name, [rows - 1, 1, rows - 1], new)
        return params, state

    assert_close(*(cases.learned(change(*cases.start(tx, plan))) for plan in (plan_for(), None)), 1e-6)


def test_results_and_gradients_can_travel_encoded():
    (bags, _, cotangent), plan = cases.draw(4), plan_for(codec="int8", gradient_codec="bfloat16")
    ids = cases.packed(bags, None, None)[0]

    def loss(tables):
        return ((output := je.lookup(tables, ids)) * cotangent).sum(), output

    output, gradient = jax.jit(lambda t: jax.grad(loss, has_aux=True)(t)[::-1])(tables_on(plan))
    assert 1e-3 < abs(output - oracle.pooled(ARRAYS, FEATURES, bags)).max() < 0.06
    expected = oracle.dense_gradient(ARRAYS, FEATURES, bags, cotangent)
    assert all(1e-4 < abs(gradient.to_arrays()[name] - expected[name]).max() < 0.03 for name in "acde")


def skewed(**options):
    """Every id goes to the first of four devices."""
    plan = je.plan_sharding([je.TableSpec("t", 40, 1)], cpu_mesh(), placement="row", **options)
    tables = je.Tables.from_arrays({"t": np.ones((40, 1))}, sharding=plan)
    return plan, tables, je.KeyedJagged.from_dict({"t": np.arange(32).reshape(8, 4) % 10})


def test_by_default_any_skew_finds_room():
    plan, tables, ids = skewed()
    assert je.lookup(tables, plan.split(ids, None)).ravel().tolist() == [4] * 8


def test_too_little_headroom_is_never_silent():
    plan, tables, ids = skewed(bag_size=4, headroom=2)
    with pytest.raises(ValueError, match=r"8 ids of one device .* room for 4. Multiply its `headroom` by 2 "):
        plan.split(ids)
    with pytest.raises(ValueError, match="larger `headroom`"):
        je.lookup(tables, ids)

    @jax.jit
    def run(tables, whole, split):
        def loss(tables):
            outputs = (
                je.lookup(tables, whole),
                je.lookup(tables, split),
                je.lookup_sequence(tables, split).values,
            )
            return sum(x.sum() for x in outputs), outputs

        (_, outputs), gradient = je.value_and_grad(loss, has_aux=True)(tables)
        return outputs, je.optim.global_norm(gradient)

    outputs, norm = run(tables, ids, skewed()[0].split(ids, 8))
    assert all(np.isnan(x).all() for x in outputs)
    assert np.isnan(norm)


def test_bad_ids_are_counted_over_all_devices():
    plan, tables, _ = skewed()
    ids = je.KeyedJagged.from_dict({"t": [40, -1, -2, 2]})
    with pytest.raises(ValueError, match=r"'t' has 2 outside \[0, 40\)"):
        je.lookup(tables, plan.split(ids), bad_ids="error")
    with pytest.raises(Exception, match=r"'t' has 2 outside \[0, 40\)"):
        jax.jit(functools.partial(je.lookup, bad_ids="error"))(tables, plan.split(ids)).block_until_ready()
    with pytest.warns(RuntimeWarning, match="'t' has 2 outside"):
        jax.jit(functools.partial(je.lookup, bad_ids="warn"))(tables, ids).block_until_ready()
        jax.effects_barrier()


SMALL = {"specs": SPECS[:2], "features": FEATURES[:2]}


def with_nnx(plan, ids):
    model = nnx.Sequential(
        je.nnx.EmbeddingBags(**SMALL, sharding=plan, rngs=nnx.Rngs(0)), nnx.Linear(24, 1, rngs=nnx.Rngs(0))
    )

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, je.nnx.value_and_grad(lambda model: (model(ids) ** 2).mean())(model)[1])

    step(model, nnx.Optimizer(model, TX, wrt=nnx.Param))
    return model.layers[0].tables


def with_linen(plan, ids):
    model = nn.Sequential([je.linen.EmbeddingBags(**SMALL, sharding=plan), nn.Dense(1)])

    @jax.jit
    def first_step():
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, ids), tx=TX)
        return state.apply_gradients(
            grads=je.value_and_grad(lambda p: (model.apply(p, ids) ** 2).mean())(state.params)[1]
        )

    return first_step().params["params"]["layers_0"]["tables"]


@pytest.mark.parametrize("train", [with_nnx, with_linen])
@pytest.mark.slow
def test_flax_models_change_only_in_their_creation(train):
    plan = je.plan_sharding(mesh=cpu_mesh(), placement={"a": "row", "b": "table"}, **SMALL)
    ids = cases.batches(1)[0][0]
    assert_close(train(plan, ids).to_arrays(), train(None, ids).to_arrays())


def update_with(rule, tables):
    tx, (ids, _, cotangent) = je.fused(rule), cases.batches(1)[0]
    jax.eval_shape(
        lambda t: apply(tx, t, tx.init(t), je.SparseGrad.from_cotangent(t, ids, cotangent)), tables
    )


def with_the_state_of_another_plan(tables):
    tx, (ids, _, cotangent) = je.fused(je.optim.sgd(0.1)), cases.batches(1)[0]
    state = tx.init(tables_on(plan_for("row")))
    jax.eval_shape(lambda t: apply(tx, t, state, je.SparseGrad.from_cotangent(t, ids, cotangent)), tables)


MISUSES = {
    "need one rule": lambda t: update_with(je.optim.per_table({"c": None}, je.optim.sgd(0.1)), t),
    "split by column": lambda t: update_with(optax.stateless(lambda g, _: jnp.cumsum(g, 1)), t),
    "made for other tables": with_the_state_of_another_plan,
    "with any `batch_sizes` in it": lambda t: je.lookup_variable_batch(
        t, plan_for().split(cases.batches(1)[0][0]), [2] * 6
    ),
    "a rank for each device": lambda _: plan_for().split(je.KeyedJagged(["b"], [1], [0, 1], batch_sizes=[1])),
    "outside jit": lambda t: jax.jit(je.Tables.to_arrays)(t),
    "lie on 4 devices": lambda t: je.lookup(t, plan_for(mesh=cpu_mesh(2)).split(cases.batches(1)[0][0])),
    "Split a KeyedJagged": lambda t: je.lookup(t, plan_for().split(je.Jagged.from_lists([[0]] * 24))),
    "planned for other features": lambda _: je.Tables.create(SPECS, KEY, sharding=plan_for()),
    "must be a ShardingPlan": lambda _: je.Tables.create(SPECS, KEY, sharding=cpu_mesh()),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_sharded_tables_cannot_do_is_refused_with_a_hint(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message](tables_on(plan_for()))
