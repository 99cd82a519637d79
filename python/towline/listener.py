"""Taking callers."""

from __future__ import annotations

from typing import Self

from . import _native
from ._event_loop import Driver
from .endpoint import Endpoint
from .errors import AbortedError, ClosedError, InvalidArgumentError
from .request import Request


class Caller:
    """Somebody who asks to connect. Dropping it unanswered rejects it."""

    def __init__(self, driver: Driver, native: _native.Caller) -> None:
        self._driver, self._native = driver, native
        peer_name, private_data = native.describe()
        self.peer_name: str = peer_name
        self.private_data: bytes = private_data

    def accept(self) -> Endpoint:
        return Endpoint(self._driver, self._native.accept())

    def reject(self, reason: str = "") -> None:
        """The caller gets `RejectedError`, with the reason."""
        self._native.reject(reason)

    def hand_to(self, listener: Listener) -> None:
        """Passes it on to another worker's listener that has no port."""
        self._native.hand_to(listener._native)


class Listener:
    """Listens until it is closed. Iterating over it, with `async` too, accepts callers until then."""

    def __init__(self, driver: Driver, host_port: str | None, screen: bool) -> None:
        self._driver, self._screen = driver, screen
        self._native = _native.Listener.listen(driver.native, host_port, screen)
        self.host_port: str = self._native.host_port()
        """What was bound, as `Worker.connect` takes it."""

    def accept(self) -> Request[Endpoint]:
        driver = self._driver
        return Request(driver.begin(), self._native.next(), lambda caller: Endpoint(driver, caller.accept()))

    def next_caller(self) -> Request[Caller]:
        """Yields one that is yet to be accepted or rejected. It needs a listener that screens."""
        if not self._screen:
            raise InvalidArgumentError("this listener accepts all callers by itself; make it with screen=True")
        driver = self._driver
        return Request(driver.begin(), self._native.next(), lambda caller: Caller(driver, caller))

    def close(self) -> None:
        """Frees the port, and drops the callers that nobody has asked for. Other endpoints carry on."""
        self._native.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Endpoint:
        try:
            return self.accept().wait()
        except (ClosedError, AbortedError):
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Endpoint:
        try:
            return await self.accept()
        except (ClosedError, AbortedError):
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
