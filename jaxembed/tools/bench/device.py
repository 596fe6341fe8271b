"""What the device is, and whether a problem fits on it."""

import importlib.metadata
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxembed
from jaxembed.backends import registry
from jaxembed.data.display import text
from jaxembed.host import memory
from jaxembed.tools.bench.timing import measure_jax, ms

_PACKAGES = ("jax", "numba", "triton")
_SPARE = 0.1  # the fraction of host memory that is left for Python, the compiler and the system


class Footprint(NamedTuple):
    """Roughly the most bytes that a problem holds at once."""

    device: float
    host: float = 0


def describe() -> dict[str, Any]:
    """Returns the device's name, versions, and the bandwidth of a copy, counting bytes read and written."""
    if jax.default_backend() == "cpu":  # in place, or the time would be that of mapping new pages
        arrays, copy = [jnp.arange(2**25, dtype="f")], jax.jit(jnp.negative, donate_argnums=0)

        def call(_: int) -> jax.Array:
            arrays[0] = copy(arrays[0])
            return arrays[0]
    else:
        size = min(2**28, device_bytes() // 32)
        arrays, copy = [jax.random.normal(jax.random.key(0), (size,))], jax.jit(jnp.negative)

        def call(_: int) -> jax.Array:
            return copy(arrays[0])

    timing = measure_jax(call, 6)
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in _PACKAGES}
    return {
        "device": jax.devices()[0].device_kind,
        "versions": {"jaxembed": jaxembed.__version__, **versions},
        "default_implementation": registry.choose(registry.default_platform()),
        "copy_gb_per_s": 2 * arrays[0].nbytes / ms(timing) / 1e6,
    }


def host_bytes() -> int:
    return int(memory.spare_bytes() * (1 - _SPARE))


def device_bytes() -> int:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def require(footprint: Footprint) -> None:
    """Raises `MemoryError` unless the footprint fits on the host and on the device."""
    on_cpu = jax.default_backend() == "cpu"
    for needed, limit, whose in [
        (footprint.host + footprint.device * on_cpu, host_bytes(), "the host's memory"),
        (footprint.device, device_bytes(), "the device's memory"),
    ]:
        if needed > limit:
            raise MemoryError(
                f"This needs about {text.size(needed)} of {whose}, of which {text.size(limit)} can be used."
            )


def require_program(compiled: Any, footprint: Footprint) -> None:
    """Like `require`, but also counts the temporary buffers of a compiled function."""
    require(footprint._replace(device=footprint.device + compiled.memory_analysis().temp_size_in_bytes))
