"""For tests that need a process of their own."""

import os
import subprocess
import sys

from tests.helpers import ROOT


def run_program(text, **variables):
    """Returns what it prints. It must succeed, and complain of nothing."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", text]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
