"""Consumers outside the checkout, built in each way that the guide describes, and run."""

import re
import shutil
import subprocess
from pathlib import Path

from harness import BUILD, PATIENCE_S, SOURCE, ProgramTest
from test_examples import check_examples

HELLO = SOURCE / "examples/hello.cc"
ONE_RANK = """#include <towline/job.h>
int main() { return towline::Job::Join({.rank = 0, .size = 1, .root = "127.0.0.1:0"}).ok() ? 0 : 1; }"""


class ConsumerTest(ProgramTest):
    def check(self, *command):
        # One of these commands compiles the whole library, a file at a time.
        done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE_S, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def build(self, source, *options):
        build = self.folder / "build"
        self.check("cmake", "-G", "Ninja", "-S", source, "-B", build, *options)
        self.check("cmake", "--build", build)
        return build

    def build_project(self, lines, *options):
        (self.folder / "one_rank.cc").write_text(ONE_RANK)
        (self.folder / "CMakeLists.txt").write_text(
            f"cmake_minimum_required(VERSION 3.25)\nproject(consumer CXX)\n{lines}")
        return self.build(self.folder, *options)

    def greet(self, hello, **options):
        server, address = self.serve(hello, "server", "127.0.0.1:0", **options)
        self.assert_succeeds(self.start(hello, "client", address, **options))
        self.assertEqual(self.assert_succeeds(server), "Hello, Towline\n")

    def needed_by(self, binary):
        return " ".join(re.findall(r"NEEDED +(\S+)", self.check("objdump", "-p", binary)))


class Installed(ConsumerTest):
    """What the Debian package holds, unpacked somewhere else than it was meant for."""

    @classmethod
    def setUpClass(cls):
        root = cls.make_class_folder()
        subprocess.run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", root], check=True)
        (cls.package,) = root.glob("towline_*.deb")
        subprocess.run(["dpkg-deb", "--extract", cls.package, root], check=True)
        cls.prefix = root / "usr"
        (cls.provider,) = cls.prefix.rglob("libtowline-fi.so")

    def test_it_depends_on_what_it_links_and_on_no_headers(self):
        depends = self.check("dpkg-deb", "--field", self.package, "Depends")
        for package in "libabsl", "libuv1", "libpmix2":
            self.assertIn(package, depends)
        for package in "libibverbs1", "ibverbs-providers", "librdmacm1":
            self.assertNotIn(package, depends)
            self.assertIn(package, self.check("dpkg-deb", "--field", self.package, "Recommends"))
        self.assertNotIn("-dev", depends)
        self.assertIn("libtowline 2 towline", self.check("dpkg-deb", "--info", self.package, "shlibs"))
        self.assert_succeeds(self.start(self.prefix / "bin/towline", "info"))

    def test_the_provider_is_where_libfabric_looks(self):
        library = Path(self.check("pkg-config", "--variable=libdir", "libfabric").strip(), "libfabric.so")
        folder = f"/{self.provider.parent.relative_to(self.prefix.parent)}\0"
        self.assertTrue(folder.encode() in library.read_bytes(), folder)

    def test_nothing_links_rdma_core(self):
        for name in "lib/libtowline.so.2", "lib/libtowline-job.so.2", self.provider, "bin/towline":
            self.assertNotRegex(self.needed_by(self.prefix / name), "verbs|rdma|mlx5")
        for path in *self.prefix.glob("lib/pkgconfig/*"), *self.prefix.glob("lib/cmake/towline/*"):
            self.assertNotRegex(path.read_text(), "verbs|rdma|mlx5", path)

    def info_beside_verbs(self, source, **settings):
        """`towline info`, where libibverbs is built from `source`, or else is an empty file."""
        library = self.folder / "libibverbs.so.1"
        library.write_text("")
        if source:
            (self.folder / "verbs.cc").write_text(source)
            self.check("g++", "-shared", "-fPIC", self.folder / "verbs.cc", "-o", library)
        return self.assert_succeeds(self.start(self.prefix / "bin/towline", "info",
                                               env={"LD_LIBRARY_PATH": str(self.folder), **settings}))

    def test_it_works_without_a_usable_libibverbs_and_says_why(self):
        for source, cause in (None, "cannot load libibverbs.so.1 .*libibverbs1"), ("int x;", "libibverbs.so.1 is too old"):
            info = self.info_beside_verbs(source)
            self.assertRegex(info, r"tcp +lo .* yes")
            for transport in "rc", "ud", "dc":
                self.assertRegex(info, f"{transport} .* no: {cause}")

    def test_a_worker_that_may_not_use_rdma_does_not_load_libibverbs(self):
        announces = '#include <cstdio>\nint x = std::puts("libibverbs is loaded");'
        self.assertIn("libibverbs is loaded", self.info_beside_verbs(announces))
        self.assertNotIn("libibverbs", self.info_beside_verbs(announces, TOWLINE_TRANSPORTS="shm,tcp"))

    def test_the_libraries_export_what_the_headers_declare(self):
        headers = "".join(path.read_text() for path in (self.prefix / "include").rglob("*.h"))
        declared = set(re.findall(r"\w+", re.sub("//.*", "", headers)))
        for name in "libtowline.so.2", "libtowline-job.so.2":
            library = self.prefix / "lib" / name
            self.assertRegex(self.check("objdump", "-p", library), rf"SONAME +{name}\n")
            symbols = self.check("nm", "--dynamic", "--demangle", "--defined-only", "-j", library).splitlines()
            symbols.remove("TOWLINE_2")
            self.assertGreater(len(symbols), 5)
            for symbol in symbols:
                self.assertRegex(symbol, "^towline(::|_)")
                self.assertFalse(set(re.findall(r"\w+", re.split(r"[(\[@]", symbol)[0])) - declared, symbol)

    def test_every_c_function_is_exported(self):
        header = re.sub("//.*", "", (self.prefix / "include/towline/towline_c.h").read_text())
        symbols = self.check("nm", "--dynamic", "--defined-only", "-j", *self.prefix.glob("lib/libtowline*.so"))
        declared = set(re.findall(r"\b(towline_\w+)\(", header))
        self.assertGreater(len(declared), 100)
        self.assertEqual(declared, set(re.findall(r"^towline_\w+", symbols, re.MULTILINE)))

    def test_the_c_example_builds_with_cc_and_pkg_config(self):
        for module in "towline", "towline-static":
            flags = self.check("env", f"PKG_CONFIG_PATH={self.prefix}/lib/pkgconfig",
                               "pkg-config", "--cflags", "--libs", module)
            self.check("cc", "-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", SOURCE / "examples/hello.c",
                       "-o", self.folder / "hello", *flags.split())
            self.greet(self.folder / "hello", env={"LD_LIBRARY_PATH": str(self.prefix / "lib")})

    def test_the_examples_build_with_find_package_and_work(self):
        build = self.build(self.prefix / "share/doc/towline/examples", f"-DCMAKE_PREFIX_PATH={self.prefix}",
                           "-DCMAKE_DISABLE_FIND_PACKAGE_absl=ON")
        self.greet(build / "hello")
        for transport in "shm", "tcp":
            check_examples(self, build, {"TOWLINE_TRANSPORTS": transport})

    def test_the_examples_of_release_1_0_build_unchanged_and_work(self):
        build = self.build(SOURCE / "tests/release-1.0/examples", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        self.greet(build / "hello")
        source, copy = self.folder / "source", self.folder / "copy"
        source.write_bytes(bytes(range(251)) * 40_000)
        receiver, address = self.serve(build / "copy_file", "receive", "127.0.0.1:0", copy)
        self.assert_succeeds(self.start(build / "copy_file", "send", address, source))
        self.assert_succeeds(receiver)
        self.assertEqual(copy.read_bytes(), source.read_bytes())
        for transport in "shm", "tcp":
            env = {"TOWLINE_TRANSPORTS": transport}
            for example, result in (("tensor_rpc", "0 called 1: 1000003 values"),
                                    ("kv_cache", "fetched 4096 blocks intact"), ("event_loop", "the sum is 2002000")):
                self.assertIn(result, self.assert_succeeds(self.start(build / example, env=env)))

    def test_find_package_has_jobs_and_static_libraries(self):
        build = self.build_project("""
            find_package(towline 2.0 REQUIRED COMPONENTS static)
            foreach(library job job_static)
              add_executable(${library} one_rank.cc)
              target_link_libraries(${library} PRIVATE towline::${library})
            endforeach()""", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        for program, shared in ("job", True), ("job_static", False):
            self.assertEqual("libtowline" in self.needed_by(build / program), shared)
            self.assert_succeeds(self.start(build / program))

    def test_pkg_config_has_them_all(self):
        source, program = self.folder / "one_rank.cc", self.folder / "one_rank"
        source.write_text(ONE_RANK)
        for module, shared in ("towline-job", True), ("towline-job-static", False):
            flags = self.check("env", f"PKG_CONFIG_PATH={self.prefix}/lib/pkgconfig",
                               "pkg-config", "--cflags", "--libs", module)
            self.check("g++", "-std=c++20", source, "-o", program, *flags.split())
            self.assertEqual("libtowline" in self.needed_by(program), shared)
            self.assert_succeeds(self.start(program, env={"LD_LIBRARY_PATH": str(self.prefix / "lib")}))


class Fetched(ConsumerTest):
    def test_it_builds_with_clang_and_without_rdma_core_and_leaks_nothing(self):
        # A repository of the files as they are now, committed or not.
        origin = self.folder / "origin"
        shutil.copytree(SOURCE, origin, ignore=shutil.ignore_patterns("build", ".git"))
        for command in ["init"], ["add", "."], ["commit", "--message", "Copy"]:
            self.check("git", "-C", origin, "-c", "user.name=test", "-c", "user.email=", *command)
        # These stand in front of rdma-core's headers, as if it were not installed.
        for header in "infiniband/verbs.h", "infiniband/mlx5dv.h", "rdma/rdma_cma.h":
            path = Path(self.folder, "absent", header)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("#error rdma-core is not installed\n")

        build = self.build_project(f"""
            include(FetchContent)
            FetchContent_Declare(towline GIT_REPOSITORY "{origin.as_uri()}" GIT_TAG HEAD)
            FetchContent_MakeAvailable(towline)
            add_executable(hello "{HELLO}")
            target_link_libraries(hello PRIVATE towline::towline)""",
            "-DCMAKE_CXX_COMPILER=clang++-19", f"-DCMAKE_CXX_FLAGS=-I{self.folder}/absent",
            "-DTOWLINE_WITH_RDMA=OFF")
        self.greet(build / "hello")
        self.assertNotRegex(self.needed_by(build / "_deps/towline-build/lib/libtowline.so"), "verbs|rdma|mlx5")
        self.assert_fails(self.start(build / "hello", "client", "127.0.0.1:1", env={"TOWLINE_TRANSPORTS": "rc"}),
                          "this build has shm, tcp")

        commands = self.check("ninja", "-C", build, "-t", "commands").splitlines()
        self.assertEqual([line for line in commands if re.search("/(tests|bench|cli)/", line)], [])
        (compile_hello,) = [line for line in commands if "hello.dir" in line and " -c " in line]
        self.assertNotRegex(compile_hello, " -(W|f|D|O)|towline-src/src")
        cache = (build / "CMakeCache.txt").read_text()
        self.assertEqual(re.findall(r"^(?:BUILD_TESTING|CPACK_|CMAKE_BUILD_TYPE:STRING=.)", cache, re.MULTILINE), [])
