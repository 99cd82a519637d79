"""What the comparisons share: running Towline and its peers, and printing ratios."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARIES = ROOT / "build/release/bin"
RUN_LIMIT_S = 120
KIB = 1024
MIB = 1024 * KIB
DEFAULTS = {k: v for k, v in os.environ.items() if not k.startswith(("TOWLINE_", "UCX_"))}
# By operation: the tests of ucx_perftest for latency and for bandwidth.
UCX_TESTS = {"tag": ("tag_lat", "tag_bw"), "message": ("ucp_am_lat", "ucp_am_bw"), "put": (None, "ucp_put_bw"),
             "get": ("ucp_get", "ucp_get"), "atomic": ("ucp_fadd", None)}


@dataclass(frozen=True)
class Case:
    name: str
    test: str
    size: int
    window: int
    iterations: int
    target: float | None
    flags: tuple[str, ...] = ()  # For towline perf.
    op: str = "tag"  # As its --op.

    def show(self, us):
        """A time per message, in this case's unit."""
        if self.test == "latency":
            return f"{us:.{2 if us >= 1 else 3}f} us"
        if self.size < KIB:
            return f"{1 / us:.2f} M/s"
        mib_per_s = self.size / MIB / us * 1e6
        return f"{mib_per_s:,.{0 if mib_per_s >= 10 else 2}f} MiB/s"

    def judge(self, theirs, ours):
        """The cells for the ratio and the target, from each round's times."""
        ratios = [a / b for a, b in zip(theirs, ours)]
        ratio = statistics.median(ratios)
        verdict = f"{self.target}x {'met' if ratio >= self.target else 'MISSED'}" if self.target else ""
        return [f"{ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})", verdict]


def prepare(*targets):
    for command in ["install-packages", "build", "bench"], ["build", "release", *targets]:
        subprocess.run([ROOT / "scripts" / command[0], *command[1:]], stdout=sys.stderr, check=True)


def output_of(*command, env=None):
    done = subprocess.run([str(word) for word in command], env=env, text=True,
                          capture_output=True, timeout=RUN_LIMIT_S, check=False)
    if done.returncode != 0:
        sys.exit(f"compare: {command[0]} ended with {done.returncode}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


@contextmanager
def serving(command_for, env):
    """Runs the server that `command_for(port)` names, and yields the port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(word) for word in command_for(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            # Without connecting: a server would take any connection for its client.
            deadline = time.monotonic() + 60
            sockets = Path(f"/proc/{server.pid}/net/tcp")
            while server.poll() is not None or f":{port:04X} 00000000:0000 0A" not in sockets.read_text("ascii"):
                if time.monotonic() > deadline or server.poll() is not None:
                    sys.exit(f"compare: {command[0]} did not start listening")
                time.sleep(0.01)
            yield port
        finally:
            server.kill()


def numeric_rows(report):
    return [row for row in map(str.split, report.splitlines()) if row and row[0].isdigit()]


def report_of(case: Case, *arguments, env=DEFAULTS, iterations: int | None = None) -> dict:
    report = output_of(BINARIES / "towline", "perf", *arguments, *case.flags, "--cpu", 1, "--op", case.op,
                       "--test", case.test, "--size", case.size, "--window", case.window,
                       "--iterations", iterations or case.iterations, "--json", env=env)
    return json.loads(report)


# Each run_* returns microseconds per message. Clients run on CPU 1, servers on CPU 0.
def run_towline(case, *arguments, **options):
    return 1e6 / report_of(case, *arguments, **options)["messages_per_s"]


def run_ucx(*arguments):
    # Over TCP, ucx_perftest now and then dies of SIGPIPE because its server has left first.
    for _ in range(4):
        with suppress(SystemExit):
            return run_ucx_once(*arguments)
    return run_ucx_once(*arguments)


def run_ucx_once(perftest, case, server_env, client_env, address="127.0.0.1", server_within=(), flags=()):
    test = UCX_TESTS[case.op][case.test == "bandwidth"]
    with serving(lambda port: [*server_within, perftest, "-p", port, "-c", 0, *flags], DEFAULTS | server_env) as port:
        report = output_of(perftest, address, "-p", port, "-c", 1, "-t", test, "-O", case.window, "-s", case.size,
                           "-n", case.iterations, "-w", case.iterations // 10 + 1, "-f", *flags,
                           env=DEFAULTS | client_env)
    # The overall time has three decimals, and the overall rate none, so the larger is the more exact.
    row = numeric_rows(report)[-1]
    us, per_second = float(row[3]), float(row[-1])
    return us if us > 10 else 1e6 / per_second


def ucx_version(perftest):
    first_line = output_of(Path(perftest).with_name("ucx_info"), "-v").splitlines()[0]
    return first_line.split()[-1]


def interleave(runs, rounds):
    """Returns the times of each run, by its name."""
    times = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(run())
    return times


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def add_common_options(parser):
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with TEXT in their name")


def select_cases(parser, args, cases):
    selected = [case for case in cases if args.only.lower() in case.name.lower()]
    if args.rounds < 1 or not selected:
        parser.error("--rounds must be at least 1, and --only must match a case")
    return selected
