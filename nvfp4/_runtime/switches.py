"""Reads the environment variables that act as on/off switches."""

import os
import sys


def is_on(name: str) -> bool:
    return os.environ.get(name, "") not in ("", "0")


def rules_only() -> bool:
    """Returns whether the user's tuning is to be ignored."""
    return is_on("NVFP4_RULES_ONLY")


def log(message: str) -> None:
    if is_on("NVFP4_LOG"):
        print(f"nvfp4: {message}", file=sys.stderr)
