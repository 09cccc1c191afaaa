"""How much of the host's memory this process may use."""

import os
import resource
from contextlib import suppress
from pathlib import Path


def memory_limit() -> int:
    """Returns the smallest of the machine's memory, the container's limit and the process's limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)
