"""The host's free memory, as the machine and the process's cgroups report it."""

import pytest

from nvfp4._core import host_memory

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\nHugePages_Total: 0\n"}


def version_2(folder, limit, used, files=0):
    stat = f"anon 1\nactive_file {files}\ninactive_file {files}\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("cgroup", "files", "wanted"),
    [
        ("0::/", {}, 1_024_000),
        ("0::/", version_2("cgroup", "max", 5), 1_024_000),
        ("0::/", version_2("cgroup", 900, 800, files=50), 200),
        ("0::/outside/of/the/container", version_2("cgroup", 900, 800), 100),
        ("0::/a/b", version_2("cgroup/a", 900, 850) | version_2("cgroup/a/b", 700, 100), 50),
        ("0::/", version_2("cgroup", 900, 950), 0),
        (
            "5:cpu,cpuacct:/a\n4:memory:/a",
            {
                "cgroup/memory/a/memory.limit_in_bytes": 900,
                "cgroup/memory/a/memory.usage_in_bytes": 800,
                "cgroup/memory/a/memory.stat": "active_file 1\ntotal_active_file 20\ntotal_inactive_file 30\n",
            },
            150,
        ),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(cgroup, files, wanted, tmp_path, monkeypatch):
    for name, content in (MEMINFO | {"proc/self/cgroup": cgroup} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(host_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path / "cgroup")
    assert host_memory.available_bytes() == wanted
