"""Drives a worker from an asyncio event loop, which sleeps on the worker's descriptor."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable

from . import _native
from .errors import Error

# So many awaits may return without suspending, before one gives the loop's other tasks and timers their turn.
_AWAITS_PER_TURN = 64
# Tasks that were cancelled just as their operation succeeded, each with its count of cancellations then.
_owed_cancels: dict[asyncio.Task[object], int] = {}


def cancel_current_task_later() -> None:
    """At its next suspension, or as it starts its next operation, since that may never suspend."""
    task = asyncio.current_task()
    if task is None:
        return

    def cancel() -> None:
        if _take_owed_cancel(task):
            task.uncancel()
            task.cancel()

    _owed_cancels[task] = task.cancelling()
    task.get_loop().call_soon(cancel)


def _take_owed_cancel(task: asyncio.Task[object] | None) -> bool:
    # An asyncio.timeout that the task has left meanwhile has taken its cancellation back.
    return task in _owed_cancels and task.cancelling() >= _owed_cancels.pop(task) and not task.done()


class Driver:
    """All that a worker's objects share. It joins the event loop in which the worker is used."""

    def __init__(self, native: _native.Worker) -> None:
        self.native = native
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tokens = itertools.count(1)
        self._watched: dict[int, tuple[_native.Operation, Callable[[], None]]] = {}
        self._is_due = False
        self._spin_until = 0.0
        # A copy, because another thread may close the worker while the loop still selects on it.
        self._fd = -1
        self._awaits = itertools.cycle([False] * _AWAITS_PER_TURN + [True])
        self._notice_loop(asyncio._get_running_loop())

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._fd >= 0:
            close(self._fd)
        # Its receives would keep it for ever, though nothing is left that they could come by or be seen from.
        if self.native.is_usable() and not self.native.endpoints():
            self.native.destroy()

    def watch(self, operation: _native.Operation, on_done: Callable[[], None]) -> None:
        """Calls `on_done` on this thread's loop, perhaps at once."""
        self.join_running_loop()
        token = next(self._tokens)
        if operation.watch(token):
            on_done()
            return
        self._watched[token] = operation, on_done
        # A quick answer then costs neither side a wake-up.
        self._spin_until = time.monotonic() + self.native.spin_time()
        self._pump_soon()

    def begin(self) -> Driver:
        """Before an operation starts."""
        loop = asyncio._get_running_loop()
        if loop is not None:
            if _owed_cancels and _take_owed_cancel(asyncio.current_task()):
                raise asyncio.CancelledError
            self._notice_loop(loop)
        return self

    def has_had_its_turn(self) -> bool:
        return next(self._awaits)

    def _notice_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """So that requests make progress before they are awaited."""
        if loop is not None and loop is not self._loop and (self._loop is None or not self._loop.is_running()):
            self.join_running_loop()

    def join_running_loop(self) -> None:
        loop = asyncio.get_running_loop()
        if loop is self._loop or not self.native.is_usable():
            return
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("another thread's event loop drives this worker; give each loop a worker of its own")
        self._leave_loop()
        self._loop, self._fd = loop, os.dup(self.native.fd())
        loop.add_reader(self._fd, self._pump_unless_due)
        self._pump_soon()

    def destroy(self) -> None:
        """From any thread."""
        if not self.native.is_usable():
            return
        self.native.destroy()
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._pump)

    def _leave_loop(self) -> None:
        if self._loop is not None:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
        self._loop, self._fd, self._is_due = None, -1, False

    def _pump_soon(self) -> None:
        if not self._is_due and self._loop is not None:
            self._is_due = True
            self._loop.call_soon(self._pump_when_due, self._loop)

    def _pump_when_due(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is self._loop:
            self._is_due = False
            self._pump()

    def _pump_unless_due(self) -> None:
        if not self._is_due:
            self._pump()

    def _pump(self) -> None:
        try:
            tokens, may_sleep = self.native.pump(not self._watched or time.monotonic() >= self._spin_until)
        except Error:  # The worker is closed, and so all of its requests are done.
            self._leave_loop()
            tokens, may_sleep = list(self._watched), True
        for token in tokens:
            entry = self._watched.get(token)
            if entry is not None and entry[0].watch(token):
                del self._watched[token]
                entry[1]()
        if not may_sleep:
            self._pump_soon()
