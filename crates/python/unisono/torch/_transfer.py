"""Ends a send or a receive on the CPU that cannot succeed, whether it is waited for, polled or has a future.

One that is given up must not move data afterwards. So it is withdrawn, and where that cannot be, the group fails.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import Aborted, Error, RemoteError, Timeout
from .._native import Communicator
from ._queue import Queue
from ._work import HostWork, Outcome, clock, seconds

GLANCE = 0.1
LAST_WORDS = 2.0
"""How many seconds a lane's thread gets to deliver what a rank sent before it left."""


@dataclass
class Transfer:
    tensor: Tensor
    outcome: Outcome
    peers: Sequence[int]
    what: str
    withdraw: Callable[[Error, bool], bool]
    """Ends it with the error, unless its data may be moving. The flag says that no message can pass any more."""


class TransferWork(HostWork):
    """Its timeout runs from when the program first asks about it, so a receive may be posted long before."""

    def __init__(self, transfer: Transfer, host: Communicator, watcher: "Watcher") -> None:
        super().__init__([transfer.tensor], transfer.outcome, self._until_ended)
        self._transfer, self._host, self._watcher = transfer, host, watcher
        self._watched_since: float | None = None
        self._alone_since: float | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._until_ended(self._outcome, seconds(timeout))
        self._outcome.result()
        return True

    def is_completed(self) -> bool:
        self._watch()
        return super().is_completed()

    def exception(self) -> BaseException | None:
        self._watch()
        return super().exception()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self._watch()
        return super().get_future()

    def review(self) -> bool:
        """For the watcher: ends it if its time has come, and says whether it has ended."""
        assert self._watched_since is not None
        if not self._outcome.done():
            self._review(self._watched_since, None)
        return self._outcome.done()

    def _watch(self) -> None:
        if self._watched_since is None and not self._outcome.done():
            self._watched_since = clock()
            self._watcher.add(self)

    def _until_ended(self, outcome: Outcome, patience: float | None = None) -> None:
        if outcome.done():
            return
        ended, began = threading.Event(), clock()
        outcome.add_done_callback(lambda _: ended.set())
        try:
            while not ended.wait(min(GLANCE, patience or GLANCE)) and not outcome.done():
                self._review(began, patience)
        except BaseException:
            # A signal handler has raised.
            error = Aborted(f"{self._transfer.what} was interrupted")
            if not outcome.done() and not self._transfer.withdraw(error, False):
                self._host.abort()
                self._transfer.withdraw(error, True)
                outcome.exception()
            raise

    def _review(self, began: float, patience: float | None) -> None:
        transfer, now = self._transfer, clock()
        rank, culprit = self._host.rank, transfer.peers[0] if len(transfer.peers) == 1 else None
        whom = "every other rank" if culprit is None else f"rank {culprit}"
        try:
            self._host._peek()
            if (
                self._alone_since is None
                and transfer.peers
                and all(map(self._host._has_left, transfer.peers))
            ):
                self._alone_since = now
            if self._alone_since is not None and now - self._alone_since > LAST_WORDS:
                raise RemoteError(f"{whom} left while rank {rank} needed it for {transfer.what}", culprit)
            if (timeout := patience or self._host._timeout()) and now - began > timeout:
                message = f"rank {rank} timed out after {timeout:g} s waiting for {whom} at {transfer.what}"
                if not transfer.withdraw(Timeout(message, culprit), False) and not self._outcome.done():
                    self._host._time_out(message, culprit)
        except Error as final:
            transfer.withdraw(final, True)


class Watcher:
    """Reviews the transfers that no thread may be waiting for."""

    def __init__(self) -> None:
        self._works: set[TransferWork] = set()
        self._lock, self._queue = threading.Lock(), Queue()

    def add(self, work: TransferWork) -> None:
        with self._lock:
            if not self._works:
                self._queue.submit(self._watch)
            self._works.add(work)

    def stop(self, patience: float) -> None:
        self._queue.stop(patience)

    def _watch(self) -> None:
        while True:
            time.sleep(GLANCE)
            with self._lock:
                works = list(self._works)
            ended = [work for work in works if work.review()]
            with self._lock:
                self._works.difference_update(ended)
                if not self._works:
                    return
