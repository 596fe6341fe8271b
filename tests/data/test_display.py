"""How batches and tables look in a notebook, read back with a parser."""

import xml.etree.ElementTree as ET

import humanize
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from flax import nnx

import jaxembed as je
from jaxembed.data.display import arrays

SPECS = [je.TableSpec("user", 1000, 16), je.TableSpec("item", 333, 6)]
FEATURES = [je.FeatureSpec("a", "item", "mean"), je.FeatureSpec("b", "item")]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
TAGS = {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}


def page(x):
    root = ET.fromstring(x._repr_html_())  # which also shows that every tag is closed
    assert {node.tag for node in root.iter()} <= TAGS
    return root


def words(x):
    return "".join(page(x).itertext())


def cells(x):
    return [["".join(cell.itertext()).strip() for cell in row] for row in page(x).iterfind(".//tbody/tr")]


def views(x):
    return repr(x), words(x), treescope.render_to_text(x)


def zeros(specs=SPECS, features=FEATURES, **options):
    return je.Tables.from_arrays({x.name: np.zeros((x.rows, x.dim), "f") for x in specs}, features, **options)


def abstract(make):
    return jax.eval_shape(make, jax.random.key(0))


def one_of_each(name="key"):
    tables = zeros([je.TableSpec(name, 4, 8)], None)
    return [
        je.Jagged.from_lists([[1, 2], []]),
        je.KeyedJagged.from_dict({name: [[1, 2], []]}),
        je.KeyedArray([name], np.ones((2, 3), "f"), [3]),
        tables,
        tables.quantize("int8"),
    ]


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])


@hypothesis.given(st.lists(st.lists(st.integers(-99, 99), max_size=15), max_size=12))
def test_a_jagged_shows_its_first_rows(rows):
    x = je.Jagged.from_lists(rows, capacity=200)
    assert cells(x) == [
        [str(at), str(len(row)), f"{str(row[:12])[:-1]}{f', ... {len(row) - 12} more' * (len(row) > 12)}]"]
        for at, row in enumerate(rows[:10])
    ]
    assert f"{sum(map(len, rows))} value" in words(x)
    assert ("more row" in words(x)) == (len(rows) > 10)


def test_keyed_batches_show_each_key():
    ids = je.KeyedJagged.from_dict({"user": [7, 8], "clicks": [range(6), []]}, capacity=20)
    assert cells(ids) == [["user", "1.0", "[7]", "[8]"], ["clicks", "3.0", "[0, 1, 2, 3, ... 2 more]", "[]"]]
    pooled = je.KeyedArray(["a", "b"], np.arange(22.0).reshape(2, 11), [9, 2])
    assert cells(pooled) == [["a", "0:9", "[0, 1, 2, 3, 4, 5, 6, 7, ... 1 more]"], ["b", "9:11", "[9, 10]"]]
    assert repr(pooled) == "KeyedArray(keys=('a', 'b'), values=float32[2, 11], dims=(9, 2))"


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (2, 3, 2)])
@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16])
def test_empty_and_vector_values(shape, dtype):
    values = np.ones(shape, dtype)
    for x in (
        je.Jagged(values, [0], padded=True),
        je.Jagged(values, [0, len(values)]),
        je.KeyedJagged(["a"], values, [0], padded=True),
        je.KeyedJagged(["a"], values, [0, len(values)]),
        je.KeyedArray(["a"], np.ones((*shape, 2), dtype), [2]),
    ):
        assert all(values.dtype.name in view for view in views(x))


def test_an_overflow_is_shown_and_wild_offsets_are_safe():
    x = jax.jit(lambda lengths: je.Jagged.from_lengths(jnp.arange(3), lengths))(np.array([2, 3]))
    assert cells(x) == [["0", "2", "[0, 1]"], ["1", "1", "[2]"]]
    assert "Overflow: the offsets end at 5" in words(x)
    wild = jax.jit(je.Jagged)(np.arange(3), np.array([-(2**31), 2**31 - 1, 1, 2]))
    assert cells(wild) == [["0", "3", "[0, 1, 2]"], ["1", "0", "[]"], ["2", "1", "[1]"]]


def test_tables_show_their_sizes_and_readers():
    assert cells(zeros()) == [
        ["user", "1,000", "16", "float32", "62.5 KiB", "no feature"],
        ["item", "333", "6", "float32", "7.8 KiB", "'a' (mean), 'b' (sum)"],
    ]


@pytest.mark.parametrize("format", ["int4", "fp8", "float16"])
def test_quantized_sizes_are_those_of_the_arrays(format):
    tables = zeros([je.TableSpec("item", 30, 6)], None).quantize(format, keep={"item": np.arange(30) < 20})
    size = sum(x.nbytes for x in jax.tree.leaves(tables))
    assert cells(tables) == [
        ["item", "30", "6", format, f"{size} Bytes", "pruned to 20 rows", "'item' (sum)"]
    ]


def test_sharded_and_cached_tables_say_where_they_lie(mesh):
    plan = je.plan_sharding(SPECS, mesh, FEATURES, placement={"user": "row", "item": "replicated"})
    sharded = zeros(sharding=plan)
    assert [row[5] for row in cells(sharded)] == ["placed as 'row'", "placed as 'replicated'"]
    each = sum(x.addressable_shards[0].data.nbytes for x in sharded.stacks)
    assert f"{humanize.naturalsize(each, binary=True)} on each device, in a mesh of 4" in words(sharded)
    split = plan.split(je.KeyedJagged.from_dict({"a": [1, 2, 3, 4], "b": [5, 6, 7, 8]}), capacity=2)
    assert all("int32[4, 2]" in view for view in views(split))
    with je.TableCache(SPECS[:1], jax.random.key(0), rule=None, fraction=0.1) as cache:
        tables = cache.create_tables()
    assert cells(tables) == [["user", "1,000", "16", "float32", "6.2 KiB", "with 100 slots", "'user' (sum)"]]
    assert "a cache of 1,000 rows in host memory" in words(tables)


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '"><img src=x>&amp;', "$a$ 商品"])
def test_names_stay_text(name):
    for x in one_of_each(name)[1:]:
        assert cells(x)[0][0] == name
        assert "mathjax_ignore" in page(x).get("class")
        assert "<img" not in (tree := treescope.render_to_html(x, compressed=False))
        assert "<script>alert" not in tree


def test_invisible_characters_are_spelled_out():
    assert cells(je.KeyedJagged.from_dict({"a\u202e\n\ud800": [1]}))[0][0] == r"a\u202e\n\ud800"


def test_arrays_that_cannot_be_read():
    for x in one_of_each():
        assert "abstract" in views(jax.eval_shape(lambda x: x, x))[1]
        seen = []
        jax.eval_shape(lambda x, seen=seen: seen.extend([views(x), views(jax.tree.map(jnp.ravel, x))]), x)
        assert all("traced" in found[1] for found in seen)
        for leaf in (None, "label", 0, np.zeros((2, 2, 2)), np.zeros(2, jax.dtypes.float0), jax.P()):
            replaced = jax.tree.map(lambda _, leaf=leaf: leaf, x)
            assert all(type(x).__name__ in view for view in views(replaced))
        for leaf in jax.tree.leaves(x):
            leaf.delete()
        assert "donated" in views(x)[1]


def test_tables_inside_a_loss():
    def loss(tables):
        assert cells(tables) == cells(zeros())
        return je.lookup(tables, ids).sum()

    ids = je.KeyedJagged.from_dict({"a": [1], "b": [2]})
    jax.eval_shape(je.value_and_grad(loss), zeros())


def test_the_size_of_a_view_is_bounded():
    names = [f"{at}{'x' * 1000}" for at in range(2000)]
    specs = [je.TableSpec(name, 10**6, 128) for name in names[:100]]
    features = [je.FeatureSpec(name, names[0]) for name in names]
    for x in (
        je.Jagged.from_lengths(np.arange(100_000), np.full(1000, 100)),
        je.KeyedJagged(names, np.arange(200_000), np.arange(20_001) * 10),
        je.KeyedArray(names, np.ones((2, 40_000), "f"), [20] * 2000),
        abstract(lambda key: je.Tables.create(specs, key, features)),
    ):
        assert max(len(repr(x)), len(treescope.render_to_text(x))) < 8000
        assert len(x._repr_html_()) < 25_000


@pytest.mark.parametrize("spec", [jax.P(), jax.P("x"), jax.P(None, "x")])
def test_large_arrays_are_read_in_place_whatever_the_context(mesh, spec, monkeypatch):
    whole = np.arange(2**21, dtype=np.int32).reshape(-1, 8)
    values, offsets = jax.device_put(whole, jax.NamedSharding(mesh, spec)), np.array([0, 1, 200_000, 200_001])
    x, pooled = je.Jagged(values, offsets, padded=True), je.KeyedArray(["a", "b"], values, [7, 1])
    as_array = np.asarray

    def small_only(array, *args, **kwargs):
        assert getattr(array, "size", 0) < 1000
        return as_array(array, *args, **kwargs)

    def check():
        assert cells(x)[2] == ["2", "1", f"[{whole[200_000, 0]}]"]
        assert cells(pooled)[1] == ["b", "7:8", "[7]"]
        assert "<199999 x 8>" in repr(x)

    monkeypatch.setattr(np, "asarray", small_only)
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        check()
        jax.eval_shape(check)


def test_64_bit_values_are_not_narrowed():
    with jax.enable_x64(True):
        x = je.Jagged(np.full(2**18, 2**40), [0, 1], padded=True)
    assert cells(x) == [["0", "1", f"[{2**40}]"]]


def test_no_weight_is_read_to_show_a_model(monkeypatch):
    tables = zeros()
    model = nnx.Sequential(je.nnx.EmbeddingBags.from_tables(tables))
    served = je.nnx.EmbeddingBags.from_tables(one_of_each()[-1])
    assert cells(model.layers[0]) == cells(tables)

    def refuse_arrays(value, path):
        assert not isinstance(value, jax.Array)

    monkeypatch.setattr(arrays, "read", None)
    with treescope.active_autovisualizer.set_scoped(refuse_arrays):  # `nnx.display` would summarize them
        for x in (tables, model, nnx.state(model)):
            assert "float32[1000, 16]" in treescope.render_to_text(x)
        assert "int8[4, 8]" in treescope.render_to_text(served)


def test_a_batch_whose_keys_have_their_own_sizes():
    ids = je.KeyedJagged(["a", "b"], np.arange(4), np.arange(5), batch_sizes=[1, 3])
    assert all("batch_sizes" in view and "int32[2, 1]" in view for view in views(ids))
