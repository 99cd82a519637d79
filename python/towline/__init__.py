"""Point-to-point transport over shared memory, RDMA and TCP that always says what happened.

Start with `Worker`. `import towline.torch` adds a backend to `torch.distributed`.
"""

import atexit

from . import _native
from .endpoint import Endpoint, SendMode
from .errors import (
    AbortedError,
    AuthenticationError,
    CancelledError,
    ClosedError,
    DeadlineError,
    DeclinedError,
    Delivery,
    DeviceError,
    Error,
    InterruptedAtomicError,
    InvalidArgumentError,
    LimitError,
    PeerAbortedError,
    PeerClosedError,
    PeerLostError,
    ProtocolError,
    RefusedError,
    RejectedError,
    RemoteAccessError,
    StaleHandleError,
    TruncatedError,
    UnavailableError,
    WithdrawnError,
)
from .job import Job
from .listener import Caller, Listener
from .messages import ActiveMessages, Buffer, Buffers, Envelope, Message, Received
from .names import Address, RemoteKey
from .region import Region
from .request import Request
from .worker import Worker

__all__ = [
    "AbortedError",
    "ActiveMessages",
    "Address",
    "AuthenticationError",
    "Buffer",
    "Buffers",
    "Caller",
    "CancelledError",
    "ClosedError",
    "DeadlineError",
    "DeclinedError",
    "Delivery",
    "DeviceError",
    "Endpoint",
    "Envelope",
    "Error",
    "InterruptedAtomicError",
    "InvalidArgumentError",
    "Job",
    "LimitError",
    "Listener",
    "Message",
    "PeerAbortedError",
    "PeerClosedError",
    "PeerLostError",
    "ProtocolError",
    "Received",
    "RefusedError",
    "Region",
    "RejectedError",
    "RemoteAccessError",
    "RemoteKey",
    "Request",
    "SendMode",
    "StaleHandleError",
    "TruncatedError",
    "UnavailableError",
    "WithdrawnError",
    "Worker",
]
__version__ = _native.version()

# No peer or thread of ours may touch a buffer once the interpreter has begun to free them.
atexit.register(_native.destroy_all)
