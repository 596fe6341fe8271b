"""Chooses the version of PTX, NVIDIA's assembly language, in which Triton writes the kernels.

Triton would choose it for the assembler that it ships, but JAX assembles the kernels with another. That one
rejects a version that is too new, and Triton ends the process if the version is too old for the GPU.

A GPU is named by its compute capability, such as 90 for an H100.
"""

import functools
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

type Release = tuple[int, int]

# The newest PTX that each CUDA release reads, from the oldest release that JAX's extras accept.
_PTX = {(12, 6): 85, (12, 8): 87, (12, 9): 88, (13, 0): 90}
_PREFERRED = (12, 9)  # the kernels were measured with its PTX, so later releases get the same
# The first of those releases that knows each GPU. Triton may end the process for a GPU that is not here.
_NEEDED = {
    **dict.fromkeys((80, 86, 87, 89, 90), (12, 6)),
    **dict.fromkeys((100, 120), (12, 8)),
    **dict.fromkeys((103, 121), (12, 9)),
    **dict.fromkeys((88, 110), (13, 0)),
}
_WHEELS = {"jax_cuda13_plugin": "nvidia/cu13", "jax_cuda12_plugin": "nvidia/cuda_nvcc"}


class Assembler(NamedTuple):
    path: str
    release: Release


@functools.cache
def assembler() -> Assembler | None:
    """Returns the `ptxas` that JAX runs on Triton's kernels, or None if there is none.

    JAX does not say which that is, so this repeats its search. A CUDA toolkit comes before pip's packages.
    """
    roots = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]
    for plugin, folder in _WHEELS.items():
        if (spec := importlib.util.find_spec(plugin)) and spec.origin:
            roots.append(str(pathlib.Path(spec.origin).parents[1] / folder))
    for folder in [*os.get_exec_path(), *(f"{root}/bin" for root in (*roots, sys.prefix) if root)]:
        if path := shutil.which("ptxas", path=folder):
            output = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)\b", output)
            # JAX passes over these releases too.
            if found and (release := (int(found[1]), int(found[2]))) >= (11, 8) and found[0] != "V12.3.103":
                return Assembler(path, release)
    return None


def obstacle(capability: int) -> str | None:
    """Returns why Triton's kernels cannot be compiled for that GPU here, with a hint, or None."""
    if capability not in _NEEDED:
        return (
            f"its kernels do not support GPUs of compute capability {capability / 10}; "
            'name another `implementation`, such as "xla"'
        )
    if (found := assembler()) and found.release < (needed := _NEEDED[capability]):
        return (
            f"on this GPU its kernels need the assembler of CUDA {needed[0]}.{needed[1]} or later, but JAX "
            f"uses {found.path}, which is of CUDA {found.release[0]}.{found.release[1]}; put the folder of a "
            "newer `ptxas` first on PATH"
        )
    return None


def version(capability: int | None) -> int:
    """Returns the version to write, such as 88 for PTX 8.8, for a GPU that has no `obstacle`.

    Without an assembler, a program can still be lowered for another machine.
    """
    release = min(found.release, _PREFERRED) if (found := assembler()) else _PREFERRED
    readable = [ptx for since, ptx in _PTX.items() if since <= release]
    return max([*readable, _PTX[_NEEDED[capability or 80]]])
