"""Which implementations can run here, and why the others cannot."""

import functools
import importlib
import importlib.util
import math
import os
from typing import Any

import jax

NAMES = ("xla", "triton", "pallas")
KERNELS = ("triton", "pallas")  # in the order in which the automatic choice usually tries them
_OLDEST_GPUS = {"triton": ("Ampere or later", 8), "pallas": ("Hopper or later", 9)}
INSTALL_HINT = 'install the `cuda` extra, as in `pip install ".[cuda]"` in a clone of jaxembed'


def check_name(implementation: str | None) -> None:
    if implementation is not None and implementation not in NAMES:
        raise ValueError(f"`implementation` must be None or one of {NAMES}, but got {implementation!r}.")


def triton_is_interpreted() -> bool:
    """Whether Triton was told to run kernels in Python, which is how they are tested on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(implementation: str, platform: str) -> str | None:
    """Why `implementation` cannot run on `platform`, with the cure; None if it can."""
    if implementation == "xla":
        return None
    if platform != "cuda" and not (implementation == "triton" and triton_is_interpreted()):
        return (
            f"its kernels need an NVIDIA GPU, and this computation is for {platform}; name no "
            f"`implementation`, or on a GPU machine {INSTALL_HINT}"
        )
    if reason := unfit_gpu(*_OLDEST_GPUS[implementation]):
        return f'its kernels {reason}; name another `implementation`, such as "xla"'
    return _triton_import_failure() if implementation == "triton" else None


def choose(platform: str) -> str:
    """The implementation that the automatic choice tries first on `platform`."""
    return next((name for name in KERNELS if platform == "cuda" and not obstacle(name, platform)), "xla")


def default_platform() -> str:
    return platform_of(jax.devices()[0])


def platform_of(device: Any) -> str:
    """By the name that lowering uses."""
    client = device.client
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


def unfit_gpu(needed: str, oldest: float, too_new: float = math.inf) -> str | None:
    """What is wrong with this machine's GPU, if it has one whose compute capability is out of range."""
    device = jax.local_devices()[0]
    if oldest <= float(getattr(device, "compute_capability", oldest)) < too_new:
        return None
    return f"need a GPU of the generation {needed}, and this one is {device.device_kind}"


@functools.cache
def _triton_import_failure() -> str | None:
    for package in ("triton", "jax_triton"):
        if importlib.util.find_spec(package) is None:
            return f"{package.replace('_', '-')} is not installed; {INSTALL_HINT}"
    try:
        importlib.import_module("jaxembed.triton.launch")
    except Exception as error:  # mismatched versions fail in many ways
        return f"importing jax-triton failed ({type(error).__name__}: {error}); to repair it, {INSTALL_HINT}"
    return None
