import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxembed as je

ids = st.integers(-(2**31), 2**31 - 1)
ROWS = [[3, 1], [], [4, 1, 5]]


@given(st.lists(st.lists(ids, max_size=5), max_size=5), st.sampled_from([None, 25, "bucket"]))
def test_lists_round_trip(rows, capacity):
    x = je.Jagged.from_lists(rows, capacity)
    assert x.to_lists() == rows
    assert x.lengths.tolist() == [len(row) for row in rows]
    assert x.values.dtype == x.offsets.dtype == jnp.int32


@pytest.mark.parametrize(
    "build",
    [
        lambda: je.Jagged(np.array([3, 1, 4, 1, 5, 2**40]), [0, 2, 2, 5], padded=True),
        lambda: je.Jagged([9, 3, 1, 4, 1, 5], np.array([1, 3, 3, 6], np.uint8), padded=True),
        lambda: je.Jagged.from_lengths([3, 1, 4, 1, 5], [2, 0, 3], capacity=8),
        lambda: je.Jagged.from_lists(iter([(3, 1), [], np.array([4, 1, 5], np.uint64)])),
        lambda: je.Jagged.from_lists([np.array([3, 1]), np.array([]), jnp.array([4, 1, 5])]),
        lambda: je.Jagged.from_padded([[3, 1, 9], [9, 9, 9], [4, 1, 5]], [2, 0, 3]),
        lambda: je.Jagged.from_padded([[-1, 3, 1], [-1, -1, -1], [4, 1, 5]], padding_value=-1),
        lambda: jax.jit(je.Jagged.from_lengths)(jnp.array([3, 1, 4, 1, 5]), jnp.array([2, 0, 3])),
        lambda: jax.jit(lambda v, n: je.Jagged.from_lengths(v, n, 9))(
            jnp.array([3, 1, 4, 1, 5]), jnp.array([2, 0, 3])
        ),
        lambda: jax.jit(je.Jagged.from_padded)(
            jnp.array([[3, 1, 9], [9, 9, 9], [4, 1, 5]]), jnp.array([2, 0, 3])
        ),
    ],
)
def test_every_way_to_pack(build):
    x = build()
    assert x.to_lists() == ROWS
    assert jnp.issubdtype(x.values.dtype, jnp.integer)


def test_rows_of_vectors_and_nan_padding():
    padded = np.array([[[1, 2], [np.nan, np.nan]], [[3, 4], [5, 6]]])
    rows = [[[1, 2]], [[3, 4], [5, 6]]]
    assert je.Jagged.from_padded(padded, padding_value=np.nan).to_lists() == rows
    assert je.Jagged.from_lists([*rows, []], 7).values.shape == (7, 2)


def test_buckets_spare_recompilation():
    traces = []
    count = jax.jit(lambda x: (traces.append(x.capacity), x.offsets[-1])[1])
    for size in range(900, 1000, 7):
        assert count(je.Jagged.from_lists([range(size)], "bucket")) == size
    assert traces == [1024]


@given(st.integers(256, 100_000))
def test_buckets_waste_little(size):
    assert size <= je.Jagged.from_lengths(np.zeros(size), [size], "bucket").capacity < 1.25 * size


@given(st.lists(st.lists(ids, max_size=3), min_size=4, max_size=4), st.booleans())
def test_keyed_round_trip(rows, traced):
    features = {"z": je.Jagged.from_lists(rows[:2], 7), "a": je.Jagged.from_lists(rows[2:], 6)}
    build = lambda z, a: je.KeyedJagged.from_dict({"z": z, "a": a})  # noqa: E731
    x = (jax.jit(build) if traced else build)(**features)
    assert (x.keys, x.batch_size, x.lengths.shape) == (("z", "a"), 2, (2, 2))
    assert x.values[: x.offsets[-1]].tolist() == [value for row in rows for value in row]
    assert {key: part.to_lists() for key, part in x.to_dict().items()} == {"z": rows[:2], "a": rows[2:]}


def test_keyed_takes_lists_and_arrays():
    ragged = np.array([[1], [2, 3]], dtype=object)
    x = je.KeyedJagged.from_dict(
        {"one": np.array([7, 8]), "full": jnp.array([[1, 2], [3, 4]]), "ragged": ragged, "none": [[], []]}
    )
    assert [x[key].to_lists() for key in x] == [[[7], [8]], [[1, 2], [3, 4]], [[1], [2, 3]], [[], []]]


def test_overflow_under_jit_is_detectable():
    x = jax.jit(lambda a: je.KeyedJagged.from_dict({"a": a, "b": a}, 8))(je.Jagged.from_lists(ROWS))
    assert x.offsets[-1] > x.capacity
    assert x["a"].to_lists() == ROWS
    assert jax.jit(lambda x: x["b"])(x).offsets[-1] > x.capacity
    with pytest.raises(ValueError, match="overflowed when it was made"):
        x["b"]


def test_a_bound_on_each_keys_capacity():
    x = je.KeyedJagged.from_dict({"a": [1, 2, 3], "b": ROWS})
    parts = jax.jit(lambda x: x.to_dict(4))(x)
    assert (parts["a"].to_lists(), parts["a"].capacity) == ([[1], [2], [3]], 4)
    assert parts["b"].offsets[-1] > parts["b"].capacity
    assert x.to_dict(5)["b"].to_lists() == ROWS
    with pytest.raises(ValueError, match="capacity=5 or more"):
        x.to_dict(4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: je.Jagged(np.arange(5), [0, 3, 2, 5]), r"offsets\[2\] is 2 after 3"),
        (lambda: je.Jagged(jnp.arange(5), jnp.array([0, 3, 2, 5])), r"offsets\[2\] is 2 after 3"),
        (lambda: je.Jagged([1, 2], [0, 3]), r"offsets\[1\]` is 3, past the end"),
        (lambda: je.Jagged([1, 2], [0, 2**32 + 1]), "past the end"),
        (lambda: je.Jagged([1, 2], [-1, 2]), r"offsets\[0\]` is -1"),
        (lambda: je.Jagged([1, 2], [0.0, 2.0]), "`offsets` must be integers"),
        (lambda: je.Jagged([1, 2], []), "`offsets` is empty"),
        (lambda: je.Jagged([[1], [2, 3]], [0, 1]), "from_lists"),
        (lambda: je.Jagged(np.array([1, 2**32 + 3]), [0, 2]), r"values\[1\]` is 4294967299.*hash_ids"),
        (lambda: je.Jagged.from_lists([[2**32 + 3]]), "hash_ids"),
        (lambda: je.Jagged.from_lists([[2**70]]), "hash_ids"),
        (lambda: je.Jagged.from_lists([[2**63]]), "hash_ids"),
        (lambda: je.Jagged.from_lists([["tea"]]), "hash_ids"),
        (lambda: je.Jagged([1, None], [0, 2]), "got None.*none missing"),
        (lambda: jax.jit(je.Jagged.from_lists)([[1, 2], [3]]), "before jit"),
        (lambda: je.Jagged.from_padded([[1, 0]], [[True, False]]), r"mask.sum\(1\)"),
        (lambda: je.Jagged.from_lists([1, 2]), r"rows\[0\]` must be a list"),
        (lambda: je.Jagged.from_lists(ROWS, 4), "capacity=5 or more"),
        (lambda: je.Jagged.from_lists(ROWS, 2**40), "past the limit"),
        (lambda: je.Jagged.from_lists(ROWS, "auto"), '"bucket"'),
        (lambda: je.Jagged.from_lengths([1], [2, -1]), r"lengths\[1\]` is -1"),
        (lambda: je.Jagged.from_padded([[1, 2]], [3]), r"lengths\[0\]` is 3"),
        (lambda: je.Jagged.from_padded(np.array([[2**32 + 3]])), "hash_ids"),
        (lambda: je.KeyedJagged.from_dict({"a": np.array([2**32 + 3])}), "hash_ids"),
        (
            lambda: jax.jit(lambda b: je.KeyedJagged.from_dict({"a": np.array([2**32 + 3]), "b": b}))(
                jnp.ones(1, int)
            ),
            "hash_ids",
        ),
        (lambda: je.KeyedJagged.from_dict({"a": [[1]], "b": [[1], []]}), "1 rows for 'a' but 2 for 'b'"),
        (lambda: je.KeyedJagged.from_dict({}), "at least one key"),
        (lambda: je.KeyedJagged(["a", "a"], [1], [0, 1, 1]), "distinct"),
        (lambda: je.KeyedJagged(["a", "b"], [1], [0, 1]), "2 keys"),
        (lambda: je.KeyedJagged.from_dict({"a": [1]})["b"], r"keys \['a'\]"),
        (lambda: je.hash_ids([1.5], 10), "floats lose digits"),
        (lambda: je.hash_ids([1], 0), "`rows` must be at least 1"),
    ],
)
def test_bad_input_is_explained(build, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        build()


def test_repr_is_short_and_works_while_tracing():
    x = je.KeyedJagged.from_dict({"a": [range(100)] * 100})
    assert "[0, 1, 2, 3, 4, 5, ... 94 more]" in repr(x)
    assert len(repr(x)) < 400
    assert "keys=('a',)" in repr(jax.eval_shape(lambda x: x, x))


def test_hash_is_the_documented_function():
    def split_mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def digest(text):
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")

    words = [0, 2**64 - 1, 2**32 + 3, digest("thé"), digest(str(2**70))]
    assert je.hash_ids([0, -1, 2**32 + 3, "thé", 2**70], 1009).tolist() == [
        split_mix(w) % 1009 for w in words
    ]


def test_hash_ignores_the_container():
    expected = je.hash_ids([5, -6, 7], 1000).tolist()
    for dtype in (np.int8, np.int64, object):
        assert je.hash_ids(np.array([5, -6, 7], dtype), 1000).tolist() == expected
    assert je.Jagged.from_lists(je.hash_ids([[5, -6], [], [7]], 1000)).to_lists() == [
        expected[:2],
        [],
        expected[2:],
    ]
    assert je.hash_ids(np.array([["a", "b"]]), 99).tolist() == [[je.hash_ids("a", 99), je.hash_ids(b"b", 99)]]


def test_hash_spreads_ids_that_differ_in_high_bits():
    counts = np.bincount(je.hash_ids(np.arange(16_000) << 32, 16))
    assert 850 < counts.min() <= counts.max() < 1150
