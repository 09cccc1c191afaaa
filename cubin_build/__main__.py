"""What the Makefile asks of the toolchain."""

import subprocess
import sys
from pathlib import Path

from .toolchain import TARGETS, missing_packages, run_nvcc, sources

match sys.argv[1:]:
    case ["list"]:
        print(*(f"nvfp4/_cubins/{target}/{source.stem}.cubin" for target in TARGETS for source in sources(target)))
    case ["missing-packages"]:
        print(*missing_packages())
    case ["compile", name]:
        cubin = Path(name)
        [source] = (source for source in sources(cubin.parent.name) if source.stem == cubin.stem)
        try:
            run_nvcc(source, cubin, target=cubin.parent.name)
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)  # nvcc has said why
    case _:
        sys.exit("usage: python -m cubin_build list | missing-packages | compile nvfp4/_cubins/TARGET/NAME.cubin")
