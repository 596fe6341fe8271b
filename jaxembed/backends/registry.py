"""The registry of kernel backends: where each one runs, and why it cannot run here.

XLA is not an entry, because every op is defined by its XLA version, which runs everywhere.
"""

import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import math
import os
from collections.abc import Callable
from typing import Any

import jax

from jaxembed.backends import ptx
from jaxembed.data.validation import one_of

_HINT = 'install the `{0}` extra, as in `pip install ".[{0}]"` in a clone of jaxembed'
_CUDA_HINT = _HINT.format("cuda") + ", or the `cuda12` extra if the NVIDIA driver is older than 580"
_CPU_HINT = _HINT.format("cpu")


class UnsupportedCase(NotImplementedError):
    """A kernel raises this to decline valid arguments that it does not handle, such as a very large dim."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """A family of kernels.

    Attributes:
      package: holds a module `launch` that imports the kernels' compiler, and the kernels of any subset of
        the ops, where `dispatch.Op` looks for them.
      platforms: where the kernels run, by the names that lowering uses, such as "cpu" and "cuda".
      hardware: names those platforms in error messages.
      hint: tells the user how to install what the kernels need.
      obstacle: returns what this machine lacks, or None. It must not import the compiler.
      is_interpreted: returns whether the kernels run in an interpreter, which works on any platform.
        That applies only when the caller names the backend.
      fewest_ids: if not 0, the kernels live in the process that compiled them, and XLA is a good substitute.
        The automatic choice then takes them only for this many ids or more, and skips them without a warning.
    """

    package: str
    platforms: tuple[str, ...]
    hardware: str
    hint: str
    obstacle: Callable[[], str | None]
    is_interpreted: Callable[[], bool] = lambda: False
    fewest_ids: int = 0


def triton_is_interpreted() -> bool:
    """Returns whether Triton was told to run kernels in Python, which is how they are tested on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _cuda_obstacle(generation: str, oldest: int, *packages: str) -> str | None:
    if reason := unfit_gpu(f"{generation} or later", oldest):
        return f'its kernels {reason}; name another `implementation`, such as "xla"'
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"{missing[0].replace('_', '-')} is not installed; {_CUDA_HINT}" if missing else None


def _triton_obstacle() -> str | None:
    reason, device = _cuda_obstacle("Ampere", 8, "triton", "jax_triton"), _gpu()
    return reason or (device and ptx.obstacle(compute_capability_of(device)))


def _numba_obstacle() -> str | None:
    if os.name != "posix":
        return 'its kernels need Linux or macOS; name another `implementation`, such as "xla"'
    if importlib.util.find_spec("numba") is None:
        return f"numba is not installed; {_CPU_HINT}"
    version = importlib.metadata.version("numba")  # another package may have brought an old one
    is_old = tuple(map(int, version.split(".")[:2])) < (0, 63)
    return f"its kernels need numba 0.63 or later, but got {version}; {_CPU_HINT}" if is_old else None


_CUDA = ("cuda",), "an NVIDIA GPU", _CUDA_HINT

# The automatic choice tries the backends of a platform in this order.
BACKENDS = {
    "triton": Backend("jaxembed.triton", *_CUDA, _triton_obstacle, is_interpreted=triton_is_interpreted),
    "pallas": Backend("jaxembed.pallas", *_CUDA, obstacle=lambda: _cuda_obstacle("Hopper", 9)),
    "numba": Backend("jaxembed.numba", ("cpu",), "a CPU", _CPU_HINT, _numba_obstacle, fewest_ids=2**12),
}
KERNELS = tuple(BACKENDS)
NAMES = ("xla", *KERNELS)


def check_name(implementation: str | None) -> None:
    """Raises unless `implementation` is None, "xla" or the name of a backend."""
    one_of("implementation", implementation, (None, "xla", *BACKENDS))


def for_platform(platform: str) -> list[str]:
    """Returns the names of the backends for `platform`, in the order that the automatic choice tries them."""
    return [name for name, backend in BACKENDS.items() if platform in backend.platforms]


def obstacle(implementation: str, platform: str) -> str | None:
    """Returns why `implementation` cannot run on `platform`, with a hint, or None if it can run."""
    if implementation == "xla":
        return None
    backend = BACKENDS[implementation]
    if platform not in backend.platforms and not backend.is_interpreted():
        return (
            f"its kernels need {backend.hardware}, and this computation is for {platform}; name no "
            f"`implementation`, or on a machine that has one, {backend.hint}"
        )
    return backend.obstacle() or _import_failure(backend)


def choose(platform: str) -> str:
    """Returns the implementation that the automatic choice tries first on `platform`."""
    return next((name for name in for_platform(platform) if not obstacle(name, platform)), "xla")


def default_platform() -> str:
    """Returns the platform of JAX's default device."""
    return platform_of(jax.devices()[0])


def platform_of(device: Any) -> str:
    """Returns the platform of `device` by the name that lowering uses, which is "cuda" rather than "gpu"."""
    client = device.client
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


def compute_capability_of(device: Any) -> int:
    """Returns the compute capability of an NVIDIA GPU as a whole number, such as 90 for an H100."""
    return int(device.compute_capability.replace(".", ""))


def unfit_gpu(needed: str, oldest: float, too_new: float = math.inf) -> str | None:
    """Returns a reason if this machine has a GPU whose compute capability is outside `[oldest, too_new)`."""
    if (device := _gpu()) is None or oldest <= float(device.compute_capability) < too_new:
        return None
    return f"need a GPU of the generation {needed}, and this one is {device.device_kind}"


def _gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]  # which need not be the default device
    except RuntimeError:  # a machine without a GPU can still lower for one
        return None


@functools.cache
def _import_failure(backend: Backend) -> str | None:
    try:
        importlib.import_module(f"{backend.package}.launch")
    except Exception as error:  # mismatched versions fail in many ways
        return f"importing its compiler failed ({error!r}); to repair it, {backend.hint}"
    return None
