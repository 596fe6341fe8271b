"""The extra that `make` installs, the assembler that JAX will use, and the PTX that is written for it."""

import os
import shutil
import subprocess
import sys
import types

import pytest
from helpers import ROOT

from jaxembed.backends import ptx, registry


def write_program(path, output, status=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
    path.chmod(0o755)
    return str(path)


def write_ptxas(folder, version):
    return write_program(folder / "ptxas", f"Cuda compilation tools, release {version[:4]}, V{version}")


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("output", "status", "extra"),
    [
        ("580.65.06\n580.65.06", 0, "cuda"),
        ("575.57.08\n575.57.08", 0, "cuda12"),
        ("525.60.13", 0, "cuda12"),
        ("470.256.02", 0, "cpu"),
        ("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", 9, "cpu"),
    ],
)
def test_make_installs_the_extra_that_the_driver_can_run(tmp_path, output, status, extra):
    write_program(tmp_path / "nvidia-smi", output, status)
    command = ["make", "--dry-run", f"VENV={tmp_path}/venv", "demo", "test"]
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    recipe = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert f'".[{extra}]"' in recipe
    assert ('".[dev]"' if extra == "cpu" else f'".[dev,{extra}]"') in recipe


@pytest.fixture
def with_assembler(monkeypatch, tmp_path):
    """Puts a `ptxas` of some version first on PATH."""

    def install(version):
        monkeypatch.setenv("PATH", str(tmp_path / "first"), prepend=os.pathsep)
        ptx.assembler.cache_clear()
        return write_ptxas(tmp_path / "first", version)

    yield install
    ptx.assembler.cache_clear()


@pytest.mark.parametrize(
    ("cuda", "gpu", "version"),
    [
        ("12.6.85", 80, 85),
        ("12.8.93", 90, 87),
        ("12.8.93", 120, 87),
        ("12.9.86", 121, 88),
        ("13.0.88", 90, 88),
        ("13.5.79", 110, 90),
        ("13.0.88", None, 88),
    ],
)
def test_the_ptx_suits_both_the_assembler_and_the_gpu(with_assembler, cuda, gpu, version):
    with_assembler(cuda)
    assert ptx.version(gpu) == version
    assert gpu is None or ptx.obstacle(gpu) is None


@pytest.mark.parametrize(
    ("cuda", "gpu", "reason"),
    [
        ("12.0.140", "8.0", "CUDA 12.6 or later, but JAX uses {}, which is of CUDA 12.0"),
        ("12.6.85", "10.0", "CUDA 12.8 or later, but JAX uses {}, which is of CUDA 12.6"),
        ("12.9.86", "11.0", "CUDA 13.0 or later, but JAX uses {}, which is of CUDA 12.9"),
        ("13.0.88", "13.0", "do not support GPUs of compute capability 13.0"),
    ],
)
def test_triton_gives_way_if_it_cannot_compile_for_the_gpu(monkeypatch, with_assembler, cuda, gpu, reason):
    compat, reason = pytest.importorskip("jaxembed.triton.compat"), reason.format(with_assembler(cuda))
    device = types.SimpleNamespace(device_kind="GPU", compute_capability=gpu)
    monkeypatch.setattr(registry, "_gpu", lambda: device)
    assert reason in registry.obstacle("triton", "cuda")
    assert registry.choose("cuda") == ("xla" if gpu == "8.0" else "pallas")
    with pytest.raises(registry.UnsupportedCase, match=reason):  # for a GPU that is only described to JAX
        compat.backend_options(registry.compute_capability_of(device))


def test_the_assembler_is_sought_in_jaxs_order(monkeypatch, tmp_path):
    which = shutil.which  # this machine's own toolkit is hidden
    monkeypatch.setattr(
        shutil, "which", lambda x, path: path.startswith(str(tmp_path)) and which(x, path=path)
    )
    (plugin := tmp_path / "site/jax_cuda12_plugin").mkdir(parents=True)
    (plugin / "__init__.py").touch()
    monkeypatch.syspath_prepend(plugin.parent)
    monkeypatch.delitem(sys.modules, plugin.name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / x) for x in ("ancient", "faulty", "path")))
    write_ptxas(tmp_path / "ancient", "11.5.119")
    write_ptxas(tmp_path / "faulty", "12.3.103")
    assert ptx.assembler.__wrapped__() is None
    for folder, minor in (("site/nvidia/cuda_nvcc/bin", 9), ("toolkit/bin", 8), ("path", 6)):
        path = write_ptxas(tmp_path / folder, f"12.{minor}.1")
        assert ptx.assembler.__wrapped__() == (path, (12, minor))
