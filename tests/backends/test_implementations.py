"""Choosing an implementation, and compiling the kernels for an H100 without one."""

import importlib.util
import json
import pathlib
import re
import subprocess
import sys
import types
import warnings

import jax
import numpy as np
import pytest
from helpers import ROOT, column, explicit_step, run_python

import jaxembed as je
from jaxembed.backends import dispatch, registry

IDS = je.Jagged.from_lists([[0, 1]])
TABLE_KERNELS = {
    "pool_bags",
    "join_pieces",
    "screen_ids",
    "mark_positions",
    "locate_entries",
    "gather_rows",
    "dot_rows",
    "partition_work",
    "update_chunks",
    "fold_heads",
    "finish_runs",
}
TRITON_TABLE_KERNELS = TABLE_KERNELS | {"count_digits", "scan_counts", "scatter_entries"}
OTHER_KERNELS = {
    "pad_rows",
    "unpad_rows",
    "reduce_rows",
    "normalise_rows",
    "normalise_blocks",
    "fill_blocks",
    "multiply_by_dense",
    "multiply_into_dense",
    "multiply_by_blocks",
    "multiply_into_blocks",
    "attend_forward",
    "attend_to_queries",
    "attend_to_keys",
    "encode_groups",
    "decode_groups",
    "encode_rows",
    "decode_rows",
    "copy_runs",
    "interleave_firsts",
    "count_buckets",
    "move_to_buckets",
    "measure_bags",
    "route_ids",
    "add_up_lengths",
    "search_buckets",
    "stamp_entries",
    "list_marks",
    "claim_slots",
    "link_keys",
    "count_lower_keys",
    "rank_rows",
    "write_entries",
    "sum_chunks",
}
KERNELS_WITH_ATOMICS = {
    *("screen_ids", "count_digits", "scatter_entries"),
    *("search_buckets", "stamp_entries", "claim_slots", "link_keys", "write_entries"),
    "attend_to_queries",
}
PALLAS_KERNELS = TABLE_KERNELS | {
    "multiply_by_dense",
    "multiply_into_dense",
    "encode_groups",
    "decode_groups",
}


def lowered(platform, **options):
    return (
        jax.jit(lambda t: je.lookup(t, IDS, **options))
        .trace(column(1, 2))
        .lower(lowering_platforms=(platform,))
    )


def test_importing_loads_no_kernel_compiler_and_touches_no_device():
    heavy = {"triton", "numba", "torch", "flax", "pyarrow", "jax.experimental.pallas"}
    check = f"import sys, jaxembed; print({heavy} & set(sys.modules))"
    assert (
        run_python("-c", check + "; jaxembed.nnx, jaxembed.linen", JAX_PLATFORMS="none").stdout == "set()\n"
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_get_xla(platform):
    assert "custom_call" not in lowered(platform).as_text()


@pytest.mark.parametrize("name", registry.for_platform("cuda"))
def test_a_named_implementation_runs_or_says_why_not(monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="need an NVIDIA GPU"):
        lowered("cpu", implementation=name)


@pytest.fixture
def without_triton(monkeypatch):
    find_spec = importlib.util.find_spec
    absent = ("triton", "jax_triton")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name in absent else find_spec(name, *a)
    )
    monkeypatch.setattr(dispatch, "_warned", set())


def pretend_gpu(monkeypatch, kind, capability):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    devices = {"cuda": [device], None: jax.devices("cpu")}  # the GPU is not the default device
    fake = types.SimpleNamespace(local_devices=lambda backend=None: devices[backend])
    monkeypatch.setattr(registry, "jax", fake)


@pytest.mark.parametrize("x64", [False, True])
def test_hopper_without_triton_gets_pallas(monkeypatch, without_triton, x64):
    pretend_gpu(monkeypatch, "H100", "9.0")
    assert registry.choose("cuda") == "pallas"
    with jax.enable_x64(x64):
        assert lowered("cuda").as_text().count("@mosaic_gpu") == 2  # one checks the ids, one pools


@pytest.mark.parametrize(
    ("capability", "dtype", "reason"),
    [
        ("9.0", "float32", "take bfloat16 and float16, but got float32"),
        ("10.0", "float16", "generation Hopper,"),
    ],
)
def test_what_pallas_declines_moves_on_to_xla(monkeypatch, without_triton, capability, dtype, reason):
    pretend_gpu(monkeypatch, "GPU", capability)
    x = je.Jagged(np.ones((2, 64), dtype), [0, 2])

    def lower(**options):
        traced = jax.jit(lambda x: je.ops.jagged_jagged_bmm(x, x, **options)).trace(x)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with pytest.raises(NotImplementedError, match=reason):
        lower(implementation="pallas")
    with pytest.warns(RuntimeWarning, match=f"triton is not installed.*{reason}"):
        assert "custom_call" not in lower()


def lower_update(dim, rule):
    tables, tx = je.Tables.from_arrays({"t": np.ones((2, dim), "f")}), je.fused(rule(0.1))
    traced = explicit_step(tx).trace(tables, tx.init(tables), IDS, np.ones((1, dim), "f"))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def test_an_op_with_no_pallas_kernel_says_so():
    with pytest.raises(
        NotImplementedError, match=r"'pallas' has no kernel for .*leave `implementation` as None"
    ):
        je.ops.jagged_softmax(je.Jagged(np.ones((2, 3)), [0, 2]), implementation="pallas")


def test_an_older_gpu_without_triton_warns_once_with_a_hint(monkeypatch, without_triton):
    pretend_gpu(monkeypatch, "A100", "8.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (
            "custom_call" not in lowered("cuda").as_text() + lowered("cuda", output_dtype="float16").as_text()
        )
        assert "custom_call" not in lower_update(32, je.optim.sgd)
    (warning,) = caught
    assert "triton is not installed; install the `cuda` extra" in str(warning.message)
    with pytest.raises(RuntimeError, match="Hopper or later, and this one is A100"):
        lowered("cuda", implementation="pallas")


@pytest.mark.parametrize(("part", "kernels"), [("tables", TRITON_TABLE_KERNELS), ("others", OTHER_KERNELS)])
def test_kernels_compile_for_an_h100(tmp_path, part, kernels):
    pytest.importorskip("jax_triton")
    if not any(importlib.util.find_spec(name) for name in ("jax_cuda13_plugin", "jax_cuda12_plugin")):
        pytest.skip("compiling for a GPU needs jax-cuda13-plugin, which `make test` installs on Linux")
    result = run_python(
        ROOT / "tests/support/lower_for_h100.py", part, JAX_TRITON_DUMP_DIR=str(tmp_path), JAX_PLATFORMS="cpu"
    )
    assert part != "tables" or min(json.loads(result.stdout)) >= 5
    sources = list(tmp_path.rglob("*.ptx"))
    assert {source.stem for source in sources} - (TRITON_TABLE_KERNELS - kernels) == kernels
    ptxas = max(
        pathlib.Path(importlib.util.find_spec("triton").origin).parent.glob("backends/nvidia/bin/ptxas*")
    )
    for source in sources:
        # Integer atomics add, or fill a hash table whose order reaches no result. None is on floats.
        atomics = set(re.findall(r"\b(?:atom|red)\.\S*\.([a-z]\w+)\s", source.read_text()))
        assert atomics <= ({"u32", "s32", "b32", "u64"} if source.stem in KERNELS_WITH_ATOMICS else set())
        subprocess.run([ptxas, "-O0", "-arch=sm_90a", source, "-o", tmp_path / "kernel.cubin"], check=True)


def test_pallas_kernels_compile_for_an_h100():
    if not (compiler := pathlib.Path(sys.prefix, "cuda-compiler")).is_dir():
        pytest.skip("compiling for a GPU needs XLA's CUDA compiler, which `make test` installs on Linux")
    result = run_python(ROOT / "tests/support/compile_pallas_for_h100.py", compiler, JAX_PLATFORMS="cpu")
    report = json.loads(result.stdout)
    assert set(report["kernels"]) == PALLAS_KERNELS
    assert max(report["scratch"]) < 2**26  # each table has over 2**29 bytes


def test_a_sharded_step_compiles_for_eight_h100s():
    pytest.importorskip("jax_triton")
    if not (compiler := pathlib.Path(sys.prefix, "cuda-compiler")).is_dir():
        pytest.skip("compiling for a GPU needs XLA's CUDA compiler, which `make test` installs on Linux")
    result = run_python(ROOT / "tests/support/compile_sharded_for_h100.py", compiler, JAX_PLATFORMS="cpu")
    report = json.loads(result.stdout)
    assert report["kernels"] >= 20
    assert report["collectives"].keys() >= {"all-to-all", "all-gather", "all-reduce", "reduce-scatter"}
    assert report["held"] == pytest.approx((10**8 + 10**7) / 8 * 516 + 10**6 * 516, 0.01)
    assert report["scratch"] < 2**30


def test_xla_counts_large_tables_once():
    """Otherwise it would recompute Adam's bias correction, from a count that has been overwritten."""
    pytest.importorskip("jax_triton")
    if not (compiler := pathlib.Path(sys.prefix, "cuda-compiler")).is_dir():
        pytest.skip("compiling for a GPU needs XLA's CUDA compiler, which `make test` installs on Linux")
    result = run_python(ROOT / "tests/support/compile_large_for_h100.py", compiler, JAX_PLATFORMS="cpu")
    assert "rematerialization" not in result.stderr
    assert max(json.loads(result.stdout)) < 2**25


def test_more_rows_than_a_kernel_can_count_are_declined():
    pytest.importorskip("jax_triton")
    quantize = jax.jit(lambda x: je.ops.quantize_rowwise(x, implementation="triton"))
    with pytest.raises(NotImplementedError, match="2,147,483,648"):
        quantize.trace(jax.ShapeDtypeStruct((2**31, 1), "float16")).lower(lowering_platforms=("cuda",))


def test_a_kernel_whose_buffers_would_be_mixed_up_is_refused():
    launch = pytest.importorskip("jaxembed.triton.launch").launch
    kernel = types.SimpleNamespace(__name__="kernel", arg_names=["new", "updated"])
    writes = {"new": jax.ShapeDtypeStruct((1,), "float32"), "updated": np.ones(1)}
    with pytest.raises(TypeError, match="after its other arguments"):
        launch(kernel, 1, reads={}, writes=writes, warps=1)


@pytest.mark.gpu
def test_the_default_follows_the_arrays():
    assert "triton_kernel_call" in lowered("cuda").as_text()
    cpu = jax.devices("cpu")[0]
    output = je.lookup(*jax.device_put((column(1, 2), IDS), cpu))
    assert (output.item(), output.device) == (3, cpu)


@pytest.mark.gpu
def test_a_declined_case_moves_on_unless_named():
    gradient = je.SparseGrad.from_cotangent(
        je.Tables.from_arrays({"t": np.ones((2, 20_000))}), IDS, np.ones((1, 20_000))
    )
    with pytest.raises(NotImplementedError, match="dims up to"):
        gradient.to_dense(implementation="triton")
    with pytest.warns(RuntimeWarning, match="dims up to"):
        assert (gradient.to_dense().stacks[0] == 1).all()
