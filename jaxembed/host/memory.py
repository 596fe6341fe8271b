"""How much memory the host has for this process. A container or a Slurm job has less than the machine."""

import contextlib
import pathlib
from collections.abc import Iterator

import psutil

_PROCESS = pathlib.Path("/proc/self")
# A sandbox may show its limit here without saying which cgroup the process is in.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for _, limit in _limits())])


def spare_bytes() -> int:
    """Returns how many more bytes this process could allocate."""
    spare = [limit - _used_bytes(file.parent) for file, limit in _limits()]
    return max(min([psutil.virtual_memory().available, *spare]), 0)


def _limits() -> Iterator[tuple[pathlib.Path, int]]:
    """Yields each cgroup file that sets a memory limit, with that limit."""
    files = [group / name for group in _cgroups() for name in ("memory.max", "memory.limit_in_bytes")]
    for file in dict.fromkeys([*files, *map(pathlib.Path, _CONTAINER_LIMITS)]):
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            yield file, int(file.read_text())


def _cgroups() -> Iterator[pathlib.Path]:
    """Yields the folders of this process's memory cgroup and its ancestors, for cgroup versions 1 and 2."""
    try:
        groups, mounts = ((_PROCESS / name).read_text().splitlines() for name in ("cgroup", "mountinfo"))
    except (OSError, ValueError):
        return
    for _, controllers, path in (line.split(":", 2) for line in groups):
        for before, _, after in (line.partition(" - ") for line in mounts):
            (root, folder), (kind, *_, options) = before.split()[3:5], after.split()
            has_memory = "memory" in controllers.split(",") and "memory" in options.split(",")
            group = pathlib.PurePath(path)
            if (has_memory if kind == "cgroup" else kind == "cgroup2" and not controllers) and (
                group.is_relative_to(root)
            ):
                inside = group.relative_to(root)
                yield from (pathlib.Path(folder, x) for x in (inside, *inside.parents))


def _used_bytes(group: pathlib.Path) -> int:
    """Returns a cgroup's memory use, without the page cache, which the system drops when it needs room."""
    for usage, prefix in (("memory.current", ""), ("memory.usage_in_bytes", "total_")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
            return int((group / usage).read_text()) - cached
    return int(psutil.Process().memory_info().rss)
