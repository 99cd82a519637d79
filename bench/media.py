"""Where a benchmark runs: over shared memory, or over TCP between two network namespaces of its own."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from comparing import BINARIES, DEFAULTS, KIB, MIB, Case, output_of, prepare

OPERATIONS = {"Tagged": "tag", "Active": "message", "Put": "put", "Get": "get", "Atomic": "atomic"}
# Runs a command in a new network namespace. UCX looks for interfaces in /sys.
IN_NEW_NETWORK = ["--net", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


def entering(process):
    return ["nsenter", "--target", process, "--net", "--mount"]


@dataclass(frozen=True)
class Medium:
    name: str
    target: float  # For the geometric mean of the ratios. Besides, no cell may be lost.
    ucx: dict[str, str]
    # Roughly, so that a run takes some tenths of a second.
    us_per_message: float
    bytes_per_us: int
    server_address: str = "127.0.0.1"
    server_process: int | None = None  # Whose namespaces the server runs in.

    def as_server(self, *command):
        return [*entering(self.server_process), *command] if self.server_process else command

    def towline_server(self, env: dict[str, str] = DEFAULTS, flags: tuple[str, ...] = ()) -> AbstractContextManager[str]:
        """Yields the address of a `towline perf --listen`."""
        return self.server([BINARIES / "towline", "perf", *flags, "--cpu", "0", "--listen"], env)

    @contextmanager
    def server(self, program: list[object], env: dict[str, str] = DEFAULTS) -> Iterator[str]:
        """The same for any program that takes its address last, and prints what it has bound."""
        command = self.as_server(*program, f"{self.server_address}:0")
        with subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield (server.stdout.readline() or sys.exit("the server did not start listening")).split()[-1]
            finally:
                server.kill()

    def case(self, operation, test, size, window):
        unit, scale = next(pair for pair in (("MiB", MIB), ("KiB", KIB), ("B", 1)) if size >= pair[1])
        name = f"{self.name} {operation.lower()} {test}, {size // scale} {unit}"
        name += f", window {window}" if test == "bandwidth" else ""
        iterations = max(8, int(250_000 / (self.us_per_message + size / self.bytes_per_us)))
        return Case(name, test, size, window, iterations, None, op=OPERATIONS[operation])


SHM = Medium("shm", 1.5, {"UCX_TLS": "sm"}, 0.1, 10_000)
TCP = Medium("TCP", 2.4, {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "veth"}, 10, 3_000, "192.0.2.1")


@contextmanager
def second_namespace():
    """Joins this process's network namespace to a new one by veth, and yields a process there."""
    with subprocess.Popen(["unshare", *IN_NEW_NETWORK, "sh", "-c", "echo; exec cat"],
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        output_of("ip", "link", "add", "veth", "type", "veth", "peer", "name", "veth", "netns", holder.pid)
        for within, address in ((), "192.0.2.2"), (entering(holder.pid), TCP.server_address):
            output_of(*within, "ip", "address", "add", f"{address}/24", "dev", "veth")
            for link in "lo", "veth":
                output_of(*within, "ip", "link", "set", link, "up")
        yield holder.pid


def set_congestion_control(medium: Medium, name: str) -> None:
    """For the route between the two namespaces, in both."""
    for within in entering(medium.server_process), ():
        output_of(*within, "ip", "route", "replace", "192.0.2.0/24", "dev", "veth", "congctl", name)


@contextmanager
def shaped_links(process: int, megabits: tuple[int, ...]) -> Iterator[None]:
    """Joins the two namespaces by one veth pair for each rate, the first of which exists already."""
    names = ["veth", *(f"veth{link}" for link in range(1, len(megabits)))]
    for link, (name, rate) in enumerate(zip(names, megabits)):
        if link:
            output_of("ip", "link", "add", name, "type", "veth", "peer", "name", name, "netns", process)
        for host, within in enumerate((entering(process), ()), 1):
            if link:
                output_of(*within, "ip", "address", "add", f"10.0.{link}.{host}/24", "dev", name)
                output_of(*within, "ip", "link", "set", name, "up")
            output_of(*within, "tc", "qdisc", "replace", "dev", name, "root", "tbf", "rate", f"{rate}mbit",
                      "burst", "256k", "limit", "8m")
    time.sleep(1.1)  # The kernel reports an interface as running up to a second late.
    try:
        yield
    finally:
        for name in names[1:]:
            output_of("ip", "link", "delete", name)
        for within in entering(process), ():
            output_of(*within, "tc", "qdisc", "delete", "dev", "veth", "root")


def isolate(parser: argparse.ArgumentParser, *targets: str) -> None:
    """Builds the targets, and starts this program again in a network namespace of its own."""
    if not {0, 1} <= os.sched_getaffinity(0):
        parser.error("CPUs 0 and 1 are needed")
    if os.environ.get("BENCH_ISOLATED") != str(os.getpid()):
        prepare(*targets)
        os.execvpe("unshare", ["unshare", "--map-root-user", *IN_NEW_NETWORK, sys.executable, *sys.argv],
                   os.environ | {"BENCH_ISOLATED": str(os.getpid())})


def media() -> Iterator[Medium]:
    """Only after isolate."""
    with second_namespace() as process:
        yield from (SHM, replace(TCP, server_process=process))
