"""Runs Python programs as processes of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
PATIENCE_S = 300
LONG = 3 << 20  # Above the eager limit.


def run(*arguments):
    """Returns its output. It must succeed, and write no errors."""
    done = subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def run_code(code):
    return run("-c", textwrap.dedent(code))
