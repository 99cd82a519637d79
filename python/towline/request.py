"""The one way to learn how an operation has ended."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from . import _native
from ._event_loop import Driver, cancel_current_task_later
from .errors import Error

T = TypeVar("T")
_UNSET: Any = object()


class Request(Generic[T]):
    """An operation that has begun, and completes exactly once. `wait` for it, or `await` it.

    It keeps its buffers alive until then, and carries on if it is dropped. To asyncio it is a future,
    so it can be given to `gather`, `wait` and `wait_for`.
    """

    __slots__ = ("__weakref__", "_asyncio_future_blocking", "_callbacks", "_convert", "_driver", "_operation", "_result")
    _cancel_message = None

    def __init__(self, driver: Driver, operation: _native.Operation, convert: Callable[[Any], T] | None = None) -> None:
        self._driver = driver
        self._operation = operation
        self._convert = convert
        self._result: T = _UNSET
        self._callbacks: list[tuple[Callable[[Request[T]], object], asyncio.AbstractEventLoop, contextvars.Context]] | None = None
        self._asyncio_future_blocking = False

    def done(self) -> bool:
        """Makes no progress itself."""
        return self._operation.done()

    def wait(self, timeout: float | None = None) -> T:
        """Drives the worker until the operation is done, and returns its result or raises its `Error`.

        Other threads run meanwhile. After `timeout` seconds the operation is cancelled, with `DeadlineError`.
        Ctrl-C cancels it too.
        """
        if self._result is _UNSET:
            try:
                value = self._operation.wait(timeout)
            except Error:
                raise
            except BaseException:
                self._operation.cancel()
                raise
            if self._result is _UNSET:
                self._result = value if self._convert is None else self._convert(value)
        return self._result

    def wait_for(self, timeout: float) -> bool:
        """Drives the worker for that long at most, and returns `done()`. The operation carries on."""
        return self._operation.wait_for(timeout)

    def cancel(self, msg: object = None) -> bool:
        """Ends it now, and returns whether that has cancelled it. A receive's message stays for the next one."""
        if self._operation.done():
            self._operation.ignore()
            return False
        self._operation.cancel()
        return self._operation.cancelled()

    def ignore(self) -> None:
        """Lets it carry on unwatched. Otherwise a request that fails with nobody to see that gives a `RuntimeWarning`."""
        self._operation.ignore()

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task cancels the operation, unless it has succeeded. Then the task gets the result, and
        is cancelled at its next suspension or operation.
        """
        try:
            if not self._operation.done():
                self._driver.join_running_loop()  # From within the task, a refusal can be raised.
                self._asyncio_future_blocking = True
                yield self
            elif self._driver.has_had_its_turn():
                yield None
        except asyncio.CancelledError:
            self.cancel()
            if self.cancelled() or self.exception() is not None:
                raise
            cancel_current_task_later()
        return self.result()

    def __repr__(self) -> str:
        return f"<towline.Request {'done' if self.done() else 'pending'}>"

    # The rest is what asyncio asks of a future.

    def cancelled(self) -> bool:
        return self._operation.cancelled()

    def result(self) -> T:
        if not self._operation.done():
            raise asyncio.InvalidStateError("the request is not done")
        if self._operation.cancelled():
            raise self._make_cancelled_error()
        return self.wait()

    def exception(self) -> Error | None:
        try:
            self.result()
        except Error as error:
            return error
        return None

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def add_done_callback(
        self, callback: Callable[[Request[T]], object], /, *, context: contextvars.Context | None = None
    ) -> None:
        """Has the running event loop call it with this request."""
        entry = callback, asyncio.get_running_loop(), contextvars.copy_context() if context is None else context
        if self._callbacks is not None:
            self._callbacks.append(entry)
            self._driver.join_running_loop()
        else:
            self._callbacks = [entry]
            self._driver.watch(self._operation, self._call_back)

    def remove_done_callback(self, callback: Callable[[Request[T]], object], /) -> int:
        if self._callbacks is None:
            return 0
        before = len(self._callbacks)
        self._callbacks = [entry for entry in self._callbacks if entry[0] != callback]
        return before - len(self._callbacks)

    def _call_back(self) -> None:
        callbacks, self._callbacks = self._callbacks or [], None
        for callback, loop, context in callbacks:
            if not loop.is_closed():
                loop.call_soon(callback, self, context=context)

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        return asyncio.CancelledError()
