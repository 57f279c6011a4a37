"""Runs jobs one at a time and in order, on a thread of its own or on one that would only wait."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import get_ident
from typing import Any

from .._errors import Aborted


class Queue:
    """A job that a future's callback starts is run at once.

    That is its place in the order on a rank where the future was complete before it got the callback. One that a
    signal handler starts in the middle of a job comes after all that are queued.
    """

    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._turn = threading.Lock()
        self._runner: int | None = None
        """The thread that holds the turn."""
        self._is_in_job = False
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def run(self, abort: Callable[[], None], job: Callable[..., Any], *arguments: Any) -> None:
        """If a signal handler raises meanwhile, `abort` ends the job, which would otherwise write later."""
        if self._jobs or not self._turn.acquire(False):
            future = self.submit(job, *arguments)
            try:
                if self._runner == get_ident():
                    self.help(future)
                future.result()
            finally:
                if not future.done():
                    abort()
                    future.exception()
            return
        try:
            self._runner, self._is_in_job = get_ident(), True
            job(*arguments)
        finally:
            self._runner, self._is_in_job = None, False
            self._turn.release()

    def submit(self, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        if self._runner == get_ident() and not self._is_in_job:
            self._complete(future, job, arguments)
            return future
        self._jobs.append((future, job, arguments))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="unisono", daemon=True)
            self._thread.start()
        self._bell.put(True)
        return future

    def help(self, future: Future[Any]) -> None:
        """Runs the jobs up to this future's, unless another thread is at it. That spares two thread switches."""
        if self._runner == get_ident():
            while self._jobs and not future.done():
                self._complete(*self._jobs.popleft())
        elif self._turn.acquire(False):
            self._use_turn(future)

    def is_idle(self) -> bool:
        return not self._jobs and self._runner is None

    def stop(self, patience: float | None) -> None:
        """Lets the jobs end, and waits for that. It may be called again."""
        self._bell.put(False)
        if (thread := self._thread) and self._runner != get_ident():
            thread.join(patience)

    def _serve(self) -> None:
        while self._bell.get():
            self._turn.acquire()
            self._use_turn(Future())
        self._thread = None

    def _use_turn(self, until: Future[Any]) -> None:
        try:
            self._runner = get_ident()
            self.help(until)
        finally:
            self._runner = None
            self._turn.release()

    def _complete(self, future: Future[Any], job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        was_in_job, self._is_in_job = self._is_in_job, True
        try:
            try:
                job(*arguments)
            finally:
                self._is_in_job = was_in_job
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)
        except BaseException:
            future.set_exception(Aborted("the call was interrupted"))
            raise
        else:
            future.set_result(None)
