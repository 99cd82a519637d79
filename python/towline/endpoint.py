"""The relation with one other worker."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Literal, Self

from . import _native
from ._event_loop import Driver
from ._native import Endpoint as NativeEndpoint
from .errors import ClosedError, Error, InvalidArgumentError, PeerClosedError
from .messages import Buffer, Buffers, Receiver
from .names import RemoteKey
from .request import Request


class SendMode(enum.IntEnum):
    """When a send succeeds."""

    STANDARD = 0
    """Once its bytes have left the library. Only a later flush or close confirms that they arrived."""
    CONFIRMED = 1
    """Once the peer's library holds every byte."""
    SYNCHRONOUS = 2
    """Once a receive has taken every byte."""


_ATOMIC_OPS = "add", "swap", "and", "or", "xor"


class Endpoint(Receiver):
    """Operations may be started at once, and queue until the connection is up.

    Its worker keeps it until it ends, so dropping it ends nothing. Leaving its `with` or `async with` block closes it
    in order, or aborts it if there is an exception.
    """

    __slots__ = ("_driver", "_native")
    _native: NativeEndpoint

    def __init__(self, driver: Driver, native: NativeEndpoint) -> None:
        self._driver, self._native = driver, native

    def send(
        self, data: Buffers = b"", tag: int = 0, *, immediate: int = 0, mode: SendMode = SendMode.STANDARD
    ) -> Request[None]:
        """Sends a tagged message. One above the eager limit waits for its receive."""
        return Request(self._driver.begin(), self._native.send(tag, data, immediate, mode))

    def send_active(
        self, id: int, header: Buffer = b"", segments: Buffers = (), *, immediate: int = 0, mode: SendMode = SendMode.STANDARD
    ) -> Request[None]:
        """Sends to the peer's `Worker.active_messages(id)`, which sees the header and the segments' sizes first."""
        return Request(self._driver.begin(), self._native.send_active(id, header, segments, immediate, mode))

    def put(self, key: RemoteKey, offset: int, data: Buffer, *, notify: int | None = None, immediate: int = 0) -> Request[None]:
        """Succeeds once the data is visible in the peer's region. Then the peer gets an empty message with tag `notify`."""
        return self.put_batch(key, ((offset, data),), notify=notify, immediate=immediate)

    def get(self, key: RemoteKey, offset: int, into: Buffer, *, notify: int | None = None, immediate: int = 0) -> Request[None]:
        """Fills a buffer from the peer's region."""
        return self.get_batch(key, ((offset, into),), notify=notify, immediate=immediate)

    def put_batch(
        self, key: RemoteKey, pieces: Iterable[tuple[int, Buffer]], *, notify: int | None = None, immediate: int = 0
    ) -> Request[None]:
        """Puts any number of buffers, each at its offset, as one request."""
        return Request(self._driver.begin(), self._native.put(_native_of(key), pieces, notify, immediate))

    def get_batch(
        self, key: RemoteKey, pieces: Iterable[tuple[int, Buffer]], *, notify: int | None = None, immediate: int = 0
    ) -> Request[None]:
        """Fills any number of buffers, each from its offset, as one request."""
        return Request(self._driver.begin(), self._native.get(_native_of(key), pieces, notify, immediate))

    def atomic(
        self, key: RemoteKey, offset: int, op: Literal["add", "swap", "and", "or", "xor"], operand: int, *, bits: int = 64
    ) -> Request[int]:
        """Changes an aligned, unsigned word of 32 or 64 bits, and yields its old value. A negative operand wraps."""
        if op not in _ATOMIC_OPS:
            raise InvalidArgumentError(f"an atomic is one of {', '.join(_ATOMIC_OPS)}, not {op!r}")
        driver = self._driver.begin()
        operation = self._native.atomic(_native_of(key), offset, _ATOMIC_OPS.index(op), _word(operand, bits), None, bits == 64)
        return Request(driver, operation)

    def compare_swap(self, key: RemoteKey, offset: int, expected: int, desired: int, *, bits: int = 64) -> Request[int]:
        """Stores `desired` if the word equals `expected`, and yields its old value either way."""
        driver = self._driver.begin()
        operation = self._native.atomic(_native_of(key), offset, 0, _word(desired, bits), _word(expected, bits), bits == 64)
        return Request(driver, operation)

    def fence(self) -> None:
        """Whatever is started after this takes effect only once earlier puts, gets and atomics have ended."""
        self._native.fence()

    def flush(self) -> Request[None]:
        """Succeeds when the peer's library holds all that was sent. With nothing sent, it waits for the connection."""
        return Request(self._driver.begin(), self._native.flush())

    def close_send(self) -> Request[None]:
        """Tells the peer that nothing more follows, and flushes. Receiving goes on."""
        return Request(self._driver.begin(), self._native.close_send())

    def close(self, timeout: float | None = None) -> Request[None]:
        """Ends it in order, and succeeds only if a flush would. The default timeout is the worker's `close_timeout`."""
        driver = self._driver.begin()
        operation = self._native.close()
        if timeout is not None:
            operation.set_timeout(timeout)
        return Request(driver, operation)

    def abort(self) -> None:
        """Ends it now. Its operations raise `AbortedError`, and its unreceived messages are dropped."""
        self._native.abort()

    def wait_ended(self) -> Request[Error | None]:
        """Yields None once it has ended cleanly, by either side's close, or else the failure that ended it."""
        return Request(self._driver.begin(), self._native.ended(), lambda _: self.failure)

    @property
    def failure(self) -> Error | None:
        """Why it has failed, which is final. None while it works, and after a clean end."""
        try:
            self._native.check()
        except (ClosedError, PeerClosedError):
            pass
        except Error as error:
            return error
        return None

    @property
    def id(self) -> int:
        """What a message from this peer has as its `source`."""
        return self._native.id()

    @property
    def peer(self) -> int:
        """The id of the peer's worker, or 0 until that is known."""
        return self._native.peer()

    @property
    def peer_name(self) -> str:
        """Where the peer is, for people."""
        return self._native.peer_name()

    @property
    def transport(self) -> str:
        """Empty until it is connected. It may change in a failover."""
        return self._native.transport()

    @property
    def private_data(self) -> bytes:
        """What the caller gave to `connect`, if a listener has accepted it."""
        return self._native.private_data()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Endpoint) and (self._driver, self.id) == (other._driver, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<towline.Endpoint {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.close().wait()
        else:
            self.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            await self.close()
        else:
            self.abort()


def _native_of(key: RemoteKey) -> _native.RemoteKey:
    if not isinstance(key, RemoteKey):
        raise TypeError(f"the key must be a towline.RemoteKey, not {type(key).__name__}")
    return key._native


def _word(value: int, bits: int) -> int:
    if bits not in (32, 64):
        raise InvalidArgumentError(f"an atomic has 32 or 64 bits, not {bits}")
    return int(value) + (1 << bits) if -(1 << (bits - 1)) <= value < 0 else value
