"""Requests in an event loop."""

import asyncio
import contextlib
import random
import selectors
import sys
import threading

import pytest
from programs import LONG, PATIENCE_S

import towline


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_S))


def test_many_requests_are_awaited_at_once_and_one_loop_follows_another(pair):
    async def exchange():
        receives = [pair.to_there.receive(tag) for tag in range(2000)]
        await asyncio.gather(*(pair.to_here.send(b"%d" % tag, tag) for tag in reversed(range(2000))))
        done, _ = await asyncio.wait(receives)
        assert all(request.result().data == b"%d" % request.result().tag for request in done)

    run(exchange())
    run(exchange())


def selects_while_timing_out(receiver, seconds):
    class Counting(selectors.DefaultSelector):
        selects = 0

        def select(self, timeout=None):
            self.selects += 1
            return super().select(timeout)

    async def idle():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.receive(), seconds)

    selector = Counting()
    with contextlib.closing(asyncio.SelectorEventLoop(selector)) as loop:
        loop.run_until_complete(idle())
    return selector.selects


def test_an_idle_loop_sleeps(pair):
    assert selects_while_timing_out(pair.to_there, 1) < 100


def test_a_loop_polls_only_if_spin_lets_it_and_keeps_its_timers_meanwhile():
    with towline.Worker(spin=0) as never, towline.Worker(spin=float("inf")) as always:
        assert selects_while_timing_out(never, 0.5) < 20 < selects_while_timing_out(always, 0.5)


@pytest.mark.parametrize("into_buffer", [False, True])
def test_cancels_and_timeouts_at_random_lose_no_message(pair, into_buffer):
    seed = 1
    print("seed", seed)
    choices = random.Random(seed)
    count, buffer, received, interruptions = 300, bytearray(LONG), [], 0
    sizes = [choices.choice([0, 8, 100_000, LONG]) for _ in range(count)]

    def send_all():
        for index, size in enumerate(sizes):
            pair.to_here.send(bytes([index % 256]) * size, immediate=index).wait()
            threading.Event().wait(index % 3 * 3e-4)

    def start():
        return pair.to_there.receive_into(buffer) if into_buffer else pair.to_there.receive()

    def note(got):
        assert (buffer[: got.length] if into_buffer else got.data) == bytes([got.immediate % 256]) * sizes[got.immediate]
        received.append(got.immediate)

    async def receive():
        note(await start())

    async def interrupted_once():
        way = choices.randrange(3)
        if way == 0:
            async with asyncio.timeout(choices.choice([0, 1e-3, 1e-2])):
                await receive()
        elif way == 1:
            note(await asyncio.wait_for(start(), choices.choice([0, 1e-3])))
        else:
            task = asyncio.create_task(receive())
            for _ in range(choices.randrange(5)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                raise TimeoutError
            task.result()

    async def main():
        nonlocal interruptions
        sender = asyncio.create_task(asyncio.to_thread(send_all))
        while count - 1 not in received:
            try:
                await interrupted_once()
            except TimeoutError:
                interruptions += 1
        await sender

    run(main())
    assert received == list(range(count))
    assert interruptions > 0


def test_a_task_that_is_cancelled_as_its_message_comes_gets_it_and_is_then_cancelled(pair):
    async def main():
        got = []
        receive = pair.to_there.receive()

        async def serve():
            got.append(await receive)
            await asyncio.Event().wait()

        task = asyncio.create_task(serve())
        await asyncio.sleep(0)
        pair.to_here.send(b"both").wait()
        receive.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert got[0].data == b"both"

    run(main())


@pytest.mark.parametrize("receives", [False, True])
def test_a_loop_of_operations_that_never_wait_can_be_cancelled_and_loses_nothing(pair, receives):
    region, received = pair.there.allocate(8), []

    async def main():
        myself = pair.here.connect(pair.here.advertise())
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            for index in range(10_000):
                if receives:
                    myself.send(immediate=index)
                    while myself.probe() is None:
                        pair.here.progress()
                    received.append((await myself.receive()).immediate)
                else:
                    received.append(await pair.to_there.atomic(region.key, 0, "add", 1))

    run(main())
    assert received == list(range(len(received)))
    assert receives or int.from_bytes(region.memory, sys.byteorder) in (len(received), len(received) + 1)


def test_a_cancelled_accept_leaves_its_caller_to_the_next(pair):
    async def main():
        async with pair.here.listen("127.0.0.1:0") as listener:
            first, second = (asyncio.ensure_future(listener.accept()) for _ in range(2))
            await asyncio.wait([first, second], timeout=0.01)
            pair.there.connect(listener.host_port, private_data=b"me")
            first.cancel()
            assert (await second).private_data == b"me"
            asyncio.get_running_loop().call_soon(listener.close)
            assert [endpoint async for endpoint in listener] == []

    run(main())


def test_closing_the_worker_from_another_thread_ends_every_await(pair):
    async def main():
        waits = [pair.to_there.receive(), pair.here.active_messages(1).next(), pair.here.accept()]
        asyncio.get_running_loop().call_later(0.01, threading.Thread(target=pair.here.abort).start)
        assert [type(error) for error in await asyncio.gather(*waits, return_exceptions=True)] == [towline.AbortedError] * 3

    run(main())


def test_a_second_loop_at_the_same_time_is_refused(pair):
    async def receive():
        await pair.to_there.receive()

    async def main():
        async with pair.here:
            with pytest.raises(RuntimeError, match="another thread's event loop"):
                await asyncio.to_thread(run, receive())

    run(main())
