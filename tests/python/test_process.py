"""Signals, forks, exit, the installed files, and the examples."""

import importlib.metadata
import re
import subprocess
import sys

import pytest
from programs import PATIENCE_S, SOURCE, run, run_code

CONNECTED = """
        import os, signal, threading, time, towline
        worker = towline.Worker(progress_thread=True)
        endpoint = worker.connect(worker.advertise())
"""


def test_ctrl_c_ends_a_wait_and_loses_no_message():
    assert "later" in run_code(CONNECTED + """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        receive = endpoint.receive()
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            receive.wait()
        except KeyboardInterrupt:
            receive.cancel()
            endpoint.send(b"later").wait()
            print(bytes(endpoint.receive().wait().data))
    """)


def test_the_interpreter_ends_beside_live_workers_and_waiting_daemon_threads():
    for _ in range(10):
        assert run_code(CONNECTED + """
        def churn():
            try:
                while True:
                    endpoint.send(bytes(1 << 20), 1)
                    endpoint.receive(1).wait()
            except towline.AbortedError:
                threading.Event().wait()
        for target in churn, churn, endpoint.receive(2).wait, worker.listen("127.0.0.1:0").accept().wait:
            threading.Thread(target=target, daemon=True).start()
        region = worker.register(bytearray(4096))
        endpoint.receive_into(bytearray(8), 3)
        time.sleep(0.02)
        print("the end")
        """) == "the end\n"


def test_a_forked_child_is_refused_its_parents_worker_and_may_make_its_own():
    assert run_code(CONNECTED + """
        import sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        pending, address = endpoint.receive(1), worker.advertise()
        if os.fork() == 0:
            with worker:
                for use in pending.wait, endpoint.flush, worker.receive:
                    try:
                        use()
                    except towline.StaleHandleError:
                        print("refused")
            with towline.Worker() as own:
                own.connect(address).send(b"from the child", 2).wait()
            sys.exit()
        assert os.wait()[1] == 0
        endpoint.send(b"", 1)
        print(bytes(worker.receive(2).wait().data).decode(), pending.wait().tag)
    """).splitlines() == ["refused"] * 3 + ["from the child 1"]


@pytest.mark.parametrize("order", ["towline, torch, ssl", "torch, towline"])
def test_it_loads_beside_torch_with_no_abseil_or_libuv_of_the_systems(order):
    loaded = run_code(f"""
        import {order}
        towline.Worker().close()
        print(torch.ones(2).sum().item(), open("/proc/self/maps").read())
    """)
    assert loaded.startswith("2.0")
    assert re.search(r"towline/libabsl", loaded) and re.search(r"towline/libtluv", loaded)
    assert not re.findall(r" /(?:usr/)?lib/\S*lib(?:absl|uv|towline)\S*", loaded)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="nanobind has the stable ABI from Python 3.12 on")
def test_the_wheel_has_the_stable_abi_and_types():
    distribution = importlib.metadata.distribution("towline")
    assert "Tag: cp312-abi3-" in distribution.read_text("WHEEL")
    assert {"_native.abi3.so", "_native.pyi", "py.typed"} <= {file.name for file in distribution.files}


@pytest.mark.long
def test_pip_installs_it_from_git(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", tmp_path,
                    f"git+{SOURCE.as_uri()}"], check=True, timeout=3 * PATIENCE_S)
    assert str(tmp_path) in run_code(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import towline; print(towline)")


def test_the_readmes_hello():
    (code,) = re.findall(r"^```python\n(.*?)^```", (SOURCE / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    assert run_code(code) == "Hello, Towline\n"


def test_the_manuals_code_runs():
    blocks = re.findall(r"^```python\n(.*?)^```", (SOURCE / "docs/python.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for code in blocks:
        run_code(code)


def test_the_kv_cache_service():
    assert run(SOURCE / "examples/kv_cache_service.py") == "32 blocks came back intact\n"


def test_ddp_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1",
                "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    output = subprocess.check_output([*torchrun, SOURCE / "examples/ddp.py"], text=True, timeout=PATIENCE_S)
    assert "[1.0, 2.0, 3.0, 4.0]" in output
