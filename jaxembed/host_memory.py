"""How much memory the host has for this process, which in a container is less than the machine's."""

import contextlib
import pathlib

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits)


def spare_bytes() -> int:
    """What could still be claimed. A container's own count of that includes cached files, so is not used."""
    return max(min(psutil.virtual_memory().available, total_bytes() - psutil.Process().memory_info().rss), 0)
