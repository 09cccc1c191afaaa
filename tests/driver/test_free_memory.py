"""What counts as free, where the driver's own figure would mislead."""

import pytest

from nvfp4 import _driver
from nvfp4._core import host_memory
from nvfp4._driver import free_memory

from tests.helpers.stand_in import standing_in

GIB = 1 << 30


@pytest.mark.parametrize(
    ("chip", "kernel", "total", "available", "wanted"),
    [
        ("GB10", "6.11.0-1016-nvidia", 128, 100, 92),
        ("Jetson Orin", "5.15.148-tegra", 8, 6, 5),
        ("Jetson Orin", "5.15.148-tegra", 8, 0, 0),
        ("GB10", "6.6.87.2-microsoft-standard-WSL2", 128, 100, 2),
        ("H100", "6.8.0-generic", 80, 100, 2),
    ],
    ids=["GB10", "Orin", "full", "WSL", "discrete"],
)
def test_the_page_cache_is_not_in_use(chip, kernel, total, available, wanted, tmp_path):
    """The driver reports 2 GiB free."""
    meminfo = f"MemFree: {2 << 20} kB\nMemAvailable:  {available << 20} kB\nHugePages_Total: 0"
    with standing_in(chip) as gpu, pytest.MonkeyPatch.context() as patch:
        (tmp_path / "meminfo").write_text(meminfo)
        patch.setattr(host_memory, "_PROC", tmp_path)
        patch.setattr(free_memory, "available_on_the_host", host_memory.available_on_the_host)
        patch.setattr(gpu, "cuMemGetInfo", lambda: (2 * GIB, total * GIB))
        patch.setattr("platform.release", lambda: kernel)
        assert _driver.free_bytes(_driver.get_device(0)) == wanted * GIB


@pytest.mark.parametrize("hides_frees", [False, True], ids=["Linux", "WSL2"])
def test_what_we_free_is_free_and_what_another_program_takes_is_not(hides_frees, rng):
    with standing_in("RTX 4090", hides_frees=hides_frees) as gpu:
        device, held = _driver.get_device(0), []
        for _ in range(200):
            if held and rng.random() < 0.5:
                del held[rng.integers(len(held))]
            else:
                held.append(_driver.Allocation(device, int(rng.integers(2 << 20, GIB // 2))))
            assert _driver.free_bytes(device) == gpu.memory.free
        held.append(_driver.Allocation(device, gpu.memory.free - 2 * GIB))
        assert _driver.free_bytes(device) == 2 * GIB
        gpu.memory.take(GIB)
        held.clear()
        assert _driver.free_bytes(device) == gpu.memory.free > 20 * GIB


@pytest.mark.parametrize("hides_frees", [False, True], ids=["Linux", "WSL2"])
def test_memory_that_another_program_took_after_we_freed_it_is_known_once_an_allocation_fails(hides_frees):
    with standing_in("RTX 4090", hides_frees=hides_frees) as gpu:
        device = _driver.get_device(0)
        _driver.Allocation(device, _driver.free_bytes(device))
        gpu.memory.take(gpu.memory.free)
        with pytest.raises(_driver.OutOfGpuMemory):
            _driver.Allocation(device, GIB)
        assert _driver.free_bytes(device) < (GIB if hides_frees else 1)
