"""The towline program and the examples on the devices of TOWLINE_TEST_DEVICES."""

import json
import os
import random

from harness import BUILD, ProgramTest
from test_examples import check_examples

DEVICES = os.environ["TOWLINE_TEST_DEVICES"].split(",")
SERVER = {"TOWLINE_DEVICES": DEVICES[0]}
CLIENT = {"TOWLINE_DEVICES": DEVICES[-1]}


class Rdma(ProgramTest):
    def test_info_shows_the_port_as_usable(self):
        info = json.loads(self.assert_succeeds(self.start("towline", "info", "--json", env=SERVER)))
        usable = [d["device"] for d in info["devices"] if d["transport"] == "rc" and d["usable"]]
        self.assertRegex(usable[0], f"^{DEVICES[0]}")

    def test_info_names_the_back_end_of_dc(self):
        info = self.start("towline", "info", env=SERVER | {"TOWLINE_TRANSPORTS": "dc"})
        self.assertRegex(self.assert_succeeds(info), f"dc +{DEVICES[0]}.* yes, with the (rc|mlx5) back end")

    def test_perf_polls_over_each_transport(self):
        for transport in "rc", "dc", "ud":
            run = self.start("towline", "perf", "--transport", transport, "--poll", "--size", "8",
                             "--iterations", 20, "--verify", "--json", env=SERVER)
            self.assertEqual(json.loads(self.assert_succeeds(run))["transport"], transport)

    def test_perf_moves_to_rc_by_itself_and_verifies_each_operation(self):
        no_shm = {"TOWLINE_TRANSPORTS": "tcp,ud,rc"}
        _, address = self.serve("towline", "perf", "--listen", "127.0.0.1:0", env=SERVER | no_shm)
        for op in "tag", "message", "put", "get", "atomic":
            client = self.start("towline", "perf", address, "--op", op, "--test", "bandwidth",
                                "--size", "4,8" if op == "atomic" else "8,300K", "--iterations", 8,
                                "--window", 4, "--verify", "--json", env=CLIENT)
            rows = [json.loads(line) for line in self.assert_succeeds(client).splitlines()]
            self.assertEqual([row["transport"] for row in rows], ["rc", "rc"])

    def test_graph_maps_ud(self):
        run = self.start("towline", "graph", "--ranks", 4, "--transport", "ud", "--size", "64k",
                         "--iterations", 2, "--window", 2, "--json", env=SERVER)
        rows = [json.loads(line) for line in self.assert_succeeds(run).splitlines()]
        self.assertEqual([row["error"] for row in rows], [None] * 12)

    def test_the_examples_work_over_rc(self):
        check_examples(self, BUILD / "bin", SERVER | {"TOWLINE_TRANSPORTS": "rc"})

    def test_a_file_arrives_intact(self):
        source, copy = self.folder / "source", self.folder / "copy"
        source.write_bytes(random.Random(1).randbytes(5_000_000))
        only_rc = {"TOWLINE_TRANSPORTS": "rc"}
        receiver, address = self.serve("copy_file", "receive", "127.0.0.1:0", copy, env=SERVER | only_rc)
        self.assert_succeeds(self.start("copy_file", "send", address, source, env=CLIENT | only_rc))
        self.assert_succeeds(receiver)
        self.assertEqual(copy.read_bytes(), source.read_bytes())
