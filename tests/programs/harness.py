"""Runs the programs of the build in TOWLINE_BUILD_DIR, on loopback."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["TOWLINE_BUILD_DIR"])
PATIENCE_S = 300


class ProgramTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def start(self, program, *arguments, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TOWLINE_")}
        inherited["TOWLINE_DEVICES"] = "lo"  # Or else a host's RDMA device would be chosen.
        process = self.enterContext(subprocess.Popen(
            [BUILD / "bin" / program, *map(str, arguments)], env=inherited | (env or {}),
            stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options))
        self.addCleanup(process.kill)
        return process

    def serve(self, program, *arguments, **options):
        """Returns the process and the address that it listens on."""
        process = self.start(program, *arguments, **options)
        first_line = process.stdout.readline()
        self.assertRegex(first_line, r"^listening on 127\.0\.0\.1:\d+$")
        return process, first_line.split()[-1]

    def assert_succeeds(self, process):
        """Returns its standard output."""
        output, errors = process.communicate(timeout=PATIENCE_S)
        self.assertEqual(process.returncode, 0, errors)
        return output

    def assert_fails(self, process, cause, status=1):
        """Apart from a progress bar, it must print one line, which matches `cause`."""
        errors = process.communicate(timeout=PATIENCE_S)[1]
        lines = [line for line in errors.splitlines() if not line.startswith("[")]
        self.assertEqual((process.returncode, len(lines)), (status, 1), errors)
        self.assertRegex(lines[0], cause)
