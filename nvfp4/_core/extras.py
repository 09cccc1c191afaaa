"""Packages that only some features need."""

import importlib
from typing import Any


class MissingExtra(ModuleNotFoundError, ValueError):
    """Also a ValueError, which is what any other input that cannot be read raises."""


def import_extra(package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs a further package: pip install {package}", name=package) from error
