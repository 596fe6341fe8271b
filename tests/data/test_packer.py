"""Packing on the host: `Packer`, and the constructors and `hash_ids`, which read the same containers."""

import contextlib
import hashlib
import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_same_bits, run_python
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxembed as je

ROWS = 100
SPECS = [je.TableSpec("a", ROWS, 2)]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def polars():
    return pytest.importorskip("polars")


def row_of(raw, rows=ROWS):
    """The documented hash, in Python integers."""
    if isinstance(raw, str | bytes):
        text = raw.encode() if isinstance(raw, str) else raw
        raw = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    x = (raw + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % rows


def bags_of(cells, leaving=(None,)):
    rows = [cell if isinstance(cell, list) else [cell] for cell in cells]
    return [[x for x in row if x not in leaving] for row in rows]


@st.composite
def columns(draw, samples, hashed):
    """The cells of a column as Python objects, with the Arrow type of its ids and of its cells."""
    name = draw(st.sampled_from(INTEGERS + ["string", "binary"] * 3 * hashed))
    if name in INTEGERS:
        info = np.iinfo(name)
        ids = st.integers(info.min, info.max) if hashed else st.integers(0, ROWS - 1)
        ids |= st.just(-1 if info.min else 0)
    else:
        ids = st.text(max_size=3) if name == "string" else st.binary(max_size=3)
    kind, nullable = pa.type_for_alias(name), draw(st.booleans())
    ids = ids | st.none() if nullable else ids
    width = draw(st.sampled_from(["scalar", "ragged", 1, 3]))
    if width == "scalar":
        return draw(st.lists(ids, min_size=samples, max_size=samples)), kind, kind
    if width == "ragged":
        cell, whole = st.lists(ids, max_size=4), draw(st.sampled_from([pa.list_, pa.large_list]))(kind)
    else:
        cell, whole = st.lists(ids, min_size=width, max_size=width), pa.list_(kind, width)
    cell = cell | st.none() if nullable else cell
    return draw(st.lists(cell, min_size=samples, max_size=samples)), kind, whole


def as_numpy(cells, kind, whole):
    """Masked where there are nulls, over an id that would do harm."""
    dtype = np.dtype(str(kind) if pa.types.is_integer(kind) else object)

    def array(items):
        data = np.array([7 if x is None and dtype.kind != "O" else x for x in items], dtype)
        return np.ma.array(data, mask=[x is None for x in items]) if None in items else data

    if whole == kind:
        return array(cells)
    if pa.types.is_fixed_size_list(whole):
        width = whole.list_size
        return array([x for cell in cells for x in cell or [None] * width]).reshape(len(cells), width)
    return [None if cell is None else array(cell) for cell in cells]


def arrow(cells, _, whole):
    return pa.array(cells, whole)


def sliced(cells, _, whole):
    return pa.array(cells[::-1] + cells + cells[:1], whole).slice(len(cells), len(cells))


def chunked(cells, kind, whole, make=sliced):
    parts = cells[:1], [], cells[1:]
    return pa.chunked_array([make(part, kind, whole) for part in parts])


def encoded(cells, kind, whole):
    if whole == kind:
        return pa.array(cells, kind).dictionary_encode(null_encoding="encode" if len(cells) % 2 else "mask")
    lists = pa.array(cells, pa.list_(kind))
    return pa.ListArray.from_arrays(lists.offsets, lists.values.dictionary_encode(), mask=lists.is_null())


def viewed(cells, kind, whole):
    view = {pa.string(): pa.string_view(), pa.binary(): pa.binary_view()}.get(kind, kind)
    return pa.array(cells, view if whole == kind else pa.list_view(view))


def nullable_pandas(cells, kind, whole):
    if whole != kind or kind == pa.binary():
        return pd.Series([np.nan if cell is None else cell for cell in cells], dtype=object)
    name = str(kind).capitalize().replace("Ui", "UI") if pa.types.is_integer(kind) else "string"
    return pd.Series(pd.array(np.array(cells, object), dtype=name))


def categorical(cells, kind, whole):
    series = nullable_pandas(cells, kind, whole)
    return series.astype("category") if whole == kind else series


def each(make, frame=dict):
    return lambda drawn: frame({key: make(*column) for key, column in drawn.items()})


CONTAINERS = {
    "lists": each(lambda cells, *_: cells),
    "NumPy": each(as_numpy),
    "Arrow arrays": each(arrow),
    "sliced record batch": each(sliced, pa.record_batch),
    "chunked table": each(chunked, pa.table),
    "dictionaries": each(encoded, pa.table),
    "chunked dictionaries": each(lambda *column: chunked(*column, encoded), pa.table),
    "views": each(viewed, pa.table),
    "pandas": each(nullable_pandas, pd.DataFrame),
    "pandas categories": each(categorical, pd.DataFrame),
    "pandas on Arrow": each(arrow, lambda x: pa.table(x).to_pandas(types_mapper=pd.ArrowDtype)),
    "Polars": each(arrow, lambda x: polars().from_arrow(pa.table(x))),
}


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=80)
@given(data=st.data(), samples=st.integers(0, 6), capacity=st.sampled_from([None, "bucket", 60]))
def test_every_container_packs_as_a_python_loop_does(container, data, samples, capacity):
    drawn = {"plain": data.draw(columns(samples, False)), "raw": data.draw(columns(samples, True))}
    frame, (plain, raw) = CONTAINERS[container](drawn), (column[0] for column in drawn.values())
    features = [je.FeatureSpec("raw", "a"), je.FeatureSpec("other", "a", key="plain")]
    ids = je.Packer(SPECS, features, hashed=["raw"], capacity=capacity)(frame)
    expected = [list(map(row_of, bag)) for bag in bags_of(raw, (None, -1))] + bags_of(plain, (None, -1))
    assert (ids.keys, ids.values.dtype, ids.offsets.dtype) == (("raw", "plain"), np.int32, np.int32)
    assert np.diff(ids.offsets, prepend=0).tolist() == [0, *map(len, expected)]
    assert ids.values[: ids.offsets[-1]].tolist() == [x for bag in expected for x in bag]
    assert capacity == "bucket" or ids.capacity == (capacity or ids.offsets[-1])

    # These keep -1, since they may be given other values than ids.
    assert je.KeyedJagged.from_dict({"plain": frame["plain"]}, 32)["plain"].to_lists() == bags_of(plain)
    hashed = je.KeyedJagged.from_dict({"raw": je.hash_ids(frame["raw"], ROWS)}, 32)
    assert hashed["raw"].to_lists() == [list(map(row_of, bag)) for bag in bags_of(raw)]


def packed(column, **options):
    return je.Packer(SPECS, **options)({"a": column})["a"].to_lists()


def test_nulls_that_pandas_turned_into_floats():
    table = pa.table({"a": [[1, None], None, [2]], "b": [3, None, 2**53 - 1], "c": [["x", None], [], None]})
    frame = table.to_pandas()
    assert packed(frame["a"]) == [[1], [], [2]]
    assert packed(frame["b"], hashed=["a"]) == [[row_of(3)], [], [row_of(2**53 - 1)]]
    assert packed(frame["c"], hashed=["a"]) == [[row_of("x")], [], []]


@pytest.mark.parametrize(
    "column",
    [
        np.array([3, 1], ">i8"),
        np.array([[3, 9], [1, 9]])[:, :1],
        jax.numpy.array([3, 1]),
        je.Jagged([9, 3, 1, 9], [1, 2, 3], padded=True),
        pd.Series([3, 1], index=[1, 0]),
        pd.Series([3, 1], dtype="Sparse[int]"),
        np.array([[3, -1], [1, -1]]).view(np.matrix),
        pa.DictionaryArray.from_arrays([0, 2], [3, -5, 1]),
        iter([range(3, 4), (np.uint64(1), -1)]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_less_usual_columns(column):
    assert packed(column) == [[3], [1]]


def test_unusual_raw_ids():
    assert packed([2**63, -1, 5, "5"], hashed=["a"]) == [[row_of(2**63)], [], [row_of(5)], [row_of("5")]]
    assert packed([2**70], hashed=["a"]) == [[row_of(str(2**70))]]
    assert packed(np.array([["ab", ""]]), hashed=["a"]) == [[row_of("ab"), row_of("")]]
    assert packed(pa.array([b"0123456789abcdef"], pa.uuid()), hashed=["a"]) == [[row_of(b"0123456789abcdef")]]
    assert packed(polars().Series(["x", None], dtype=polars().Categorical), hashed=["a"]) == [
        [row_of("x")],
        [],
    ]
    assert packed(pa.array([True, None, False])) == [[1], [], [0]]
    many = np.arange(70_000) << 40
    assert je.hash_ids(many, 2**31 - 1)[::997].tolist() == [row_of(int(x), 2**31 - 1) for x in many[::997]]


def test_dtypes_that_arrow_lacks():
    pl, expected = polars(), [[row_of(1)], [row_of("a")]]
    assert packed(pl.Series([1, "a"], dtype=pl.Object), hashed=["a"]) == expected
    assert packed(pd.Series([1, "a"], dtype="category"), hashed=["a"]) == expected
    assert packed(pl.Series([2**70, None], dtype=pl.Int128), hashed=["a"]) == [[row_of(str(2**70))], []]


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.table, lambda x: polars().DataFrame(x)])
def test_a_frame_as_one_column_has_a_row_for_each_sample(frame):
    column, rows = frame({"x": [1, 2], "y": [3, 4]}), [[1, 3], [2, 4]]
    assert packed(column) == je.Jagged.from_padded(column).to_lists() == rows
    assert je.hash_ids(column, ROWS).tolist() == [list(map(row_of, row)) for row in rows]


def test_ops_take_a_batch_that_is_still_on_the_host():
    ids = je.Packer(SPECS)({"a": [[1, 2, 3], [4]]})
    for op in (
        lambda x: je.ops.jagged_slice(x["a"], 1, 2),
        lambda x: je.ops.jagged_1d_to_truncated_values(x["a"], 1),
        lambda x: je.ops.jagged_index_select(x["a"], [1, 1]),
        lambda x: je.ops.masked_select_jagged_1d(x["a"], x["a"].values > 1),
        lambda x: je.ops.jagged_concatenate([x["a"], x["a"]], 1),
        lambda x: je.ops.jagged_to_padded_dense(x, 2),
        lambda x: je.ops.jagged_unique_indices(x),
        lambda x: je.ops.jagged_sum(x["a"]),
        lambda x: je.ops.permute_2d_sparse_data([0], x.lengths, x.values),
        lambda x: je.ops.block_bucketize_sparse_features(x.lengths, x.values, [3], 2),
        lambda x: je.ops.pack_segments(x.values, x.lengths[0], 3),
        lambda x: je.KeyedJagged.concatenate([x.take([1]), *x.split([1])], 1),
        lambda x: je.lookup_sequence(je.Tables.from_arrays({"a": np.arange(ROWS)[:, None]}), x),
    ):
        assert_same_bits(op(ids), op(jax.device_put(ids)))


def test_pandas_and_polars_need_no_arrow(monkeypatch):
    monkeypatch.setattr("jaxembed.data.reading._arrow_reader", lambda: None)
    assert packed(pd.Series([3, None], dtype="Int32")) == packed(polars().Series([[3], None])) == [[3], []]


@pytest.mark.parametrize("frame", [dict, pa.table, pd.DataFrame, lambda x: polars().DataFrame(x)])
def test_weights_follow_their_ids(frame):
    specs = [*SPECS, je.TableSpec("b", 5, 2)]
    columns = {
        "a": [[1, -1, 2], None, [None, 3]],
        "w": [[0.5, 9.0, 2.0], None, [None, 4.0]],
        "b": [4, 0, None],
    }
    ids, weights = je.Packer(specs, weights={"a": "w"})(frame(columns))
    assert [weights[key].to_lists() for key in ids] == [[[0.5, 2], [], [4]], [[1], [1], []]]
    tables = je.Tables.from_arrays({"a": np.arange(ROWS)[:, None], "b": np.arange(5)[:, None]})
    assert jax.jit(je.lookup)(tables, ids, weights).tolist() == [[4.5, 4], [0, 0], [12, 0]]


def with_weights(ids, weights):
    return je.Packer(SPECS, weights={"a": "w"})({"a": ids, "w": weights})


def test_a_batch_of_nulls_needs_no_weights():
    for ids, weights in ([[None], [[]]], [[[]], [None]], [[None], [1.0]]):
        assert with_weights(ids, weights)[1]["a"].to_lists() == [[]]


WIDE_AND_DEEP = (
    [*SPECS, je.TableSpec("b", 5, 1)],
    [je.FeatureSpec("a", "a"), je.FeatureSpec("b", "b", key="a")],
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packed([[1], [], [2, 100]]), r"columns\['a'\]` has the id 100 in sample 2.*'a'.*0 to 99"),
        (lambda: packed(np.array([[1, -1], [-2, 0]])), "id -2 in sample 1"),
        (lambda: je.Packer([je.TableSpec("a", 300, 1)])({"a": np.int8([-2])}), "id -2 in sample 0"),
        (lambda: packed(pa.array([[None], None, [2**32 + 3]])), "id 4294967299 in sample 2"),
        (lambda: packed(np.array([2**64 - 1], np.uint64)), "id 18446744073709551615 in sample 0"),
        (lambda: packed([1, None, 2**70]), f"id {2**70} in sample 2"),
        (lambda: packed(pa.array([None, "x"])), r"id 'x' in sample 1.*hashed=\['a'\]"),
        (lambda: packed([1.0, 2.5]), "2.5 in sample 1.*floats lose digits"),
        (lambda: packed(pd.Series([2**53 + 1, None]), hashed=["a"]), "in sample 0.*floats lose digits"),
        (lambda: packed(np.float32([2**24]), hashed=["a"]), "floats lose digits"),
        (lambda: packed(["x", 1.5], hashed=["a"]), "1.5 among strings"),
        (lambda: packed([1, [2]]), r"\[0\]` must be a list"),
        (lambda: packed([{1, 2}]), "must hold numbers"),
        (lambda: packed({0: 1}), "got the dict"),
        (lambda: packed("abc", hashed=["a"]), "got the str"),
        (lambda: packed(np.zeros((1, 2, 3), int)), r"shape \(3,\)"),
        (lambda: packed(pa.array([[[1]]])), "Arrow type list"),
        (lambda: packed(np.array([1], "M8[s]")), "datetime64"),
        (lambda: packed([[1, 2]], capacity=1), "capacity=2 or more"),
        (lambda: jax.jit(packed)(np.array([1])), "before jit"),
        (lambda: je.Packer(SPECS)({"b": [1]}), r"lacks \['a'\]; it has \['b'\]"),
        (lambda: je.Packer(SPECS)([1]), "dict of columns"),
        (lambda: je.Packer(SPECS)(pd.DataFrame([[1, 2]], columns=["a", "a"])), "several columns named 'a'"),
        (lambda: je.Packer(SPECS, hashed="a"), r"pass \['a'\]"),
        (lambda: je.Packer(SPECS, hashed=["b"]), r"`hashed` names \['b'\]"),
        (lambda: je.Packer(SPECS, weights="w"), "`weights` must be a dict"),
        (lambda: je.Packer(SPECS, capacity="auto"), '"bucket"'),
        (lambda: je.Packer(*WIDE_AND_DEEP, hashed=["a"]), "equally many rows"),
        (lambda: je.Packer(*WIDE_AND_DEEP)({"a": [5]}), "table 'b' has rows 0 to 4"),
        (lambda: with_weights([1], [1.0, 2.0]), "1 rows for 'a' but 2 for 'w'"),
        (lambda: with_weights([[1], [2, 3]], [[1.0, 2.0], [3.0]]), "2 weights in sample 0.*1 ids"),
        (lambda: with_weights([1, 2], [1.0, None]), "a null in sample 1"),
        (lambda: with_weights([1], [1e300]), "1e.300 in sample 0"),
        (lambda: with_weights([1], ["heavy"]), "real number"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def ragged(rng, samples=2048, longest=64):
    offsets = np.pad(rng.integers(longest + 1, size=samples).cumsum(), (1, 0))
    return pa.ListArray.from_arrays(offsets, rng.integers(ROWS, size=offsets[-1]))


@contextlib.contextmanager
def compilations():
    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    events = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_hundred_ragged_batches_compile_the_step_once_and_nothing_else():
    rng, pack, tables = np.random.default_rng(0), je.Packer(SPECS), je.Tables.create(SPECS, jax.random.key(0))
    batches, step = [{"a": ragged(rng, 256)} for _ in range(100)], jax.jit(lambda *x: je.lookup(*x))
    with compilations() as events:
        for batch in batches:
            values, offsets = batch["a"].values.to_numpy(), batch["a"].offsets.to_numpy()
            x = je.Jagged.from_lengths(values, np.diff(offsets))
            je.KeyedJagged.from_dict({"a": x, "b": je.Jagged(values, offsets), "c": je.hash_ids(x, 9)})
            je.Jagged.from_lists(batch["a"]), je.Jagged.from_padded(values[None], padding_value=0)
        assert not events
        for ids in je.prefetch(batches, pack):
            step(tables, ids)
    assert len(events) == 1


@pytest.mark.parametrize("longest", [60, 64, 66, 70, 82])
def test_a_packers_capacity_does_not_flap_wherever_the_mean_lies(longest):
    rng, pack = np.random.default_rng(0), je.Packer(SPECS)
    (capacity,) = {pack({"a": ragged(rng, longest=longest)}).capacity for _ in range(100)}
    assert capacity < 1.35 * 1024 * longest


def test_buckets_do_not_flap_around_a_round_number():
    rng = np.random.default_rng(0)
    assert len({je.Jagged.from_lists(ragged(rng, 8192), "bucket").capacity for _ in range(50)}) == 1


def test_a_packers_capacity_follows_the_data():
    pack = je.Packer(SPECS)
    sizes = [pack({"a": [[1] * length] * 10}).capacity for length in (100, 110, 100, 5000, 100)]
    assert sizes == [1024, 1280, 1280, 50688, 1024]
    assert pack({"a": np.zeros((300, 3), int)}).capacity == 900


def test_a_packer_travels_to_a_process_without_devices(tmp_path):
    (tmp_path / "pack").write_bytes(pickle.dumps(je.Packer(SPECS, hashed=["a"], weights={"a": "w"})))
    script = (
        "import pathlib, pickle, sys, pyarrow as pa; path = pathlib.Path(sys.argv[1]);"
        "ids, _ = pickle.loads(path.read_bytes())(pa.table({'a': ['x', None], 'w': [1.0, 2.0]}));"
        "print(ids.lengths, ids['a'].to_lists()); path.write_bytes(pickle.dumps(ids))"
    )
    assert run_python("-c", script, tmp_path / "pack", JAX_PLATFORMS="none").stdout.startswith("[[1 0]]")
    assert pickle.loads((tmp_path / "pack").read_bytes())["a"].to_lists() == [[row_of("x")], []]


def test_a_worker_that_is_forked_while_a_thread_packs_can_pack():
    script = """if True:
        import multiprocessing, threading, jaxembed as je
        pack, inside, done = je.Packer([je.TableSpec("a", 9, 1)]), threading.Event(), threading.Event()
        slow = (inside.set() or done.wait() for _ in range(1))
        threading.Thread(target=pack, args=({"a": slow},)).start(), inside.wait()
        worker = multiprocessing.get_context("fork").Process(target=pack, args=({"a": [1]},), daemon=True)
        worker.start(), worker.join(30), done.set(), print(worker.exitcode)"""
    assert run_python("-c", script).stdout == "0\n"


def test_batches_share_no_memory_with_their_input_or_each_other():
    pack, column = je.Packer(SPECS), np.arange(64, dtype=np.int32)
    first, x = pack({"a": column}), je.Jagged(column, [0, 64])
    column[:], first.offsets[:] = 0, 0
    assert first.values.tolist() == x.values.tolist() == list(range(64))
    assert pack({"a": column}).offsets[-1] == 64


@pytest.mark.slow
def test_memory_is_linear_in_the_keys():
    def peak(keys):
        batch = {f"f{at}": np.zeros((256, 4), int) for at in range(keys)}
        pack = je.Packer([je.TableSpec(key, 1, 1) for key in batch])
        tracemalloc.start()
        parts = pack(batch).to_dict()
        je.KeyedJagged.from_dict(parts)
        on_host = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ids = je.KeyedJagged.from_dict(batch)
        joining = jax.jit(je.KeyedJagged.from_dict).lower(parts).compile().memory_analysis()
        split = sum(x.values.nbytes for x in ids.to_dict().values())
        splitting = jax.jit(lambda x: x.to_dict(1024)).lower(ids).compile().memory_analysis()
        under_jit = splitting.temp_size_in_bytes + splitting.output_size_in_bytes
        return np.array([on_host, joining.temp_size_in_bytes, split, under_jit])

    assert (peak(200) < 2.6 * peak(100)).all()  # on a GPU, XLA fuses the copies of a few keys


def test_constructors_leave_out_nulls():
    masked = np.ma.array([[1, 7], [2, 3]], mask=[[0, 1], [0, 0]])
    for padded in (masked, [[1, None], [2, 3]], pa.array([[1, None], [2, 3]], pa.list_(pa.int8(), 2))):
        assert (
            je.Jagged.from_padded(padded).to_lists()
            == je.Jagged.from_lists(padded).to_lists()
            == [[1], [2, 3]]
        )
    frame = pd.DataFrame({"b": pd.array([3, None], "Int32"), "a": [[1], [2, 3]]})
    parts = je.KeyedJagged.from_dict(frame).to_dict()
    assert [(key, x.to_lists()) for key, x in parts.items()] == [("b", [[3], []]), ("a", [[1], [2, 3]])]
    vectors = pa.array([[[1.0, 2.0]], None], pa.list_(pa.list_(pa.float32(), 2)))
    assert je.Jagged.from_lists(vectors).to_lists() == [[[1, 2]], []]
    assert je.KeyedJagged.from_dict({"a": [np.array([]), np.array([])]}).values.dtype == np.int32


def test_hashing_a_jagged_keeps_its_padding_out():
    ids = je.KeyedJagged.from_dict({"b": [0, 0], "a": [[3, -1], [5]]}, 8)["a"]
    hashed = je.hash_ids(ids, ROWS)
    assert (hashed.to_lists(), hashed.capacity, hashed.key) == ([[row_of(3), -1], [row_of(5)]], 8, "a")


SECONDS = 1_700_000_000 + np.array([0.0, 10, 50])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: je.Jagged([1, 2, 3, 4], [0, 2]), "EmbeddingBag.*padded=True"),
        (lambda: je.Jagged([1, 2, 3, 4], np.cumsum([2, 2])), "run from 2 to 4"),
        (lambda: je.KeyedJagged(["a"], jax.numpy.arange(4), np.array([0, 2])), "padded=True"),
        (lambda: je.ops.tbe_input_combine([[1, 2, 3, 4]], [[0, 2]]), "input 0.*padded=True"),
        (lambda: je.ops.tbe_input_combine_with_length([[1, 2, 3]], [[2]]), "add up to 2"),
        (lambda: je.Jagged.from_lengths([1, 2, 3], [1, 1], "bucket"), "add up to 2.*capacity=3"),
        (lambda: je.Jagged(np.ma.array([1, 2], mask=[0, 1]), [0, 2]), "masked"),
        (lambda: je.Jagged(SECONDS, [0, 3]), r"values\[1\]` is 1700000010.0, which float32"),
        (lambda: je.Jagged.from_lists([[], SECONDS]), r"rows\[1\]` is 1700000010.0"),
        (lambda: je.Jagged.from_lengths(SECONDS, [3], 8), "float32 cannot hold"),
        (lambda: je.Jagged.from_padded([SECONDS]), "float32 cannot hold"),
        (lambda: je.Jagged.from_lists([[np.nan, 1e300]]), "float32 cannot hold"),
        (lambda: je.KeyedArray(["t"], SECONDS[:, None], [1]), "float32 cannot hold"),
        (
            lambda: je.KeyedJagged.from_dict({"id": [2**24 + 1], "weight": [0.5]}),
            "16777217.*apart from floats",
        ),
        (lambda: je.KeyedJagged.from_dict({"a": np.uint32([2**31]), "b": [-1]}), "32 bits"),
        (lambda: je.Jagged.from_lengths(pa.array([1, None]), [2]), "null or masked"),
        (lambda: je.KeyedJagged.from_dict({"a": {1, 2}}), "got the set"),
        (lambda: je.hash_ids(je.KeyedJagged.from_dict({"a": [1]}), 9), "got the KeyedJagged"),
    ],
)
def test_what_would_be_misread_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_harmless_rounding_is_allowed():
    values = [0.1, -1e9, 1e30, np.inf, 2**24]
    assert je.Jagged.from_lists([values]).values.tolist() == np.float32(values).tolist()
    with jax.enable_x64():
        assert je.Jagged.from_lists([SECONDS]).to_lists() == [SECONDS.tolist()]


def test_a_list_that_was_saved_as_text_is_explained():
    with pytest.raises(TypeError, match="looks like a list that was saved as CSV"):
        je.Packer([je.TableSpec("item", 9, 1)])({"item": ["[1, 2]"]})
