"""Messages, buffers, one-sided operations and failures, without asyncio."""

import array
import gc
import os
import pickle
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from programs import LONG, PATIENCE_S

import towline


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize("size", [0, 8, LONG])
def test_a_receive_allocates_to_fit(pair, size):
    data = np.random.default_rng(size).bytes(size)
    send = pair.to_here.send(data, 0x17, immediate=9)
    got = pair.here.receive(7, mask=0xF).wait()
    assert got == (0x17, size, 9, pair.to_there.id, pair.there.id, data)
    assert pair.here.endpoint(got.source) == pair.to_there
    assert send.wait() is None


def test_any_contiguous_buffer_travels(pair):
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    into = np.zeros(6, np.int32)
    for source in values, read_only(values.copy()), OnlyDLPack(values), array.array("i", range(6)), [values[0], values[1]]:
        for destination in into, OnlyDLPack(into), (into[:1], into[1:]):
            into[:] = 0
            pair.to_here.send(source).wait()
            assert pair.to_there.receive_into(destination).wait().length == 24
            assert into.tolist() == list(range(6))


@pytest.mark.parametrize("wrap", [lambda values: values, OnlyDLPack])
def test_an_unsuitable_buffer_is_refused_with_the_cause(pair, wrap):
    for strided in np.zeros(8)[::2], np.zeros((2, 3)).T, np.zeros(8)[::-1]:
        with pytest.raises(towline.InvalidArgumentError, match="not contiguous"):
            pair.to_there.send(wrap(strided))
    with pytest.raises(ValueError, match="read-only"):
        pair.to_there.receive_into(wrap(read_only(np.zeros(8))))
    assert pair.here.snapshot()["worker"]["pending_operations"] == 0


def test_other_bad_arguments_name_their_cause(pair):
    with pytest.raises(TypeError, match="str has neither"):
        pair.to_there.send("text")
    with pytest.raises(ValueError, match="pointers to Python objects"):
        pair.to_there.receive_into(np.array([None]))
    with pytest.raises(ValueError, match=r"tag must be from 0 to \d+, not -1"):
        pair.to_there.send(b"", -1)
    with pytest.raises(ValueError, match='no setting is called "colour"'):
        towline.Worker(colour="red")
    with pytest.raises(ValueError, match="peer_timeout: 500 ms is less than 3 s"):
        towline.Worker(peer_timeout=0.5)


def test_a_buffer_lives_exactly_as_long_as_its_operation_and_the_collector_cancels_nothing(pair):
    data = np.ones(LONG, np.uint8)
    alive = weakref.ref(data)
    pair.to_there.send(data)
    del data, pair.to_there
    collector = threading.Thread(target=gc.collect)
    collector.start()
    collector.join()
    assert alive() is not None
    receive = pair.to_here.receive()
    while alive() is not None:
        pair.here.progress()
    assert receive.wait().data == b"\1" * LONG

    resizable = bytearray(8)
    kept = pair.there.receive_into(resizable)
    with pytest.raises(BufferError):
        resizable.clear()
    assert kept.cancel()
    assert kept.done()
    resizable.clear()


def test_a_failure_that_nobody_sees_is_warned_of(pair):
    with pytest.warns(RuntimeWarning, match="nobody waited for it: declined") as warnings:
        pair.to_there.send(bytes(LONG))
        claim = pair.there.claim()
        while not claim.done():
            pair.here.progress()
        claim.wait().decline()
        while not warnings:
            pair.here.progress()


def test_short_timeouts_lose_no_message(pair):
    data = bytes(range(256)) * (32 << 12)
    sends = [pair.to_here.send(data), pair.to_here.send(b"second")]
    timeouts = 0
    while True:
        try:
            got = pair.to_there.receive().wait(timeouts * 1e-4)
            break
        except TimeoutError:
            timeouts += 1
    assert timeouts > 0
    assert (got.data == data, pair.to_there.receive().wait().data) == (True, b"second")
    assert [send.wait() for send in sends] == [None, None]


def test_a_claim_that_nobody_takes_goes_back(pair):
    pair.to_here.send(b"kept").wait()
    while pair.here.probe() is None:
        pair.here.progress()
    pair.here.claim()
    pair.here.claim().wait().put_back()
    assert pair.here.receive().wait(PATIENCE_S).data == b"kept"


def test_active_messages_come_in_order_with_their_segments(pair):
    sends = [pair.to_here.send_active(5, b"%d" % i, [b"ab", bytes([i]) * LONG]) for i in range(3)]
    for i, message in zip(range(3), pair.here.active_messages(5)):
        assert (message.header, message.segment_sizes) == (b"%d" % i, [2, LONG])
        parts = [bytearray(size) for size in message.segment_sizes]
        whole = message.receive().wait() if i else message.receive_into(parts).wait() and b"".join(parts)
        assert whole == b"ab" + bytes([i]) * LONG
    assert [send.wait() for send in sends] == [None] * 3


def test_one_sided_operations(pair):
    words = np.zeros(100_000, np.uint64)
    for region, memory in (pair.there.register(words), words), ((owned := pair.there.allocate(words.nbytes)), owned.memory):
        key = pickle.loads(pickle.dumps(region.key))
        assert key == towline.RemoteKey(str(key).upper()) == region.key
        values = np.arange(len(words), dtype=np.uint64)
        put = pair.to_there.put_batch(key, ((8 * i, values[i : i + 1]) for i in range(len(words))), notify=3)
        pair.to_there.fence()
        assert pair.to_there.atomic(key, 80, "add", -3).wait() == 10
        assert pair.to_there.compare_swap(key, 80, 7, 10, bits=32).wait() == 7
        assert (put.wait(), pair.there.receive(3).wait().length) == (None, 0)
        assert np.array_equal(np.frombuffer(memory, np.uint64), values)

        word = np.zeros(1, np.uint64)
        with region.lease(40, 8, get=True) as lease:
            pair.to_there.get(lease.key, 0, word).wait()
            assert word[0] == 5
            with pytest.raises(towline.RemoteAccessError):
                pair.to_there.put(lease.key, 0, word).wait()
        with pytest.raises(towline.RemoteAccessError):
            pair.to_there.get(lease.key, 0, word).wait()


def test_a_dropped_worker_that_can_receive_nothing_is_freed():
    before = len(os.listdir("/proc/self/fd"))
    towline.Worker(progress_thread=True).receive()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_memory_outlives_its_region_and_its_worker(pair):
    memory = pair.here.allocate(4096).memory
    pair.here.abort()
    gc.collect()
    memory[:2] = b"ok"
    assert memory[:3] == b"ok\0"


def test_failures_are_built_in_exceptions_with_peer_and_delivery(pair):
    send = pair.to_there.send(bytes(LONG))
    pair.to_here.abort()
    with pytest.raises(ConnectionError) as caught:
        send.wait()
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, towline.PeerAbortedError | towline.PeerLostError)
        assert error.peer in str(error) and error.peer
        assert error.delivery is towline.Delivery.NOT_DELIVERED
    assert type(pair.to_there.wait_ended().wait()) is type(caught.value)
    with pytest.raises(OSError, match="Address already in use"), pair.here.listen("127.0.0.1:0") as first:
        pair.here.listen(first.host_port)


def test_context_managers_close_in_order_or_abort(pair):
    receive = pair.to_here.receive()
    with pair.here:
        pair.to_there.send(bytes(LONG))
    assert receive.wait().length == LONG
    assert pair.to_here.wait_ended().wait() is None
    with pytest.raises(towline.AbortedError):
        pair.here.receive()

    accept = pair.there.accept()
    with pytest.raises(KeyError), towline.Worker() as worker:
        worker.connect(pickle.loads(pickle.dumps(pair.there.advertise()))).flush().wait()
        raise KeyError
    assert isinstance(accept.wait().wait_ended().wait(), towline.PeerAbortedError)


def test_a_listener_screens_callers_or_hands_them_on(pair):
    with pair.there.listen("127.0.0.1:0", screen=True) as port, pair.here.listen(None) as inbox:
        unwanted, wanted = (pair.there.connect(port.host_port, private_data=name) for name in (b"no", b"yes"))
        for _ in range(2):
            caller = port.next_caller().wait()
            if caller.private_data == b"no":
                caller.reject("full")
            else:
                caller.hand_to(inbox)
        assert inbox.accept().wait().private_data == b"yes"
        with pytest.raises(ConnectionRefusedError, match="full"):
            unwanted.flush().wait()
        assert wanted.failure is None
        with pytest.raises(TimeoutError):
            port.accept().wait(0.01)


def test_threads_wait_side_by_side_until_the_worker_ends(pair):
    with ThreadPoolExecutor(10) as pool:
        accepting = pool.submit(list, pair.here.listen("127.0.0.1:0"))
        waits = [pool.submit(pair.to_there.receive(tag).wait) for tag in range(9)]
        for tag in reversed(range(1, 9)):
            pair.to_here.send(bytes(LONG), tag).wait()
            assert waits[tag].result().tag == tag
        pair.here.abort()
        assert isinstance(waits[0].exception(), towline.AbortedError)
        assert accepting.result() == []


def test_a_job_of_threads():
    def run(rank, root):
        with towline.Job(rank=rank, size=3, root=root) as job:
            send = job.to((rank + 1) % 3).send(job.hosts[rank].encode())
            got = job.receive().wait()
            send.wait()
            return job.rank_of(got.sender)

    # The port stays bound, so that only a listener with SO_REUSEADDR can have it.
    with socket.socket() as reserved, ThreadPoolExecutor(3) as pool:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        root = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert list(pool.map(run, range(3), [root] * 3)) == [2, 0, 1]
