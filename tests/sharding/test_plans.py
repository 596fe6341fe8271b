"""The planner, dealing out batches, and what a compiled step holds and sends."""

import collections
import time

import hypothesis
import jax
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from sharding_cases import FEATURES, SPECS, cpu_mesh, plan_for

import jaxembed as je
from benchmarks.traffic import Collective, collectives, compile_step
from jaxembed.tools.bench.catalog import MLPERF_BAGS, MLPERF_ROWS

RULE, KEY = je.optim.rowwise_adagrad(0.1), jax.random.key(0)
MLPERF = [je.TableSpec(f"t{at}", rows, 128) for at, rows in enumerate(MLPERF_ROWS)]


def plan_mlperf(devices=8, **options):
    lengths = {table.name: length for table, length in zip(MLPERF, MLPERF_BAGS, strict=True)}
    return je.plan_sharding(
        MLPERF, cpu_mesh(devices), batch_size=65536, bag_size=lengths, rule=RULE, **options
    )


def test_the_planner_splits_the_hottest_table_and_replicates_the_smallest():
    plan = plan_mlperf()
    assert [plan.placements[name] for name in ("t20", "t5")] == ["row", "replicated"]
    assert "table" in plan.placements.values()
    assert "'t20'  40,000,000 x 128  row, up to 5,000,000 on each" in repr(plan)
    assert plan == plan_mlperf()


def test_the_planner_keeps_to_its_budget_or_says_what_it_needs():
    even = sum(MLPERF_ROWS) * 516 / 8
    assert even <= plan_mlperf(memory=1.01 * even).bytes_per_device <= 1.01 * even
    with pytest.raises(ValueError, match=r"at best they take 49.1 GiB .* each of 2 devices.* is 37.3 GiB"):
        plan_mlperf(2, memory=40e9)


def test_the_planner_chooses_columns_only_for_rules_that_treat_each_alone():
    def choice(rule):
        return je.plan_sharding([je.TableSpec("t", 10**7, 512)], cpu_mesh(), rule=rule).placements["t"]

    assert [choice(x) for x in (je.optim.adagrad(0.1), optax.adam(0.1), RULE, None)] == ["column"] * 2 + [
        "row"
    ] * 2


def test_a_thousand_tables_are_planned_quickly_and_evenly():
    rng = np.random.default_rng(0)
    specs = [je.TableSpec(f"t{at}", int(10 ** rng.uniform(1, 7)), 64) for at in range(1000)]
    start, plan = time.process_time(), je.plan_sharding(specs, cpu_mesh(8))
    assert time.process_time() - start < 20
    assert plan.bytes_per_device < 1.5 * sum(x.rows for x in specs) * 256 / 8
    assert "970 more tables" in repr(plan)


@hypothesis.given(
    st.lists(
        st.tuples(st.integers(1, 10**6), st.sampled_from([24, 48]), st.booleans()), min_size=1, max_size=9
    ),
    st.sampled_from(["auto", "table", "row", "column", "replicated"]),
    st.sampled_from([1, 2, 3, 8]),
)
def test_a_plan_holds_every_row_once_in_the_bytes_that_it_states(tables, placement, devices):
    specs = [je.TableSpec(f"t{at}", rows, dim) for at, (rows, dim, _) in enumerate(tables)]
    others = {x.name: optax.adam(0.1) for x, (*_, own) in zip(specs, tables, strict=True) if own}
    rule = je.optim.per_table({} if placement == "table" else others, RULE)
    plan = je.plan_sharding(specs, cpu_mesh(devices), placement=placement, rule=rule)
    made = jax.eval_shape(lambda: je.Tables.create(specs, KEY, sharding=plan))
    report = je.memory_report(made, jax.eval_shape(je.fused(rule).init, made))
    assert report.weights + report.optimizer_state == pytest.approx(plan.bytes_per_device, abs=20)
    covered = collections.Counter()
    for at, stack in enumerate(made.stacks):
        end = 0
        for table, first, rows, start in sorted(made.layout.span(at).blocks, key=lambda block: block.at):
            assert start >= end and first == covered[table.name]
            covered[table.name], end = first + rows, start + rows
        assert end <= stack.shape[0]
    assert covered == {x.name: x.rows for x in specs}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": jax.devices()}, "`mesh` must be like"),
        ({"placement": "rows"}, "`placement` must be one of"),
        ({"placement": {"z": "row"}}, "`placement` names 'z'"),
        ({"placement": "column", "mesh": cpu_mesh(3)}, "8 columns, which 3 devices"),
        ({"bag_size": {"a": 2}}, "but the features are"),
        ({"bag_size": {"b": -2}}, r"`bag_size\['b'\]` must be a positive"),
        ({"bag_size": [1]}, "must be a number, or a dict"),
        ({"bag_size": 0}, "`bag_size` must be a positive"),
        ({"headroom": 2}, "needs every feature's `bag_size`"),
        ({"memory": "80 GB"}, "`memory` must be a positive"),
        ({"codec": "int3"}, "`codec` must be one of"),
        ({"rule": je.fused(RULE)}, "`rule` is already fused"),
    ],
)
def test_bad_arguments_of_the_planner(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.plan_sharding(**{"specs": SPECS, "mesh": cpu_mesh(), "features": FEATURES} | options)


def test_split_gives_each_device_its_samples():
    ids = je.KeyedJagged.from_dict({"x": [[1], [], [2, 3], [4]], "y": [5, 6, 7, 8]}, 20)
    split = plan_for(mesh=cpu_mesh(2)).split({"ids": ids, "labels": np.arange(4.0)}, None)
    assert split["ids"].values.tolist() == [[1, 5, 6, 0, 0], [2, 3, 4, 7, 8]]
    assert split["ids"].offsets.tolist() == [[0, 1, 1, 2, 3], [0, 2, 3, 4, 5]]
    assert [x.data.tolist() for x in split["labels"].addressable_shards] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": np.ones(6)}, r"`batch\['x'\]` has 6 samples, .* pad it to 8"),
        (1.0, "is a scalar"),
        (np.full(4, 2**40), "does not fit in 32 bits"),
        (je.Jagged.from_lists([[1, 2, 3]] * 4), "Pass capacity=3"),
        (jax.tree.map(lambda x: x[None], je.Jagged.from_lists([[1]])), "just once"),
    ],
)
def test_batches_that_cannot_be_split(batch, message):
    with pytest.raises(ValueError, match=message):
        plan_for().split(batch, 2)


def compiled(rows, devices, kinds=("table", "row", "column", "replicated")):
    specs = [
        je.TableSpec(f"{kind} {at}", rows, 32) for kind in kinds for at in range(8 if kind == "table" else 1)
    ]
    plan = je.plan_sharding(specs, cpu_mesh(devices), placement={x.name: x.name.split()[0] for x in specs})
    ids = je.KeyedJagged.from_dict({x.name: [[]] * (4 * devices) for x in specs})
    return compile_step(specs, plan, plan.split(ids, 64))


@pytest.mark.slow
def test_nothing_but_the_tables_grows_with_their_rows():
    small, large = compiled(100_003, 4), compiled(10_000_019, 4)
    assert {x.kind for x in collectives(small)} >= {
        "all-to-all",
        "all-gather",
        "all-reduce",
        "reduce-scatter",
    }
    assert sorted(collectives(large)) == sorted(collectives(small))
    for_large, for_small = (x.memory_analysis().temp_size_in_bytes for x in (large, small))
    assert for_large - 128 <= for_small < 2**20  # a large table is updated in a loop, which has a counter


@pytest.mark.slow
def test_the_bytes_on_a_device_fall_with_their_number():
    for devices in (2, 8):
        memory = compiled(10**6, devices, ("table", "row", "column")).memory_analysis()
        # Each device also has the one number per row that the table split by column keeps.
        assert memory.argument_size_in_bytes == pytest.approx(
            10**7 * 132 / devices + 4e6 * (1 - 1 / devices), 1e-4
        )
        assert memory.alias_size_in_bytes == pytest.approx(memory.argument_size_in_bytes, 1e-4)


def test_creating_tables_needs_no_more_than_each_shard():
    specs = [je.TableSpec(kind, 10**8, 32) for kind in ("row", "column")]
    plan = je.plan_sharding(specs, cpu_mesh(8), placement={x.name: x.name for x in specs})
    memory = jax.jit(lambda: je.Tables.create(specs, KEY, sharding=plan)).lower().compile().memory_analysis()
    assert memory.output_size_in_bytes == pytest.approx(2 * 10**8 * 128 / 8, 1e-6)
    assert memory.temp_size_in_bytes < 2**28


def test_the_count_of_bytes_sent():
    def exchange(x):
        return jax.lax.psum_scatter(x, "data", tiled=True), jax.lax.all_to_all(
            x.astype("int8"), "data", 0, 0, tiled=True
        )

    mapped = jax.shard_map(exchange, mesh=cpu_mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    found = sorted(collectives(jax.jit(mapped).lower(np.ones((32, 3), "f")).compile()))
    assert found == [Collective("all-to-all", 24), Collective("reduce-scatter", 24)]
    assert [x.sent(4) for x in found] == [18, 72]


def test_a_split_batch_gives_each_devices_capacity_and_lengths():
    plan = je.plan_sharding([je.TableSpec("a", 10, 2)], cpu_mesh(2))
    split = plan.split(je.KeyedJagged.from_dict({"a": [[1], [], [2, 3], [4]]}), 8)
    assert (split.capacity, split.lengths.tolist()) == (8, [[[1, 0]], [[2, 1]]])
    for use in (lambda: split["a"], split.to_dict, plan.split(je.Jagged.from_lists([[1], []])).to_lists):
        with pytest.raises(ValueError, match=r"split batch with jax\.shard_map"):
            use()


def test_the_headroom_is_checked_for_a_jagged_of_the_only_feature():
    plan = je.plan_sharding([je.TableSpec("a", 10, 2)], cpu_mesh(2), placement="row", bag_size=1, headroom=1)
    with pytest.raises(ValueError, match="Multiply its `headroom`"):
        plan.split(je.Jagged.from_lists([list(range(9))] * 4), 64)
