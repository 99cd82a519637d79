"""The installed package."""

import subprocess
from pathlib import Path

from harness import BUILD, PATIENCE_S, ProgramTest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class Install(ProgramTest):
    def check(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_a_consumer_outside_the_checkout_builds_and_runs(self):
        prefix, build = self.folder / "prefix", self.folder / "build"
        self.check("cmake", "--install", BUILD, "--prefix", prefix)
        (self.folder / "CMakeLists.txt").write_text(f"""
            cmake_minimum_required(VERSION 3.25)
            project(consumer CXX)
            find_package(towline REQUIRED)
            add_executable(hello "{EXAMPLES / "hello.cc"}")
            target_link_libraries(hello PRIVATE towline::towline)""")
        self.check("cmake", "-G", "Ninja", "-S", self.folder, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
        self.check("cmake", "--build", build)

        server, address = self.serve(build / "hello", "server", "127.0.0.1:0")
        self.assert_succeeds(self.start(build / "hello", "client", address))
        self.assertIn("Hello", self.assert_succeeds(server))
        self.assert_succeeds(self.start(prefix / "bin/towline", "info"))

        for header in (prefix / "include/towline").iterdir():
            self.assertNotRegex(header.read_text(), r'#include (<[^>]*[./]|"(?!towline/))', header)
