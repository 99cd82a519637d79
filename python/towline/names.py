"""What processes pass each other to make contact. Both kinds are values, which pickle."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

from . import _native

_Native = TypeVar("_Native", _native.Address, _native.RemoteKey)


class _Name(Generic[_Native]):
    __slots__ = ("_native",)
    _kind: ClassVar[Any]
    _native: _Native

    def __init__(self, form: str | bytes | bytearray | memoryview) -> None:
        """Reads what `str` or `bytes` gave. Raises `InvalidArgumentError`, saying what is wrong."""
        self._native = self._kind.parse(form) if isinstance(form, str) else self._kind.from_bytes(form)

    @classmethod
    def _of(cls, native: _Native) -> Self:
        name = cls.__new__(cls)
        name._native = native
        return name

    @property
    def worker(self) -> int:
        """The id of the worker that it belongs to."""
        return self._native.worker()

    def __bytes__(self) -> bytes:
        return self._native.to_bytes()

    def __str__(self) -> str:
        return self._native.to_text()

    def __repr__(self) -> str:
        # The whole would put what admits a peer into logs and tracebacks.
        return f"<towline.{type(self).__name__} of worker {self.worker:016x}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (bytes(self),)


class Address(_Name[_native.Address]):
    """How to reach one worker. It has the token that admits a caller, so share it only with peers."""

    __slots__ = ()
    _kind = _native.Address

    def compact(self) -> Address:
        """The same worker in exactly 64 bytes."""
        return Address._of(self._native.compact())


class RemoteKey(_Name[_native.RemoteKey]):
    """Names a region, with its size and rights. Whoever has it and an endpoint to the owner can use it."""

    __slots__ = ()
    _kind = _native.RemoteKey

    @property
    def size(self) -> int:
        return self._native.size()
