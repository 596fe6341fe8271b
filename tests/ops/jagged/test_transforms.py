"""The jagged ops under JAX's transformations, their costs in XLA, and their error messages."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from jax import lax

import jaxembed as je
from jaxembed import ops

VALUES = np.random.default_rng(0).standard_normal((2, 6, 3), "f") / 2
OFFSETS = np.array([[0, 2, 5], [1, 1, 6]], np.int32)


def chain(values, offsets, implementation):
    """A loss that passes through every kind of derivative rule."""
    x, how = je.Jagged(values, offsets, padded=True), {"implementation": implementation}
    x = ops.jagged_attention(x, x, x, 4, causal=True, **how)
    x = ops.array_jagged_bmm_jagged_out(ops.jagged_jagged_bmm_jagged_out(x, x, 4, 26, **how), x, 4, **how)
    x = ops.jagged_dense_bmm(ops.jagged_softmax(x, **how), ops.jagged_jagged_bmm(x, x, **how), **how)
    x = ops.jagged_dense_elementwise_mul(x, ops.jagged_to_padded_dense(x, 3, **how), truncate=True, **how)
    return ops.jagged_max(ops.jagged_index_select(x, [1, 1], 10, **how), **how).sum()


@pytest.fixture(scope="module")
def expected():
    gradient = jax.jit(jax.grad(lambda *x: chain(*x, "xla")))
    return np.stack([gradient(*x) for x in zip(VALUES, OFFSETS, strict=True)])


@pytest.mark.parametrize("transform", ["vmap", "scan of checkpoint", "shard_map"])
def test_transformations(implementation, transform, expected):
    def one(values, offsets):
        return chain(values, offsets, implementation)

    def total(values):
        if transform == "vmap":
            return jax.vmap(one)(values, OFFSETS).sum()
        if transform == "scan of checkpoint":
            return lax.map(lambda x: jax.checkpoint(one)(*x), (values, OFFSETS)).sum()
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        local = jax.shard_map(
            lambda *x: lax.map(lambda row: one(*row), x), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
        )
        return local(values, OFFSETS).sum()

    assert np.isfinite(expected).all()
    assert_close(jax.jit(jax.grad(total))(VALUES), expected, 1e-4)


def test_matmuls_have_second_derivatives(implementation):
    def ours(values):
        x, how = je.Jagged(values, [0, 6]), {"implementation": implementation}
        y = ops.array_jagged_bmm_jagged_out(
            ops.jagged_jagged_bmm_jagged_out(x, x, None, 36, **how), x, None, **how
        )
        return ops.jagged_sum(ops.jagged_dense_bmm(y, ops.jagged_jagged_bmm(x, x, **how), **how), **how).sum()

    def second(loss):
        return jax.jit(jax.grad(lambda x: (jax.grad(loss)(x) * VALUES[1]).sum()))(VALUES[0])

    assert_close(second(ours), second(lambda x: (x @ x.T @ x @ (x.T @ x)).sum()), 1e-4)


def test_precision_is_read_when_the_op_is_called():
    def traced(default, **options):
        with jax.default_matmul_precision(default):
            x = je.Jagged(VALUES[0], OFFSETS[0], padded=True)
            return jax.jit(lambda x: ops.jagged_jagged_bmm(x, x, implementation="xla", **options)).trace(x)

    assert "HIGHEST" in traced("float32").lower().as_text()
    assert "HIGHEST" not in traced("default").lower().as_text()
    assert "HIGHEST" in traced("default", precision=lax.Precision.HIGHEST).lower().as_text()


def pairwise(x, implementation="xla"):
    def loss(values):
        y = je.Jagged(values, x.offsets)
        return ops.jagged_attention(y, y, y, None, implementation=implementation).values.sum()

    return jax.grad(loss)(x.values)


def test_xla_attention_costs_follow_the_lengths():
    capacity, rows = 16384, 256
    batches = [
        je.Jagged.from_lengths(jnp.ones((capacity, 8)), [n] + [8] * (rows - 1), capacity) for n in (8, 4096)
    ]
    short, long = jax.device_put(batches, jax.devices("cpu")[0])  # other tests' kernels would delay a GPU
    compiled = jax.jit(pairwise).lower(short).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096**2  # a quarter of the long row's scores

    def seconds(x):
        start = time.perf_counter()
        jax.block_until_ready(compiled(x))
        return time.perf_counter() - start

    assert min(seconds(short) for _ in range(4)) < seconds(long) / 4


def test_a_small_max_length_needs_no_more_memory():
    def scratch(max_length):
        x = jax.eval_shape(lambda: je.Jagged(jnp.ones((8192, 64)), jnp.arange(33)))
        function = jax.jit(lambda x: ops.jagged_jagged_bmm(x, x, max_length, implementation="xla"))
        return function.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(1) <= scratch(None)


def test_naming_xla_keeps_kernels_out_of_gradients_too():
    def loss(values):
        blocks = ops.jagged_self_substraction_jagged_out(
            je.Jagged(values, [0, 3]), None, 4, implementation="xla"
        )
        return ops.jagged_dense_elementwise_mul_jagged_out(
            blocks, values[None], 1, implementation="xla"
        ).values.sum()

    lowered = jax.jit(jax.grad(loss)).trace(jnp.ones(3)).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()


def split_values():
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    return je.Jagged(jax.device_put(X.values, jax.NamedSharding(mesh, jax.P("x"))), X.offsets)


def keyed(*keys):
    return je.KeyedJagged(keys, IDS.values, IDS.offsets)


X = je.Jagged.from_lengths(np.ones((3, 2), "f"), [1, 2])
OTHER = je.Jagged.from_lengths(np.ones((3, 2), "f"), [2, 1])
IDS = je.Jagged.from_lists([[1], [2, 3]])
HEADS = je.Jagged(np.ones((3, 3, 2), "f"), X.offsets), je.Jagged(np.ones((3, 2, 2), "f"), X.offsets)
MISTAKES = {
    "inside jax.shard_map": lambda: ops.jagged_sum(split_values()),
    "pack both in one order": lambda: ops.keyed_jagged_index_select_dim1(
        keyed("a", "b"), [0], keyed("b", "a")
    ),
    "int32 with uint32 would wrap": lambda: ops.dense_jagged_cat_jagged_out(
        [0], je.Jagged(np.uint32([1]), [0, 1])
    ),
    "real and imaginary parts": lambda: ops.jagged_mean(je.Jagged(np.complex64([1j]), [0, 1])),
    "`transpose` must be known while tracing": lambda: jax.jit(
        lambda t: ops.jagged2_softmax(je.Jagged([1.0], [0, 1]), transpose=t)
    )(True),
    "which does not match the other arguments; make it .2, 5, 1.": lambda: ops.jagged_dense_flash_attention(
        X, np.ones((2, 2, 1)), X, np.ones((2, 3, 1)), 5
    ),
    r"`x` must be a Jagged, but got \w+; pass Jagged": lambda: ops.jagged_softmax(X.values),
    r"got a KeyedJagged. Pass one key's rows": lambda: ops.jagged_sum(je.KeyedJagged.from_dict({"a": IDS})),
    "`x` must hold floats, but has dtype int32": lambda: ops.jagged_softmax(IDS),
    "`max_length` must be at least 0": lambda: ops.jagged_softmax(X, -1),
    "`max_length` must be an int, but got None": lambda: ops.jagged_to_padded_dense(X, None),
    "`max_length` must be known while tracing": lambda: jax.jit(ops.jagged_to_padded_dense)(X, 3),
    "`padding_value` is -inf, which int32 cannot hold": lambda: ops.jagged_to_padded_dense(IDS, 2, -np.inf),
    "pass one length per level": lambda: ops.jagged_to_padded_dense(X, (2, 2)),
    "`outer_offsets` must be a list of arrays": lambda: ops.jagged_to_padded_dense(
        X, (2, 2), outer_offsets=[0, 2]
    ),
    "ends at 3, but the next level has 2": lambda: ops.jagged_to_padded_dense(
        X, (2, 2), outer_offsets=[[0, 3]]
    ),
    "pass the outer levels as `outer_offsets`": lambda: ops.dense_to_jagged(
        np.ones((1, 2, 2)), [[0, 2], [0, 1, 3]]
    ),
    r"offsets\[2\] is 2 after 3": lambda: ops.dense_to_jagged(np.ones((3, 3)), [0, 3, 2, 5]),
    "`capacity` is None, but under jit": lambda: jax.jit(ops.dense_to_jagged)(np.ones((2, 2)), X.offsets),
    "`capacity` is 'bucket', but under jit": lambda: jax.jit(lambda n: ops.repeat_arange(n, "bucket"))(
        X.lengths
    ),
    r"`dense` has shape \(2, 3, 4\).*make it \[2, 2, m\]": lambda: ops.jagged_dense_bmm(
        X, np.ones((2, 3, 4))
    ),
    r"`y.offsets\[1\]` is 2, but that of `x` is 1": lambda: ops.jagged_jagged_bmm(X, OTHER),
    "`precision` must be as for": lambda: ops.jagged_jagged_bmm(X, X, precision="best"),
    "`implementation` must be one of": lambda: ops.jagged_jagged_bmm(X, X, 0, implementation="cuda"),
    "Row 1 of `blocks` has 2 values, which is not a square": lambda: ops.jagged2_to_padded_dense(IDS, 2),
    "Row 0 of `blocks` has 1 values, but": lambda: ops.array_jagged_bmm_jagged_out(
        je.Jagged(X.values[:, 0], X.offsets), OTHER, 4
    ),
    "`q` has 3 heads, which cannot share the 2": lambda: ops.jagged_attention(*HEADS, HEADS[1], 4),
    "divides by it; pass an int": lambda: ops.jagged_attention(X, X, X, None, activation="silu"),
    "`activation` must be": lambda: ops.jagged_attention(X, X, X, 4, activation="relu"),
    "Multiply `q` by it": lambda: jax.jit(lambda s: ops.jagged_attention(X, X, X, 4, scale=s))(1.0),
    "padded arrays for attention": lambda: jax.eval_shape(
        jax.grad(lambda v: pairwise(je.Jagged(v, X.offsets)).sum()), X.values
    ),
    r"`indices\[1\]` is 2, but there are 2 rows": lambda: ops.jagged_index_select(X, [0, 2]),
    "`mask` must hold booleans": lambda: ops.masked_select_jagged_1d(IDS, IDS.values),
    r"`num_targets\[0\]` is -1": lambda: ops.get_source_mask([1], [-1]),
    "`groups` has 1 labels, but `ids` has 2": lambda: ops.jagged_unique_indices(IDS, ["a"]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_cure(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
