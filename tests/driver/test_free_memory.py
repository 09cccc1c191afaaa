"""What fits on a GPU that shares the host's memory."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from nvfp4._driver import free_memory as memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("is_integrated", "kernel", "total", "available", "wanted"),
    [
        (True, "6.11.0-1016-nvidia", 128, 100, 92),
        (True, "5.15.148-tegra", 8, 6, 5),
        (True, "5.15.148-tegra", 8, 0, 0),
        (True, "6.6.87.2-microsoft-standard-WSL2", 128, 100, 2),
        (False, "6.8.0-generic", 80, 100, 2),
    ],
    ids=["GB10", "Orin", "full", "WSL", "discrete"],
)
def test_the_page_cache_is_not_in_use(is_integrated, kernel, total, available, wanted, monkeypatch, tmp_path):
    """The driver reports 2 GiB free."""
    (tmp_path / "meminfo").write_text(f"MemFree: {2 << 20} kB\nMemAvailable:  {available << 20} kB\nHugePages_Total: 0")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(driver, "cuMemGetInfo", lambda: (0, 2 * GIB, total * GIB))
    monkeypatch.setattr("platform.release", lambda: kernel)
    assert memory._reported(SimpleNamespace(is_integrated=is_integrated, current=nullcontext)) == wanted * GIB
