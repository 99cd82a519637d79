"""Receiving."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from . import _native
from ._event_loop import Driver
from .errors import AbortedError
from .request import Request


class _BufferProtocol(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _DLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Buffer: TypeAlias = bytes | bytearray | memoryview | _BufferProtocol | _DLPack
"""Contiguous memory, the CPU's or CUDA's, such as `bytes`, a NumPy array or a torch tensor. It is never copied or pickled."""
Buffers: TypeAlias = Buffer | list[Any] | tuple[Buffer, ...]
"""One buffer, or several that count as joined end to end."""


class Envelope(NamedTuple):
    """What a receiver knows about a message, apart from its bytes."""

    tag: int
    """For an active message, its id."""
    length: int
    immediate: int
    source: int
    """The `id` of the endpoint that it came by."""
    sender: int
    """The `id` of the worker that sent it."""


class Received(NamedTuple):
    """An `Envelope`, and the message in memory of its own."""

    tag: int
    length: int
    immediate: int
    source: int
    sender: int
    data: memoryview


class Message:
    """An active or claimed message, which waits to be told where its bytes go. Dropping it unreceived declines it."""

    __slots__ = ("_driver", "_native", "envelope", "header", "segment_sizes")

    def __init__(self, driver: Driver, native: _native.Message) -> None:
        self._driver, self._native = driver, native
        envelope, header, sizes = native.describe()
        self.envelope: Envelope = Envelope._make(envelope)
        self.header: bytes = header
        self.segment_sizes: Sequence[int] = sizes

    def receive(self) -> Request[memoryview]:
        """Receives all of its bytes into new memory. The length is the peer's word, so look at it first."""
        data = _native.allocate(self.envelope.length)
        return Request(self._driver.begin(), self._native.receive(data), lambda _: data)

    def receive_into(self, buffers: Buffers) -> Request[Envelope]:
        """A list for an active message has a buffer for each segment. After a cancel it can be received again."""
        return Request(self._driver.begin(), self._native.receive(buffers), Envelope._make)

    def decline(self) -> None:
        """Drops it. A send that still waits for it raises `DeclinedError`."""
        self._native.decline()

    def put_back(self) -> None:
        """Undoes a claim, so that the next receive that matches gets it."""
        self._native.put_back()


class ActiveMessages:
    """The active messages that come for one id, in order. Iterating over it, with `async` too, ends with the worker."""

    def __init__(self, driver: Driver, id: int) -> None:
        self._driver = driver
        self._native = _native.ActiveMessages.open(driver.native, id)

    def next(self) -> Request[Message]:
        driver = self._driver
        return Request(driver.begin(), self._native.next(), lambda native: Message(driver, native))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.next().wait()
        except AbortedError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.next()
        except AbortedError:
            raise StopAsyncIteration from None


class Receiver:
    """Takes tagged messages: a worker from any peer, and an endpoint from its own.

    Each call means the oldest message whose tag equals `tag` in the bits of `mask`. With no tag, any matches.
    """

    __slots__ = ()
    _driver: Driver
    _native: _native.Worker | _native.Endpoint

    def receive(self, tag: int | None = None, *, mask: int | None = None) -> Request[Received]:
        """Receives it into new memory that fits."""
        return Request(self._driver.begin(), self._native.receive(tag, mask, None), Received._make)

    def receive_into(self, buffers: Buffers, tag: int | None = None, *, mask: int | None = None) -> Request[Envelope]:
        """A longer message fills the buffers, and raises `TruncatedError`."""
        if buffers is None:
            raise TypeError("receive_into needs a buffer; receive allocates one")
        return Request(self._driver.begin(), self._native.receive(tag, mask, buffers), Envelope._make)

    def claim(self, tag: int | None = None, *, mask: int | None = None) -> Request[Message]:
        """Matches it, but leaves it unreceived, so that its buffer can be chosen by its length."""
        driver = self._driver
        return Request(driver.begin(), self._native.claim(tag, mask), lambda native: Message(driver, native))

    def probe(self, tag: int | None = None, *, mask: int | None = None) -> Envelope | None:
        """Looks at what a receive would take now. It makes no progress."""
        found = self._native.probe(tag, mask)
        return None if found is None else Envelope._make(found)

    def discard(self, tag: int | None = None, *, mask: int | None = None) -> int:
        """Drops all that match and have arrived, and returns how many."""
        return self._native.discard(tag, mask)
