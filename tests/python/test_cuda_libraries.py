"""The tensors of torch, CuPy and JAX on a real GPU, between two processes. scripts/test-gpu runs this."""

import os
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
import pytest
from programs import LONG, PATIENCE_S

import towline

pytestmark = pytest.mark.gpu
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

CYCLES = 400_000_000  # Some 0.2 s.

# It frees each tensor for real, so that the next has its address.
ECHO = """
import sys, torch, towline
with towline.Worker(transports=sys.argv[1]) as worker, worker.connect(sys.argv[2]) as peer:
    while (message := peer.claim().wait()).envelope.length:
        tensor = torch.empty(message.envelope.length, dtype=torch.uint8, device="cuda")
        message.receive_into(tensor).wait()
        peer.send(tensor).wait()
        del tensor
        torch.cuda.empty_cache()
    message.receive().wait()
"""


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module", params=["shm", "shm with expandable segments", "tcp"])
def echo(request):
    transport = request.param[:3]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{'expandable' in request.param}"}
    with (
        towline.Worker(transports=transport) as worker,
        worker.listen("127.0.0.1:0") as listener,
        subprocess.Popen([sys.executable, "-B", "-c", ECHO, transport, listener.host_port], env=environment) as child,
        listener.accept().wait(PATIENCE_S) as peer,
    ):

        def there_and_back(source, destination):
            receive = peer.receive_into(destination)
            peer.send(source).wait(PATIENCE_S)
            receive.wait(PATIENCE_S)

        yield there_and_back
        peer.send(b"").wait()
    assert child.returncode == 0


@pytest.mark.parametrize("count", [1, 1000, LONG, 100 * LONG + 1])
def test_they_come_back_whole(torch, echo, count):
    for _ in range(3):
        source = torch.randn(count, dtype=torch.bfloat16, device="cuda")
        back = torch.zeros_like(source)
        echo(source, back)
        assert torch.equal(back, source)


@pytest.mark.parametrize("count", [100, LONG])
def test_operations_follow_the_current_stream(torch, echo, count):
    with torch.cuda.stream(torch.cuda.Stream()):
        source, back = torch.zeros(2, count, device="cuda")
        torch.cuda._sleep(CYCLES)
        source.fill_(7)
        back.fill_(1)
        echo(source, back)
    assert torch.all(back == 7)


def test_the_pages_of_a_cache_are_one_message(torch, echo):
    cache = torch.randn(20_000, 1024, device="cuda")
    pages = torch.randperm(len(cache))[:10_000].tolist()
    back = torch.zeros_like(cache)
    echo([cache[page] for page in pages], [back[page] for page in pages])
    assert torch.equal(back[pages], cache[pages])
    assert torch.count_nonzero(back) == torch.count_nonzero(cache[pages])


def test_pinned_and_managed_memory_cupy_and_jax(torch, echo):
    import cupy
    import jax

    values = np.arange(LONG, dtype=np.float32)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        managed = cupy.asarray(values)
    buffers = [jax.numpy.asarray(values) + 0, cupy.zeros(LONG, cupy.float32), torch.zeros(LONG).pin_memory(), managed]
    managed.fill(0)
    buffers.append(np.zeros_like(values))
    for source, destination in pairwise(buffers):
        echo(source, destination)
    assert np.array_equal(buffers[-1], values)


def test_a_cancel_and_the_end_of_a_worker_wait_for_no_kernel(torch):
    source, destination = torch.ones(2, LONG, device="cuda")
    busy = torch.cuda.Stream()
    for transport in ["shm", "tcp"]:
        worker = towline.Worker(transports=transport)
        with towline.Worker(transports=transport, progress_thread=True) as other:
            peer = worker.connect(other.advertise())
            torch.cuda.synchronize()
            with torch.cuda.stream(busy):
                torch.cuda._sleep(10 * CYCLES)
            receive = other.receive_into(destination)
            peer.send(source).wait()
            receive.wait()
            peer.send(source).cancel()
            time.sleep(0.01)
            assert not busy.query()
            worker.abort()
            assert not busy.query()
