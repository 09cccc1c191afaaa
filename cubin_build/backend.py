"""Implements the build backend, which is setuptools with `make build` run before each wheel.

It compiles for every chip, unless the setting `cubins` names some: `pip install . -C cubins=sm_89,sm_120f`.
The Makefile passes `cubins=none`, and compiles those that it needs itself.
"""

import os
import shutil
import subprocess
import sys
from typing import Any

from setuptools import build_meta

from .toolchain import OLDEST_SOUND, ROOT, TARGETS, cubins, dotted, missing_packages, version_in

Settings = dict[str, Any] | None

build_sdist = build_meta.build_sdist
prepare_metadata_for_build_wheel = build_meta.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build_meta.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return missing_packages()


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    """Builds a wheel. It may be installed anywhere, so every cubin must be up to date and from a sound compiler."""
    if packages := missing_packages():
        raise SystemExit(f"a wheel needs nvcc {dotted(OLDEST_SOUND)} or later: pip install '{packages[0]}'")
    asked = _targets(config_settings)
    present = [cubin for cubin in map(ROOT.joinpath, cubins()) if cubin.exists()]
    for cubin in present:
        if version_in(cubin.read_bytes()) < OLDEST_SOUND:
            cubin.unlink()
    # setuptools packs every cubin that is in the checkout, and every one that an earlier wheel left in build/.
    _make_cubins(asked | {cubin.parent.name for cubin in present})
    shutil.rmtree(ROOT / "build/lib/nvfp4/_cubins", ignore_errors=True)
    return str(build_meta.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _make_cubins(_targets(config_settings))
    return str(build_meta.build_editable(wheel_directory, config_settings, metadata_directory))


def _targets(config_settings: Settings) -> set[str]:
    setting = (config_settings or {}).get("cubins", ",".join(TARGETS))
    if setting == "none":
        return set()
    targets = set(str(setting).split(","))
    if not targets <= set(TARGETS):
        raise SystemExit(f"cubins must be none, or some of {','.join(TARGETS)}; got {setting!r}")
    return targets


def _make_cubins(targets: set[str]) -> None:
    if not targets:
        return
    # pip may itself have been started by make, whose job server is not inherited through pip.
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MAKELEVEL")}
    command = ["make", "build", f'PYTHON="{sys.executable}"', f"TARGETS={' '.join(sorted(targets))}"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
