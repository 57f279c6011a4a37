"""Sends and receives on the CPU as Gloo has them: in the background, matched by tag, and from any source.

A communicator's transfers block, and are matched in order. So each direction between two ranks gets a *lane* on first
use: a communicator of its own with a thread at each end. A message is its tag and size, and then its bytes.
"""

import threading
import time
from array import array
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._errors import Error, UsageError
from .._native import Communicator
from .._views import copy
from . import _calls
from ._queue import Queue
from ._transfer import Transfer, TransferWork, Watcher
from ._work import Outcome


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
        self._lock, self._watcher = threading.Lock(), Watcher()
        self._posted: list[_Receive] = []
        self._early: list[_Message] = []
        """Messages that stood in the way of another tag's."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> TransferWork:
        data, outcome = _calls.read(tensor), Outcome()
        if peer == self._rank:
            self._deliver(_Message(_bytes(data.clone()), peer, tag))
            outcome.set_result(None)
        else:
            lane = self._lane(self._rank, peer)
            lane.queue.submit(self._send, lane, data, tag, outcome)
        withdraw = partial(self._withdraw_send, peer, outcome)
        transfer = Transfer(tensor, outcome, [peer], f"a send with tag {tag}", withdraw)
        return TransferWork(transfer, self._host, self._watcher)

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> TransferWork:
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
        withdraw = partial(self._withdraw_receive, receive)
        transfer = Transfer(tensor, receive.outcome, peers, f"a receive with tag {tag}", withdraw)
        return TransferWork(transfer, self._host, self._watcher)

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
        self._watcher.stop(patience)

    def _withdraw_send(self, peer: int, outcome: Outcome, error: Error, is_final: bool) -> bool:
        """A lane that is open ends its sends itself. One that is not may wait for its receiver for ever."""
        if not is_final or self._lane(self._rank, peer).communicator:
            return False
        with suppress(InvalidStateError):
            outcome.set_exception(error)
        return True

    def _withdraw_receive(self, receive: _Receive, error: Error, is_final: bool) -> bool:
        with self._lock:
            if receive not in self._posted:
                return False
            # One that was posted later must not get the message that was meant for this.
            later = self._posted[self._posted.index(receive) + 1 :]
            if not is_final and any(_compete(receive, other) for other in later):
                return False
            self._posted.remove(receive)
        receive.outcome.set_exception(error)
        return True

    def _lane(self, sender: int, receiver: int) -> _Lane:
        key = sender, receiver
        return self._lanes.get(key) or self._lanes.setdefault(key, _Lane([sender, receiver]))

    def _open(self, lane: _Lane) -> Communicator:
        # A lane may be idle for any time. The deadline is that of the thread that waits for a call.
        lane.communicator = lane.communicator or self._host._branch("lane", lane.members, "cpu", 0)
        return lane.communicator

    def _send(self, lane: _Lane, data: Tensor, tag: int, outcome: Outcome) -> None:
        try:
            with self._open(lane).group() as group:
                group.send(array("q", [tag, data.nbytes]), 1)
                group.send(data, 1)
        except Exception as error:  # noqa: BLE001
            outcome.set_exception(self._blame(error, lane.members[1]) if isinstance(error, Error) else error)
        else:
            outcome.set_result(None)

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
            self._host._peek()
        except Error as error:
            return error
        return None

    def _blame(self, error: Error, peer: int) -> Error:
        message = (
            f"a transfer between ranks {self._rank} and {peer} failed. With its sender as rank 0: {error}"
        )
        return self._failure() or type(error)(message, None if error.rank is None else peer)


def _wants(receive: _Receive, source: int, tag: int) -> bool:
    return receive.tag == tag and receive.source in (None, source)


def _compete(one: _Receive, other: _Receive) -> bool:
    return one.tag == other.tag and (one.source == other.source or None in (one.source, other.source))


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _fill(receive: _Receive, message: _Message) -> None:
    """A short message fills the start of the tensor."""
    size, room = len(message.data), receive.tensor.nbytes
    if size > room:
        problem = f"rank {message.source} sent {size} bytes with tag {message.tag}, but the receive has room for {room}"
        receive.outcome.set_exception(UsageError(problem, message.source))
        return
    tensor = _calls.settled(receive.tensor)
    values = _calls.read(tensor).resolve_conj().resolve_neg()
    copy(_bytes(values)[:size], message.data)
    if values.data_ptr() != tensor.data_ptr():
        copy(tensor, values)
    receive.outcome.set_result(message.source)
