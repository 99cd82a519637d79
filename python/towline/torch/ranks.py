"""A group's connections, and which rank to blame when one of its operations fails."""

from __future__ import annotations

import contextlib
import time
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from .. import Address, DeadlineError, Endpoint, Envelope, Error, PeerLostError, Request, TruncatedError, Worker

# Lower tags are those of send and recv.
_CAUSE_TAG = 1 << 32
_FIRST_COLLECTIVE_TAG = 1 << 33
_MOST_CAUSE_BYTES = 2000
_CAUSE_TIMEOUT_S = 0.3
# No rank can finish one of these before all have begun it.
_NEED_EVERY_RANK = {"all_gather", "all_reduce", "all_to_all", "barrier", "reduce_scatter"}
# A first message that takes longer than this, and than its bytes at a slow link's rate, has not been sent.
_FIRST_MESSAGE_S = 0.3
_SLOW_BYTES_PER_S = 50e6
# How soon a wait notices a failure of something other than its own request.
BETWEEN_CHECKS_S = 0.1
# A collective's requests, each with the rank that it needs and, for a receive, the length that must come.
Pending = tuple[Request[Any], int, int | None]


class RankError(Error, dist.DistBackendError):
    """An operation of a process group has failed. Its text names the rank, as the default group counts them."""


class RankTimeoutError(RankError, TimeoutError):
    """A rank has not taken part within the timeout."""


class Ranks:
    """An endpoint to each other rank. With all of them, every rank sees a death for itself."""

    def __init__(self, store: Any, rank: int, size: int, global_ranks: Sequence[int], timeout: float) -> None:
        self.rank, self.size = rank, size
        self._global_ranks = list(global_ranks) or range(size)
        self._collectives = 0
        self._broken: RankError | None = None
        self.worker = Worker(name=f"rank{self._global_ranks[rank]}", progress_thread=True)
        self._cause = bytearray(_MOST_CAUSE_BYTES)
        self._cause_has_come = self.worker.receive_into(self._cause, _CAUSE_TAG)
        try:
            # A store outlives its groups, so each has keys of its own.
            generation = store.add(f"towline/generation/{rank}", 1)
            store.set(f"towline/{generation}/{rank}", bytes(self.worker.advertise()))
            addresses = [Address(store.get(f"towline/{generation}/{peer}")) for peer in range(size)]
            self.endpoints: list[Endpoint] = [self.worker.connect(address, timeout=timeout) for address in addresses]
            self.rank_of = {address.worker: peer for peer, address in enumerate(addresses)}
            with self.collective("connect", timeout) as exchange:
                # No rank goes on, and so perhaps leaves, before all have their endpoints to it.
                nothing = memoryview(bytearray())
                exchange.finish([way(nothing, peer) for peer in range(size) for way in (exchange.send, exchange.receive)])
        except BaseException:
            self.worker.abort()
            raise
        open_groups.add(self)

    def collective(self, name: str, timeout: float) -> Exchange:
        """Each rank must begin them in the same order."""
        if self._broken is not None:
            raise RankError(f"{name} cannot run, because an earlier collective has failed: {self._broken}")
        self._collectives += 1
        return Exchange(self, name, _FIRST_COLLECTIVE_TAG + self._collectives, timeout)

    def name(self, rank: int | None) -> str:
        return "any rank" if rank is None else f"rank {self._global_ranks[rank]}"

    def others_cause(self) -> str | None:
        """Why another rank has given the group up, if one has."""
        if not self._cause_has_come.done() or self._cause_has_come.exception() is not None:
            return None
        return self._cause[: self._cause_has_come.result().length].decode(errors="replace")

    def lost(self) -> set[int]:
        failures = zip(self._global_ranks, (endpoint.failure for endpoint in self.endpoints))
        return {rank for rank, failure in failures if isinstance(failure, PeerLostError)}

    def explain(self, operation: str, rank: int | None, failure: Error) -> RankError:
        """The error for an operation that needed `rank`. That one may only have gone because of another."""
        if (cause := self.others_cause()) is not None:
            text = cause
        elif isinstance(failure, DeadlineError):
            text = f"reached its timeout waiting for {self.name(rank)}: {failure}"
        elif isinstance(failure, TruncatedError):
            text = f"got a larger tensor from {self.name(rank)} than it has here: {failure}"
        else:
            text = f"lost {self.name(rank)}: {failure}"
        lost: set[int] = set()
        for group in {self, *open_groups}:
            with contextlib.suppress(Error):  # It is a parent process's.
                lost |= group.lost()
        others = [other for other in sorted(lost) if f"lost rank {other}:" not in text]
        text += "".join(f"; also lost rank {other}" for other in others[:8])
        kind = RankTimeoutError if isinstance(failure, DeadlineError) else RankError
        error = kind(f"{operation} on {self.name(self.rank)} failed: {text}")
        error.peer, error.transport, error.delivery = failure.peer, failure.transport, failure.delivery
        return error

    def give_up(self, error: BaseException) -> None:
        """After a collective has failed half way. The others would wait for us, so they are told, and why."""
        text = str(error) if isinstance(error, RankError) else f"{self.name(self.rank)} gave up: {error!r}"
        self._broken = RankError(text)
        cause = (self.others_cause() or text).encode()[:_MOST_CAUSE_BYTES]
        closes = []
        for endpoint in self.endpoints[: self.rank] + self.endpoints[self.rank + 1 :]:
            endpoint.send(cause, _CAUSE_TAG).ignore()
            closes.append(endpoint.close())
        # The process may end as soon as it has the exception.
        deadline = time.monotonic() + _CAUSE_TIMEOUT_S
        for close in closes:
            close.ignore()
            close.wait_for(deadline - time.monotonic())


open_groups: weakref.WeakSet[Ranks] = weakref.WeakSet()


class Exchange:
    """One collective's messages. Between two ranks they match in order, so they can share a tag."""

    def __init__(self, ranks: Ranks, name: str, tag: int, timeout: float) -> None:
        self.rank, self.size = ranks.rank, ranks.size
        self._ranks, self._endpoints, self._name, self._tag = ranks, ranks.endpoints, name, tag
        self._kind = zlib.crc32(name.encode())
        self._deadline = time.monotonic() + timeout
        self._has_received = False
        self._loss_seen_at: float | None = None
        self._started: list[tuple[Request[Any], int]] = []

    def send(self, data: memoryview, to: int) -> Pending:
        request = self._endpoints[to].send(data, self._tag, immediate=self._kind)
        self._started.append((request, to))
        return request, to, None

    def receive(self, into: memoryview, source: int) -> Pending:
        request = self._endpoints[source].receive_into(into, self._tag)
        self._started.append((request, source))
        return request, source, len(into)

    def finish(self, pending: Iterable[Pending]) -> None:
        for request, rank, length in pending:
            while not request.wait_for(min(BETWEEN_CHECKS_S, self._deadline - time.monotonic())):
                if time.monotonic() >= self._deadline:
                    break
                self._check_the_rest()
                if length is not None and not self._has_received and self._name in _NEED_EVERY_RANK:
                    self._check_for_losses(_FIRST_MESSAGE_S + length / _SLOW_BYTES_PER_S)
            try:
                outcome: Envelope = request.wait(0)
            except Error as failure:
                raise self._ranks.explain(self._name, rank, failure) from failure
            self._has_received |= length is not None
            if length is not None and (outcome.length, outcome.immediate) != (length, self._kind):
                mismatch = f"sent {outcome.length} bytes where {length} were due, so their tensors differ"
                mismatch = mismatch if outcome.immediate == self._kind else "is in another collective"
                raise RankError(f"{self._name} on {self._ranks.name(self.rank)} failed: {self._ranks.name(rank)} {mismatch}")

    def _check_the_rest(self) -> None:
        """The rank that is awaited may be late, and the collective lost already."""
        for request, rank in self._started:
            if request.done() and (failure := request.exception()) is not None:
                raise self._ranks.explain(self._name, rank, failure) from failure
        if self._ranks.others_cause() is not None:
            raise self._ranks.explain(self._name, None, Error())

    def _check_for_losses(self, patience: float) -> None:
        """A rank may end its process once it has finished. But while another has yet to begin, it cannot have."""
        for rank, endpoint in enumerate(self._endpoints):
            if isinstance(failure := endpoint.failure, PeerLostError):
                self._loss_seen_at = self._loss_seen_at or time.monotonic()
                if time.monotonic() - self._loss_seen_at >= patience:
                    raise self._ranks.explain(self._name, rank, failure) from failure

    def swap(self, data: memoryview, to: int, into: memoryview, source: int) -> None:
        self.finish((self.receive(into, source), self.send(data, to)))

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for request, _ in self._started:
                request.cancel()
            self._ranks.give_up(error)
