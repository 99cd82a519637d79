"""What a process group's calls return, and the thread that runs its collectives."""

from __future__ import annotations

import collections
import contextlib
import datetime
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .. import Envelope, Error, Request
from .profiling import begin_span, is_profiling
from .ranks import BETWEEN_CHECKS_S, RankError, Ranks, RankTimeoutError
from .tensors import Outputs

_NO_TIMEOUT = datetime.timedelta(0)
_MOST_IDLE_THREADS = 2


class _Work(dist.Work):
    _failure: BaseException | None = None
    _tensors: list[torch.Tensor]

    def is_success(self) -> bool:
        return self._failure is None

    def exception(self) -> BaseException | None:
        return self._failure

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        pass


class Transfer(_Work):
    """A send or a receive, which the worker's own thread carries out."""

    def __init__(
        self,
        ranks: Ranks,
        request: Request[Any],
        peer: int | None,
        tensors: list[torch.Tensor],
        outputs: Outputs | None,
        timeout: float,
    ) -> None:
        dist.Work.__init__(self)
        self._ranks, self._request, self._peer = ranks, request, peer
        self._tensors, self._outputs, self._timeout = tensors, outputs, timeout
        self._observer: threading.Thread | None = None
        if is_profiling():
            name = "send" if outputs is None else "recvAnySource" if peer is None else "recv"
            self._observer = threading.Thread(target=self._observe, args=(begin_span(name, tensors),), daemon=True)
            self._observer.start()

    def _observe(self, end_span: Callable[[], None]) -> None:
        self._request.wait_for(math.inf)
        end_span()

    def is_completed(self) -> bool:
        if not self._request.done():
            return False
        with contextlib.suppress(RankError):
            self.wait()
        return True

    def wait(self, timeout: datetime.timedelta = _NO_TIMEOUT) -> bool:
        if self._failure is not None:
            raise self._failure
        seconds = timeout.total_seconds() if timeout else self._timeout
        try:
            if self._peer is None:
                self._peer = self._ranks.rank_of[self._wait_for_any(seconds).sender]
            else:
                self._request.wait(seconds)
        except Error as failure:
            self._failure = self._ranks.explain("send" if self._outputs is None else "recv", self._peer, failure)
            raise self._failure from failure
        if self._observer is not None:
            self._observer.join()
        if self._outputs is not None:
            self._outputs.commit()
        return True

    def _wait_for_any(self, seconds: float) -> Envelope:
        """Any rank could be the one that it needs, so the loss of any fails it."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._request.wait_for(min(seconds, BETWEEN_CHECKS_S)):
            for rank, endpoint in enumerate(self._ranks.endpoints):
                if (failure := endpoint.failure) is not None and self._request.cancel():
                    self._peer = rank
                    raise failure
        envelope: Envelope = self._request.wait(0)
        return envelope

    def _source_rank(self) -> int:
        self.wait()
        assert self._peer is not None
        return self._peer

    source_rank = _source_rank


class Collective(_Work):
    def __init__(self, name: str, run: Callable[[], None], tensors: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._name, self._tensors = name, tensors
        self._run: Callable[[], None] | None = run
        self._done = False
        self._running = threading.Lock()  # Held until it is done.
        self._running.acquire()
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    def run(self) -> None:
        run, self._run = self._run, None
        try:
            assert run is not None
            run()
        except BaseException as failure:
            self._failure = failure
            if not isinstance(failure, Exception):
                raise
        finally:
            with self._lock:
                self._done = True
            self._running.release()

    def complete_future(self) -> None:
        """Its callbacks may start collectives and wait for them, so this comes once the next one can run."""
        with self._lock:
            future, self._future = self._future, None
        if future is not None:
            future.set_result(None)

    def is_completed(self) -> bool:
        return self._done

    def wait(self, timeout: datetime.timedelta = _NO_TIMEOUT) -> bool:
        if not self._done:
            if not self._running.acquire(timeout=timeout.total_seconds() or -1):
                raise RankTimeoutError(f"{self._name} was not done within {timeout}")
            self._running.release()
        if self._failure is not None:
            raise self._failure
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            future = self._future or torch.futures.Future()
            self._future = None if self._done else future
            is_due = self._done
        if is_due:
            future.set_result(None)
        # Only an exception that leaves a callback makes a future that C++ sees as failed.
        return future.then(lambda _: self.result())


class Schedule:
    """Runs a group's collectives one after another, in the order of their calls."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queued: collections.deque[Collective] = collections.deque()
        self._is_running = False
        self._is_closed = False
        self._idle_threads = 0

    def submit(self, collective: Collective, *, caller_waits: bool) -> None:
        with self._changed:
            if self._is_running or self._queued or not caller_waits:
                self._queued.append(collective)
                self._wake_a_thread()
                return
            self._is_running = True
        self._run(collective)

    def close(self) -> None:
        """Its threads end once all that is queued has run."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _wake_a_thread(self) -> None:
        if self._is_running or not self._queued:
            return
        if self._idle_threads:
            self._changed.notify()
        else:  # There is none yet, or all are in callbacks, which may be waiting for this collective.
            self._idle_threads += 1
            threading.Thread(target=self._serve, name="towline-collectives", daemon=True).start()

    def _run(self, collective: Collective) -> None:
        try:
            collective.run()
        finally:
            with self._changed:
                self._is_running = False
                self._wake_a_thread()
        collective.complete_future()

    def _serve(self) -> None:
        while (collective := self._take()) is not None:
            self._run(collective)
            del collective  # It holds the tensors.
            with self._changed:
                if self._idle_threads >= _MOST_IDLE_THREADS:
                    return
                self._idle_threads += 1

    def _take(self) -> Collective | None:
        with self._changed:
            self._changed.wait_for(lambda: (self._queued and not self._is_running) or (self._is_closed and not self._queued))
            self._idle_threads -= 1
            if not self._queued:
                return None
            self._is_running = True
            if self._is_closed:
                self._changed.notify_all()
            return self._queued.popleft()
