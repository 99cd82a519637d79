"""Prints the Python package beside pyzmq and C++, and its torch backend beside Gloo. Run it with build/python/bin/python.

Two processes run on loopback, once pinned to CPUs 0 and 1 and once not, and each contestant keeps its better way.
Runs are interleaved, and each ratio is the median of the rounds'.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
import zmq
import zmq.asyncio
from comparing import DEFAULTS, MIB, RUN_LIMIT_S, Case, interleave, prepare, print_row, run_towline

import towline
import towline.torch

# Each side takes its rank, a pipe to the other, a size and a count. Rank 0 returns microseconds for each.
Side = Callable[[int, Connection, int, int], float]
WINDOW = 32


def timed(step: Callable[[], object], count: int) -> float:
    for _ in range(count // 10 + 1):
        step()
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count * 1e6


async def timed_async(step: Callable, count: int) -> float:
    for _ in range(count // 10 + 1):
        await step()
    start = time.perf_counter()
    for _ in range(count):
        await step()
    return (time.perf_counter() - start) / count * 1e6


def connect_zmq(context: zmq.Context, rank: int, pipe: Connection) -> zmq.Socket:
    socket = context.socket(zmq.PAIR)
    if rank == 0:
        socket.connect(f"tcp://127.0.0.1:{pipe.recv()}")
    else:
        pipe.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    return socket


def connect_towline(rank: int, pipe: Connection) -> towline.Endpoint:
    worker = towline.Worker()
    pipe.send(worker.advertise())
    endpoint = worker.connect(pipe.recv())
    endpoint.flush().wait()
    return endpoint


def zmq_round_trip(rank: int, pipe: Connection, size: int, count: int) -> float:
    with zmq.Context() as context, connect_zmq(context, rank, pipe) as socket:
        data = bytes(size)
        return timed((lambda: (socket.send(data), socket.recv())) if rank == 0 else lambda: socket.send(socket.recv()), count)


def towline_round_trip(rank: int, pipe: Connection, size: int, count: int) -> float:
    with connect_towline(rank, pipe) as peer:
        data = bytes(size)
        if rank == 0:
            return timed(lambda: (peer.send(data).wait(), peer.receive().wait()), count)
        return timed(lambda: peer.send(peer.receive().wait().data).wait(), count)


def zmq_asyncio(rank: int, pipe: Connection, size: int, count: int) -> float:
    async def run() -> float:
        with zmq.asyncio.Context() as context, connect_zmq(context, rank, pipe) as socket:
            return await timed_async(partial(step_async, rank, socket.send, socket.recv, bytes(size)), count)

    return asyncio.run(run())


def towline_asyncio(rank: int, pipe: Connection, size: int, count: int) -> float:
    with connect_towline(rank, pipe) as peer:
        return asyncio.run(timed_async(partial(step_async, rank, peer.send, peer.receive, bytes(size)), count))


async def step_async(rank: int, send: Callable, receive: Callable, data: bytes) -> None:
    if rank == 0:
        await send(data)
    await receive()
    if rank == 1:
        await send(data)


def towline_stream(rank: int, pipe: Connection, size: int, count: int) -> float:
    """As `towline perf`: a window of outstanding operations on one buffer."""
    with connect_towline(rank, pipe) as peer:
        start = partial(peer.send if rank == 0 else peer.receive_into, bytearray(b"x" * size))
        window = [start() for _ in range(WINDOW)]
        microseconds = timed(lambda: (window.pop(0).wait(), window.append(start())), count)
        for request in window:
            request.wait()
        return microseconds


def with_torch(backend: str, operation: str, rank: int, pipe: Connection, size: int, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        pipe.send(folder)
        dist.init_process_group(backend, f"file://{min(folder, pipe.recv())}/store", rank=rank, world_size=2)
        tensor = torch.zeros(size // 4)
        steps = {"all_reduce": lambda: dist.all_reduce(tensor),
                 "round trip": (lambda: (dist.send(tensor, 1), dist.recv(tensor, 1))) if rank == 0 else
                               (lambda: (dist.recv(tensor, 0), dist.send(tensor, 0)))}
        microseconds = timed(steps[operation], count)
        dist.barrier()
        dist.destroy_process_group()
        pipe.send(None)
        pipe.recv()
    return microseconds


def run_sides(side: Side, transport: str, size: int, count: int, pinned: bool) -> float:
    results = multiprocessing.Queue()

    def run(rank: int, pipe: Connection) -> None:
        if pinned:
            os.sched_setaffinity(0, {1 - rank})
        os.environ.update(TOWLINE_TRANSPORTS=transport, TOWLINE_DEVICES="lo", GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        results.put((rank, side(rank, pipe, size, count)))

    processes = [multiprocessing.get_context("fork").Process(target=run, args=arguments, daemon=True)
                 for arguments in enumerate(multiprocessing.Pipe())]
    for process in processes:
        process.start()
    microseconds = dict(results.get(timeout=RUN_LIMIT_S) for _ in processes)[0]
    for process in processes:
        process.join()
    return microseconds


def run_cpp(transport: str, size: int, count: int) -> float:
    case = Case("", "bandwidth", size, WINDOW, count, None)
    return run_towline(case, "--transport", transport, env=DEFAULTS | {"TOWLINE_DEVICES": "lo"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with TEXT in their name")
    arguments = parser.parse_args()
    prepare("towline_cli")
    print_row(["Case", "Towline over", "The other", "Towline", "Ratio (range)", "Target"])
    print_row(["---"] * 6)
    gloo, ours = partial(with_torch, "gloo"), partial(with_torch, "towline")
    cases = [
        ("8 B round trip, beside pyzmq", zmq_round_trip, towline_round_trip, 8, 5000, {"tcp": 3}),
        ("8 B round trip in asyncio, beside pyzmq", zmq_asyncio, towline_asyncio, 8, 2000, {"tcp": 2}),
        ("1 MiB stream, beside C++", None, towline_stream, MIB, 1500, {"tcp": 0.9, "shm": 0.9}),
        ("8 B round trip, beside Gloo", partial(gloo, "round trip"), partial(ours, "round trip"), 8, 1000, {"shm": 3}),
        ("4 MiB round trip, beside Gloo", partial(gloo, "round trip"), partial(ours, "round trip"), 4 * MIB, 100, {"shm": 2}),
        ("4 MiB all-reduce, beside Gloo", partial(gloo, "all_reduce"), partial(ours, "all_reduce"), 4 * MIB, 100, {"shm": 1.5}),
    ]
    for name, other, own, size, count, targets in cases:
        for transport in ("shm", "tcp") if arguments.only.lower() in name.lower() else ():
            ways = {(side, pinned): partial(run_sides, side, transport, size, count, pinned) if side else
                    partial(run_cpp, transport, size, count) for side in (other, own) for pinned in (True, False)}
            by_way = interleave(ways, arguments.rounds)
            times = [min(by_way[side, True], by_way[side, False], key=statistics.median) for side in (other, own)]
            case = Case(name, "latency" if other else "bandwidth", size, 1, count, targets.get(transport))
            print_row([name, transport, *(case.show(statistics.median(each)) for each in times), *case.judge(*times)])


if __name__ == "__main__":
    main()
