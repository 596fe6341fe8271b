"""Compiles the kernels for NVIDIA's GPUs from Ampere on, without one.

Every commit compiles each kernel for an H100, and the largest launches for every GPU. The rest is `slow`.
"""

import importlib.util
import json
import os
import pathlib
import sys
import tempfile

import pytest
from absent_gpus import SHARED_BYTES
from helpers import ROOT, run_python
from kernel_programs import PROGRAMS

from jaxembed.backends import registry

pytest.importorskip("jax_triton")
if not any(importlib.util.find_spec(name) for name in ("jax_cuda13_plugin", "jax_cuda12_plugin")):
    pytest.skip(
        "compiling for a GPU needs JAX's CUDA plugin, which `make test` installs", allow_module_level=True
    )

COMPILER = pathlib.Path(sys.prefix, "cuda-compiler")
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "PATH": os.pathsep.join([str(COMPILER / "nvidia/cu13/bin"), os.environ["PATH"]]),
}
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


def compile_kernels(programs, gpus, until):
    """Returns the programs' Triton kernels, having checked that each GPU could launch them."""
    script = ROOT / "tests/support/compile_kernels.py"
    with tempfile.TemporaryDirectory() as home:
        result = run_python(
            script, "--programs", *programs, "--gpus", *gpus, "--until", until, HOME=home, **ENVIRONMENT
        )
        assert {*os.listdir(home)} <= {".nv"}  # it may be read-only, which the NVIDIA driver accepts
    kernels = json.loads(result.stdout)
    assert {x["gpu"] for x in kernels} == {*gpus}
    for x in kernels:
        # JAX asks the driver for more than 48 KB only if the dynamic part alone is larger.
        limit = SHARED_BYTES[x["gpu"]] if x["dynamic"] > 48 * 1024 else 48 * 1024
        assert x["static"] + x["dynamic"] <= limit, (x["name"], x["gpu"])
        # Integer atomics add, or fill a hash table whose order reaches no result. None is on floats.
        assert {*x["atomics"]} <= (
            {"u32", "s32", "b32", "u64"} if x["name"] in KERNELS_WITH_ATOMICS else set()
        )
    return kernels


def run_with_xla(script, *arguments):
    if not COMPILER.is_dir():
        pytest.skip("compiling for a GPU needs XLA's CUDA compiler, which `make test` installs on Linux")
    return run_python(ROOT / "tests/support" / script, COMPILER, *arguments, **ENVIRONMENT)


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        (["tables"], TRITON_TABLE_KERNELS),
        (["managed", "quantized", "sparse", "sequences", "pinned"], OTHER_KERNELS),
    ],
    ids=["tables", "others"],
)
def test_kernels_compile_for_an_h100(programs, expected):
    kernels = compile_kernels(programs, [90], until="ptx")
    assert {x["name"] for x in kernels} - (TRITON_TABLE_KERNELS - expected) == expected
    assert all(x["static"] for x in kernels if x["name"] in ("count_digits", "scatter_entries"))


def test_the_largest_launches_fit_the_others():
    kernels = compile_kernels(["largest"], [80, 89, 100, 120], until="memory")
    assert max(x["dynamic"] for x in kernels if x["gpu"] == 89) > 80 * 1024


@pytest.mark.slow
@pytest.mark.skipif(registry.default_platform() == "cuda", reason="takes long, and gains nothing from a GPU")
@pytest.mark.parametrize("gpu", SHARED_BYTES)
@pytest.mark.parametrize("program", [x for x in PROGRAMS if x not in ("largest", "pinned")])
def test_each_program_compiles_for_an_h100_and_the_others(program, gpu):
    if program.startswith("attention_"):  # the kernels of "sequences", with larger tiles
        compile_kernels([program], [gpu], until="memory")
    else:
        compile_kernels([program, "pinned"], [gpu], until="binary")


def check_pallas(gpu, expected):
    report = json.loads(run_with_xla("compile_pallas.py", gpu).stdout)
    assert set(report["kernels"]) == expected
    assert max(report["scratch"]) < 2**26  # each table has over 2**29 bytes


def test_pallas_kernels_compile_for_an_h100():
    check_pallas(90, PALLAS_KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [100, 120])
def test_pallas_kernels_compile_for_the_others(gpu):
    check_pallas(gpu, PALLAS_KERNELS - {"multiply_by_dense", "multiply_into_dense"})


def a_sharded_step_compiles_for_eight_h100s():
    result = run_with_xla("compile_sharded_for_h100.py")
    report = json.loads(result.stdout)
    assert report["kernels"] >= 20
    assert report["collectives"].keys() >= {"all-to-all", "all-gather", "all-reduce", "reduce-scatter"}
    assert report["held"] == pytest.approx((10**8 + 10**7) / 8 * 516 + 10**6 * 516, 0.01)
    assert report["scratch"] < 2**30


def xla_counts_large_tables_once():
    """Otherwise it would recompute Adam's bias correction, from a count that has been overwritten."""
    result = run_with_xla("compile_large_for_h100.py")
    assert "rematerialization" not in result.stderr
    assert max(json.loads(result.stdout)) < 2**25


@pytest.mark.slow
@pytest.mark.parametrize("check", [a_sharded_step_compiles_for_eight_h100s, xla_counts_large_tables_once])
def test_whole_steps(check):
    """As cases of one function, these two seldom fall on the same commit."""
    check()
