"""Quantized tables: making them, reading them, writing rows, Flax, and files."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
import safetensors.numpy
from flax import nnx, serialization
from helpers import (
    FEATURES,
    ROOT,
    assert_close,
    assert_same_bits,
    pack,
    random_arrays,
    random_bags,
    random_weights,
)
from quantize_oracle import served

import jaxembed as je
from jaxembed import checkpoint, linen

RNG = np.random.default_rng(0)
ARRAYS = random_arrays(RNG)
BAGS = random_bags(RNG, ARRAYS, longest=6)
WEIGHTS = random_weights(RNG, BAGS)
IDS, PACKED_WEIGHTS = pack(BAGS, 1, 80), pack(WEIGHTS, np.nan, 80)
MIXED = {"a": "int8", "b": "fp8", "c": "int4"}
KEEP = {"a": np.arange(7) % 3 > 0, "c": np.arange(30) % 2 == 0}


def trained():
    return je.Tables.from_arrays(ARRAYS, FEATURES)


def expected_arrays(formats=MIXED, keep=KEEP, arrays=ARRAYS):
    return {name: served(x, formats[name]) * np.c_[keep.get(name, [1])] for name, x in arrays.items()}


@pytest.fixture(scope="module")
def tables():
    return trained().quantize(MIXED, keep=KEEP)


@pytest.mark.parametrize(
    ("formats", "keep"),
    [
        (MIXED, KEEP),
        ({"a": "int2", "b": "float16", "c": "int2"}, {"c": KEEP["c"], "b": [False] * 3}),
        ({"a": "fp8", "b": "int8", "c": "bfloat16"}, {}),
    ],
)
def test_lookups_read_the_rounded_rows(implementation, formats, keep):
    tables, arrays = (
        trained().quantize(formats, keep=keep, implementation=implementation),
        expected_arrays(formats, keep),
    )
    assert_close(tables.to_arrays(), arrays, 1e-6)
    assert (tables.formats, tables.specs, tables.output_dim) == (formats, trained().specs, 18)
    run = jax.jit(lambda *arguments: je.lookup(*arguments, implementation=implementation))
    assert_close(run(tables, IDS), oracle.pooled(arrays, FEATURES, BAGS))
    assert_close(run(tables, IDS, PACKED_WEIGHTS), oracle.pooled(arrays, FEATURES, BAGS, WEIGHTS))


@pytest.mark.parametrize(
    ("format", "dim"), [("int8", 1), ("int2", 5), ("int4", 100), ("fp8", 130), ("int8", 128), ("int4", 1280)]
)
def test_any_dim(implementation, format, dim):
    array, rows = np.random.default_rng(0).standard_normal((9, dim), "f"), [[8, 0, 3, 3, -1, 1], [], [-1, 7]]
    tables, ids = je.Tables.from_arrays({"t": array}).quantize(format), je.Jagged.from_lists(rows)
    expected = np.vstack([served(array, format), np.zeros(dim)])
    output = je.lookup(tables, ids, output_dtype="float16", implementation=implementation)
    assert_close(output, np.stack([expected[row].sum(0) for row in rows]), 1e-3)
    assert_close(je.lookup_sequence(tables, ids, implementation=implementation).values, expected[ids.values])


def test_the_other_lookups_and_the_gradient_of_weights(implementation, tables):
    plain = je.Tables.from_arrays(expected_arrays(), FEATURES)

    @jax.jit(static_argnums=1)
    def results(tables, implementation):
        how, flat = {"implementation": implementation, "bad_ids": "skip"}, je.Jagged(IDS.values, IDS.offsets)
        return [
            je.lookup_sequence(tables, IDS, PACKED_WEIGHTS, **how).values,
            je.lookup_variable_batch(tables, flat, [[1, 2], [3, 1], [0, 2], [2, 1]], **how).values,
            je.lookup(tables, IDS, features=["c", "a2"], **how),
            jax.grad(lambda w: (je.lookup(tables, IDS, w, **how) ** 2).sum())(PACKED_WEIGHTS.values),
        ]

    assert_close(results(tables, implementation), results(plain, "xla"))


def test_a_pruned_id_is_no_bad_id(tables):
    options = {"features": ["a1"], "bad_ids": "error"}
    assert not je.lookup(tables, je.Jagged.from_lists([[0, 3, 6]]), **options).any()
    with pytest.raises(Exception, match="a1"):
        je.lookup(tables, je.Jagged.from_lists([[7]]), **options).block_until_ready()


def test_empty_batches(tables):
    for rows in ([], [[]]):
        ids = je.KeyedJagged.from_dict(
            {f.name: je.Jagged.from_lengths(np.zeros(0, int), np.zeros(len(rows), int)) for f in FEATURES}
        )
        assert_same_bits(je.lookup(tables, ids), np.zeros((len(rows), 18), "f"))


def test_blocks_hosts_and_jit_give_the_same_tables(tables, monkeypatch):
    monkeypatch.setattr("jaxembed.tables.converting._BLOCK", 16)
    source = trained()
    assert_same_bits(source.quantize(MIXED, keep=KEEP), tables)
    assert_same_bits(jax.device_get(source).quantize(MIXED, keep=KEEP), tables)
    assert_same_bits(jax.jit(lambda x: x.quantize(MIXED, keep=KEEP))(source), tables)
    assert_same_bits(source, trained())


def test_quantizing_holds_no_second_copy(monkeypatch):
    source, peaks = je.Tables.create([je.TableSpec("t", 2**15, 64)], jax.random.key(0)), []

    def alive():
        return sum(x.nbytes for x in jax.live_arrays())

    def measured_put(*arguments):
        peaks.append(alive())
        return put(*arguments)

    put = je.tables.converting._put
    monkeypatch.setattr("jaxembed.tables.converting._put", measured_put)
    monkeypatch.setattr("jaxembed.tables.converting._BLOCK", 2**16)
    before, size = alive(), je.memory_report(source.quantize("int8")).weights
    assert size == 2**15 * (64 + 4)
    assert max(peaks) - before < size + 3 * 2**16 * 4


def test_sizes_count_scales_and_remappings(tables):
    sizes = {name: x.weights for name, x in je.memory_report(tables).tables.items()}
    assert sizes == {"a": 4 * (4 + 4) + 7 * 4, "b": 3 * 8, "c": 15 * (4 + 4) + 30 * 4}


@pytest.mark.parametrize("name", MIXED)
def test_assign(tables, name):
    rows = np.random.default_rng(1).standard_normal((5, ARRAYS[name].shape[1]), "f")
    changed = ARRAYS | {name: np.vstack([rows[[1, 3, 0]], ARRAYS[name][3:]])}
    ids, expected = np.array([2, 0, -1, 1, 2]), expected_arrays(arrays=changed)
    assert_close(tables.assign(name, ids, rows).to_arrays(), expected, 1e-6)
    assign = jax.jit(lambda tables, ids: tables.assign(name, ids, rows))
    assert_close(assign(tables, np.where(ids < 0, 30, ids)).to_arrays(), expected, 1e-6)


def test_assigning_and_reading_hold_nothing_the_size_of_a_table():
    specs = [je.TableSpec(name, 2**20, 32) for name in "abc"]
    keep = {"c": np.arange(2**20) % 2 == 0}
    shapes = jax.eval_shape(
        lambda: je.Tables.create(specs, jax.random.key(0), FEATURES).quantize(MIXED, keep=keep)
    )

    @jax.jit(donate_argnums=0)
    def update(tables, ids, rows):
        for name in MIXED:
            tables = tables.assign(name, ids.values, rows)
        return tables, je.lookup(tables, ids)

    report = je.memory_report(shapes, step=update.lower(shapes, IDS, np.ones((80, 32), "f")))
    assert not report.problems
    assert report.scratch < 2**20


def test_fbgemm_rows_of_odd_dims_come_back(tables):
    for alignment, widths in ((1, [8, 6, 6]), (16, [16] * 3)):
        rows = tables.to_fbgemm(alignment)
        assert [x.shape for x in rows.values()] == list(zip([4, 3, 15], widths, strict=True))
        options = {"remappings": tables.remappings, "row_alignment": alignment}
        assert_same_bits(
            je.QuantizedTables.from_fbgemm(tables.specs, rows, MIXED, FEATURES, **options), tables
        )


def test_nnx_serves_them_and_trains_the_rest(tables, tmp_path):
    def build(tables):
        return nnx.Sequential(je.nnx.EmbeddingBags.from_tables(tables), nnx.Linear(18, 1, rngs=nnx.Rngs(0)))

    model = build(tables)
    optimizer = nnx.Optimizer(model, je.optimizer(je.optim.sgd(0.1), optax.sgd(0.01)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = je.nnx.value_and_grad(lambda model: (model(IDS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    assert step(model, optimizer) > step(model, optimizer)
    assert_close(model.layers[0](IDS), oracle.pooled(expected_arrays(), FEATURES, BAGS))
    model.layers[0].assign("c", [2], np.full((1, 4), 0.5))
    assert (model.layers[0].tables.to_arrays()["c"][2] == 0.5).all()

    checkpoint.save(tmp_path, 0, model)
    je.nnx.restore(tmp_path, other := build(tables))
    assert_same_bits(other(IDS), model(IDS))


def test_linen_serves_them(tables):
    model = nn.Sequential([linen.EmbeddingBags(tables.specs, FEATURES)])
    variables = {"params": {"layers_0": {"tables": tables}}}
    restored = serialization.from_bytes(
        jax.tree.map(jnp.zeros_like, variables), serialization.to_bytes(variables)
    )
    for apply in (model.apply, jax.jit(model.apply)):
        assert_close(apply(restored, IDS), oracle.pooled(expected_arrays(), FEATURES, BAGS))


def test_linen_trains_the_layers_above(tables):
    model = nn.Sequential([linen.EmbeddingBags(tables.specs, FEATURES), nn.Dense(1)])

    def loss(head):
        return model.apply({"params": {"layers_0": {"tables": tables}, "layers_1": head}}, IDS).sum()

    gradient = jax.grad(loss)({"kernel": jnp.ones((18, 1)), "bias": jnp.zeros(1)})
    assert_close(gradient["kernel"][:, 0], oracle.pooled(expected_arrays(), FEATURES, BAGS).sum(0))


def test_flax_does_not_load_one_format_as_another(tables):
    for other in (trained(), trained().quantize(MIXED | {"c": "int2"}, keep=KEEP), trained().quantize(MIXED)):
        for saved, target in ((tables, other), (other, tables)):
            with pytest.raises(ValueError, match="was saved"):
                serialization.from_bytes(target, serialization.to_bytes(saved))


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "fp8", "float16"])
def test_under_jit_a_row_with_too_large_a_value_is_nan(format):
    rows = np.array([[-1e6, 1, 2, 3], [4, 3, 2, 1]], "f")
    assigned = jax.jit(lambda x, rows: x.assign("a", [0, 1], rows))(trained().quantize(format), rows)
    assert np.isnan(assigned.to_arrays()["a"][0]).all()
    assert_close(assigned.to_arrays()["a"][1:2], served(rows[1:], format))


def test_a_table_with_no_rows_left_is_imported():
    rows, remappings = {"t": np.zeros((0, 8), np.uint8)}, {"t": [-1] * 3}
    tables = je.QuantizedTables.from_fbgemm([je.TableSpec("t", 3, 4)], rows, "int8", remappings=remappings)
    assert je.lookup(tables, je.Jagged.from_lists([[0, 2]])).tolist() == [[0] * 4]


def test_quantized_tables_stay_on_their_device():
    device = jax.devices("cpu")[1]
    tables = jax.device_put(trained(), device).quantize(MIXED, keep=KEEP)
    assert {x.device for x in jax.tree.leaves(tables)} == {device}


@pytest.mark.parametrize("key", ["{name}", "embedding_bags.{name}.weight"])
def test_safetensors(tables, tmp_path, key):
    checkpoint.save_safetensors(tmp_path / "x", tables, tensor_name=key)
    loaded = checkpoint.load_safetensors(tmp_path / "x")
    assert jax.tree.structure(loaded) == jax.tree.structure(tables)
    assert_same_bits(loaded, tables)
    assert_same_bits(
        safetensors.numpy.load_file(tmp_path / "x")[key.format(name="c")], tables.to_fbgemm()["c"]
    )
    some = checkpoint.load_safetensors(tmp_path / "x", tables.specs[:0:-1])
    assert_same_bits(some.to_arrays(), {name: tables.to_arrays()[name] for name in "cb"})


def test_checkpoints_find_them_by_name(tables, tmp_path):
    checkpoint.save(tmp_path, 0, {"tables": tables})
    backwards = je.Tables.from_arrays({name: 0 * ARRAYS[name] for name in "cba"}, FEATURES)
    target = backwards.quantize(MIXED, keep={name: x[::-1] for name, x in KEEP.items()})
    restored = checkpoint.restore(tmp_path, {"tables": jax.eval_shape(lambda: target)})
    assert_same_bits(restored["tables"].to_arrays(), tables.to_arrays())
    with pytest.raises(ValueError, match="any `keep` with 4 rows"):
        checkpoint.restore(tmp_path, {"tables": trained().quantize(MIXED, keep=KEEP | {"a": ~KEEP["a"]})})
    for other in (trained(), trained().quantize(MIXED | {"c": "int2"}, keep=KEEP), trained().quantize(MIXED)):
        with pytest.raises(ValueError, match=r"table '[ac]'"):
            checkpoint.restore(tmp_path, {"tables": other})


def stored_tables():
    """What the fixtures hold: every format, and a pruned table."""
    formats = {x: x for x in ("int8", "int4", "int2", "fp8", "float16", "bfloat16", "float32")}
    arrays = {name: np.arange(15).reshape(3, 5) * 0.75 - at for at, name in enumerate(formats)}
    keep = {"int4": [True, False, True]}
    return je.Tables.from_arrays(arrays).quantize(formats, keep=keep), expected_arrays(formats, keep, arrays)


def test_stored_files_still_open(tmp_path):
    tables, arrays = stored_tables()
    directory = shutil.copytree(ROOT / "tests/fixtures/checkpoint_1_quantized", tmp_path / "copy")
    for loaded in (
        checkpoint.load_safetensors(ROOT / "tests/fixtures/tables_2.safetensors"),
        checkpoint.restore(directory, jax.eval_shape(lambda: tables)),
        serialization.from_bytes(
            jax.eval_shape(lambda: tables), (ROOT / "tests/fixtures/quantized_1.msgpack").read_bytes()
        ),
    ):
        assert loaded.formats == tables.formats
        assert_close(loaded.to_arrays(), arrays, 1e-6)


def with_value(value):
    return je.Tables.from_arrays(ARRAYS | {"c": np.where(np.c_[:30] == 4, value, ARRAYS["c"])})


def test_a_row_that_is_pruned_need_not_fit():
    assert not with_value(np.nan).quantize("int4", keep={"c": np.arange(30) != 4}).to_arrays()["c"][4].any()
    pruned = trained().quantize("int4", keep=KEEP)
    assert_same_bits(pruned.assign("a", [0], [[np.nan] * 4]).to_arrays(), pruned.to_arrays())


def imported(tables, **changes):
    arguments = {"rows": tables.to_fbgemm(), "formats": MIXED, "remappings": tables.remappings} | changes
    return je.QuantizedTables.from_fbgemm(tables.specs, **arguments)


def total(tables):
    return je.lookup(tables, IDS).sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: trained().quantize("int3"), "`formats` must be one of"),
        (lambda _: trained().quantize({"d": "int8"}), "'d'"),
        (lambda _: trained().quantize("int8", keep=KEEP["a"]), "`keep` must be a dict"),
        (lambda _: trained().quantize("int8", keep={"a": [1, 2]}), r"must be bool\[7\]"),
        (lambda _: jax.jit(lambda x: trained().quantize("int8", keep=x))(KEEP), "prune outside jit"),
        (lambda _: with_value(-70_000).quantize("int4"), "Row 4 of table 'c' holds -70000, but int4"),
        (lambda _: with_value(300).quantize("fp8"), "Row 4 of table 'c' holds 300, but fp8"),
        (lambda _: with_value(np.nan).quantize("int8"), "Row 4 of table 'c' holds nan"),
        (lambda x: x.assign("a", [1], [[0, 0, 1e6, 0]]), r"`rows\[0\]` holds 1e\+06"),
        (lambda x: x.assign("a", [7], [[0] * 4]), "`ids"),
        (lambda x: x.assign("a", [1], [[0] * 5]), "`rows` has shape"),
        (lambda x: imported(x, row_alignment=16), "with row_alignment=16"),
        (lambda x: imported(x, remappings=None), "pass `remappings`"),
        (lambda x: imported(x, formats={"a": "int8"}), "`formats` has nothing for"),
        (lambda x: imported(x, remappings=x.remappings | {"a": [0]}), "has 1 entries"),
        (lambda x: imported(x, remappings=x.remappings | {"a": [4] * 7}), "is 4, but 4 rows are stored"),
        (lambda x: total(jax.tree.map(lambda y: y.astype("i"), x)), "not int8 rows of 4"),
        (lambda x: total(jax.tree.map(lambda y: y[:, :0] if y.ndim == 2 else y, x)), "not int8 rows of 4"),
        (lambda x: je.value_and_grad(total)(x), "[Qq]uantized"),
        (lambda x: je.optimizer(je.optim.sgd(0.1), optax.adam(0.1)).init({"tables": x}), "[Qq]uantized"),
        (lambda x: je.fused(je.optim.sgd(0.1)).init(x), "[Qq]uantized"),
        (lambda x: je.SparseGrad.from_cotangent(x, IDS, np.ones((3, 18))), "[Qq]uantized"),
    ],
)
def test_errors(tables, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tables)


def test_a_sliced_remapping_is_refused():
    tables = je.Tables.from_arrays({"t": np.ones((9, 4), "f")}).quantize("int8", keep={"t": np.arange(9) > 4})
    sliced = jax.tree.map(lambda x: x[:5] if x.shape == (9,) else x, tables)
    with pytest.raises(ValueError, match=r"remapping of shape \(5,\)"):
        je.lookup(sliced, je.Jagged.from_lists([[8]]))
