"""A group's connections, and which rank to blame when one of its operations fails."""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from .. import Address, DeadlineError, Endpoint, Envelope, Error, PeerLostError, Request, TruncatedError, Worker

# Lower tags are those of send and recv.
_CAUSE_TAG = 1 << 32
_FIRST_COLLECTIVE_TAG = 1 << 33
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

    def collective(self, name: str, timeout: float) -> Exchange:
        """Each rank must begin them in the same order."""
        if self._broken is not None:
            raise RankError(f"{name} cannot run, because an earlier collective has failed: {self._broken}")
        self._collectives += 1
        return Exchange(self, name, _FIRST_COLLECTIVE_TAG + self._collectives, timeout)

    def name(self, rank: int | None) -> str:
        return "any rank" if rank is None else f"rank {self._global_ranks[rank]}"

    def explain(self, operation: str, rank: int | None, failure: Error) -> RankError:
        """The error for an operation that needed `rank`. That one may only have given up because of another."""
        lost = [peer for peer, endpoint in enumerate(self.endpoints) if isinstance(endpoint.failure, PeerLostError)]
        cause = self._cause_from(rank)
        if isinstance(failure, DeadlineError):
            text = f"reached its timeout waiting for {self.name(rank)}: {failure}"
        elif isinstance(failure, TruncatedError):
            text = f"got a larger tensor from {self.name(rank)} than it has here: {failure}"
        elif cause is not None:
            text = cause
        elif lost and rank not in lost:
            text = f"lost {self.name(lost[0])}: {self.endpoints[lost[0]].failure}"
        else:
            text = f"lost {self.name(rank)}: {failure}"
        kind = RankTimeoutError if isinstance(failure, DeadlineError) else RankError
        error = kind(f"{operation} on {self.name(self.rank)} failed: {text}")
        error.peer, error.transport, error.delivery = failure.peer, failure.transport, failure.delivery
        return error

    def _cause_from(self, rank: int | None) -> str | None:
        with contextlib.suppress(Error):
            if rank is not None and self.endpoints[rank].probe(_CAUSE_TAG) is not None:
                message = self.endpoints[rank].claim(_CAUSE_TAG).wait()
                return bytes(message.receive().wait(1)).decode(errors="replace")
        return None

    def give_up(self, error: BaseException) -> None:
        """After a collective has failed half way. The others would wait for us, so they are told, and why."""
        text = str(error) if isinstance(error, RankError) else f"{self.name(self.rank)} gave up: {error!r}"
        self._broken = RankError(text)
        for peer, endpoint in enumerate(self.endpoints):
            if peer != self.rank:
                endpoint.send(text.encode()[:2000], _CAUSE_TAG).ignore()
                endpoint.close().ignore()


class Exchange:
    """One collective's messages. Between two ranks they match in order, so they can share a tag."""

    def __init__(self, ranks: Ranks, name: str, tag: int, timeout: float) -> None:
        self.rank, self.size = ranks.rank, ranks.size
        self._ranks, self._endpoints, self._name, self._tag = ranks, ranks.endpoints, name, tag
        self._kind = zlib.crc32(name.encode())
        self._deadline = time.monotonic() + timeout
        self._started: list[Request[Any]] = []

    def send(self, data: memoryview, to: int) -> Pending:
        request = self._endpoints[to].send(data, self._tag, immediate=self._kind)
        self._started.append(request)
        return request, to, None

    def receive(self, into: memoryview, source: int) -> Pending:
        request = self._endpoints[source].receive_into(into, self._tag)
        self._started.append(request)
        return request, source, len(into)

    def finish(self, pending: Iterable[Pending]) -> None:
        for request, rank, length in pending:
            try:
                outcome: Envelope = request.wait(self._deadline - time.monotonic())
            except Error as failure:
                raise self._ranks.explain(self._name, rank, failure) from failure
            if length is not None and (outcome.length, outcome.immediate) != (length, self._kind):
                mismatch = f"sent {outcome.length} bytes where {length} were due, so their tensors differ"
                mismatch = mismatch if outcome.immediate == self._kind else "is in another collective"
                raise RankError(f"{self._name} on {self._ranks.name(self.rank)} failed: {self._ranks.name(rank)} {mismatch}")

    def swap(self, data: memoryview, to: int, into: memoryview, source: int) -> None:
        self.finish((self.receive(into, source), self.send(data, to)))

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for request in self._started:
                request.cancel()
            self._ranks.give_up(error)
