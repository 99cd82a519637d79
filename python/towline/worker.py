"""The object that owns endpoints and moves their data."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import threading
from collections.abc import Mapping
from typing import Any, Self

from . import _native
from ._event_loop import Driver
from ._native import Worker as NativeWorker
from .endpoint import Endpoint
from .errors import Delivery, Error
from .listener import Listener
from .messages import ActiveMessages, Buffer, Receiver
from .names import Address
from .region import Region, _rights
from .request import Request


def _as_text(settings: Mapping[str, object]) -> dict[str, str]:
    def text_of(name: str, value: object) -> str:
        if isinstance(value, datetime.timedelta):
            value = value.total_seconds()
        if isinstance(value, int | float) and name.endswith(("_timeout", "_interval", "spin")):
            return "never" if value == float("inf") else f"{value:.6f}s"
        if isinstance(value, int) and name == "partition_key":
            return hex(value)
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)

    return {name: text_of(name, value) for name, value in settings.items() if value is not None}


class Worker(Receiver):
    """Any thread may use it and what came from it. Data moves while somebody waits for one of its requests, while the
    event loop runs in which it is used, or always with `progress_thread=True`.

    Leaving its `with` or `async with` block closes it in order, or aborts it if there is an exception.
    """

    _native: NativeWorker

    def __init__(self, **settings: object) -> None:
        """The settings have the names of `WorkerOptions`, as in `Worker(transports="tcp", eager_limit="1M")`.

        Numbers for times are seconds.
        """
        self._adopt(_native.Worker.create(_as_text(settings)))

    def _adopt(self, native: NativeWorker) -> None:
        self._native, self._driver = native, Driver(native)
        self._lock = threading.Lock()
        self._active_messages: dict[int, ActiveMessages] = {}
        self._by_address: _native.Listener | None = None
        self.id: int = native.id()
        """Drawn at random, so a restarted process is another peer."""

    def listen(self, host_port: str | None, *, screen: bool = False) -> Listener:
        """Listens on "host:port", where port 0 picks a free one. With None it gets only callers that are handed to it.

        Callers are accepted as they come, unless it is to `screen` them.
        """
        return Listener(self._driver, host_port, screen)

    def connect(self, to: str | Address, *, private_data: Buffer = b"", timeout: float | None = None) -> Endpoint:
        """Starts to connect to a listener's "host:port", or to a worker. An unreachable peer fails the endpoint later."""
        if isinstance(to, Address):
            return Endpoint(self._driver, self._native.connect_address(to._native, private_data, timeout))
        if not isinstance(to, str):
            raise TypeError(f'connect takes "host:port" or a towline.Address, not {type(to).__name__}')
        return Endpoint(self._driver, self._native.connect(to, private_data, timeout))

    def advertise(self) -> Address:
        """Returns its address. From the first call on, it accepts whoever has that."""
        return Address._of(self._native.advertise())

    def accept(self) -> Request[Endpoint]:
        """Yields the next endpoint that a peer has opened by this worker's address, and that had not ended by the first call."""
        driver = self._driver
        with self._lock:
            if self._by_address is None:
                self._by_address = _native.Listener.by_address(self._native)
        return Request(driver.begin(), self._by_address.next(), lambda caller: Endpoint(driver, caller.accept()))

    def endpoint(self, source: int) -> Endpoint:
        """The one that a message came by. Raises `StaleHandleError` once that has ended."""
        return Endpoint(self._driver, self._native.find_endpoint(source))

    def active_messages(self, id: int) -> ActiveMessages:
        """Those that peers send to `id`."""
        with self._lock:
            if id not in self._active_messages:
                self._active_messages[id] = ActiveMessages(self._driver, id)
            return self._active_messages[id]

    def register(
        self, buffer: Buffer, *, get: bool = True, put: bool = True, atomic: bool = True, atomics_by_nic: bool = False
    ) -> Region:
        """Opens a buffer to peers, and keeps it alive until it is revoked. A read-only one needs `put=False, atomic=False`."""
        return Region(self._driver, _native.Region.register(self._native, buffer, _rights(get, put, atomic), atomics_by_nic))

    def allocate(
        self, size: int, *, get: bool = True, put: bool = True, atomic: bool = True, atomics_by_nic: bool = False
    ) -> Region:
        """The same for new, zeroed memory, which peers on this host map."""
        return Region(self._driver, _native.Region.allocate(self._native, size, _rights(get, put, atomic), atomics_by_nic))

    def progress(self) -> bool:
        """Moves some data without waiting, and returns whether anything happened."""
        return self._native.progress()

    def set_secret(self, secret: str) -> None:
        """Replaces its secret for the connections that follow."""
        self._native.set_secret(secret)

    def snapshot(self) -> dict[str, Any]:
        """What it is doing and waiting for: its endpoints, its oldest pending operations and unreceived messages."""
        snapshot: dict[str, Any] = json.loads(self._native.snapshot(True))
        return snapshot

    def close(self, timeout: float | None = None) -> None:
        """Closes every endpoint in order, and then the worker. Raises the first failure that leaves a message in doubt."""
        try:
            closes = self._start_closing(timeout)
            _raise_first_doubt([_outcome_of(close) for close in closes])
        finally:
            self.abort()

    async def aclose(self, timeout: float | None = None) -> None:
        """As `close`, for asyncio."""
        try:
            closes = self._start_closing(timeout)
            for close in closes:
                with contextlib.suppress(Error):
                    await close
            _raise_first_doubt([_outcome_of(close) for close in closes])
        finally:
            self.abort()

    def abort(self) -> None:
        """Ends it now. Its endpoints are aborted, its regions revoked, and its pending requests raise `AbortedError`."""
        self._driver.destroy()

    def _start_closing(self, timeout: float | None) -> list[Request[None]]:
        if not self._native.is_usable():
            return []
        return [Endpoint(self._driver, native).close(timeout) for native in self._native.endpoints()]

    def __repr__(self) -> str:
        return f"<towline.Worker {self.id:016x}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.close()
        else:
            self.abort()

    async def __aenter__(self) -> Self:
        self._driver.begin()
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            await self.aclose()
        else:
            self.abort()


def _outcome_of(request: Request[None]) -> Error | None:
    try:
        request.wait()
    except Error as error:
        return error
    return None


def _raise_first_doubt(outcomes: list[Error | None]) -> None:
    for failure in outcomes:
        if failure is not None and failure.delivery is Delivery.UNKNOWN:
            raise failure
