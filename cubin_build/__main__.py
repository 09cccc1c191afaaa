"""Implements the commands that the Makefile uses to query and run the toolchain."""

import subprocess
import sys
from pathlib import Path

from . import mirror
from .toolchain import PTX, ROOT, TARGETS, UnsoundCompiler, cubins, inputs, missing_packages, run_nvcc, sources

USAGE = "list [TARGET ...] | inputs | present-target | missing-packages | mirrors | compile FOLDER/TARGET/NAME.cubin"


def present_target() -> str:
    """Returns the target of GPU 0, or "" if there is no usable GPU. The `nvfp4` commands then report why."""
    from nvfp4._driver import CudaError, get_device
    from nvfp4._runtime.cubins import chip_of

    try:
        return chip_of(get_device(0)).target
    except CudaError:
        return ""


match sys.argv[1:]:
    case ["list", *targets]:
        if unknown := set(targets) - set(TARGETS):
            sys.exit(f"targets must be among {' '.join(TARGETS)}, got {' '.join(unknown)}")
        print(*cubins(tuple(targets) or TARGETS))
    case ["inputs"]:
        print(*(f"{source.stem}={path.relative_to(ROOT)}" for source in PTX.rglob("*.cu") for path in inputs(source)))
    case ["present-target"]:
        print(present_target())
    case ["missing-packages"]:
        print(*missing_packages())
    case ["mirrors"]:
        mirror.write_all()
    case ["compile", name]:
        cubin = Path(name)
        [source] = (source for source in sources(cubin.parent.name) if source.stem == cubin.stem)
        try:
            run_nvcc(source, cubin, target=cubin.parent.name)
        except UnsoundCompiler as reason:
            cubin.unlink(missing_ok=True)  # Any cubin that is there is older than its sources.
            print(f"left out {cubin}: {reason}", file=sys.stderr)
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)  # nvcc has already printed the error.
    case _:
        sys.exit(f"usage: python -m cubin_build {USAGE}")
