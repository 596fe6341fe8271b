"""The fused update, against FBGEMM's CPU build, exact sums, and dense Optax."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ROOT,
    apply,
    assert_close,
    column,
    explicit_step,
)
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je
from jaxembed.backends import optimizer_ir, registry

RECORDED = np.load(ROOT / "tests/fixtures/fbgemm_training.npz")
ABOUT = json.loads(RECORDED["about"].item())


@pytest.mark.parametrize("name", ABOUT["cases"])
def test_training_matches_fbgemm(implementation, name):
    case = ABOUT["cases"][name]
    pooled = case["pooling"] != "none"
    features = [
        je.FeatureSpec(f"f{at}", str(t), case["pooling"] if pooled else "sum")
        for at, t in enumerate(case["table_of"])
    ]
    names = [str(at) for at in range(len(case["tables"]))]
    tables = je.Tables.from_arrays({t: RECORDED[f"{name}.initial{t}"] for t in names}, features)
    decay = (
        {"weight_decay": ABOUT["weight_decay"], "decay_mode": case["decay_mode"]}
        if "decay_mode" in case
        else {}
    )
    tx = je.fused(getattr(je.optim, case["rule"])(ABOUT["lr"], **decay), implementation=implementation)

    @jax.jit
    def step(tables, state, ids, weights, cotangent):
        def loss(params):
            output = (je.lookup if pooled else je.lookup_sequence)(
                params[0], ids, params[1], implementation=implementation
            )
            output = output if pooled else output.values
            return (output * cotangent).sum(), output

        (_, output), (grads, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights))
        return *apply(tx, tables, state, grads), output, for_weights

    def recorded(key, t):
        """Arrays with an entry per id are padded to one capacity."""
        array = RECORDED.get(f"{name}.{key}{t}")
        if array is None or key == "offsets" or (pooled and array.ndim == 2):
            return array
        return np.concatenate([array, np.zeros((60 - len(array), *array.shape[1:]), array.dtype)])

    state = tx.init(tables)
    for t in range(ABOUT["steps"]):
        ids = je.Jagged(recorded("ids", t), recorded("offsets", t), padded=True)
        tables, state, *results = step(tables, state, ids, recorded("weights", t), recorded("cotangent", t))
        assert_close(results, [recorded("output", t), recorded("weight_grad", t)])
    assert_close(tables.to_arrays(), {t: RECORDED[f"{name}.final{t}"] for t in names})


@pytest.mark.parametrize(
    "bags", [{"a": [[0], [0]], "b": [[], []], "c": [[], []]}, {"a": [[0]], "b": [[0]], "c": [[0]]}]
)
def test_duplicates_are_summed_before_one_update(implementation, bags):
    features = [je.FeatureSpec("a", "t"), je.FeatureSpec("b", "u"), je.FeatureSpec("c", "t")]
    tables = je.Tables.from_arrays({"t": np.zeros((1, 1)), "u": np.zeros((1, 1))}, features)
    tx = je.fused(je.optim.adagrad(1.0), implementation=implementation)
    tables, state = explicit_step(tx)(
        tables, tx.init(tables), je.KeyedJagged.from_dict(bags), jnp.ones((len(bags["a"]), 3))
    )
    assert optax.tree.get(state, "sum_of_squares")[0].item() == 4
    assert tables.to_arrays()["t"].item() == pytest.approx(-1)


def check_runs(implementation, counts, dim, capacity):
    """Row `i` occurs `counts[i]` times. Whole gradients keep sums exact; Adagrad shows split updates."""
    rng = np.random.default_rng(len(counts))
    ids = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    cotangent = rng.integers(-2, 3, (capacity, dim)).astype("f")
    sums = np.zeros((len(counts), dim))
    np.add.at(sums, ids, cotangent[: len(ids)])
    tables = je.Tables.from_arrays({"t": np.zeros((64, dim))})
    ids = je.Jagged.from_lists([ids], capacity)
    tx, step = STEPS[implementation]
    tables, state = step(tables, tx.init(tables), ids, je.Jagged(cotangent, ids.offsets))
    sums = np.pad(sums, ((0, 64 - len(counts)), (0, 0)))
    assert_close(optax.tree.get(state, "sum_of_squares"), sums**2, 0)
    assert_close(tables.to_arrays()["t"], -np.sign(sums))


STEPS = {
    name: (tx := je.fused(je.optim.adagrad(1.0), implementation=name), explicit_step(tx))
    for name in registry.NAMES
}


@pytest.mark.parametrize("dim", [3, 64])
@given(counts=st.lists(st.sampled_from([0, 1, 2, 15, 16, 17, 31, 32, 33, 48]), min_size=1, max_size=4))
def test_runs_around_chunk_edges(implementation, dim, counts):
    check_runs(implementation, counts, dim, 192)


@pytest.mark.parametrize(
    "counts", [[1100], [5, 507, 512, 1, 513, 30], [511, 2, 1030], [17500, 1, 3]], ids=str
)
def test_hot_rows(implementation, counts):
    check_runs(implementation, counts, 8, sum(counts))


@pytest.mark.parametrize("dim", [3, 64])
def test_a_table_with_more_than_its_share_of_ids(implementation, dim, monkeypatch):
    monkeypatch.setattr("jaxembed.backends.partitions.FULL_GRID", 0)  # so that the chunks grow at this size
    rng, rules = np.random.default_rng(0), {name: je.optim.sgd(-1.0) for name in "abcd"}
    bags = {"a": [[1]], "b": [(9 * rng.random(300) ** 3).astype(int)], "c": [[]], "d": [[8, 0, 8]]}
    tables = je.Tables.from_arrays(dict.fromkeys(bags, np.zeros((9, dim))))
    tx = je.fused(je.optim.per_table(rules), implementation=implementation)
    tables, _ = explicit_step(tx)(
        tables, tx.init(tables), je.KeyedJagged.from_dict(bags), jnp.ones((1, 4 * dim))
    )
    counts = {
        name: np.bincount(np.array(bag, int), minlength=9)[:, None].repeat(dim, 1)
        for name, (bag,) in bags.items()
    }
    assert_close(tables.to_arrays(), counts, 0)


STOCK = {
    name: getattr(optax, name)(0.05)
    for name in [
        "sgd",
        "adagrad",
        "adam",
        "adamw",
        "adamax",
        "nadam",
        "radam",
        "amsgrad",
        "adabelief",
        "adadelta",
        "adan",
        "lion",
        "rmsprop",
        "yogi",
        "sign_sgd",
    ]
} | {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "scheduled": optax.adamw(optax.warmup_cosine_decay_schedule(0.01, 0.1, 1, 5)),
    "injected": optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.1, 5)),
    "clipped": optax.chain(optax.clip(0.5), optax.rmsprop(0.1, centered=True)),
    "frozen": optax.set_to_zero(),
}
UNTRANSLATABLE = {
    "tanh": optax.stateless(lambda g, _: -jnp.tanh(g)),
    "row_max": optax.stateless(lambda g, _: -g / abs(g).max(1, keepdims=True)),
    "per_column": optax.stateless(lambda g, _: g * -jnp.linspace(0.1, 0.2, 5)[None]),
}


def check_against_dense(implementation, rule, tolerance=1e-4):
    """When every row is touched, the fused rule must equal the same rule on the whole table."""
    rng = np.random.default_rng(0)
    array = rng.standard_normal((3, 5)).astype("f")
    tables, ids = je.Tables.from_arrays({"t": array}), je.Jagged.from_lists([[0], [1], [2]])
    tx = je.fused(rule, implementation=implementation)
    state, step = tx.init(tables), explicit_step(tx)
    with jax.numpy_dtype_promotion("standard"):  # as stock Optax needs
        dense_state = rule.init(array)
    dense_step = jax.jit(lambda *args: apply(rule, *args))
    for gradient in rng.standard_normal((3, 3, 5)).astype("f"):
        tables, state = step(tables, state, ids, gradient)
        with jax.numpy_dtype_promotion("standard"):  # as stock Optax needs
            array, dense_state = dense_step(array, dense_state, gradient)
    assert_close((tables.to_arrays()["t"], state.inner[0]), (array, dense_state), tolerance)


@pytest.mark.parametrize("name", STOCK | UNTRANSLATABLE)
def test_any_row_independent_transform(implementation, name, monkeypatch):
    translate, declined = optimizer_ir.translate, []

    def spy(jaxpr):
        try:
            return translate(jaxpr)
        except optimizer_ir.Untranslatable as reason:
            declined.append(reason)
            raise

    monkeypatch.setattr(optimizer_ir, "translate", spy)
    check_against_dense(implementation, (STOCK | UNTRANSLATABLE)[name])
    assert bool(declined) == (name in UNTRANSLATABLE), declined


def test_sixteen_bit_state(implementation):
    check_against_dense(implementation, optax.adam(0.05, mu_dtype=jnp.bfloat16), tolerance=2**-6)


@pytest.mark.pallas
def test_every_translated_primitive(implementation):
    def change(g, w):
        size = abs(g) + 1
        smooth = jnp.exp(-size) + jnp.exp2(-size) + jnp.log(size) + jax.lax.rsqrt(size) + w**3 / 99
        whole = (jnp.sign(g).astype(jnp.int32) * 2).astype(jnp.float32)
        rough = jnp.ceil(g) - jnp.floor(g * 2) + jnp.minimum(g, jnp.inf) + whole
        flags = ((g >= 0.1) & (w <= 0.2)) | ~(g != w) | ((g == 7) & jnp.isfinite(w)) | (g.sum(1) < 0)[:, None]
        return jnp.where(flags, smooth, rough) / 9 + flags.astype(jnp.float32)

    rule = optax.stateless(change)
    ir, _ = optimizer_ir.translate(optimizer_ir.trace(lambda g, w: [change(g, w)], 5, [jnp.ones((1, 5))]))
    assert {step.op for step in ir.steps} >= set(optimizer_ir.ELEMENTWISE) - {
        "gt",
        "max",
        "sqrt",
        "square",
    }
    check_against_dense(implementation, rule)


@pytest.mark.parametrize(
    "rule",
    [
        *(getattr(optax, name)(0.1) for name in ("lamb", "lars", "novograd", "fromage", "adafactor", "sm3")),
        optax.clip_by_global_norm(1.0),
        optax.stateless(lambda g, _: jnp.cumsum(g, 0)),
        optax.stateless(lambda g, _: g[::-1]),
        optax.stateless(lambda g, _: jnp.roll(g, 1, 0)),
    ],
)
def test_transforms_that_mix_rows_are_refused(rule):
    with pytest.raises(ValueError, match="mixes rows"):
        je.fused(rule).init(je.Tables.from_arrays({"t": np.ones((4, 8))}))


def test_extra_arguments_and_outer_hyperparameters(implementation):
    def update(g, state, params, *, rate):
        return -rate * g, state

    tables, ids = column(1, 2), je.Jagged.from_lists([[1]])
    gradient = je.SparseGrad.from_cotangent(tables, ids, jnp.ones((1, 1)))
    extra = je.fused(
        optax.GradientTransformationExtraArgs(optax.init_empty_state, update), implementation=implementation
    )
    injected = optax.inject_hyperparams(lambda lr: je.fused(optax.sgd(lr), implementation=implementation))(
        lr=0.5
    )
    for tx in (extra, injected):
        step = jax.jit(
            lambda t, s, rate, tx=tx: optax.apply_updates(t, tx.update(gradient, s, t, rate=rate)[0])
        )
        assert step(tables, tx.init(tables), 0.5).to_arrays()["t"].ravel().tolist() == [1, 1.5]


def test_weight_gradient_uses_the_row_before_its_update(implementation):
    tx = je.optimizer(je.optim.sgd(1.0), optax.sgd(1.0), implementation=implementation)
    ids = je.Jagged.from_lists([[1]])

    def step(params):
        _, grads = je.value_and_grad(
            lambda p: je.lookup(p[0], ids, p[1], implementation=implementation).sum()
        )(params)
        return apply(tx, params, tx.init(params), grads)[0]

    tables, weights = jax.jit(step, donate_argnums=0)((column(0, 5), jnp.array([2.0])))
    assert (tables.to_arrays()["t"].ravel().tolist(), weights.item()) == ([0, 3], -3)


def round_once(implementation, start, change, steps=1, **options):
    tables = je.Tables.from_arrays({"t": start})
    ids = je.Jagged.from_lists([[row] for row in range(len(start))])
    tx = je.fused(je.optim.sgd(1.0), implementation=implementation, **options)
    state, step = tx.init(tables), explicit_step(tx)
    for _ in range(steps):
        tables, state = step(tables, state, ids, jnp.full(start.shape, -change, jnp.float32))
    assert tables.stacks[0].dtype == start.dtype
    return np.asarray(tables.stacks[0], np.float64)


@pytest.mark.parametrize(
    ("dtype", "start", "ulp"),
    [
        (jnp.bfloat16, 1, 2**-7),
        (jnp.float16, 1, 2**-10),
        (jnp.float16, -3, 2**-9),
        (jnp.float16, -(2**-20), 2**-24),
    ],
)
def test_small_updates_count_on_average(implementation, dtype, start, ulp):
    table = jnp.full((8, 256), start, dtype)
    assert set(np.unique(round_once(implementation, table, ulp / 8))) == {start, start + ulp}
    moved = (round_once(implementation, table, ulp / 8, steps=16) - start) / ulp
    assert moved.mean() == pytest.approx(2, abs=0.12)
    assert moved.var() == pytest.approx(16 * 7 / 64, rel=0.15)  # binomial: the steps are independent
    assert abs(np.corrcoef(moved)[np.triu_indices(8, 1)]).max() < 0.25  # and so are the rows


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_options_and_special_values(implementation, dtype):
    ones = jnp.ones((2, 64), dtype)
    assert (round_once(implementation, ones, 2**-12, stochastic_rounding=False) == 1).all()
    rounded = round_once(implementation, ones, 2**-11 + 2**-8)
    assert (rounded == round_once("xla", ones, 2**-11 + 2**-8)).all()
    assert (rounded != round_once(implementation, ones, 2**-11 + 2**-8, seed=1)).any()
    special = jnp.array([[np.nan, np.inf, -np.inf, 0, jnp.finfo(dtype).max, -0.3]], dtype)
    np.testing.assert_array_equal(round_once(implementation, special, 0.0), np.asarray(special, np.float64))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_dense_gradients_are_accumulated_in_float32(dtype):
    weight, inputs = jnp.ones((), dtype), jnp.full(1024, 256, dtype)  # float16 would overflow, bfloat16 stall
    _, accumulated = je.optim.accumulate(je.value_and_grad(lambda w, x: w * x))(weight, inputs)
    averaged = je.optim.mean_gradient([inputs[0]] * 300)
    assert [(x.dtype, float(x)) for x in (accumulated, averaged)] == [(dtype, 256)] * 2
