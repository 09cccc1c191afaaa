"""Imports the optional packages that only some features need, and says what to install if one is missing."""

import importlib
from typing import Any

LLM_PACKAGES = "tokenizers jinja2 huggingface-hub llguidance"
SERVE_PACKAGES = f"{LLM_PACKAGES} prometheus-client pydantic starlette uvicorn"
# If one package of an extra is missing, the error names all of them, so that one `pip install` is enough.
_WHOLE_EXTRAS = {"tokenizers": LLM_PACKAGES, "jinja2": LLM_PACKAGES, "transformers": "transformers torch"}


class MissingExtra(ModuleNotFoundError, ValueError):
    """An optional package is not installed. It is also a ValueError, as for any input that cannot be read."""


def missing_extra(packages: str, purpose: str, name: str | None) -> MissingExtra:
    needs = "further packages" if " " in packages else "a further package"
    return MissingExtra(f"{purpose} needs {needs}: pip install {packages}", name=name)


def import_extra(package: str, purpose: str, extra: str | None = None) -> Any:
    """Imports `package`, or raises MissingExtra to say that `purpose` needs it, or needs the packages in `extra`."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing_extra(extra or _WHOLE_EXTRAS.get(package, package), purpose, package) from error
