"""The XLA versions choose their algorithms by the platform being lowered for, whatever the host has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxembed as je
from jaxembed.ops import segments
from jaxembed.ops.jagged import layout

IDS, DIM = 4096, 64
OFFSETS = np.array([1, 1, 3, 3, 4, 6], np.int32)


def lowered_for_each_platform(function, *arguments):
    """Lowers one trace, so that a choice made while tracing would show as the same text twice."""
    traced = jax.jit(function).trace(*arguments)
    return [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda", "tpu")]


def test_only_a_cpu_finds_rows_by_counting():
    texts = lowered_for_each_platform(lambda x: layout.locate(x, 7), OFFSETS)
    assert [("scatter" in text, "searchsorted" in text) for text in texts] == [
        (True, False),
        (False, True),
        (False, True),
    ]


def test_only_a_gpu_sums_segments_by_scanning():
    texts = lowered_for_each_platform(lambda *x: segments.segment_sum(*x, 7), np.ones(6, "f"), OFFSETS)
    assert ["stablehlo.while" in text for text in texts] == [False, True, False]


def pool(tables, ids):
    return je.lookup(tables, ids, implementation="xla")


def update(tables, ids):
    return je.SparseGrad.from_cotangent(tables, ids, jnp.ones((2, DIM))).to_dense(implementation="xla")


@pytest.mark.filterwarnings("ignore:.*jaxembed:RuntimeWarning")
@pytest.mark.parametrize("function", [pool, update])
def test_only_a_cpu_takes_long_lists_in_chunks(function):
    tables = je.Tables.from_arrays({"t": np.ones((5, DIM), "f")})
    ids = je.Jagged.from_lengths(np.zeros(IDS, int), [IDS // 2] * 2)
    texts = lowered_for_each_platform(function, tables, ids)
    assert [f"tensor<{IDS}x{DIM}xf32>" in text for text in texts] == [False, True, True]


@pytest.mark.parametrize("offsets", [OFFSETS, OFFSETS[:2], OFFSETS[:1]])
@pytest.mark.parametrize("branch", ["cpu", "default"])
def test_both_ways_to_find_rows_agree_with_numpy(monkeypatch, branch, offsets):
    monkeypatch.setattr(lax, "platform_dependent", lambda **branches: branches[branch]())
    row = layout.locate.__wrapped__(jnp.asarray(offsets), 7).row
    np.testing.assert_array_equal(row, np.searchsorted(offsets[1:-1], np.arange(7), side="right"))


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("capacity", [0, 4])
def test_the_branches_have_one_type_under_shard_map(rows, capacity):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    offsets = np.tile(np.arange(rows + 1, dtype=np.int32), 2)
    locate = jax.shard_map(
        lambda x: layout.locate(x, capacity).inside, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    assert jax.jit(locate)(offsets).tolist() == [at < rows for at in range(capacity)] * 2
