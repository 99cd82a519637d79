"""Memory that peers read and write without a matching call."""

from __future__ import annotations

from typing import Self

from . import _native
from ._event_loop import Driver
from .names import RemoteKey


def _rights(get: bool, put: bool, atomic: bool) -> int:
    return bool(get) | bool(put) << 1 | bool(atomic) << 2


class Region:
    """Open to the peers that are given its key, until it is revoked. Leaving its `with` block revokes it, and so
    does dropping it and all views of its memory.
    """

    def __init__(self, driver: Driver, native: _native.Region) -> None:
        self._driver, self._native = driver, native
        self.key: RemoteKey = RemoteKey._of(native.key())

    @property
    def memory(self) -> memoryview:
        """The bytes of an allocated region or its lease. They stay valid after a revoke."""
        return self._native.memory()

    def lease(self, offset: int, size: int, *, get: bool = False, put: bool = False, atomic: bool = False) -> Region:
        """Opens a part under a key of its own, with only the rights that are named. It is revoked alone, or with this."""
        return Region(self._driver, self._native.lease(offset, size, _rights(get, put, atomic)))

    def revoke(self) -> None:
        """Once this returns, no peer touches the memory through its key or its leases'."""
        self._native.revoke()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()
