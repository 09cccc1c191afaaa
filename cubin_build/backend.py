"""The build backend: setuptools, with `make build` before each wheel."""

import os
import subprocess
import sys
from typing import Any

from setuptools import build_meta

from .toolchain import ROOT, missing_packages

build_sdist = build_meta.build_sdist
prepare_metadata_for_build_wheel = build_meta.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build_meta.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return missing_packages()


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _make_cubins()
    return str(build_meta.build_wheel(*args, **kwargs))


def build_editable(*args: Any, **kwargs: Any) -> str:
    _make_cubins()
    return str(build_meta.build_editable(*args, **kwargs))


def _make_cubins() -> None:
    # pip may itself have been started by make, whose job server does not reach this far.
    environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
    subprocess.run(["make", "build", f'PYTHON="{sys.executable}"'], cwd=ROOT, env=environment, check=True)
