"""Packages that only some features need."""

import importlib
from typing import Any

LLM_PACKAGES = "tokenizers jinja2 huggingface-hub llguidance"
SERVE_PACKAGES = f"{LLM_PACKAGES} prometheus-client pydantic starlette uvicorn"
# An extra of several packages is named whole, so that one `pip install` is enough.
_WHOLE_EXTRAS = {"tokenizers": LLM_PACKAGES, "jinja2": LLM_PACKAGES, "transformers": "transformers torch"}


class MissingExtra(ModuleNotFoundError, ValueError):
    """Also a ValueError, which is what any other input that cannot be read raises."""


def missing_extra(packages: str, purpose: str, name: str | None) -> MissingExtra:
    needs = "further packages" if " " in packages else "a further package"
    return MissingExtra(f"{purpose} needs {needs}: pip install {packages}", name=name)


def import_extra(package: str, purpose: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing_extra(extra or _WHOLE_EXTRAS.get(package, package), purpose, package) from error
