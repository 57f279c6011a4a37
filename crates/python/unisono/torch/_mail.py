"""Sends and receives on the CPU as Gloo has them: in the background, matched by tag, and from any source.

A communicator's transfers block, and are matched in order. So each direction between two ranks gets a *lane* on first
use: a communicator of its own with a thread at each end. A message is its tag and size, and then its bytes.
"""

import concurrent.futures
import threading
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._errors import Error, RemoteError, Timeout, UsageError
from .._native import Communicator
from . import _calls
from ._queue import Queue
from ._work import HostWork, Outcome

GLANCE = 0.1
LAST_WORDS = 2.0
"""How many seconds a lane's thread gets to deliver what a rank sent before it left."""


@dataclass
class _Lane:
    members: list[int]
    """The sender and the receiver."""
    queue: Queue = field(default_factory=Queue)
    communicator: Communicator | None = None


@dataclass(eq=False)
class _Receive:
    tensor: Tensor
    source: int | None
    tag: int
    outcome: Outcome = field(default_factory=Outcome)


@dataclass(eq=False)
class _Message:
    data: Tensor
    source: int
    tag: int


class Mail:
    def __init__(self, host: Communicator) -> None:
        self._host, self._rank = host, host.rank
        self._lanes: dict[tuple[int, int], _Lane] = {}
        self._lock = threading.Lock()
        self._posted: list[_Receive] = []
        self._early: list[_Message] = []
        """Messages that stood in the way of another tag's."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> HostWork:
        data = _calls.read(tensor)
        if peer == self._rank:
            self._deliver(_Message(_bytes(data).clone(), peer, tag))
            outcome = Outcome()
            outcome.set_result(None)
        else:
            lane = self._lane(self._rank, peer)
            outcome = lane.queue.submit(self._send, lane, data, tag)
        return HostWork([tensor], outcome, partial(self._attend, [peer], f"a send with tag {tag}"))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> HostWork:
        receive = _Receive(tensor, source, tag)
        peers = [peer for peer in range(self._host.ranks) if source in (None, peer) and peer != self._rank]
        with self._lock:
            message = next((early for early in self._early if _wants(receive, early.source, early.tag)), None)
            if message:
                self._early.remove(message)
            else:
                self._posted.append(receive)
        if message:
            _fill(receive, message)
        else:
            for lane in (self._lane(peer, self._rank) for peer in peers):
                lane.queue.submit(self._listen, lane, receive)
        return HostWork([tensor], receive.outcome, partial(self._attend, peers, f"a receive with tag {tag}"))

    def flush(self, patience: float) -> None:
        """Gives the sends time to end, and leaves the lanes, in which what they have written stays."""
        deadline = time.monotonic() + patience
        for lane in list(self._lanes.values()):
            if lane.members[0] == self._rank:
                lane.queue.stop(max(0, deadline - time.monotonic()))
            if lane.communicator:
                lane.communicator.close()

    def stop(self, patience: float) -> None:
        """Waits for the threads, once the host's communicator has been aborted."""
        for lane in list(self._lanes.values()):
            lane.queue.stop(patience)

    def _lane(self, sender: int, receiver: int) -> _Lane:
        key = sender, receiver
        return self._lanes.get(key) or self._lanes.setdefault(key, _Lane([sender, receiver]))

    def _open(self, lane: _Lane) -> Communicator:
        # A lane may be idle for any time. The deadline is that of the thread that waits for a call.
        lane.communicator = lane.communicator or self._host._branch("lane", lane.members, "cpu", 0)
        return lane.communicator

    def _send(self, lane: _Lane, data: Tensor, tag: int) -> None:
        try:
            with self._open(lane).group() as group:
                group.send(array("q", [tag, data.nbytes]), 1)
                group.send(data, 1)
        except Error as error:
            raise self._blame(error, lane.members[1]) from None

    def _listen(self, lane: _Lane, receive: _Receive) -> None:
        """Takes messages from the lane until `receive` has been matched, here or elsewhere."""
        source, taker = lane.members[0], None
        try:
            while receive in self._posted:
                communicator, header = self._open(lane), array("q", [0, 0])
                communicator.receive(header, 0)
                tag, size = header
                with self._lock:
                    taker = self._claim(source, tag)
                if taker and taker.tensor.nbytes == size:
                    _calls.perform(communicator, _calls.transfer, (False, taker.tensor, 0))
                    taker.outcome.set_result(source)
                    continue
                message = _Message(torch.empty(size, dtype=torch.uint8, device="cpu"), source, tag)
                communicator.receive(message.data, 0)
                _fill(taker, message) if taker else self._deliver(message)
        except Exception as error:  # noqa: BLE001
            cause = self._blame(error, source) if isinstance(error, Error) else error
            with self._lock:
                # One that takes any source can still be served by another, unless the whole group has failed.
                is_lost = receive in self._posted and (receive.source == source or self._failure())
                if is_lost:
                    self._posted.remove(receive)
            for lost in (taker, receive if is_lost else None):
                if lost and not lost.outcome.done():
                    lost.outcome.set_exception(cause)

    def _claim(self, source: int, tag: int) -> _Receive | None:
        taker = next((receive for receive in self._posted if _wants(receive, source, tag)), None)
        if taker:
            self._posted.remove(taker)
        return taker

    def _deliver(self, message: _Message) -> None:
        with self._lock:
            taker = self._claim(message.source, message.tag)
            if not taker:
                self._early.append(message)
        if taker:
            _fill(taker, message)

    def _failure(self) -> Error | None:
        try:
            self._host.check()
        except Error as error:
            return error
        return None

    def _blame(self, error: Error, peer: int) -> Error:
        message = (
            f"a transfer between ranks {self._rank} and {peer} failed. With its sender as rank 0: {error}"
        )
        return self._failure() or type(error)(message, None if error.rank is None else peer)

    def _attend(self, peers: Sequence[int], what: str, outcome: Outcome) -> None:
        """Waits for a transfer, and gives up when its peers have all left, or at the group's timeout."""
        began = last_seen = time.monotonic()
        while not outcome.done():
            with suppress(concurrent.futures.TimeoutError):
                outcome.exception(GLANCE)
                return
            now, timeout = time.monotonic(), self._host._timeout()
            culprit = peers[0] if len(peers) == 1 else None
            whom = "every other rank" if culprit is None else f"rank {culprit}"
            if not all(map(self._host._has_left, peers)):
                last_seen = now
            if now - last_seen > LAST_WORDS:
                raise RemoteError(f"{whom} left while rank {self._rank} needed it for {what}", culprit)
            if timeout and now - began > timeout:
                raise Timeout(
                    f"rank {self._rank} timed out after {timeout:g} s waiting for {whom} at {what}", culprit
                )


def _wants(receive: _Receive, source: int, tag: int) -> bool:
    return receive.tag == tag and receive.source in (None, source)


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _fill(receive: _Receive, message: _Message) -> None:
    """A short message fills the start of the tensor."""
    size, room = len(message.data), receive.tensor.nbytes
    if size > room:
        problem = f"rank {message.source} sent {size} bytes with tag {message.tag}, but the receive has room for {room}"
        receive.outcome.set_exception(UsageError(problem, message.source))
        return
    copies: _calls.Copies = []
    dense = _calls.written(copies, receive.tensor)
    for target, source in [(_bytes(dense)[:size], message.data), *copies]:
        _calls.copy(target, source)
    receive.outcome.set_result(message.source)
