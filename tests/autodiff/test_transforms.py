"""Gradients under JAX's transformations, against `jax.grad` of a lookup by one-hot matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import apply, assert_close, densified
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxembed as je

rng = np.random.default_rng(0)
ARRAYS = {"t": rng.standard_normal((9, 3)).astype("f"), "u": rng.standard_normal((9, 3)).astype("f")}
WEIGHTS = rng.standard_normal(6).astype("f")
IDS = rng.integers(0, 9, (4, 6)).astype(np.int32)
OFFSETS = np.array([0, 2, 2, 5], np.int32)
MEMBERSHIP = (OFFSETS[:-1, None] <= np.arange(6)) & (np.arange(6) < OFFSETS[1:, None])


def params():
    return {name: je.Tables.from_arrays({name: array}) for name, array in ARRAYS.items()} | {
        "w": jnp.asarray(WEIGHTS)
    }


def reference(tables, ids, weights=None):
    members = jnp.asarray(MEMBERSHIP, jnp.float32) * (1.0 if weights is None else weights[None])
    return jnp.sin(members @ jax.nn.one_hot(ids, 9) @ tables.stacks[0]).sum()


def ours(implementation, tables, ids, weights=None):
    return jnp.sin(
        je.lookup(tables, je.Jagged(ids, OFFSETS, padded=True), weights, implementation=implementation)
    ).sum()


def mesh():
    return jax.make_mesh((min(jax.device_count(), 4),), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


def twice(f, p):
    return f(p["t"], IDS[0], p["w"]) * f(p["t"], IDS[1], p["w"]) + f(p["u"], IDS[2], p["w"])


def closure(f, p):
    g = jax.jit(lambda ids: f(p["t"], ids))
    return g(IDS[0]) * g(IDS[1]) + g(IDS[2])


def scanned(f, p):
    return lax.scan(lambda total, ids: (total * f(p["t"], ids, p["w"]) + 1, None), 1.0, IDS[:3])[0]


def sharded(f, p, spec, check_vma=True):
    def shard(tables, weights, ids):
        return jax.vmap(lambda row: f(tables, row, weights))(ids)

    mapped = jax.shard_map(shard, mesh=mesh(), in_specs=(P(), P(), spec), out_specs=spec, check_vma=check_vma)
    return mapped(p["t"], p["w"], IDS).sum()


def branches(f, p, choice):
    return lax.cond(choice, lambda: f(p["t"], IDS[0]), lambda: 2 * f(p["t"], IDS[1], p["w"]))


LOSSES = {
    "twice": twice,
    "weighted and not": lambda f, p: f(p["t"], IDS[0]) * f(p["t"], IDS[1], p["w"]),
    "one jit twice": lambda f, p: twice(jax.jit(f), p),
    "one jit closure thrice": closure,
    "one checkpoint twice": lambda f, p: twice(jax.checkpoint(f), p),
    "scan": scanned,
    "one scan twice": lambda f, p: (g := jax.jit(functools.partial(scanned, f)))(p) * g(p),
    "scan carrying tables": lambda f, p: lax.scan(lambda t, ids: (t, f(t, ids)), p["t"], IDS[:2])[1].sum(),
    "vmap of ids": lambda f, p: jax.vmap(lambda ids: f(p["t"], ids))(IDS).prod(),
    "vmap of weights": lambda f, p: jax.vmap(lambda s: f(p["t"], IDS[0], s * p["w"]))(p["w"][:2]).sum(),
    "vmap of neither": lambda f, p: jax.vmap(lambda s: s * jax.jit(f)(p["t"], IDS[0]))(p["w"][:3]).sum(),
    "vmap of vmap": lambda f, p: jax.vmap(lambda i: jax.vmap(lambda s: s * f(p["t"], i))(p["w"][:2]))(
        IDS[:2]
    ).sum(),
    "cond": lambda f, p: branches(f, p, p["w"][0] > 0),
    "vmap of cond": lambda f, p: jax.vmap(lambda c: branches(f, p, c))(jnp.array([True, False, False])).sum(),
    "stop_gradient": lambda f, p: f(lax.stop_gradient(p["t"]), IDS[0], p["w"]) + f(p["t"], IDS[1]),
    "second order": lambda f, p: (jax.grad(lambda w: f(p["t"], IDS[0], w))(p["w"]) ** 2).sum(),
    "shard_map": lambda f, p: sharded(f, p, P("x")),
    "shard_map replicated": lambda f, p: sharded(f, p, P()),
    "shard_map unchecked": lambda f, p: sharded(f, p, P("x"), check_vma=False),
    "no lookup": lambda f, p: p["w"].sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_sparse_gradient(implementation, name):
    expected = jax.jit(jax.value_and_grad(functools.partial(LOSSES[name], reference)))(params())
    loss = functools.partial(LOSSES[name], functools.partial(ours, implementation))
    assert_close(jax.jit(lambda p: densified(je.value_and_grad(loss)(p)))(params()), expected, 2e-4)


@pytest.mark.parametrize("name", ["one jit twice", "scan", "vmap of ids", "second order", "shard_map"])
def test_plain_grad_is_dense_and_right(implementation, name):
    expected = jax.jit(jax.grad(functools.partial(LOSSES[name], reference)))(params())
    loss = functools.partial(LOSSES[name], functools.partial(ours, implementation))
    assert_close(jax.jit(jax.grad(loss))(params()), expected, 2e-4)


@pytest.mark.parametrize("name", ["twice", "one jit twice"])
def test_without_jit(implementation, name):
    expected = jax.value_and_grad(functools.partial(LOSSES[name], reference))(params())
    loss = functools.partial(LOSSES[name], functools.partial(ours, implementation))
    for _ in range(2):  # the second call meets warm caches
        assert_close(densified(je.value_and_grad(loss)(params())), expected, 2e-4)


def sgd_step(f, value_and_grad, tx, p, ids):
    _, grads = value_and_grad(lambda p: sum(f(p["t"], row, p["w"]) for row in ids))(p)
    return apply(tx, p, tx.init(p), grads)[0]


@pytest.fixture
def steps(implementation):
    tx = je.optimizer(optax.sgd(0.5), optax.sgd(0.5), implementation=implementation)
    return (
        functools.partial(sgd_step, functools.partial(ours, implementation), je.value_and_grad, tx),
        functools.partial(sgd_step, reference, jax.value_and_grad, optax.sgd(0.5)),
    )


def test_a_step_under_vmap_trains_an_ensemble(steps):
    ensemble = jax.tree.map(lambda x: jnp.stack([x, -2 * x]), params())
    assert_close(*(jax.jit(jax.vmap(step))(ensemble, IDS[:2, None]) for step in steps), 2e-4)


def test_steps_under_scan(steps):
    def train(step):
        return jax.jit(lambda p: lax.scan(lambda p, ids: (step(p, ids), None), p, IDS[:3, None])[0])(params())

    assert_close(*map(train, steps), 2e-4)


def test_a_data_parallel_step_inside_shard_map(steps):
    mapped = jax.shard_map(steps[0], mesh=mesh(), in_specs=(P(), P("x")), out_specs=P())
    assert_close(jax.jit(mapped)(params(), IDS), jax.jit(steps[1])(params(), IDS), 2e-4)


def test_unused_weight_gradient_is_not_computed(implementation):
    def program(loss):
        return str(jax.make_jaxpr(je.value_and_grad(loss))(params()))

    assert "call=dots" in program(lambda p: ours(implementation, p["t"], IDS[0], p["w"]))
    assert "call=dots" not in program(lambda p: ours(implementation, p["t"], IDS[0], WEIGHTS))
