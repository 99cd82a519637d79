"""Unmodified libfabric and MPI programs, Debian's and conda-forge's, over the provider."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from harness import BUILD, MPIRUN, PATIENCE_S, ProgramTest, free_port

PROVIDER = {"FI_PROVIDER_PATH": str(BUILD / "lib/libfabric"), "FI_PROVIDER": "towline"}
# Open MPI would otherwise open its own transports too, on every device.
OVER_TOWLINE = ["--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "mtl_ofi_provider_include", "towline",
                "--mca", "btl", "self,ofi", "--mca", "osc", "rdma"]
RANK = ["-m", "mpi4py", Path(__file__).with_name("mpi_rank.py")]


class MpiTest(ProgramTest):
    def mpirun(self, transport, *command, launcher=(*MPIRUN, *OVER_TOWLINE)):
        """Returns all that it printed, having checked that each endpoint took `transport`."""
        run = self.start(*launcher, *command, cwd=self.folder,
                         env=PROVIDER | {"TOWLINE_TRANSPORTS": transport, "TOWLINE_LOG": "info"})
        output = "".join(run.communicate(timeout=PATIENCE_S))
        self.assertEqual(run.returncode, 0, output)
        self.assertEqual(set(re.findall(r" over (\w+) \(", output)) - {"self"}, {transport}, output)
        return output

    def check_netpipe(self, transport, largest, *flags, devices=("lo",)):
        rank = ["-np", 1, "NPopenmpi", "-i", "-u", largest, *flags]
        output = self.mpirun(transport, "-x", f"TOWLINE_DEVICES={devices[0]}", *rank,
                             ":", "-x", f"TOWLINE_DEVICES={devices[-1]}", *rank)
        sizes = re.findall(r"(\d+) bytes +\d+ times -->  Integrity check passed", output)
        self.assertGreater(int(sizes[-1]), largest / 2, output)
        self.assertNotIn("failed", output)

    def check_hpcc(self, transport, order):
        problem = Path(__file__).with_name("hpccinf.txt").read_text()
        (self.folder / "hpccinf.txt").write_text(problem.format(order=order))
        self.mpirun(transport, "-np", 4, "hpcc")
        report = self.folder / "hpccoutf.txt"
        text = report.read_text()
        report.unlink()
        for line in "Success=1", "CommWorldProcs=4", "MPIRandomAccess_Errors=0", "PTRANS_residual=0":
            self.assertIn(f"\n{line}\n", text)
        self.assertNotIn("FAILED", text)


class OneHost(MpiTest):
    def test_fi_info(self):
        output = self.assert_succeeds(self.start(shutil.which("fi_info"), "-p", "towline", env=PROVIDER))
        self.assertRegex(output, r"(?s)provider: towline.*type: FI_EP_RDM")

    def test_fi_pingpong(self):
        for transport, mode in ("tcp", "msg"), ("tcp", "tagged"), ("shm", "msg"), ("shm", "tagged"):
            port = free_port(self)
            command = [shutil.which("fi_pingpong"), "-p", "towline", "-e", "rdm", "-m", mode, "-c"]
            env = PROVIDER | {"TOWLINE_TRANSPORTS": transport}
            server = self.start(*command, "-B", port, env=env)
            while server.poll() is None and f":{port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text():
                time.sleep(0.01)
            self.assertRegex(self.assert_succeeds(self.start(*command, "-P", port, "127.0.0.1", env=env)),
                             r"\n1m +10 +=10 ")
            self.assert_succeeds(server)

    def test_a_bad_setting_is_named(self):
        run = self.start(*MPIRUN, *OVER_TOWLINE, "-np", 1, "NPopenmpi", cwd=self.folder,
                         env=PROVIDER | {"TOWLINE_SPIN": "lots"})
        self.assertIn("towline: invalid argument: TOWLINE_SPIN", run.communicate(timeout=PATIENCE_S)[1])

    def test_netpipe(self):
        for transport in "tcp", "shm":
            self.check_netpipe(transport, 1 << 20, "-n", 3)

    def test_hpcc(self):
        for transport in "tcp", "shm":
            self.check_hpcc(transport, 200)

    def test_collectives_and_windows(self):
        for transport in "tcp", "shm":
            self.assertIn("3 ranks agree", self.mpirun(transport, "-np", 3, "/usr/bin/python3", *RANK))


class CondaForge(MpiTest):
    """With libfabric 2. It needs micromamba."""

    def check(self, package, *options):
        prefix = BUILD.parent / package
        if not (prefix / "bin/mpiexec").exists():
            subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge",
                            f"{package}=5", "libfabric=2", "mpi4py", "python=3.12"], check=True)
        for transport in "tcp", "shm":
            output = self.mpirun(transport, "-np", 3, prefix / "bin/python", *RANK,
                                 launcher=(prefix / "bin/mpiexec", *options))
            self.assertIn("3 ranks agree", output)

    def test_mpich(self):
        self.check("mpich", "-launcher", "fork", "-iface", "lo",
                   "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "MPIR_CVAR_NOLOCAL", 1)

    def test_open_mpi(self):
        self.check("openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *OVER_TOWLINE,
                   "--mca", "opal_common_ofi_provider_include", "towline")


class OneHostAtLength(MpiTest):
    def test_netpipe(self):
        for transport in "tcp", "shm":
            self.check_netpipe(transport, 8 << 20)
            for flag in "-a", "-S", "-z":  # Receives posted early, synchronous sends, any source.
                self.check_netpipe(transport, 1 << 20, "-n", 10, flag)

    def test_hpcc(self):
        for transport in "tcp", "shm":
            self.check_hpcc(transport, 1000)


class Rdma(MpiTest):
    TRANSPORTS, LARGEST, REPEATS = ["rc"], 1 << 19, 1

    def test_netpipe(self):
        for transport in self.TRANSPORTS:
            self.check_netpipe(transport, self.LARGEST, "-n", self.REPEATS,
                               devices=os.environ["TOWLINE_TEST_DEVICES"].split(","))


class RdmaAtLength(Rdma):
    TRANSPORTS, LARGEST, REPEATS = ["rc", "ud", "dc"], 4 << 20, 3
