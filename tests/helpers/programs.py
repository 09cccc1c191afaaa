"""For tests that need a process of their own."""

import os
import subprocess
import sys

from tests.helpers import ROOT


def run_program(text, *, may_complain=False, **variables):
    """Returns what it prints. It must succeed."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", text]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert may_complain or not done.stderr
    return done.stdout
