"""One process's part in a parallel job."""

from __future__ import annotations

import concurrent.futures
import threading

from . import _native
from .endpoint import Endpoint
from .errors import InvalidArgumentError
from .request import Request
from .worker import Worker, _as_text


class Job(Worker):
    """A worker that knows the job's ranks."""

    def __init__(
        self,
        *,
        rank: int | None = None,
        size: int | None = None,
        root: str | None = None,
        timeout: float | None = None,
        **settings: object,
    ) -> None:
        """Waits until all ranks have met at the "host:port" of `root`. What is not given comes from `TOWLINE_RANK`,
        `TOWLINE_SIZE`, `TOWLINE_ROOT` and `TOWLINE_JOIN_TIMEOUT`. The other settings are the worker's.
        """
        joined: concurrent.futures.Future[_native.Worker] = concurrent.futures.Future()

        def join() -> None:
            try:
                joined.set_result(_native.Worker.join(_as_text(settings), rank, size, root, timeout))
            except Exception as error:
                joined.set_exception(error)

        # The library's join cannot be interrupted, so this thread stays free for Ctrl-C.
        threading.Thread(target=join, name="towline-join", daemon=True).start()
        self._adopt(joined.result())
        self.rank: int = self._native.job_rank()
        self.hosts: tuple[str, ...] = tuple(self._native.job_hosts())
        """Of each rank."""
        self.size: int = len(self.hosts)

    def to(self, rank: int) -> Endpoint:
        """The endpoint to a rank, which is the same each time."""
        return Endpoint(self._driver, self._native.job_connect(rank))

    def rank_of(self, sender: int) -> int | None:
        """Whose worker that is."""
        return self._native.job_rank_of(sender)

    def accept(self) -> Request[Endpoint]:
        raise InvalidArgumentError("a job accepts its ranks by itself; ask for one with Job.to")
