"""Large arrays pass through the host in windows, and a save can overlap training."""

import json
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_cases import two_tables, with_state
from helpers import assert_same_bits, run_python
from sharding_cases import cpu_mesh

import jaxembed as je
from jaxembed import checkpoint
from jaxembed.checkpoint import restore, save, shards, streaming
from jaxembed.host import memory


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "WINDOW", 40)


def random_bits(shape, dtype):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.int8])
def test_any_array_moves_between_any_places_with_the_same_bits(tmp_path, dtype):
    mesh, values = cpu_mesh(4), random_bits((44, 4), dtype)
    spread = [
        jax.NamedSharding(mesh, x) for x in (jax.P(mesh.axis_names), jax.P(None, mesh.axis_names), jax.P())
    ]
    arrays = [values, jnp.asarray(values), *(jax.device_put(values, x) for x in spread)]
    with jax.set_mesh(mesh):
        save(tmp_path, 0, arrays)
        for target in (arrays[1:] + arrays[:1], arrays[2:] + arrays[:2]):
            restored = restore(tmp_path, target)
            assert_same_bits(restored, [values] * len(arrays))
            assert [getattr(x, "sharding", None) for x in restored[:3]] == [x.sharding for x in target[:3]]


def test_tables_in_chunks_may_be_reordered_skipped_and_quantized(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxembed.checkpoint.small._WINDOWS", 0)

    def trees(plus, order):
        tables = two_tables(plus, order=order)
        return with_state(tables) | {"served": tables.quantize("int4", keep={"user": np.arange(6) != 2})}

    saved, target = trees(0, ("user", "item")), trees(50, ("item", "user"))
    save(tmp_path, 0, saved)
    for skipped in ([], ["item"]):
        restored = restore(tmp_path, target, skip_tables=skipped)
        for name in ("user", "item"):
            found, expected = (
                [
                    x["tables"].to_arrays()[name],
                    x["served"].to_arrays()[name],
                    je.optim.state_by_table(x)[name],
                ]
                for x in (restored, target if name in skipped else saved)
            )
            assert_same_bits(found, expected)
    checkpoint.save_safetensors(tmp_path / "served", saved["served"])
    assert_same_bits(checkpoint.load_safetensors(tmp_path / "served"), saved["served"])


@pytest.fixture
def held_up(monkeypatch):
    """Writing waits for this event."""
    go, write = threading.Event(), shards.write
    monkeypatch.setattr(shards, "write", lambda *x: go.wait(60) and write(*x))
    yield go
    go.set()


def test_a_background_save_holds_the_values_of_its_call(tmp_path, held_up):
    tree = {
        "tables": two_tables(),
        "large": np.arange(99.0),
        "on_device": jnp.arange(99.0),
        "small": np.ones(1),
    }
    expected = jax.tree.map(np.array, tree)
    save(tmp_path, 1, tree, background=True)
    donated = [tree["tables"], tree["on_device"]]
    jax.block_until_ready(jax.jit(lambda x: jax.tree.map(jnp.negative, x), donate_argnums=0)(donated))
    assert all(x.is_deleted() for x in jax.tree.leaves(donated))
    tree["large"][:] = tree["small"][:] = 0
    assert not (tmp_path / "step_1").exists()
    threading.Timer(0.1, held_up.set).start()
    save(tmp_path, 2, {"n": 2})
    assert_same_bits(restore(tmp_path, expected, step=1), expected)


def test_a_background_save_takes_offloaded_tables_whole(tmp_path, held_up):
    specs, rows = [je.TableSpec("t", 50, 2)], np.arange(100, dtype="f").reshape(50, 2)
    with je.TableCache(specs, jax.random.key(0), rule=None, fraction=0.1) as cache:
        cache.assign(tables := cache.create_tables(), "t", np.arange(50), rows)
        save(tmp_path, 1, tables, cache=cache, background=True)
        cache.assign(tables, "t", np.arange(50), -rows)
    held_up.set()
    assert_same_bits(restore(tmp_path, je.Tables.from_arrays({"t": 0 * rows})), [rows])


@pytest.mark.parametrize(
    "call",
    [lambda _: checkpoint.wait(), checkpoint.latest_step, lambda x: save(x, 3, 3), lambda x: restore(x, 0)],
)
def test_a_background_saves_error_comes_from_the_next_call(tmp_path, monkeypatch, call):
    def no_space(_):
        raise OSError("No space left on device")

    save(tmp_path, 1, 1)
    with pytest.raises(ValueError, match="already has step 1"):
        save(tmp_path, 1, 1, background=True)
    monkeypatch.setattr(shards, "_sync", no_space)
    save(tmp_path, 2, 2, keep=1, background=True)
    with pytest.raises(OSError, match=r"(?s)No space.*saving step 2 .* in the background"):
        call(tmp_path)
    assert (os.listdir(tmp_path), restore(tmp_path, 0)) == (["step_1"], 1)


def test_a_background_save_needs_room_for_its_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda: 2**29 + 3999)
    with pytest.raises(MemoryError, match=r"`background=True` needs .* Save without it"):
        save(tmp_path, 1, np.zeros(1000, "f"), background=True)
    assert not os.listdir(tmp_path)
    save(tmp_path, 1, np.zeros(999, "f"), background=True)
    assert checkpoint.latest_step(tmp_path) == 1


MEASURE = """
import json, sys, threading, time, jax, jax.numpy as jnp, psutil, jaxembed as je
from jaxembed import checkpoint

def extra(call):
    before = peak = psutil.Process().memory_info().rss
    results = []
    (thread := threading.Thread(target=lambda: results.append(jax.block_until_ready(call())))).start()
    while thread.is_alive():
        peak = max(peak, psutil.Process().memory_info().rss)
        time.sleep(0.002)
    return (peak - before - sum(x.nbytes for x in jax.tree.leaves(results[0]))) / 2**20

def measure(folder, rows):
    tables = jax.block_until_ready(jax.jit(lambda: je.Tables.from_arrays({"t": jnp.ones((rows, 128))}))())
    return [
        extra(lambda: checkpoint.save(folder, 1, tables)),
        extra(lambda: checkpoint.restore(folder, tables)),
        extra(lambda: checkpoint.save_safetensors(f"{folder}/tables", tables)),
        extra(lambda: checkpoint.load_safetensors(f"{folder}/tables")),
    ]

checkpoint.streaming.WINDOW = 2**20
measure(f"{sys.argv[1]}/warm", 2**12 + 1024)
print(json.dumps(measure(f"{sys.argv[1]}/large", 2**18)))

write = checkpoint.shards.write
checkpoint.shards.write = lambda *x: time.sleep(0.5) or write(*x)  # until Python has begun to exit
checkpoint.save(sys.argv[1], 5, {"n": 5}, background=True)
"""


def test_a_table_of_128_mib_takes_little_memory_and_exit_waits_for_a_save(tmp_path):
    extra = json.loads(run_python("-c", MEASURE, tmp_path, JAX_PLATFORMS="cpu").stdout)
    assert max(extra) < 40  # MiB
    assert restore(tmp_path, {"n": 0}) == {"n": 5}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("root", ["/", "/slurm"])
def test_the_limit_of_an_outer_cgroup_counts(tmp_path, monkeypatch, version, root):
    limit, usage, total = [("limit_in_bytes", "usage_in_bytes", "total_"), ("max", "current", "")][
        version - 1
    ]
    kind = ["cgroup", "cgroup2"][version - 1]
    job = tmp_path / "mount" / os.path.relpath("/slurm/job_7", root)
    (job / "step_0/task_0").mkdir(parents=True)
    files = {
        tmp_path / "cgroup": f"3:cpu:/other\n{['4:memory', '0:'][version - 1]}:/slurm/job_7/step_0/task_0\n",
        tmp_path / "mountinfo": "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"40 36 0:36 {root} {tmp_path}/mount rw shared:9 - {kind} none rw,memory\n",
        job / f"step_0/task_0/memory.{limit}": [str(2**63 - 4096), "max"][version - 1],
        job / f"memory.{limit}": "1000000\n",
        job / f"memory.{usage}": "700000\n",
        job / "memory.stat": f"{total}active_file 100000\n{total}inactive_file 200000\n",
    }
    for path, text in files.items():
        path.write_text(text)
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    assert (memory.total_bytes(), memory.spare_bytes()) == (1_000_000, 600_000)
