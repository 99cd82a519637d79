"""A KV-cache service in asyncio, and clients that try it.

The server keeps blocks in one pool. A client names a key, gets a lease on that key's block alone, and writes or reads
it by itself. The lease ends when the client says so, leaves or takes too long.
"""

import asyncio
import contextlib

import numpy as np

import towline

BLOCK_BYTES = 1 << 20
STORE, LOAD = 1, 2  # A call's immediate data. Its tag names its answer, and the lease's end.
GRANTED, REFUSED = 0, 1
CALL = 1
LEASE_SECONDS = 5


class Server:
    def __init__(self, worker: towline.Worker, blocks: int) -> None:
        self._worker = worker
        self._pool = worker.allocate(blocks * BLOCK_BYTES)
        self._free = list(range(blocks))
        self._stored: dict[bytes, int] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as calls:
            async for call in self._worker.active_messages(CALL):
                calls.create_task(self._answer(call))

    async def _answer(self, call: towline.Message) -> None:
        tag, key, kind = int.from_bytes(call.header[:8]), call.header[8:], call.envelope.immediate
        # A client's failure is its own.
        with contextlib.suppress(towline.Error, TimeoutError):
            client = self._worker.endpoint(call.envelope.source)
            if kind == LOAD and key in self._stored:
                await self._lend(client, tag, self._stored[key], writable=False)
            elif kind == STORE and key not in self._stored and self._free:
                block = self._free.pop()
                try:
                    await self._lend(client, tag, block, writable=True)
                    self._stored.setdefault(key, block)
                finally:
                    if self._stored.get(key) != block:
                        self._free.append(block)
            else:
                await client.send(b"", tag, immediate=REFUSED)
                return
            await client.send(b"", tag)

    async def _lend(self, client: towline.Endpoint, tag: int, block: int, *, writable: bool) -> None:
        with self._pool.lease(block * BLOCK_BYTES, BLOCK_BYTES, get=True, put=writable) as lease:
            async with asyncio.timeout(LEASE_SECONDS):
                await client.send(bytes(lease.key), tag, immediate=GRANTED)
                await client.receive(tag)


class Client:
    def __init__(self, server: towline.Endpoint) -> None:
        self._server = server
        self._calls = 0

    async def store(self, key: bytes, block: towline.Buffer) -> bool:
        return await self._call(STORE, key, block)

    async def load(self, key: bytes, block: towline.Buffer) -> bool:
        return await self._call(LOAD, key, block)

    async def _call(self, kind: int, key: bytes, block: towline.Buffer) -> bool:
        tag = self._calls = self._calls + 1
        await self._server.send_active(CALL, tag.to_bytes(8) + key, immediate=kind)
        answer = await self._server.receive(tag)
        if answer.immediate == REFUSED:
            return False
        move = self._server.put if kind == STORE else self._server.get
        await move(towline.RemoteKey(answer.data), 0, block, notify=tag)
        await self._server.receive(tag)
        return True


async def use(host_port: str, name: int) -> int:
    """Returns how many of its blocks came back intact."""
    async with towline.Worker() as worker, worker.connect(host_port) as server:
        client = Client(server)
        blocks = {b"%d/%d" % (name, i): np.full(BLOCK_BYTES // 2, name + i / 8, np.float16) for i in range(8)}
        await asyncio.gather(*(client.store(key, block) for key, block in blocks.items()))
        loaded = np.empty(BLOCK_BYTES // 2, np.float16)
        assert not await client.load(b"never stored", loaded)
        return sum([await client.load(key, loaded) and np.array_equal(loaded, block) for key, block in blocks.items()])


async def main() -> None:
    async with towline.Worker() as worker:
        listener = worker.listen("127.0.0.1:0")
        serving = asyncio.create_task(Server(worker, blocks=64).run())
        intact = await asyncio.gather(*(use(listener.host_port, name) for name in range(4)))
        print(f"{sum(intact)} blocks came back intact")
    await serving


if __name__ == "__main__":
    asyncio.run(main())
