"""Training of managed tables, against Python dictionaries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from helpers import apply, assert_close, assert_same_bits
from managed_cases import (
    ADAGRAD_EPS,
    ADAGRAD_RATE,
    START,
    DictTable,
    bag_of,
    constant,
    contents,
    dict_step,
    one_table,
    random_keys,
    sgd,
    train_on,
)
from sharding_cases import cpu_mesh, mesh_for

import jaxembed as je
from jaxembed.backends import in_place

SPECS = [
    je.TableSpec("user", 300, 4, ids=je.Managed()),
    je.TableSpec("country", 9, 4),
    je.TableSpec("item", 1000, 8, ids=je.Managed("lfu", admit_after=3)),
    je.TableSpec("tag", 100, 4, ids=je.Managed(None, ttl=2)),
]
FEATURES = [
    je.FeatureSpec("user", "user"),
    je.FeatureSpec("clicks", "item", "mean"),
    je.FeatureSpec("country", "country", "weighted_mean"),
    je.FeatureSpec("views", "item", "sqrtn"),
    je.FeatureSpec("tag", "tag", "weighted_mean"),
    je.FeatureSpec("click_tags", "tag", key="clicks"),
]
BATCH, WIDTH, STEPS = 4, 32, 8
VOCABULARY = np.array([-1, 0, 1, 2**32, 2**33, 2**62, -(2**63), *random_keys(0, 14)])
RULE = je.optim.rowwise_adagrad(ADAGRAD_RATE, eps=ADAGRAD_EPS)
PACK = je.Packer(SPECS, FEATURES, capacity=64)


def draw(seed):
    rng = np.random.default_rng(seed)
    choices = {x.input_key: np.arange(9) if x.table == "country" else VOCABULARY for x in FEATURES}
    bags = {
        key: [rng.choice(x, rng.integers(4)).tolist() for _ in range(BATCH)] for key, x in choices.items()
    }
    return bags, rng.standard_normal((BATCH, WIDTH), "f")


def create(plan=None):
    return je.Tables.create(SPECS, jax.random.key(0), FEATURES, init=constant, sharding=plan)


def check_against_dicts(step, carry, tables_of, steps=STEPS, prepare=lambda batch: batch):
    """`step(carry, ids, target)` returns the next carry and the pooled output."""
    models = {x.name: DictTable(x, None if x.ids else np.full((x.rows, x.dim), START)) for x in SPECS}
    for bags, target in map(draw, range(steps)):
        carry, pooled = step(carry, *prepare((PACK(bags), target)))
        assert_close(pooled, dict_step(models, FEATURES, bags, target), 1e-4)
    for name, model in models.items():
        assert_close(contents(tables_of(carry), name), model.rows, 1e-4)
    return tables_of(carry)


def loss_of(tables, ids, target, **options):
    pooled = je.lookup(tables, ids, **options)
    return ((pooled - target) ** 2).sum() / 2, pooled


def plain_step(tx, **options):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, ids, target):
        (_, pooled), grads = je.value_and_grad(loss_of, has_aux=True)(carry[0], ids, target, **options)
        return apply(tx, *carry, grads), pooled

    return step


def test_training_matches_dictionaries(implementation):
    tx, tables = je.fused(RULE, implementation=implementation), create()
    step = plain_step(tx, implementation=implementation)
    check_against_dicts(step, (tables, tx.init(tables)), lambda x: x[0], 30 if implementation == "xla" else 5)


@pytest.mark.parametrize(
    ("placement", "is_split", "is_explicit"),
    [
        ("row", True, False),
        ("table", False, False),
        ({"user": "replicated", "item": "column", "tag": "table"}, True, True),
    ],
)
def test_sharded_training_matches_dictionaries(placement, is_split, is_explicit):
    mesh = cpu_mesh(axis_types=(jax.sharding.AxisType.Explicit,)) if is_explicit else cpu_mesh()
    plan, tx = je.plan_sharding(SPECS, mesh, FEATURES, placement=placement), je.fused(RULE)
    tables, prepare = create(plan), functools.partial(plan.split, capacity=32) if is_split else lambda x: x
    with jax.set_mesh(mesh):
        carry = tables, tx.init(tables)
    tables = check_against_dicts(plain_step(tx), carry, lambda x: x[0], prepare=prepare)
    assert tables.key_map.entries.sharding.shard_shape(tables.key_map.entries.shape) == (512, 4)


@pytest.mark.slow
def test_a_mesh_gives_keys_the_rows_and_counts_of_one_device(implementation):
    def sharding(specs):
        return je.plan_sharding(specs, mesh_for(implementation), placement="row")

    batches = random_keys(1, 1200).reshape(3, -1)[[0, 1, 1, 2, 0], :: 1 if implementation == "xla" else 4]
    rows = 300 if implementation == "xla" else 150
    alone, _ = train_on(one_table(rows, init=jax.random.normal), *batches, implementation="xla")
    sharded, _ = train_on(
        one_table(rows, init=jax.random.normal, sharding=sharding), *batches, implementation=implementation
    )
    assert_same_bits(sharded.find("t", batches.ravel()), alone.find("t", batches.ravel()))
    assert_close(sharded.to_arrays()["t"].rows, alone.to_arrays()["t"].rows)
    assert sharded.key_counts() == alone.key_counts()
    assert alone.key_counts()["t"].evictions > 0


def test_nnx():
    model = je.nnx.EmbeddingBags(SPECS, FEATURES, init=constant, rngs=nnx.Rngs(0))
    tx = optax.chain(je.optim.clip_by_global_norm(1e9), je.optimizer(RULE))

    @nnx.jit
    def update(model, optimizer, ids, target):
        gradient = je.nnx.value_and_grad(lambda model: loss_of(model.tables, ids, target), has_aux=True)
        (_, pooled), grads = gradient(model)
        optimizer.update(model, grads)
        return pooled

    carry = model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    check_against_dicts(
        lambda carry, *batch: (carry, update(*carry, *batch)), carry, lambda x: x[0].tables, 4
    )
    model.assign("user", ["ann"], np.ones((1, 4)))
    assert model.tables.read("user", ["ann"]).tolist() == [[1] * 4]
    je.nnx.reset_rows(*carry, {"user": ["ann"]})
    assert model.tables.read("user", ["ann"]).tolist() == [[0] * 4]


def test_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            return je.linen.EmbeddingBags(SPECS, FEATURES, embedding_init=constant, name="bags")(ids)

    @jax.jit
    def step(state, ids, target):
        def loss(params):
            pooled = state.apply_fn({"params": params}, ids)
            return ((pooled - target) ** 2).sum() / 2, pooled

        (_, pooled), grads = je.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), pooled

    params = jax.jit(Model().init)(jax.random.key(0), PACK(draw(0)[0]))["params"]
    state = TrainState.create(apply_fn=Model().apply, params=params, tx=je.optimizer(RULE))
    check_against_dicts(step, state, lambda x: x.params["bags"]["tables"], 4)


def run_step(tx, tables, gradient):
    return jax.jit(lambda x: apply(tx, x, tx.init(x), gradient(x))[0])(tables)


def gradient_of(loss):
    return lambda tables: je.value_and_grad(loss)(tables)[1]


def test_sequence_and_variable_batch_lookups_and_weights():
    ids, weights = bag_of([2**40, 5, -1, 2**40], 6), jnp.arange(6.0)

    def loss(tables):
        blocks = je.lookup_variable_batch(tables, bag_of([5, 9]), [1])
        return -je.lookup_sequence(tables, ids, weights).values.sum() - 10 * blocks.values.sum()

    tables = run_step(sgd(), one_table(8), gradient_of(loss))
    assert contents(tables) == {5: START + 11, 9: START + 10, 2**40: START + 3}
    assert je.lookup_sequence(tables, ids).values.ravel().tolist() == [3.5, 11.5, 0, 3.5, 0, 0]


def test_accumulated_gradients_admit_once():
    batches = jax.tree.map(lambda *x: jnp.stack(x), bag_of([2**40, 3]), bag_of([2**40, 4]))
    gradient = je.optim.accumulate(je.value_and_grad(lambda x, ids: -je.lookup(x, ids).sum()))
    tables = run_step(sgd(), one_table(8, admit_after=2), lambda x: gradient(x, batches)[1])
    assert contents(tables) == {2**40: START + 1}
    assert tables.key_counts()["t"].admissions == 1


def test_a_branch_that_is_not_taken_admits_nothing():
    def loss(tables):
        branches = (lambda key=key: -je.lookup(tables, bag_of([key])).sum() for key in (1, 2))
        return jax.lax.cond(jnp.array(True), *branches)

    assert contents(run_step(sgd(), one_table(8), gradient_of(loss))) == {1: START + 1}


@pytest.mark.parametrize("fault", ["overflow", "NaN loss", "infinite gradient of a new key"])
def test_a_skipped_step_changes_nothing(fault):
    tables, _ = train_on(one_table(8, ttl=5, admit_after=2), [1, 1, 2])
    ids = bag_of([1, 2, 3, 3], 4)

    def loss(tables):
        offsets = jnp.array([0, 4 + (fault == "overflow")]) + 0 * tables.key_map.header[0, 0]
        rows = je.lookup_sequence(tables, je.Jagged(ids.values, offsets)).values
        return {"overflow": rows.sum(), "NaN loss": rows.sum() + jnp.nan}.get(fault, jnp.sqrt(rows).sum())

    assert_same_bits(run_step(je.optim.apply_if_finite(sgd(), 9), tables, gradient_of(loss)), tables)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_norm_counts_new_keys_and_the_first_occurrence_of_one_wins(is_sharded):
    plan = functools.partial(je.plan_sharding, mesh=cpu_mesh(2), placement="row") if is_sharded else None
    tables = one_table(8, sharding=plan).assign("t", [1], [[0.0]])
    ids, scales = bag_of([1, 2**40, 2**41, 2**40, 1], 5), jnp.array([1.0, 2, 3, 4, 5])
    gradient = gradient_of(lambda x: -(je.lookup_sequence(x, ids).values[:, 0] * scales).sum())
    assert_close(jax.jit(lambda x: je.optim.global_norm(gradient(x)))(tables), np.sqrt(36 + 36 + 9))
    tables = run_step(optax.chain(je.optim.first_occurrence(), sgd()), tables, gradient)
    assert contents(tables) == {1: 1, 2**40: START + 2, 2**41: START + 3}


def test_a_late_gradient_trains_its_own_keys_and_not_those_that_took_their_rows():
    tables, state = train_on(one_table(2), [1, 2])
    late = gradient_of(lambda x: -10 * je.lookup(x, bag_of([1])).sum())(tables)
    tables, state = train_on(tables, [3, 4], [4], state=state)
    assert contents(apply(sgd(), tables, state, late)[0]) == {1: START + 10, 4: START + 2}


def test_two_sets_of_tables_train_in_one_donated_tree():
    params = {"a": one_table(4).assign("t", [9], [[9.0]]), "b": one_table(4, admit_after=2)}
    served, tx = params["a"].quantize("float16"), je.optimizer(optax.sgd(1.0))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(params):
        loss = gradient_of(
            lambda x: -(je.lookup(x["a"], bag_of([1])) + je.lookup(x["b"], bag_of([2, 3, 3]))).sum()
        )
        return apply(tx, params, tx.init(params), loss(params))[0]

    params = step(params)
    assert [contents(x) for x in (*params.values(), served)] == [{1: START + 1, 9: 9}, {3: START + 2}, {9: 9}]


def test_a_frozen_table_admits_nothing_and_does_not_age():
    specs = [je.TableSpec(name, 4, 1, ids=je.Managed(ttl=1)) for name in "ab"]
    tables = je.Tables.create(specs, jax.random.key(0), init=constant).assign("a", [1], [[2.0]])
    ids, tx = je.Packer(specs)({"a": [5], "b": [5]}), je.fused(je.optim.per_table({"a": None}, optax.sgd(1)))
    tables = run_step(tx, tables, gradient_of(lambda x: -je.lookup(x, ids).sum()))
    assert (contents(tables, "a"), contents(tables, "b")) == ({1: 2}, {5: START + 1})


@pytest.mark.parametrize(
    "rule",
    [
        optax.adagrad(0.1, initial_accumulator_value=3.0),
        optax.sgd(0.1, momentum=0.9),
        je.optim.with_lazy_decay(je.optim.rowwise_adagrad(0.1), 0.1, 0.5),
    ],
)
def test_a_row_given_to_a_new_key_starts_afresh(rule):
    tx, fresh = je.fused(rule), one_table(1, 4, jax.random.normal)
    reused, _ = train_on(fresh, [1], [1], [], [2], [2], tx=tx)
    assert_close(contents(reused), contents(train_on(fresh, [2], [2], tx=tx)[0]))


@pytest.mark.slow
def test_a_new_row_depends_on_its_key_and_has_the_distribution_of_init():
    def new_rows(rows, keys, init):
        return train_on(one_table(rows, 16, init), keys, tx=sgd(rate=0.0))[0].read("t", keys)

    keys = np.array([2**32, 2**33, 1, 2, *random_keys(0, 496)])
    rows = new_rows(2000, keys, jax.random.normal)
    assert_same_bits(new_rows(50, keys[3::-1], jax.random.normal), rows[3::-1])
    assert len(np.unique(rows, axis=0)) == 500
    assert rows.std() == pytest.approx(1, 0.05)
    assert new_rows(2000, keys, jax.nn.initializers.he_normal()).std() == pytest.approx(1000**-0.5, 0.05)


def test_a_step_holds_nothing_the_size_of_the_table_or_its_map(monkeypatch):
    monkeypatch.setattr(in_place, "LARGE", 0)  # the loop around a large update has a few buffers of its own

    def scratch(rows):
        tables = jax.eval_shape(lambda: one_table(rows, 8, evict="lfu", admit_after=2, ttl=9))
        tx, ids = je.fused(RULE), bag_of(range(100))
        step = plain_step(tx).lower((tables, jax.eval_shape(tx.init, tables)), ids, np.zeros((1, 8), "f"))
        report = je.memory_report(tables, step=step)
        assert 0 < report.key_maps <= 24 * rows
        assert report.problems == ()
        return report.scratch

    assert scratch(10**8) <= scratch(10**7) < 10**6  # in smaller tables, XLA narrows an index to 16 bits
