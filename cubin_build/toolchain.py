"""Defines which chips are built for, and with which compiler and flags."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PTX = ROOT / "ptx"

BLACKWELL_TARGETS = ("sm_100a", "sm_103a", "sm_120f")
_TARGETS_WITHOUT_TMA = ("sm_89", "sm_87", "sm_80")
_NEED_TMA = ("tma", "persistent", "resident")
TARGETS = (*BLACKWELL_TARGETS, "sm_90a", *_TARGETS_WITHOUT_TMA)

# No fast math: quantize must divide exactly as numpy does.
FLAGS = ("-std=c++20", "-O3", "--Werror=all-warnings")

# All five components are pinned together, because nvcc alone would bring in an nvvm too new for its assembler.
NVCC_PACKAGES = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.2.2"

Version = tuple[int, ...]

# This is the nvcc of toolkit 13.2.2, and it and later ones are called "sound". Before it, code for Blackwell can have
# wrong values in registers after nested divergence (6111901 in NVIDIA's release notes). Earlier chips reconverge
# another way, so any nvcc 13 serves them.
OLDEST_SOUND: Version = (13, 2, 86)


class Nvcc(NamedTuple):
    path: Path
    version: Version

    @property
    def is_sound(self) -> bool:
        return self.version >= OLDEST_SOUND


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def version_in(data: bytes) -> Version:
    """Returns nvcc's version from the output of `nvcc --version`, or from a cubin, or () if it is not there."""
    match = re.search(rb"release [\d.]+, V(\d+)\.(\d+)\.(\d+)", data)
    return tuple(map(int, match.groups())) if match else ()


def sources(target: str) -> list[Path]:
    """Returns the .cu files that are compiled for a target. Each becomes a cubin of the same name."""
    everything = sorted(PTX.rglob("*.cu"))
    return [source for source in everything if source.stem not in _NEED_TMA or target not in _TARGETS_WITHOUT_TMA]


def inputs(source: Path) -> set[Path]:
    """Returns a source and every header of ours that it includes, directly or not. Includes are relative to ptx/."""
    included = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    return {source}.union(*(inputs(PTX / header) for header in included))


def cubins(targets: tuple[str, ...] = TARGETS) -> list[Path]:
    """Returns the paths of these targets' cubins, relative to ROOT."""
    return [Path("nvfp4/_cubins", target, f"{source.stem}.cubin") for target in targets for source in sources(target)]


def packaged_tool(name: str) -> Path | None:
    """Returns the path of a program in NVIDIA's wheel of that name, which does not put it on PATH, or None."""
    try:
        files = metadata.files(f"nvidia-cuda-{name}") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.match(f"bin/{name}")), None)


def find_nvcc() -> Nvcc | None:
    """Returns the first sound nvcc 13 in the Python environment, CUDA_HOME or PATH.

    Failing that, it returns the first older nvcc 13, or None if there is none.
    """
    home = os.environ.get("CUDA_HOME")
    folders = [f"{home}/bin", *os.get_exec_path()] if home else os.get_exec_path()
    older = None
    for path in filter(None, [packaged_tool("nvcc"), *(shutil.which("nvcc", path=folder) for folder in folders)]):
        nvcc = Nvcc(Path(path), version_in(subprocess.run([path, "--version"], capture_output=True).stdout))
        if nvcc.version[:1] == (13,):
            if nvcc.is_sound:
                return nvcc
            older = older or nvcc
    return older


def missing_packages() -> list[str]:
    nvcc = find_nvcc()
    return [] if nvcc and nvcc.is_sound else [NVCC_PACKAGES]


class UnsoundCompiler(Exception):
    """Says that the only nvcc available may miscompile for this chip."""


def run_nvcc(source: Path, output: Path, target: str, includes: Path = PTX) -> None:
    """Compiles to a cubin or to PTX, by the suffix of `output`."""
    nvcc = find_nvcc()
    remedy = f"pip install '{NVCC_PACKAGES}'"
    if nvcc is None:
        raise SystemExit(f"found no nvcc 13; install it with: {remedy}")
    if target in BLACKWELL_TARGETS and output.suffix == ".cubin" and not nvcc.is_sound:
        raise UnsoundCompiler(f"nvcc {dotted(nvcc.version)} may miscompile for Blackwell; for a sound one: {remedy}")
    output.parent.mkdir(parents=True, exist_ok=True)
    kind = "--" + output.suffix.removeprefix(".")
    architecture = f"--generate-code=arch={target.replace('sm_', 'compute_')},code={target}"
    subprocess.run([nvcc.path, kind, architecture, *FLAGS, f"-I{includes}", source, "-o", output], check=True)
