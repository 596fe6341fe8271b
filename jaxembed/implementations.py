"""Which implementations can run here, and why the others cannot."""

import functools
import importlib
import importlib.util
import os

import jax

NAMES = ("xla", "triton", "pallas")
INSTALL_CURE = 'install the `cuda` extra, as in `pip install ".[cuda]"` in a clone of jaxembed'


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
    if implementation == "pallas":
        return "jaxembed has no Pallas kernels; leave `implementation` as None"
    if platform != "cuda" and not triton_is_interpreted():
        return (
            f"its kernels need an NVIDIA GPU, and this computation is for {platform}; leave `implementation` "
            f"as None, or on a GPU machine {INSTALL_CURE}"
        )
    return _triton_import_failure() or _old_gpu()


def choose(platform: str) -> str:
    """The fastest implementation that can run on `platform`."""
    return "triton" if platform == "cuda" and not obstacle("triton", platform) else "xla"


def default_platform() -> str:
    """The platform of JAX's default device, by the name that lowering uses."""
    client = jax.devices()[0].client
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


@functools.cache
def _triton_import_failure() -> str | None:
    for package in ("triton", "jax_triton"):
        if importlib.util.find_spec(package) is None:
            return f"{package.replace('_', '-')} is not installed; {INSTALL_CURE}"
    try:
        importlib.import_module("jaxembed.triton.launch")
    except Exception as error:  # mismatched versions fail in many ways
        return f"importing jax-triton failed ({type(error).__name__}: {error}); to repair it, {INSTALL_CURE}"
    return None


def _old_gpu() -> str | None:
    device = jax.local_devices()[0]
    if float(getattr(device, "compute_capability", "inf")) < 8:
        return f'its kernels need an Ampere or later GPU, and this is a {device.device_kind}; use "xla"'
    return None
