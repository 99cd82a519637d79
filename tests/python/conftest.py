import os
from dataclasses import dataclass

import pytest

import towline

for name in [name for name in os.environ if name.startswith("TOWLINE_")]:
    del os.environ[name]
os.environ |= {"TOWLINE_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@dataclass
class Pair:
    """`here` moves only when a test drives it, and `there` by itself."""

    here: towline.Worker
    there: towline.Worker
    to_there: towline.Endpoint
    to_here: towline.Endpoint


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    here = towline.Worker(transports=request.param)
    there = towline.Worker(transports=request.param, progress_thread=True)
    with there.listen("127.0.0.1:0") as listener:
        to_there = here.connect(listener.host_port)
        to_there.flush().wait()
        yield Pair(here, there, to_there, listener.accept().wait())
    here.abort()
    there.abort()
