"""Tables, optimizer state and ids belong to one load of one cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import apply, assert_close, assert_same_bits
from offload_cases import ADAM, TINY, ids_of, tiny, tiny_step, tiny_train, tiny_weights

import jaxembed as je
from jaxembed.offload import stamps
from jaxembed.tables.cache_slots import STAMP_SIZE, stamp_of_ids
from jaxembed.tables.layout import Layout


def copy(tree):
    return jax.tree.map(jnp.copy, tree)


@pytest.fixture
def never_ready(monkeypatch):
    """As if the step were always still running when `load` is called, as it is on a busy GPU."""
    monkeypatch.setattr(type(jnp.zeros(1)), "is_ready", lambda _: False)


def test_every_method_refuses_a_tree_that_is_out_of_date(tmp_path):
    (cache, run), (other, foreign) = tiny(), tiny()
    unused = copy(run)
    with pytest.raises(ValueError, match="latest `load`"):
        cache.flush(tiny_train(other, foreign, range(1)))  # although this cache is empty
    older = copy(run := tiny_train(cache, run, range(1)))
    run, (other, foreign) = tiny_train(cache, run, range(1, 3)), tiny()
    scaled = jax.tree.map(lambda x: x * 0.999, run[0]), run[1]
    mixed = (older[0], run[1]), (run[0], older[1]), (run[0], unused[1])
    for tree in (older, unused, tiny_train(other, foreign, range(3)), scaled, *mixed):
        for call in (
            lambda x: cache.load(x, ids_of(20)),
            lambda x: cache.assign(x, "t", [5], [[9, 9]]),
            lambda x: je.checkpoint.save(tmp_path, 0, x, cache=cache),
            cache.flush,
            cache.to_arrays,
        ):
            with pytest.raises(ValueError, match="latest `load`"):
                call(tree)
    assert_close(cache.to_arrays(tiny_train(cache, copy(run), range(3, 6)))["t"], tiny_weights(6))


def test_a_restore_takes_an_older_copy_only_if_it_needs_nothing_from_it(tmp_path):
    cache, run = tiny()
    older = copy(run := tiny_train(cache, run, range(2)))
    je.checkpoint.save(tmp_path, 2, run, cache=cache)
    run = tiny_train(cache, run, range(2, 4))
    with pytest.raises(ValueError, match="latest `load`"):
        je.checkpoint.restore(tmp_path, older, cache=cache, skip_state=["t"])
    restored = je.checkpoint.restore(tmp_path, older, cache=cache)
    with pytest.raises(ValueError, match="latest `load`"):
        cache.flush(run)
    restored = je.checkpoint.restore(tmp_path, restored, cache=cache, skip_state=["t"])
    assert_close(cache.to_arrays(tiny_train(cache, restored, range(2, 5)))["t"], tiny_weights(5))


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.usefixtures("never_ready")
def test_a_load_that_cannot_wait_does_nothing_with_an_older_copy(pin_memory, monkeypatch):
    cache, run = tiny(pin_memory=pin_memory)
    older = copy(run := tiny_train(cache, run, range(1)))
    batches = cache.prefetch([ids_of(2, 3, 4, 5), ids_of(4, 5, 6, 7), ids_of(6, 7, 8, 0)])
    run = tiny_step()(*cache.load(run, next(batches)))
    with monkeypatch.context() as patch:
        patch.setattr(stamps.Checker, "judge", lambda *_: pytest.fail("`load` waited for the step"))
        (tables, _), ids = cache.load(older, next(batches))
    for stack in (tables.stacks[0], run[0].stacks[0]):
        assert (stamp_of_ids(ids, tables.layout) != stamp_of_stack(tables.layout, 0, stack)).any()
    with pytest.raises(ValueError, match="The last `load` did nothing"):
        cache.load(run, next(batches))
    assert_close(cache.to_arrays(tiny_train(cache, run, range(2, 6)))["t"], tiny_weights(6))


def test_a_load_in_the_middle_of_a_save_fails_the_save(tmp_path, monkeypatch):
    cache, run = tiny()
    run, flush = tiny_train(cache, run, range(1)), cache.flush
    monkeypatch.setattr(cache, "flush", lambda tree: (flush(tree), cache.load(copy(tree), ids_of(9))))
    with pytest.raises(RuntimeError, match="Save between steps"):
        je.checkpoint.save(tmp_path, 1, run, cache=cache)


def gradient_of(run, ids):
    return jax.jit(je.value_and_grad(lambda tables, ids: je.lookup(tables, ids).sum()))(run[0], ids)[1]


def applying(implementation=None):
    return jax.jit(functools.partial(apply, je.fused(ADAM, implementation=implementation)))


def with_an_old_gradient(cache, run):
    run, ids = cache.load(run, ids_of(0))
    gradient = copy(gradient_of(run, ids))
    return cache.load(run, ids_of(1))[0], gradient


def test_ids_of_an_earlier_load_are_a_fault(implementation):
    cache, run = tiny()
    run, ids = cache.load(run, ids_of(0, 1, 2, 3))
    older, ids = copy((run, ids))
    run, newer = cache.load(run, ids_of(10, 11, 12, 13))
    for tables, batch in ((run[0], ids), (older[0], newer)):
        for lookup in (je.lookup, je.lookup_sequence):
            lookup = functools.partial(lookup, implementation=implementation)
            with pytest.raises(ValueError, match="different calls of TableCache"):
                lookup(tables, batch)
            assert np.isnan(jax.tree.leaves(jax.jit(lookup)(tables, batch))[0]).all()
    assert_same_bits(tiny_step(donate=False)(run, ids), run)


def test_a_stale_gradient_is_reported_once_and_costs_nothing(tmp_path, implementation):
    (cache, run), step = tiny(directory=tmp_path), applying(implementation)
    run = tiny_train(cache, run, range(2))
    for call in (cache.flush, lambda x: cache.load(x, ids_of(0))):
        run, gradient = with_an_old_gradient(cache, run)
        with pytest.raises(ValueError, match="was not applied"):
            apply(je.fused(ADAM), *run, gradient)
        run = step(*run, gradient)
        with pytest.raises(ValueError, match=r"was not applied.*load the microbatches together"):
            call(run)
        cache.flush(run)
    run, gradient = with_an_old_gradient(cache, tiny_train(cache, run, range(2, 4)))
    run = step(*run, gradient)
    with pytest.raises(ValueError, match="was not applied"):
        cache.close()
    cache, run = tiny(None, directory=tmp_path, existing="open")
    assert_close(cache.to_arrays(run)["t"], tiny_weights(4))


def test_gradients_of_two_loads_cannot_be_added():
    cache, run = tiny()
    run, old = with_an_old_gradient(cache, run)
    run, ids = cache.load(run, ids_of(2))
    new = gradient_of(run, ids)
    with pytest.raises(ValueError, match="load the microbatches together"):
        je.optim.mean_gradient([new, old])
    for pair in ([new, old], [old, new]):
        with pytest.raises(ValueError, match="was not applied"):
            cache.flush(applying()(*run, jax.jit(je.optim.mean_gradient)(pair)))
        run, ids = cache.load(run, ids_of(2))
        new = gradient_of(run, ids)
    assert_close(cache.to_arrays(run)["t"], tiny_weights(0))


def test_a_lookup_in_a_branch_that_is_not_taken_leaves_the_gradient_current():
    cache, run = tiny()
    run, ids = cache.load(run, ids_of(0, 1, 2, 3))

    def loss(tables, ids, choice):
        squares = jnp.square(je.lookup(tables, ids) - 1).sum()
        return squares + jax.lax.cond(choice, lambda: je.lookup(tables, ids).sum(), lambda: 0.0)

    run = applying()(*run, jax.jit(je.value_and_grad(loss))(run[0], ids, False)[1])
    assert_close(cache.to_arrays(run)["t"], tiny_weights(1))


@pytest.mark.usefixtures("never_ready")
def test_a_load_that_cannot_wait_leaves_a_stale_gradient_to_the_next_call():
    cache, run = tiny()
    run, gradient = with_an_old_gradient(cache, run)
    for at, ids in enumerate(cache.prefetch([ids_of(0, 1, 2, 3), ids_of(2, 3, 4, 5)])):
        run = tiny_step()(*cache.load(run, ids))
        run = applying()(*run, gradient) if at == 0 else run
    with pytest.raises(ValueError, match="was not applied"):
        cache.flush(run)
    assert_close(cache.to_arrays(run)["t"], tiny_weights(2))


def test_ids_and_stacks_share_a_stamp_that_no_other_load_has():
    specs = [je.TableSpec("s", 40, 2), je.TableSpec("small", 4, 2), *TINY]
    options = {"rule": je.optim.per_table({"s": None}, je.optim.sgd(0.1)), "resident": ["small"]}
    cache, seen = je.TableCache(specs, jax.random.key(0), dtype="bfloat16", fraction=0.1, **options), set()
    tables = cache.create_tables()
    layout, stacked = tables.layout, jax.tree.map(lambda x: jnp.stack([x] * 3), ids_of(1))
    cache._slot_map = cache._slot_map._replace(batch=jnp.int32(2**16 - 3))
    for _ in range(4):
        tables, (ids, several) = cache.load(tables, (ids_of(2), stacked))
        stamp = stamp_of_ids(ids, layout)
        assert (stamp.dtype, stamp_of_ids(several, layout).shape) == (jnp.int32, (3, STAMP_SIZE))
        found = [stamp_of_stack(layout, at, x) for at, x in enumerate(tables.stacks)]
        assert found[1] is None
        assert_same_bits([found[0], stamp_of_ids(several, layout)[2]], [stamp] * 2)
        seen.add(tuple(stamp.tolist()))
    assert len(seen) == 4
    assert stamp_of_ids(ids_of(2), layout) is stamp_of_ids(ids, Layout.build(TINY, None)) is None


def test_a_batch_has_a_stamp_for_each_cache():
    caches = [
        je.TableCache([je.TableSpec(x, 40, 2)], jax.random.key(0), rule=None, fraction=0.1) for x in "st"
    ]
    tree, ids = [x.create_tables() for x in caches], je.KeyedJagged.from_dict({"s": [20], "t": [30]})
    for cache in caches:
        tree, ids = cache.load(tree, ids)
    for tables in tree:
        assert_same_bits(stamp_of_ids(ids, tables.layout), stamp_of_stack(tables.layout, 0, tables.stacks[0]))


def test_padding_bad_ids_and_overflowed_offsets_reach_the_lookup():
    cache, (tables, _) = tiny(None)
    ids = je.KeyedJagged.tree_unflatten(("t",), (jnp.array([-1, -2, 40, 39]), jnp.array([0, 2, 9])))
    _, slots = cache.load(tables, ids)
    assert (slots.slots[0][0].tolist(), slots.offsets.tolist()) == ([-1, -1, -1, 0], [0, 2, 9])


def stamp_of_stack(layout, at, stack):
    return layout.id_map.stamp(layout, [stack if x == at else None for x in range(len(layout.shapes))])
