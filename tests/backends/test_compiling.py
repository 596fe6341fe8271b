"""Triton's launches are compiled on threads, and kept beside JAX's persistent cache."""

import importlib.util
import json
import pathlib

import jax
import pytest
from helpers import ROOT, run_python

pytest.importorskip("jaxembed.triton.compat")
if not any(importlib.util.find_spec(name) for name in ("jax_cuda13_plugin", "jax_cuda12_plugin")):
    pytest.skip("compiling for a GPU needs jax-cuda13-plugin", allow_module_level=True)

import triton

from jaxembed.triton import kernel_cache


def test_launches_compile_at_once_and_a_second_process_finds_them(tmp_path):
    def run():
        script = ROOT / "tests/support/compile_launches.py"
        return json.loads(
            run_python(script, JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PLATFORMS="cpu").stdout
        )

    first, second = run(), run()
    assert (first["compiled"], second["compiled"]) == ([16, 32, 32], [])
    assert first["module"].count("@triton_kernel_call") == 3
    assert first["module"] == second["module"] == first["expected"]
    (warning,) = first["warnings"]
    assert "the next implementation runs instead. ZeroDivisionError" in warning
    assert "triton_kernel_call" not in first["after_failure"]
    assert len([*(tmp_path / "jaxembed-kernels").iterdir()]) == 3


def test_a_damaged_or_misplaced_file_is_ignored_and_replaced(tmp_path):
    kernel_cache.write(tmp_path, "a", b"payload")
    whole = (tmp_path / "a").read_bytes()
    (tmp_path / "b").write_bytes(whole)
    assert [kernel_cache.read(tmp_path, key) for key in "abc"] == [b"payload", None, None]
    for damaged in (b"", whole[:32], whole[:-1], whole[:-1] + b"!", whole + b"!"):
        (tmp_path / "a").write_bytes(damaged)
        assert kernel_cache.read(tmp_path, "a") is None
    kernel_cache.write(tmp_path, "a", b"payload")
    assert kernel_cache.read(tmp_path, "a") == b"payload"


def test_a_folder_that_cannot_be_written_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    kernel_cache.write(tmp_path / "file/kernels", "a", b"payload")
    assert kernel_cache.read(tmp_path / "file/kernels", "a") is None


@pytest.mark.parametrize(
    ("path", "is_enabled", "expected"),
    [
        ("cache", True, pathlib.Path("cache/jaxembed-kernels")),
        ("cache", False, None),
        (None, True, None),
        ("gs://bucket/cache", True, None),
    ],
)
def test_the_folder_follows_jaxs_settings(path, is_enabled, expected):
    settings = {"jax_compilation_cache_dir": path, "jax_enable_compilation_cache": is_enabled}
    before = {name: getattr(jax.config, name) for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        assert kernel_cache.folder() == expected
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_the_key_follows_constants_called_functions_and_the_compilers_settings(monkeypatch, tmp_path):
    def kernel(body):
        (path := tmp_path / f"{len([*tmp_path.iterdir()])}.py").write_text(
            f"def called(x):\n    return {body}\n\ndef kernel(x):\n    return called(x)\n"
        )
        exec(compile(path.read_text(), path, "exec"), names := {"__name__": "kernels"})
        names["called"] = triton.JITFunction(names["called"])
        return triton.JITFunction(names["kernel"])

    values = [1, 1.0, True, "1", (1,), ((1,),), {"a": 1}, {"b": 1}, None, kernel("x"), kernel("-x")]
    keys = [kernel_cache.key_of(None, x) for x in values]
    assert kernel_cache.key_of(None, kernel("-x")) == keys[-1]
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert len({*keys, kernel_cache.key_of(None, 1)}) == len(values) + 1
    with pytest.raises(TypeError, match="plain data"):
        kernel_cache.key_of(None, object())
