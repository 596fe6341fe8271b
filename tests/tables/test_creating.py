"""The programs that create stacks are compiled on threads."""

import jax

import jaxembed as je


def test_tables_made_on_threads_follow_the_callers_settings():
    specs, device = [je.TableSpec("a", 3, 1), je.TableSpec("b", 2, 2)], jax.devices("cpu")[-1]
    with jax.default_device(device), jax.threefry_partitionable(False):
        key = jax.random.key(0)
        tables, alone = je.Tables.create(specs, key), je.Tables.create(specs[1:], key)
    assert [(x.device, x.committed) for x in tables.stacks] == [(device, False)] * 2
    assert tables.stacks[1].tolist() == alone.stacks[0].tolist()
    assert not jax.config.jax_threefry_gpu_kernel_lowering
