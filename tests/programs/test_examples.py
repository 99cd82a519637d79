"""The example programs."""

import filecmp
import os
import random
import resource
import signal
import time

from harness import PATIENCE_S, ProgramTest

MIB = 1 << 20


def check_examples(test, folder, env):
    """Those that need no arguments."""
    def lines_of(example):
        return test.assert_succeeds(test.start(folder / example, env=env)).splitlines()

    calls = dict(line.split(": ", 1) for line in lines_of("tensor_rpc"))
    for caller in 0, 1:
        test.assertEqual(calls[f"{caller} called {1 - caller}"], "1000003 values")
        for leaver in 2, 3:
            test.assertRegex(calls[f"{caller} called {leaver}"], "^peer (aborted|lost).*not delivered")
    fetched, abandoned, stale, other = lines_of("kv_cache")
    test.assertEqual(fetched, "fetched 4096 blocks intact")
    test.assertIn("cancelled", abandoned)
    test.assertIn("remote access error", stale)
    test.assertEqual(other, "a read with the other key: ok")
    test.assertEqual(lines_of("event_loop"), ["the sum is 2002000"])
    late, finished, after = lines_of("rpc_server")
    test.assertIn("too late", late)
    test.assertEqual(finished.split(": ")[1].split(), [str(100_000 * call) for call in range(1, 9)])
    test.assertIn("peer closed", after)


class Hello(ProgramTest):
    def test_the_greeting_arrives(self):
        server, address = self.serve("hello", "server", "127.0.0.1:0")
        self.assert_succeeds(self.start("hello", "client", address))
        self.assertEqual(self.assert_succeeds(server), "Hello, Towline\n")
        self.assert_fails(self.start("hello", "client", address), "refused")


class CopyTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.source = self.folder / "source"
        self.copy = self.folder / "the copy"

    def start_copy(self, **receiver_options):
        receiver, address = self.serve("copy_file", "receive", "127.0.0.1:0", self.copy,
                                       **receiver_options)
        return self.start("copy_file", "send", address, self.source), receiver


class CopyFile(CopyTest):
    def start_endless_copy(self):
        """Returns once data is arriving."""
        with self.source.open("wb") as file:
            file.truncate(1 << 40)
        sender, receiver = self.start_copy()
        deadline = time.monotonic() + PATIENCE_S
        while not any(part.stat().st_size for part in self.folder.glob("*.partial-*")):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.001)
        return sender, receiver

    def test_files_arrive_intact(self):
        for size in 0, 1, MIB - 1, MIB, 4 * MIB, 9 * MIB + 7:
            self.source.write_bytes(random.Random(size).randbytes(size))
            for process in self.start_copy():
                self.assert_succeeds(process)
            self.assertEqual(self.copy.read_bytes(), self.source.read_bytes())

    def test_killing_the_sender_fails_the_receiver_and_keeps_the_old_file(self):
        self.copy.write_text("old")
        sender, receiver = self.start_endless_copy()
        sender.kill()
        self.assert_fails(receiver, r"^copy_file: peer lost: .*process \d+ over shm")
        self.assertEqual(self.copy.read_text(), "old")
        self.assertEqual(set(self.folder.iterdir()), {self.source, self.copy})

    def test_killing_the_receiver_fails_the_sender(self):
        sender, receiver = self.start_endless_copy()
        receiver.kill()
        self.assert_fails(sender, r"^copy_file: peer lost: .*process \d+ over shm")
        self.assertFalse(self.copy.exists())

    def test_both_sides_learn_that_the_receiver_cannot_write(self):
        def allow_one_mib():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

        for size in MIB + 1, 20 * MIB:
            self.source.write_bytes(bytes(size))
            for process in self.start_copy(preexec_fn=allow_one_mib):
                self.assert_fails(process, "cannot write .*the copy: File too large")
            self.assertEqual(list(self.folder.iterdir()), [self.source])

    def test_bad_paths_are_named(self):
        for role, path, cause in [("send", self.source, "No such file"),
                                  ("send", self.folder, "Is a directory"),
                                  ("receive", self.folder, "not a regular file")]:
            self.assert_fails(self.start("copy_file", role, "127.0.0.1:0", path), cause)


class CopyHugeFile(CopyTest):
    def test_five_gib_arrive_intact_in_bounded_memory(self):
        block = random.Random(1).randbytes(MIB)
        with self.source.open("wb") as file:
            for number in range(5 * 1024):
                file.write(number.to_bytes(3, "little") + block)
        for process in self.start_copy():
            _, status, usage = os.wait4(process.pid, 0)
            self.assertEqual(status, 0, process.stderr.read())
            self.assertLess(usage.ru_maxrss, 64 * 1024)  # In KiB.
        self.assertTrue(filecmp.cmp(self.source, self.copy, shallow=False))
