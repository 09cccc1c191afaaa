"""Measures of the host's memory."""

import resource
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace


@contextmanager
def traced_memory():
    """Afterwards, `peak` is the most bytes that the block had allocated through Python and numpy."""
    traced = SimpleNamespace()
    tracemalloc.start()
    try:
        yield traced
        traced.peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
