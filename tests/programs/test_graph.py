"""towline graph, and through it jobs under each way of launching."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from harness import BUILD, MPIRUN, PATIENCE_S, SOURCE, ProgramTest, free_port

TOWLINE = BUILD / "bin/towline"
LIGHT = ["--size", "64k", "--iterations", 2, "--window", 3]


def all_pairs(size):
    return {(a, b) for a in range(size) for b in range(size) if a != b}


class GraphTest(ProgramTest):
    def failed_pairs(self, output, size):
        """Checks the JSON of all pairs, and returns the cause of each failure."""
        rows = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([(row["from"], row["to"]) for row in rows], sorted(all_pairs(size)))
        for row in rows:
            self.assertEqual(list(row), ["from", "to", "mib_per_s", "error", "lanes", "failovers"])
            self.assertTrue(row["mib_per_s"] is None if row["error"] else row["mib_per_s"] > 0, row)
        return {(row["from"], row["to"]): row["error"] for row in rows if row["error"]}

    def assert_tables(self, output, size):
        names = [f"{os.uname().nodename}:{rank}" for rank in range(size)]
        tables = [[line.split("\t") for line in block.splitlines()] for block in output.split("\n\n")[1:]]
        self.assertEqual([table[0] for table in tables], [["Send", *names], ["Recv", *names]])
        for table, direction in zip(tables, ["to", "from"]):
            self.assertEqual([row[0] for row in table[1:]], [f"{name} {direction}" for name in names])
            for rank, row in enumerate(table[1:]):
                self.assertEqual([float(cell) > 0 for cell in row[1:]], [i != rank for i in range(size)])


class Local(GraphTest):
    def start_rank(self, rank, size, port, *arguments):
        return self.start("towline", "graph", *arguments, env={
            "TOWLINE_RANK": f" {rank}\n", "TOWLINE_SIZE": str(size), "TOWLINE_ROOT": f"127.0.0.1:{port}\n"})

    def test_sixteen_ranks_give_tables_and_a_picture(self):
        picture = self.folder / "map.svg"
        run = self.start("towline", "graph", "--ranks", 16, *LIGHT, "--svg", picture)
        output, progress = run.communicate(timeout=PATIENCE_S)
        self.assertEqual(run.returncode, 0, progress)
        self.assertIn("[15/15]", progress)
        self.assert_tables(output, 16)
        self.assertEqual(len(ElementTree.parse(picture).findall(".//{*}rect/{*}title")), 16 * 15)

    def test_one_rank_has_no_pairs(self):
        self.assert_tables(self.assert_succeeds(self.start("towline", "graph", "--ranks", 1)), 1)

    def test_the_others_are_measured_when_a_rank_dies_or_stops(self):
        for victim, fate, cause in ((2, signal.SIGKILL, "peer lost"), (0, signal.SIGKILL, "peer lost"),
                                    (1, signal.SIGSTOP, "no answer for 3 ?s")):
            with self.subTest(victim=victim, fate=fate):
                port = free_port(self)
                ranks = [self.start_rank(rank, 5, port, "--iterations", 30, "--timeout", 3, "--json",
                                         "--transport", "tcp") for rank in range(5)]
                self.assertIn("[1/4]", ranks[0].stderr.readline())
                ranks.pop(victim).send_signal(fate)
                outputs = [rank.communicate(timeout=PATIENCE_S)[0] for rank in ranks]
                self.assertEqual([rank.returncode for rank in ranks], [1] * 4)
                failed = self.failed_pairs("".join(outputs), 5)
                self.assertTrue(failed and all(victim in pair for pair in failed), failed)
                for error in failed.values():
                    self.assertRegex(error, cause)

    def test_the_next_rank_writes_if_the_writer_dies(self):
        port, picture = free_port(self), self.folder / "map.svg"
        os.mkfifo(picture)  # Nobody reads it, so rank 0 never finishes.
        ranks = [self.start_rank(rank, 3, port, *LIGHT, "--json", *(["--svg", picture] if rank == 0 else []))
                 for rank in range(3)]
        ranks[0].stdout.readline()
        ranks[0].kill()
        self.assertEqual(self.failed_pairs(self.assert_succeeds(ranks[1]), 3), {})

    def test_a_window_may_take_longer_than_the_timeout(self):
        self.assert_succeeds(self.start("towline", "graph", "--ranks", 2, "--transport", "tcp", "--timeout", 2,
                                        "--size", "16M", "--window", 500, "--iterations", 1))

    def test_ranks_with_different_flags_say_so(self):
        port = free_port(self)
        ranks = [self.start_rank(rank, 2, port, "--size", rank + 1) for rank in range(2)]
        self.assert_fails(ranks[0], "the receiver has --size")

    def test_each_failure_is_one_clear_line(self):
        for arguments, cause, status in [
                ([], "in no job", 2),
                (["--ranks", 257], "from 1 to 256", 2),
                (["--ranks", 2, "--size", 0], "from 1 B to 1 GiB", 2),
                (["--ranks", 2, "--timeout", "soon"], "--timeout", 2),
                (["--ranks", 2, "--timeout", "0"], "from 0.1 seconds", 2),
                (["--ranks", 2, "--transport", "pigeon"], "pigeon", 2),
                (["--ranks", 2, *LIGHT, "--svg", self.folder / "no/map.svg"], "cannot write .*No such", 1)]:
            with self.subTest(arguments):
                self.assert_fails(self.start("towline", "graph", *arguments), f"^towline: .*{cause}", status)
        self.assert_fails(self.start("towline", "graph", "--ranks", 4, env={"TOWLINE_JOIN_TIMEOUT": "5"}),
                          "^towline: .*TOWLINE_JOIN_TIMEOUT", 2)


class Mpirun(GraphTest):
    def test_sixteen_ranks(self):
        self.assert_tables(self.assert_succeeds(self.start(*MPIRUN, "-np", 16, TOWLINE, "graph", *LIGHT)), 16)

    def test_the_others_are_measured_when_a_rank_dies(self):
        graph = [TOWLINE, "graph", "--transport", "tcp", "--iterations", 30, "--json"]
        run = self.start(*MPIRUN, "--enable-recovery", "-np", 3, *graph,
                         ":", "-np", 1, "sh", "-c", 'echo $$; exec "$@"', "sh", *graph)
        victim = int(run.stdout.readline())
        self.assertIn("[1/3]", run.stderr.readline())
        os.kill(victim, signal.SIGKILL)
        failed = self.failed_pairs(run.stdout.read(), 4)
        self.assertTrue(failed and all(3 in pair for pair in failed), failed)
        self.assertIn("pairs failed", run.stderr.read())

    def test_a_rank_that_never_joins_is_named(self):
        graph = [TOWLINE, "graph", "--timeout", 4]
        run = self.start(*MPIRUN, "--mca", "orte_abort_on_non_zero_status", 0,
                         "-np", 2, *graph, ":", "-np", 1, "sleep", 6, ":", "-np", 1, *graph)
        errors = run.communicate(timeout=PATIENCE_S)[1]
        self.assertEqual(len(re.findall("rank 2 did not join the job of 4", errors)), 3, errors)

    @classmethod
    def setUpClass(cls):
        cls.program = cls.make_class_folder() / "launched_rank"
        subprocess.run([os.environ.get("CXX", "c++"), "-std=c++20", Path(__file__).with_name("launched_rank.cc"),
                        "-o", cls.program, f"-I{SOURCE}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib",
                        "-ltowline-job", "-ltowline"], check=True)

    def lines_of(self, size, mode):
        return sorted(self.assert_succeeds(self.start(*MPIRUN, "-np", size, self.program, mode, self.folder))
                      .splitlines())

    def test_a_late_rank_gets_the_same_verdict_and_all_may_try_again(self):
        self.assertEqual(self.lines_of(2, "late"),
                         ["joined"] * 2 + ["rank 1 did not join the job of 2 in time"] * 2)

    def test_a_stuck_launcher_holds_up_neither_the_first_join_nor_a_later_one(self):
        self.assertEqual(self.lines_of(1, "stuck"), ["joined"] + ["the launcher did not answer in time"] * 2)

    def test_a_forked_child_destroys_the_job_and_leaves_the_launcher_to_its_parent(self):
        self.assertEqual(self.lines_of(2, "fork"), ["joined"] * 4 + ["the child ended with 0"] * 2)


class Networks(GraphTest):
    def test_the_map_shows_a_link_that_is_cut(self):
        own_network = [shutil.which("unshare"), "--map-root-user", "--net", "--mount"]
        if subprocess.run([*own_network, "true"], check=False).returncode != 0:
            self.skipTest("this system forbids user namespaces")
        for cut in (1, 3), (0, 2):
            picture = self.folder / "map.svg"
            run = self.start(*own_network, Path(__file__).with_name("routed-ranks"), 5, *cut,
                             TOWLINE, "graph", *LIGHT, "--timeout", 4, "--json", "--svg", picture)
            output, errors = run.communicate(timeout=PATIENCE_S)
            self.assertEqual(run.returncode, 1, errors)
            self.assertEqual(set(self.failed_pairs(output, 5)), {cut, cut[::-1]})
            self.assertIn("2 of 20 pairs failed", errors)
            self.assertEqual(len(ElementTree.parse(picture).findall(".//{*}rect[@fill='#d7191c']/{*}title")), 2)
