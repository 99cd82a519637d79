"""The towline program."""

import json
import socket

from harness import BUILD, PATIENCE_S, ProgramTest

FIELDS = ["test", "op", "transport", "size", "iterations", "latency_us", "p50_us", "p99_us",
          "messages_per_s", "mib_per_s",
          "lanes", "failovers"]


class Towline(ProgramTest):
    def output_of(self, *arguments, **options):
        return self.assert_succeeds(self.start("towline", *arguments, **options))

    def rows_of(self, *arguments):
        return [json.loads(line) for line in self.output_of("perf", "--json", *arguments).splitlines()]

    def test_help_and_version(self):
        self.assertRegex(self.output_of("--version"), r"^towline \d+\.\d+\.\d+\n$")
        self.assertIn("perf", self.output_of("--help"))
        self.assertIn("--window", self.output_of("perf", "--help"))

    def test_info_shows_devices_and_the_settings_in_force(self):
        env = {"TOWLINE_EAGER_LIMIT": " 8k\n"}
        self.assertRegex(self.output_of("info", env=env), r"tcp +lo +127\.0\.0\.1 +yes")
        info = json.loads(self.output_of("info", "--json", env=env))
        self.assertIn({"transport": "tcp", "device": "lo", "address": "127.0.0.1", "usable": True,
                       "problem": None, "variant": None, "port": None}, info["devices"])
        self.assertEqual(info["settings"]["TOWLINE_EAGER_LIMIT"],
                         {"value": "8 KiB", "origin": "environment"})

    def test_info_says_why_a_device_is_unusable_and_keeps_its_name_as_text(self):
        name = 'no"such\\\x1b'
        process = self.start("towline", "info", "--json", env={"TOWLINE_DEVICES": name})
        device, = [d for d in json.loads(process.stdout.readline())["devices"] if d["device"] == name]
        self.assertIn("no such interface", device["problem"])
        self.assert_fails(process, "TOWLINE_DEVICES names")

    def test_info_names_a_mistyped_variable(self):
        env = {"TOWLINE_TRANSPORT": "tcp", "TOWLINE_RANK": "0"}
        self.assertRegex(self.output_of("info", env=env), r"Unknown variables: .*TOWLINE_TRANSPORT\b")
        unknown = json.loads(self.output_of("info", "--json", env=env))["unknown_variables"]
        self.assertIn("TOWLINE_TRANSPORT", unknown)
        self.assertFalse({"TOWLINE_DEVICES", "TOWLINE_RANK"} & set(unknown))

    def test_check_tries_each_transport_on_this_host(self):
        self.assertRegex(self.output_of("check"), r"passed +tcp lo to lo +every kind of traffic")
        report = json.loads(self.output_of("check", "--json"))
        passed = [finding["subject"] for finding in report["findings"] if finding["result"] == "passed"]
        self.assertEqual((report["ok"], passed), (True, ["shm", "tcp lo to lo"]))
        self.assertIn("settings", report["host"])

    def test_check_serves_one_client_after_another_and_refuses_other_programs(self):
        server, address = self.serve("towline", "check", "--listen", "127.0.0.1:0")
        self.assert_fails(self.start("towline", "perf", address), "is a Towline listener, but not")
        for _ in range(2):
            self.assertRegex(self.output_of("check", address), r"passed +tcp +every kind of traffic")
        self.assertIsNone(server.poll())

    def test_check_says_so_if_its_server_is_gone(self):
        server, address = self.serve("towline", "check", "--listen", "127.0.0.1:0")
        server.kill()
        server.wait()
        self.assert_fails(self.start("towline", "check", address), "refused")

    def test_check_fails_if_nothing_can_be_tried(self):
        _, address = self.serve("towline", "check", "--listen", "127.0.0.1:0", env={"TOWLINE_TRANSPORTS": "shm"})
        process = self.start("towline", "check", address, "--json")
        report = json.loads(process.stdout.readline())
        self.assertFalse(report["ok"])
        self.assertIn("TOWLINE_TRANSPORTS", report["findings"][-1]["remedy"])
        self.assert_fails(process, "1 of .* checks failed")

    def test_perf_reports_each_test_and_operation(self):
        for test in "latency", "bandwidth":
            for op in "tag", "message", "put", "get", "atomic":
                typed, sizes = ("4,8", [4, 8]) if op == "atomic" else ("0,8, 300K", [0, 8, 300 * 1024])
                rows = self.rows_of("--test", test, "--op", op, "--size", typed,
                                    "--iterations", 10, "--window", 4, "--verify")
                self.assertEqual([row["size"] for row in rows], sizes)
                for row in rows:
                    self.assertEqual(list(row), FIELDS)
                    self.assertEqual([row["test"], row["op"], row["transport"], row["iterations"]],
                                     [test, op, "shm", 10])
                    self.assertLessEqual(row["p50_us"], row["p99_us"])
                    self.assertAlmostEqual(row["messages_per_s"] * row["latency_us"] / 1e6, 1, 1)

    def test_perf_measures_both_ways_cold_and_beside_a_stream(self):
        for transport in "shm", "tcp":
            for flags in (["--test", "duplex", "--verify"], ["--test", "duplex", "--op", "message"],
                          ["--beside", "1M", "--verify"], ["--beside", "64K", "--op", "get"]):
                rows = self.rows_of("--transport", transport, "--size", "8,300K", "--iterations", 40, *flags)
                self.assertEqual([row["transport"] for row in rows], [transport] * 2)
        [row] = self.rows_of("--size", 8, "--beside", "300K", "--offset", "1K", "--verify", "--iterations", 5000)
        self.assertGreater(row["beside_mib_per_s"], 0)
        self.assertEqual(len(self.rows_of("--cold", "--size", "100M", "--iterations", 6)), 1)

    def test_perf_moves_gpu_memory_between_processes(self):
        model = {"LD_LIBRARY_PATH": str(BUILD / "cuda_model"), "TOWLINE_LOG": "info"}
        for transport, way in ("shm", "by CUDA IPC"), ("tcp", "through host buffers"):
            for op in "tag", "message", "put", "get":
                process = self.start("towline", "perf", "--memory", "cuda", "--transport", transport, "--op", op, "--verify",
                                     "--test", "bandwidth", "--size", "8,300K", "--iterations", 6, "--window", 3, env=model)
                errors = process.communicate(timeout=PATIENCE_S)[1]
                self.assertEqual(process.returncode, 0, errors)
                self.assertIn(f"moves GPU memory over {transport} {way}", errors)

    def test_perf_sweeps_sizes_in_a_table_by_default(self):
        table = self.output_of("perf", "--iterations", 2, "--transport", " TCP")
        self.assertRegex(table, r"(?s)latency of op tag over tcp.*\n +8 B .*\n +4 MiB ")

    def test_the_server_outlives_a_client_that_dies(self):
        server, address = self.serve("towline", "perf", "--listen", "127.0.0.1:0")
        doomed = self.start("towline", "perf", address, "--json", "--size", ",".join(["8"] * 5000),
                            "--iterations", 1000)
        doomed.stdout.readline()
        doomed.kill()
        self.assertEqual(len(self.rows_of(address, "--size", 8, "--iterations", 10)), 1)
        self.assertIn("a client failed: peer lost", server.stderr.readline())

    def test_servers_let_in_only_those_with_their_secret(self):
        secret = {"TOWLINE_SECRET": "only-for-tests-0123456789abcdef01"}
        for command, *rest in ["perf", "--size", 8, "--iterations", 10], ["check"]:
            with self.subTest(command):
                server, address = self.serve("towline", command, "--listen", "127.0.0.1:0", env=secret)
                self.assert_fails(self.start("towline", command, address, *rest), "the peer has a secret")
                self.assertIn("we have a secret", server.stderr.readline())
                self.assert_succeeds(self.start("towline", command, address, *rest, env=secret))

    def test_the_server_bounds_what_a_client_has_it_allocate(self):
        _, address = self.serve("towline", "perf", "--listen", "127.0.0.1:0", "--max-memory", "2M")
        for too_much in ["--size", "1025K"], ["--size", 8, "--beside", "3M"], ["--size", 8, "--cold"]:
            client = self.start("towline", "perf", address, *too_much)
            self.assert_fails(client, "whose --max-memory is 2", status=2)
        self.assertEqual(len(self.rows_of(address, "--size", "1M", "--iterations", 2)), 1)

    def test_once_serves_one_client(self):
        server, address = self.serve("towline", "perf", "--listen", "127.0.0.1:0", "--once")
        self.rows_of(address, "--size", 8, "--iterations", 10)
        self.assert_succeeds(server)

    def test_a_client_says_that_its_server_died(self):
        server, address = self.serve("towline", "perf", "--listen", "127.0.0.1:0")
        client = self.start("towline", "perf", address, "--json", "--size", ",".join(["8"] * 5000),
                            "--iterations", 1000)
        client.stdout.readline()
        server.kill()
        self.assert_fails(client, f"peer lost.*process {server.pid}")

    def test_a_client_says_that_it_has_dialled_another_program(self):
        for command, evidence in ((["hello", "server", "127.0.0.1:0"], "no greeting"),
                                  (["copy_file", "receive", "127.0.0.1:0", self.folder / "file"], "for one file")):
            with self.subTest(command[0]):
                _, address = self.serve(*command)
                self.assert_fails(self.start("towline", "perf", address),
                                  f"{address} is a Towline listener, but not `towline perf --listen`: .*{evidence}")

    def test_each_failure_is_one_clear_line(self):
        unused = self.enterContext(socket.socket())
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for arguments, cause, status in [
                ([], "name a command", 2),
                (["perf", "--bogus"], "--bogus", 2),
                (["perf", "--size", "1MB"], "ambiguous", 2),
                (["perf", "--size", "1,024"], "ambiguous", 2),
                (["perf", "--iterations", "-1"], "whole number", 2),
                (["perf", "--offset", "4096"], "--offset", 2),
                (["perf", "--test", "speed"], r"latency\|bandwidth", 2),
                (["perf", "--listen", address, "--size", "8"], "excludes", 2),
                (["perf", "--size", "1T"], "at most", 2),
                (["perf", "--op", "atomic", "--size", "16"], "4 or 8", 2),
                (["perf", "--op", "put", "--cold"], "for messages", 2),
                (["perf", "--transport", "pigeon"], "pigeon", 2),
                (["perf", "--cpu", "1023"], "--cpu 1023", 2),
                (["perf", "localhost"], "has no port", 2),
                (["perf", address], "Connection refused", 1),
                (["perf", "--listen", address], "already in use", 1)]:
            with self.subTest(arguments):
                self.assert_fails(self.start("towline", *arguments), f"^towline: .*{cause}", status)
