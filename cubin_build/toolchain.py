"""Which chips are built for, with which compiler and flags."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PTX = ROOT / "ptx"

TARGETS = ("sm_100a", "sm_103a", "sm_120f", "sm_90a", "sm_89", "sm_80")
_TARGETS_WITHOUT_TMA = ("sm_89", "sm_80")

# No fast math: quantize must divide exactly as numpy does.
FLAGS = ("-std=c++20", "-O3", "--Werror=all-warnings")

# All five are pinned together, because nvcc alone would bring in an nvvm too new for its assembler.
NVCC_PACKAGES = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"


def sources(target: str) -> list[Path]:
    """One for each cubin, which has its name."""
    return [
        source for source in sorted(PTX.rglob("*.cu")) if source.stem != "tma" or target not in _TARGETS_WITHOUT_TMA
    ]


def packaged_tool(name: str) -> Path | None:
    """A program from NVIDIA's wheel of that name, which is not put on PATH."""
    try:
        files = metadata.files(f"nvidia-cuda-{name}") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.match(f"bin/{name}")), None)


def find_nvcc() -> Path | None:
    """The first nvcc 13 in the Python environment, CUDA_HOME or PATH. Version 12.9 can miscompile FP4."""
    home = os.environ.get("CUDA_HOME")
    for candidate in packaged_tool("nvcc"), home and shutil.which("nvcc", path=f"{home}/bin"), shutil.which("nvcc"):
        if candidate:
            version = subprocess.run([candidate, "--version"], capture_output=True, text=True).stdout
            if re.search(r"release 13\.", version):
                return Path(candidate)
    return None


def missing_packages() -> list[str]:
    return [] if find_nvcc() else [NVCC_PACKAGES]


def run_nvcc(source: Path, output: Path, target: str, includes: Path = PTX) -> None:
    """Compiles to a cubin or to PTX, by the suffix of `output`."""
    nvcc = find_nvcc()
    if nvcc is None:
        raise SystemExit(f"found no nvcc 13; install it with: pip install '{NVCC_PACKAGES}'")
    output.parent.mkdir(parents=True, exist_ok=True)
    kind = "--" + output.suffix.removeprefix(".")
    architecture = f"--generate-code=arch={target.replace('sm_', 'compute_')},code={target}"
    subprocess.run([nvcc, kind, architecture, *FLAGS, f"-I{includes}", source, "-o", output], check=True)
