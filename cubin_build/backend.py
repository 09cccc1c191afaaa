"""The build backend: setuptools, with `make build` before each wheel."""

import os
import subprocess
import sys
from typing import Any

from setuptools import build_meta

from .toolchain import OLDEST_SOUND, ROOT, cubins, dotted, missing_packages, version_in

build_sdist = build_meta.build_sdist
prepare_metadata_for_build_wheel = build_meta.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build_meta.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return missing_packages()


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(*args: Any, **kwargs: Any) -> str:
    """A wheel may go anywhere, so it has every chip's cubins, and all from a sound compiler."""
    if packages := missing_packages():
        raise SystemExit(f"a wheel needs nvcc {dotted(OLDEST_SOUND)} or later: pip install '{packages[0]}'")
    for cubin in map(ROOT.joinpath, cubins()):
        if cubin.exists() and version_in(cubin.read_bytes()) < OLDEST_SOUND:
            cubin.unlink()
    _make_cubins()
    return str(build_meta.build_wheel(*args, **kwargs))


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    """The Makefile passes `cubins=none`, and builds those that it needs itself."""
    if (config_settings or {}).get("cubins") != "none":
        _make_cubins()
    return str(build_meta.build_editable(wheel_directory, config_settings, metadata_directory))


def _make_cubins() -> None:
    # pip may itself have been started by make, whose job server does not reach this far.
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MAKELEVEL")}
    subprocess.run(["make", "build", f'PYTHON="{sys.executable}"'], cwd=ROOT, env=environment, check=True)
