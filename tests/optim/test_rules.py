"""Each update rule, against a NumPy oracle and what FBGEMM gave on a GPU."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import (
    FEATURES,
    ROOT,
    apply,
    assert_close,
    assert_same_bits,
    column,
    explicit_step,
    pack,
    random_arrays,
    random_bags,
    random_weights,
)

import jaxembed as je
from jaxembed import optim
from jaxembed.backends import optimizer_ir, registry

BETAS = {"b1": 0.8, "b2": 0.99}
DECAY = {"weight_decay": 0.3}
RULES = [
    ("sgd", {}),
    ("adagrad", {"eps": 0.1, "initial_accumulator_value": 0.5}),
    ("rowwise_adagrad", {}),
    ("rowwise_adagrad", {"eps": 0.1, **DECAY, "decay_mode": "l2"}),
    ("rowwise_adagrad", {**DECAY, "initial_accumulator_value": 0.5}),
    ("max_norm", {"max_norm": 1.5}),
    ("lazy_decay", DECAY),
    ("lazy_decay", {**DECAY, "start_step": 2, "lower_bound": 0.98}),
    ("adam", {**BETAS, "eps": 1e-3, **DECAY}),
    ("adam", {"rowwise_bias_correction": True, "b1": 0.0}),
    ("partial_rowwise_adam", DECAY),
    ("lamb", {**BETAS, **DECAY}),
    ("partial_rowwise_lamb", {}),
    ("lars", {"trust_coefficient": 0.5, **DECAY}),
    ("counter_adagrad", {**DECAY, "decay_mode": "l2", "halflife": 3, "rate_mode": "tail_increase"}),
    ("counter_adagrad", {**DECAY, "halflife": 2, "rate_mode": "counter_sgd", "adjustment_iter": 2}),
    ("counter_adagrad", {"rate_mode": "tail_decrease", "tail_threshold": 0.4, "threshold_is_ratio": True}),
    ("counter_adagrad", {**DECAY, "decay_mode": "adagradw", "adjustment_iter": 2}),
    ("counter_adagrad", {**DECAY, "decay_mode": "adagradw", "halflife": -2, "adjustment_ub": 0.15}),
    ("cowclip_adagrad", {**DECAY, "decay_mode": "l2", "norm_coefficient": 0.3, "lower_bound": 0.5}),
    ("cowclip_adagrad", {**DECAY, "lower_bound": 0.5, "halflife": 0}),
    ("ftrl", {"l1": 1.5, "l2": 0.4, "l2_shrinkage": 0.2, "beta": 0.3}),
    ("ftrl", {"lr_power": -0.3, "beta": 0.1, "initial_accumulator_value": 0.0}),
]
IDS = [f"{name}{at}" for at, (name, _) in enumerate(RULES)]


def schedule(count):
    return 0.2 / (count + 1 if isinstance(count, int) else count.astype(jnp.float32) + 1)


def build(name, lr, eps=1e-8, **options):
    if name == "max_norm":
        return optim.with_max_norm(optim.rowwise_adagrad(lr, eps), **options)
    if name == "lazy_decay":
        return optim.with_lazy_decay(optim.rowwise_adagrad(lr, eps), lr, **options)
    options |= {"refresh_every": 2} if name == "counter_adagrad" else {}
    return getattr(optim, name)(lr, **options, **({} if name in ("sgd", "lars", "ftrl") else {"eps": eps}))


class Oracle:
    def __init__(self, arrays, name, options):
        self.arrays = {table: array.astype(np.float64) for table, array in arrays.items()}
        self.states = collections.defaultdict(lambda: collections.defaultdict(float))
        self.name, self.options = name, options | ({"largest": 1} if name == "counter_adagrad" else {})

    def step(self, t, gradients):
        if "largest" in self.options and t % 2 == 0:
            self.options["largest"] = 1 + max(state["c"] for state in self.states.values())
        for (table, row), g in gradients.items():
            self.arrays[table][row] = getattr(oracle, self.name)(
                self.arrays[table][row], g, self.states[table, row], t, schedule(t - 1), **self.options
            )


@pytest.mark.parametrize(("name", "options"), RULES, ids=IDS)
def test_rules_match_the_oracle_with_a_schedule(implementation, name, options, monkeypatch):
    monkeypatch.setattr(
        optimizer_ir.Untranslatable, "__init__", lambda _, why: pytest.fail(f"not fused: {why}")
    )
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng)
    arrays["a"][:3] = 0  # rows of zeros must move, and stay finite
    tables, expected = je.Tables.from_arrays(arrays, FEATURES), Oracle(arrays, name, options)
    tx = je.fused(build(name, schedule, **options), implementation=implementation)
    state, step = tx.init(tables), explicit_step(tx)
    for t in range(1, 6):
        bags = random_bags(rng, arrays)
        weights, cotangent = random_weights(rng, bags), rng.standard_normal((3, 18)).astype("f")
        cotangent[0] = 0  # a row that occurs with no gradient is still decayed and counted
        tables, state = step(tables, state, pack(bags, 0), cotangent, pack(weights, np.nan))
        expected.step(t, oracle.row_gradients(arrays, FEATURES, bags, cotangent, weights))
    assert_close(tables.to_arrays(), expected.arrays)
    untouched = [row for row in range(30) if ("c", row) not in expected.states]
    assert untouched
    assert_same_bits(tables.to_arrays()["c"][np.array(untouched)], arrays["c"][untouched])


@pytest.mark.parametrize(("name", "options"), RULES, ids=IDS)
def test_rules_work_on_dense_parameters_too(name, options):
    rng = np.random.default_rng(0)
    params = random_arrays(rng, {"matrix": (3, 4), "vector": (5,), "scalar": ()})
    rule, expected = (
        build(name, schedule, **options),
        Oracle(jax.tree.map(np.atleast_2d, params), name, options),
    )
    state, step = rule.init(params), jax.jit(lambda *args: apply(rule, *args))
    for t in range(1, 4):
        grads = random_arrays(rng, {key: x.shape for key, x in params.items()})
        params, state = step(params, state, grads)
        rows = {
            (key, at): g for key, x in grads.items() for at, g in enumerate(np.atleast_2d(x).astype(float))
        }
        expected.step(t, rows)
    assert_close(jax.tree.map(np.atleast_2d, params), expected.arrays)


RECORDED = np.load(ROOT / "tests/fixtures/fbgemm_gpu.npz")
ABOUT = json.loads(RECORDED["about"].item())
AS_RECORDED = {
    "adam": ("adam", BETAS),
    "adam_rowwise_bias": ("adam", {**BETAS, "rowwise_bias_correction": True}),
    "partial_rowwise_adam": ("partial_rowwise_adam", BETAS),
    "bfloat16_state": ("partial_rowwise_adam", BETAS),
    "lamb": ("lamb", BETAS),
    "partial_rowwise_lamb": ("partial_rowwise_lamb", BETAS),
    "lars": ("lars", {"momentum": 0.8, "trust_coefficient": 0.5}),
    "l2": ("rowwise_adagrad", {"decay_mode": "l2"}),
    "max_norm": ("rowwise_adagrad", {}),
    "lazy": ("lazy_decay", {}),
    "lazy_late_and_bounded": ("lazy_decay", {"start_step": 3, "lower_bound": 0.95}),
    "counter_l2": (
        "counter_adagrad",
        {
            "decay_mode": "l2",
            "rate_mode": "tail_increase",
            "tail_threshold": 1.2,
            "halflife": 3,
            "adjustment_ub": 2,
        },
    ),
    "counter_decoupled": (
        "counter_adagrad",
        {"rate_mode": "tail_decrease", "tail_threshold": 0.3, "threshold_is_ratio": True}
        | {"halflife": 3, "adjustment_iter": 2},
    ),
    "counter_sgd": ("counter_adagrad", {"rate_mode": "counter_sgd", "halflife": 2, "adjustment_ub": 3}),
    "adagradw": ("counter_adagrad", {"decay_mode": "adagradw", "adjustment_iter": 2}),
    "adagradw_linear": ("counter_adagrad", {"decay_mode": "adagradw", "halflife": -2, "adjustment_ub": 0.25}),
    "cowclip_l2": ("cowclip_adagrad", {"decay_mode": "l2", "norm_coefficient": 0.3, "lower_bound": 0.5}),
    "cowclip_decoupled": ("cowclip_adagrad", {"norm_coefficient": 0.3, "halflife": 2}),
    "clipped": ("rowwise_adagrad", {}),
    "variable": ("rowwise_adagrad", {}),
}


@pytest.mark.parametrize("case", AS_RECORDED)
def test_rules_match_fbgemm_on_a_gpu(implementation, case):
    name, options = AS_RECORDED[case]
    rule = build(name, ABOUT["lr"], ABOUT["eps"], weight_decay=ABOUT["weight_decay"], **options)
    rule = optim.with_max_norm(rule, 1.5) if case == "max_norm" else rule
    rule = optim.with_state_dtype(rule) if case == "bfloat16_state" else rule
    features = [je.FeatureSpec(f"f{at}", str(table)) for at, table in enumerate(ABOUT["table_of"])]
    tables = je.Tables.from_arrays({t: RECORDED[f"initial{t}"] for t in "012"}, features)
    tx = je.fused(rule, stochastic_rounding=False, implementation=implementation)

    @jax.jit
    def step(tables, state, ids, weights, cotangent):
        how = {
            "implementation": implementation,
            "decay": optim.pending_decay(state) if "lazy" in case else None,
        }

        def loss(params):
            if case == "variable":
                output = je.lookup_variable_batch(params[0], ids, ABOUT["sizes"], params[1], **how).values
            else:
                output = je.lookup(params[0], ids, params[1], **how).ravel()
            return (je.ops.clip_gradient(output, 0.5) if case == "clipped" else output) @ cotangent, output

        (_, output), (grads, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, weights))
        return *apply(tx, tables, state, grads), output, for_weights

    state = tx.init(tables)
    for ids, offsets, *rest in zip(
        *(RECORDED[x] for x in ("ids", "offsets", "weights", "cotangents")), strict=True
    ):
        tables, state, output, for_weights = step(tables, state, je.Jagged(ids, offsets, padded=True), *rest)
    tolerance = 2**-8 if case == "bfloat16_state" else 2e-5
    assert_close(tables.to_arrays(), {t: RECORDED[f"{case}.final{t}"] for t in "012"}, tolerance)
    assert_close(output, RECORDED[f"{case}.output"], tolerance)
    if "lazy" not in case:  # there FBGEMM differentiates the stored row, not the decayed one that it read
        assert_close(for_weights[: offsets[-1]], RECORDED[f"{case}.weight_grad"], 4 * tolerance)


def test_lookups_read_rows_as_if_they_decayed_on_every_step(implementation):
    lazy = optim.with_lazy_decay(optim.sgd(0.5), 0.5, 1.0)
    tables = je.Tables.from_arrays({"other": np.ones((2, 1)), "t": np.ones((3, 1))})
    tx = je.fused(optim.per_table({"t": lazy}, optim.sgd(0.5)), implementation=implementation)
    state, step = tx.init(tables), explicit_step(tx)
    for touched in ([0, 1], [1], [], []):
        tables, state = step(tables, state, je.Jagged.from_lists([[0], touched], 3), jnp.zeros((1, 2)))
    assert tables.to_arrays()["t"].ravel().tolist() == [0.5, 0.25, 1]

    def loss(params):
        ids, how = je.Jagged.from_lists([[0], [0, 1, 2]]), {"decay": optim.pending_decay({"any": state})}
        rows = je.lookup_sequence(params[0], ids, params[1], **how, implementation=implementation).values
        return rows.sum(), rows.ravel()

    (_, rows), (for_tables, for_weights) = je.value_and_grad(loss, has_aux=True)((tables, jnp.ones(4)))
    assert_close([rows, for_weights], [np.array([1, 1 / 16, 1 / 16, 1])] * 2)
    assert for_tables.to_dense().to_arrays()["t"].ravel().tolist() == [1, 1, 1]


@pytest.mark.parametrize("placement", [None, "row", "column"])
def test_pending_decay_can_be_applied_to_the_stored_rows(placement):
    arrays = {"other": np.ones((2, 2)), "t": np.ones((3, 2))}
    specs = [je.TableSpec(name, *x.shape) for name, x in arrays.items()]
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    tables = je.Tables.from_arrays(
        arrays, sharding=placement and je.plan_sharding(specs, mesh, placement=placement)
    )
    tx = je.fused(optim.per_table({"t": optim.with_lazy_decay(optim.sgd(0.5), 0.5, 1.0)}, optim.sgd(0.5)))
    run, step = (tables, tx.init(tables)), explicit_step(tx)
    for touched in ([0, 1], [1], [], []):
        run = step(*run, je.Jagged.from_lists([[0], touched], 3), jnp.zeros((1, 4)))
    run = optim.apply_pending_decay(*run)
    assert_close(run[0].to_arrays(), arrays | {"t": np.array([[1 / 16] * 2, [1 / 16] * 2, [1, 1]])})
    run = step(*run, je.Jagged.from_lists([[0], [0]], 3), jnp.zeros((1, 4)))
    assert_close(run[0].to_arrays()["t"][:, 0], np.array([1 / 32, 1 / 16, 1]))


def test_each_table_follows_its_own_rule_and_holds_its_own_state(implementation):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, dict.fromkeys("abcde", (5, 4)) | {"f": (4, 2), "g": (3, 3)})
    features, adam = [je.FeatureSpec(name, name) for name in arrays], optim.adam(schedule)
    rules = optim.per_table({"b": adam, "c": adam, "d": None, "g": None}, optim.rowwise_adagrad(schedule))
    tables, tx = je.Tables.from_arrays(arrays), je.optimizer(rules, implementation=implementation)
    state, step = tx.init(tables), explicit_step(tx)
    oracles = {"bc": Oracle(arrays, "adam", {}), "aef": Oracle(arrays, "rowwise_adagrad", {})}
    for t in range(1, 4):
        bags, cotangent = random_bags(rng, arrays, features), rng.standard_normal((3, 25)).astype("f")
        tables, state = step(tables, state, pack(bags, 0, 84), cotangent)
        for expected in oracles.values():
            expected.step(t, oracle.row_gradients(arrays, features, bags, cotangent))
    trained, states = tables.to_arrays(), optim.state_by_table(state)
    for names, expected in oracles.items():
        assert_close([trained[name] for name in names], [expected.arrays[name] for name in names])
    assert_same_bits([trained["d"], trained["g"]], [arrays["d"], arrays["g"]])
    assert set(states) == set("abcef")
    assert_close(
        states["c"]["mu"], np.array([oracles["bc"].states["c", row]["m"] + np.zeros(4) for row in range(5)])
    )
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == 2 * 10 * 4 + 14


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_averages_keep_moving(implementation, dtype):
    """Each step changes this average by less than half a unit in the last place."""
    average = optax.GradientTransformation(jnp.ones_like, lambda g, v, _: (g, v * (1 - 2**-13)))
    tx = je.fused(optim.with_state_dtype(average, dtype), implementation=implementation)
    tables, ids = (
        je.Tables.from_arrays({"t": np.zeros((8, 512))}),
        je.Jagged.from_padded(np.arange(8)[:, None]),
    )
    state, step = tx.init(tables), explicit_step(tx)
    for _ in range(16):
        tables, state = step(tables, state, ids, jnp.zeros((8, 512)))
    assert state.inner[0].dtype == dtype
    assert 1 - np.asarray(state.inner[0], float).mean() == pytest.approx(2**-9, rel=0.1)


def test_sixteen_bit_state_matches_the_oracle(implementation):
    if implementation == "triton" and registry.triton_is_interpreted():
        pytest.skip("Triton's interpreter truncates to bfloat16, where a GPU rounds to nearest")
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng)
    tables, expected = je.Tables.from_arrays(arrays, FEATURES), Oracle(arrays, "adam", {})
    rule = optim.with_state_dtype(optim.adam(schedule))
    tx = je.fused(rule, stochastic_rounding=False, implementation=implementation)
    state, step = tx.init(tables), explicit_step(tx)
    for t in range(1, 5):
        bags, cotangent = random_bags(rng, arrays), rng.standard_normal((3, 18)).astype("f")
        tables, state = step(tables, state, pack(bags, 0), cotangent)
        expected.step(t, oracle.row_gradients(arrays, FEATURES, bags, cotangent))
        for row in expected.states.values():
            row.update({moment: row[moment].astype(jnp.bfloat16).astype(float) for moment in "mv"})
    assert_close(tables.to_arrays(), expected.arrays)


def test_chosen_state_is_narrowed():
    rule = optim.with_state_dtype(optim.adam(0.1), fields=["mu"])
    params = {"tables": column(1, 2), "dense": jnp.ones(3)}
    dtypes = {
        name: x.dtype for name, x in optim.state_by_table(je.fused(rule).init(column(1, 2)))["t"].items()
    }
    assert dtypes == {"step": jnp.int32, "mu": jnp.bfloat16, "nu": jnp.float32}
    _, state = rule.update(params, rule.init(params), params)
    assert optax.tree.get(state, "mu")["dense"].dtype == jnp.bfloat16


def test_a_skipped_step_advances_no_counter():
    rule = optim.with_lazy_decay(
        optim.counter_adagrad(0.1, rate_mode="tail_increase", refresh_every=2), 0.1, 0.1
    )
    tx, tables, ids = optim.apply_if_finite(je.fused(rule), 5), column(1, 2), je.Jagged.from_lists([[0]])
    tables, state = explicit_step(tx)(tables, tx.init(tables), ids, jnp.ones((1, 1)))
    after, skipped = explicit_step(tx)(tables, state, ids, jnp.full((1, 1), jnp.nan))
    assert_same_bits((after, skipped.inner_state), (tables, state.inner_state))


def test_hyperparameters_can_be_injected(implementation):
    tables, ids = column(1, 2), je.Jagged.from_lists([[0]])
    results = []
    for rule in (optim.lamb, optax.inject_hyperparams(optim.lamb)):
        tx = je.fused(rule(lr=0.1, weight_decay=0.2), implementation=implementation)
        results.append(explicit_step(tx)(tables, tx.init(tables), ids, jnp.ones((1, 1)))[0])
    assert_close(results, [column(0.9, 2)] * 2)


def test_max_norm_holds_after_a_huge_step(implementation):
    tx = je.fused(optim.with_max_norm(optim.sgd(1e8), 1.0), implementation=implementation)
    tables = je.Tables.from_arrays({"t": [[0.5, 0.25]]})
    tables, _ = explicit_step(tx)(tables, tx.init(tables), je.Jagged([0], [0, 1]), jnp.array([[3.0, 4.0]]))
    assert_close(tables.stacks[0], np.array([[-0.6, -0.8]]))


SGD = optim.sgd(0.1)


def decay_of(params):
    return optim.pending_decay(je.fused(optim.with_lazy_decay(SGD, 0.1, 0.1)).init(params))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.counter_adagrad(0.1, weight_decay=0.1), "would grow the weights.*positive `halflife`"),
        (lambda: optim.counter_adagrad(0.1, rate_mode=0), "`rate_mode` must be one of"),
        (lambda: optim.cowclip_adagrad(0.1), "clips every step to nothing"),
        (lambda: optim.adam(0.1, b2=1), "`b2` must be a number.*got 1"),
        (lambda: optim.lars(0.1, weight_decay=-1), "`weight_decay` must be a number from 0 up"),
        (lambda: optim.ftrl(0.1, l1=-1), "`l1` must be a number from 0 up"),
        (lambda: optim.ftrl(0.1, lr_power=0.5), "`lr_power` must be a number of at most 0.*got 0.5"),
        (lambda: optim.adagrad(0.1, initial_accumulator_value=-1), "`initial_accumulator_value` must be"),
        (lambda: optim.with_max_norm(SGD, 0), "`max_norm` must be positive"),
        (lambda: optim.with_state_dtype(optim.adam(0.1), fields=["m"]), r"\['mu', 'nu'\]"),
        (lambda: optim.with_state_dtype(optim.rowwise_adagrad(0.1)), "use `tx` as it is"),
        (lambda: optim.with_state_dtype(optim.adam(0.1), jnp.int8), "bfloat16 or float16"),
        (lambda: optim.with_max_norm(optim.per_table({}), 1), "wrap each rule inside it"),
        (lambda: optim.with_lazy_decay(je.optimizer(SGD), 0.1, 0.1), "already fused"),
        (lambda: jax.jit(optax.inject_hyperparams(optim.counter_adagrad)(0.1).init)(1.0), "injected values"),
        (lambda: je.optimizer(SGD).init((column(1), 1.0)), "pass `dense`"),
        (lambda: je.fused({"t": SGD}), "per_table"),
        (lambda: optim.per_table({"t": 0.1}), r"`rules\['t'\]` must be an Optax transform"),
        (lambda: je.fused(optim.per_table({"u": SGD}, SGD)).init(column(1)), r"names \['u'\].*\['t'\]"),
        (lambda: je.fused(optim.per_table({})).init(column(1)), r"nothing for the tables \['t'\]"),
        (lambda: optim.pending_decay(je.fused(SGD).init(column(1))), "with_lazy_decay"),
        (lambda: je.lookup(column(1), je.Jagged([0], [0, 1]), decay=0.9), "pending_decay"),
        (lambda: je.lookup(column(1), je.Jagged([0], [0, 1]), decay=decay_of(column(1, 2))), "leave it out"),
        (
            lambda: je.lookup(column(1), je.Jagged([0], [0, 1]), decay=decay_of([column(1)] * 2)),
            "different names",
        ),
    ],
)
def test_bad_settings_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
