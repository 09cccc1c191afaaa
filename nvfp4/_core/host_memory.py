"""How much of the host's memory this process may use, and how much of that is free."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """Returns the smallest of the machine's memory, the cgroups' limits and the process's limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for limit, _ in _cgroup_limits())]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)


def available_bytes() -> int:
    """Returns how much more this process could take without swapping, or going past the limit of any of its cgroups."""
    return max(min([available_on_the_host(), *(limit - used for limit, used in _cgroup_limits())]), 0)


def available_on_the_host() -> int:
    """Returns the whole machine's available bytes, which include the page cache that it could reclaim."""
    return 1024 * _fields(_PROC / "meminfo")["MemAvailable:"]


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit and the use of each cgroup above this process that has a limit.

    Cached files are left out of the use, since the kernel drops them before it runs out.
    """
    listing = _PROC / "self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # This is version 2 of cgroups.
            root, limit, use, prefix = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit, use, prefix = _CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            # A container sees only some of these folders, and a cgroup with no limit has "max" in its file.
            with suppress(FileNotFoundError, PermissionError, ValueError):
                most = int((folder / limit).read_text())
                stat = _fields(folder / "memory.stat")
                files = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield most, int((folder / use).read_text()) - files


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
