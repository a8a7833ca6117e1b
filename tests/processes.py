"""Runs commands for the tests that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command, cwd=ROOT, env=None):
    """Returns what the command printed, and fails the test with that if its status is not zero."""
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def run_python(*arguments, cwd=ROOT):
    """Runs this interpreter with the source tree on its path."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return run(sys.executable, *arguments, cwd=cwd, env=os.environ | {"PYTHONPATH": path})
