"""`MultiSteps`, against `optax.MultiSteps` on a dense model."""

import functools

import dense_twin as twin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dense_twin import RULE, as_dense, draw, keyed, sparse_loss, sparse_params, train, train_twin
from helpers import apply, assert_close, assert_same_bits
from sharding_cases import cpu_mesh

import jaxembed as je

BATCHES = [draw(seed) for seed in range(4)]
GRADIENT = je.value_and_grad(sparse_loss)


def multi_steps(params, ids, opt=None, gradient=GRADIENT, **options):
    like = jax.eval_shape(gradient, params, ids)[1]
    return je.optim.MultiSteps(opt or twin.optimizer(), 2, like=like, **options)


@functools.cache
def expected(factor=1):
    return train_twin(optax.MultiSteps(RULE, 2), BATCHES, factor=factor)


def test_clipping_sees_the_mean_and_faulty_batches_do_not_count(implementation):
    clip = je.optim.clip_by_global_norm(0.5, implementation=implementation)
    gradient = je.value_and_grad(functools.partial(sparse_loss, implementation=implementation))
    params, batches = sparse_params(), list(map(keyed, BATCHES))
    tx = multi_steps(params, batches[0], optax.chain(clip, twin.optimizer(implementation)), gradient)
    step, state, history = twin.step_of(tx, gradient), tx.init(params), []
    bad = twin.faulty(BATCHES[0])
    for ids in [batches[0], bad, batches[1], bad, *batches[2:]]:
        params, state = step(params, state, ids)
        history.append((int(state.mini_step), int(state.gradient_step), bool(tx.has_updated(state))))
        if not state.gradient_step:
            assert_same_bits(params, sparse_params())
    assert history == [(1, 0, False), (1, 0, False), (0, 1, True), (0, 1, True), (1, 1, False), (0, 2, True)]
    assert step._cache_size() == 1
    stock = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.5), RULE), 2)
    assert_close(as_dense(params), train_twin(stock, BATCHES))


@pytest.mark.slow
def test_batches_may_be_smaller_than_like():
    def sparse(params, ids):
        rows = je.lookup_sequence(params["tables"], ids["a"], implementation="xla")
        is_id = jnp.arange(rows.capacity) < rows.offsets[-1]
        return sparse_loss(params, ids) + (jnp.where(is_id[:, None], rows.values, 0) ** 2).sum()

    def dense(params, batch):
        return twin.dense_loss(params, batch) + (params["tables"]["a"][batch["a"]] ** 2).sum()

    batches, params, gradient = [draw(0), draw(1, samples=3)], sparse_params(), je.value_and_grad(sparse)
    tx = multi_steps(params, keyed(draw(0), 20), gradient=gradient, use_grad_mean=False)
    params, _ = train(tx, gradient, params, [keyed(batches[0], 20), keyed(batches[1], 13)])
    assert_close(as_dense(params), train_twin(optax.MultiSteps(RULE, 2, False), batches, dense))


@pytest.mark.slow
def test_outside_jit():
    params = sparse_params()
    tx = multi_steps(params, keyed(BATCHES[0]))
    state = tx.init(params)
    for batch in BATCHES:
        params, state = apply(tx, params, state, jax.jit(GRADIENT)(params, keyed(batch))[1])
    assert_close(as_dense(params), expected())


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_key_of_several_batches_is_admitted_once(is_sharded):
    plan, batches = None, list(map(keyed, BATCHES))
    if is_sharded:
        plan = je.plan_sharding(twin.MANAGED_SPECS, cpu_mesh(2), twin.FEATURES, placement="row")
        batches = [plan.split(x, capacity=16) for x in batches]
    params = sparse_params() | {"tables": twin.managed_tables(sharding=plan)}
    params, _ = train(multi_steps(params, batches[0]), GRADIENT, params, batches)
    assert_close(as_dense(params), expected(factor=0))
    for name, counts in params["tables"].key_counts().items():
        assert counts.admissions == len(np.unique([x[name] for x in BATCHES]))
        assert counts.hits + counts.misses == sum(x[name].size for x in BATCHES)


@pytest.mark.slow
@pytest.mark.parametrize("is_split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("axis", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "placement", [{"a": "row", "b": "table"}, {"a": "column", "b": "replicated"}], ids=str
)
def test_sharded_tables(placement, axis, is_split):
    mesh = cpu_mesh(2, axis_types=(jax.sharding.AxisType[axis],))
    plan = je.plan_sharding(twin.SPECS, mesh, twin.FEATURES, placement=placement)
    batches = [*BATCHES[:3], draw(3, samples=2)]
    packed = [plan.split(keyed(x)) if is_split else keyed(x) for x in batches]
    with jax.set_mesh(mesh):
        params = sparse_params(sharding=plan)
        tx = multi_steps(params, packed[0])
        params, state = train(tx, GRADIENT, params, packed)
        trained = as_dense(params)
    assert_close(trained, train_twin(optax.MultiSteps(RULE, 2), batches))
    kept = jax.tree.leaves(state.acc_grads["sparse"])
    assert {x.sharding.is_fully_replicated for x in kept} == {not is_split}


@pytest.mark.slow
def test_a_checkpoint_in_mid_accumulation(tmp_path):
    def start(features=twin.FEATURES, names="ab"):
        tables = je.Tables.from_arrays({name: twin.ARRAYS[name] for name in names}, features)
        params = sparse_params() | {"tables": tables}
        tx = multi_steps(params, keyed(BATCHES[0]))
        return tx, (params, tx.init(params))

    tx, (params, _) = start()
    je.checkpoint.save(tmp_path, 3, train(tx, GRADIENT, params, map(keyed, BATCHES[:3])))
    tx, target = start(names="ba")  # the tables are stacked in another order
    restored = je.checkpoint.restore(tmp_path, jax.eval_shape(lambda: target))
    assert_close(as_dense(twin.step_of(tx, GRADIENT)(*restored, keyed(BATCHES[3]))[0]), expected())

    _, target = start(twin.FEATURES[::-1])  # the saved output gradients have other columns
    with pytest.raises(ValueError, match=r"acc_grads/sparse.*is not in the checkpoint.*skip_paths"):
        je.checkpoint.restore(tmp_path, target, allow_changed_features=True)
    _, state = je.checkpoint.restore(
        tmp_path, target, allow_changed_features=True, skip_paths=["acc_grads", "mini_step"]
    )
    assert (state.mini_step, state.gradient_step) == (0, 1)


def test_the_state_follows_the_batch_and_not_the_tables():
    def size(rows):
        specs = [je.TableSpec(x.name, rows, x.dim) for x in twin.SPECS]
        tables = jax.eval_shape(lambda: je.Tables.create(specs, jax.random.key(0), twin.FEATURES))
        params = {"head": twin.HEAD, "tables": tables}
        state = jax.eval_shape(multi_steps(params, keyed(BATCHES[0])).init, params)
        return sum(x.size for x in jax.tree.leaves(state.acc_grads))

    assert size(100) == size(10**8) < 200


def test_sixteen_bit_gradients_are_summed_in_float32_and_keep_their_updates_dtype():
    params, ids = sparse_params() | {"head": jnp.ones(6, jnp.bfloat16)}, keyed(BATCHES[0])
    tx = multi_steps(params, ids)

    def update():
        updates, state = tx.update(GRADIENT(params, ids)[1], tx.init(params), params)
        return updates["head"], state.acc_grads["dense"]["head"]

    assert [x.dtype for x in jax.eval_shape(update)] == [jnp.bfloat16, jnp.float32]


def test_mistakes():
    params, ids = sparse_params(), keyed(BATCHES[0])
    tx, like = multi_steps(params, ids), jax.eval_shape(GRADIENT, params, ids)[1]

    def trace(gradient, ids):
        jax.eval_shape(lambda: apply(tx, params, tx.init(params), gradient(params, ids)[1]))

    with pytest.raises(TypeError, match=r"`like`.*got None.*jax.eval_shape"):
        je.optim.MultiSteps(twin.optimizer(), 2)
    with pytest.raises(TypeError, match="`every_k_schedule` must be an int"):
        je.optim.MultiSteps(twin.optimizer(), lambda step: 2, like=like)
    with pytest.raises(TypeError, match=r"`opt` must be jaxembed\.optimizer"):
        jax.eval_shape(je.optim.MultiSteps(RULE, 2, like=like).init, params)
    with pytest.raises(ValueError, match="`params` has 1 sparse and 2 dense"):
        jax.eval_shape(tx.init, params | {"bias": 0.0})
    with pytest.raises(ValueError, match=r"capacity of 32 ids.*room for 4 samples and 16.*fixed `capacity`"):
        trace(GRADIENT, keyed(BATCHES[0], 32))
    with pytest.raises(ValueError, match="2 lookups, but its `like` has 1"):
        trace(je.value_and_grad(lambda p, x: sparse_loss(p, x) * sparse_loss(p, x)), ids)
    with pytest.raises(ValueError, match="differs from that of its `like`"):
        trace(je.value_and_grad(lambda p, x: je.lookup(p["tables"], x, jnp.ones(16)).sum()), ids)
    with pytest.raises(TypeError, match="dense gradient"):
        trace(jax.value_and_grad(sparse_loss), ids)


@pytest.mark.slow
def test_offloaded_tables_cannot_be_accumulated():
    cache = je.TableCache(twin.SPECS, jax.random.key(0), twin.FEATURES, rule=RULE, fraction=1.0)
    tables = cache.create_tables()
    (tables, _), ids = cache.load((tables, je.optimizer(RULE).init(tables)), keyed(BATCHES[0]))
    with pytest.raises(TypeError, match=r"offloaded tables.*jaxembed.optim.accumulate"):
        multi_steps({"head": twin.HEAD, "tables": tables}, ids)
