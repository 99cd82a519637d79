"""Failures. Each is an `Error`, and also the built-in exception that fits it, if one does."""

from __future__ import annotations

import enum


class Delivery(enum.Enum):
    """What a failed send, put, atomic, flush or close says about the peer's side."""

    NOT_APPLICABLE = 0
    NOT_DELIVERED = 1
    """It has had and will have no effect there, so it is safe to try again."""
    UNKNOWN = 2
    """The peer may have it."""


class Error(Exception):
    """The base of Towline's failures. Its text has the cause, the peer and the delivery."""

    peer: str = ""
    """Where the peer is, for people. Empty if the failure has none."""
    transport: str = ""
    delivery: Delivery = Delivery.NOT_APPLICABLE
    errno: int | None = None


class CancelledError(Error):
    """The request was cancelled. Awaiting such a request raises `asyncio.CancelledError` instead."""


class DeadlineError(Error, TimeoutError):
    """Its time ran out."""


class TruncatedError(Error):
    """The message was longer than the buffer, which holds its beginning."""


class DeclinedError(Error):
    """The receiver turned the message down."""


class WithdrawnError(Error):
    """The sender cancelled the message that this receive had matched."""


class RemoteAccessError(Error):
    """The key is wrong or revoked, or does not cover the access."""


class InterruptedAtomicError(Error):
    """A NIC may or may not have executed the atomic."""


class ClosedError(Error, ConnectionError):
    """This side has closed the endpoint or the listener, or shut down sending."""


class AbortedError(Error, ConnectionAbortedError):
    """This side has aborted the endpoint, or closed the worker."""


class PeerClosedError(Error, ConnectionError):
    """The peer ended cleanly."""


class PeerAbortedError(Error, ConnectionResetError):
    """The peer aborted, or cut its close short."""


class PeerLostError(Error, ConnectionResetError):
    """The peer died, or its links fell silent."""


class RefusedError(Error, ConnectionRefusedError):
    """Nobody who could accept answered at that address."""


class RejectedError(Error, ConnectionRefusedError):
    """The listener's application said no."""


class AuthenticationError(Error, ConnectionError):
    """The two sides share no secret."""


class ProtocolError(Error, ConnectionError):
    """The peer broke the protocol, or speaks another version of it."""


class DeviceError(Error, ConnectionError):
    """An RDMA device reported an error."""


class InvalidArgumentError(Error, ValueError):
    """The call was wrong."""


class StaleHandleError(Error):
    """The object is used up, or belongs to the process that forked this one."""


class LimitError(Error, ValueError):
    """A documented limit was passed."""


class UnavailableError(Error, OSError):
    """The system refused: a port in use, an unknown name, no descriptors, no memory."""


# In the order of towline::Code. Success and a probe that finds nothing are never raised.
_BY_CODE: tuple[type[Error], ...] = (
    Error, CancelledError, DeadlineError, TruncatedError, DeclinedError, WithdrawnError, Error, RemoteAccessError,
    InterruptedAtomicError, ClosedError, AbortedError, PeerClosedError, PeerAbortedError, PeerLostError, RefusedError,
    RejectedError, ProtocolError, DeviceError, InvalidArgumentError, StaleHandleError, LimitError, UnavailableError,
    AuthenticationError,
)  # fmt: skip


def _from_status(code: int, text: str, peer: str, transport: str, delivery: int, errno: int) -> Error:
    error = _BY_CODE[code](text)
    error.peer, error.transport, error.delivery, error.errno = peer, transport, Delivery(delivery), errno or None
    return error
