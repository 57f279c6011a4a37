"""Owns a process group's communicators and threads, and hands each call to those of its tensors' device."""

import atexit
import inspect
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Timeout
from .._native import Communicator, has_raised, unique_id
from . import _calls
from ._cuda import Batch, Line
from ._mail import Mail
from ._queue import Queue
from ._work import DONE, GRACE, HostWork, Several, Work

_OPEN: weakref.WeakSet["Engine"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_OPEN.clear)


@atexit.register
def _close_all() -> None:
    """Threads that are inside PyTorch while the interpreter is taken apart would crash it."""
    with ExitStack() as stack:
        # The idle groups close first, so that a peer that waits on one of them gets an error.
        for engine in sorted(_OPEN, key=lambda engine: engine._queue.is_idle()):
            stack.callback(engine.close, GRACE if has_raised() else None)


class Engine:
    def __init__(self, store: dist.Store, rank: int, ranks: int, timeout: float | None) -> None:
        # The store may outlive the group, and a restarted job, so a later one must not find this id.
        key = f"unisono/id/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        if rank == 0:
            store.set(key, unique_id().hex())
        self._host = Communicator.join(bytes.fromhex(store.get(key).decode()), rank, ranks, timeout=timeout)
        if rank == 0:
            store.delete_key(key)
        self._host.barrier()
        self._timeout, self._everyone = timeout, tuple(range(ranks))
        self._queue, self._mail = Queue(), Mail(self._host)
        self._lines: dict[tuple[str, tuple[int, ...]], Line] = {}
        self._batch: Batch | None = None
        self._coalesced: list[Work] | None = None
        _OPEN.add(self)

    def run(self, results: Sequence[Tensor], options: Any, body: _calls.Body, *arguments: Any) -> Work:
        """Runs `body` on the device of the first result."""
        is_async = getattr(options, "asyncOp", True)
        if results and not results[0].is_cpu:
            work = self._line("collectives", self._everyone, results[0]).run(
                body, arguments, results, is_async
            )
        elif is_async:
            outcome = self._queue.submit(_calls.perform, self._host, body, arguments)
            work = HostWork(results, outcome, self._queue.help)
        else:
            self._queue.run(self.abort, _calls.perform, self._host, body, arguments)
            return DONE
        return self._noted(work)

    def transfer(self, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Work:
        if peer is not None and peer not in self._everyone:
            raise ValueError(f"peer {peer} is out of range; the ranks are 0 to {self._everyone[-1]}")
        if tensor.layout != torch.strided:
            raise TypeError(f"the tensor must be dense, not {tensor.layout}")
        if tensor.is_cpu:
            if is_send and peer is not None:
                return self._noted(self._mail.send(tensor, peer, tag))
            return self._noted(self._mail.receive(tensor, peer, tag))
        if peer is None:
            raise ValueError("a receive into a CUDA tensor needs its source")

        if self._coalesced is None and (place := _place_in_batch()):
            is_first, is_last = place
            batch = self._batch = Batch() if is_first or not self._batch else self._batch
            batch.transfers.append((is_send, tensor, peer))
            if is_last:
                self._launch_batch()
            return batch
        if self._batch and self._coalesced is not None:
            self._batch.transfers.append((is_send, tensor, peer))
            return self._batch
        # Alone, it involves no third rank, and does not hold up the collectives.
        pair = tuple(sorted({self._host.rank, peer}))
        arguments = is_send, tensor, pair.index(peer)
        return self._line("transfers", pair, tensor).run(_calls.transfer, arguments, [tensor], is_async=True)

    def start_coalescing(self) -> None:
        self._coalesced, self._batch = [], Batch()

    def end_coalescing(self) -> Work:
        works, batch, self._coalesced = self._coalesced or [], self._batch, None
        if batch and batch.transfers:
            self._launch_batch()
            works.append(batch)
        return Several(works)

    def synchronize(self) -> None:
        """Holds the host until the group's calls on the GPU, and the current stream, have run."""
        if line := self._lines.get(("collectives", self._everyone)):
            line.synchronize()

    def barrier_within(self, timeout: timedelta) -> None:
        """One that times out fails the group, or it would be taken for the peers' next."""
        work = self.run([], None, _calls.barrier)
        try:
            work.wait(timeout)
        except Timeout:
            waited = f"{timeout.total_seconds():g} s"
            self._host._time_out(f"rank {self._host.rank} timed out after {waited} at a barrier", None)
            work.wait()

    def abort(self) -> None:
        """The other communicators fail with the host's."""
        self._host.abort()

    def close(self, patience: float | None) -> None:
        """Gives pending calls `patience` seconds. It raises a failure on the GPU that nothing else has."""
        _OPEN.discard(self)
        with ExitStack() as last:
            last.callback(self._mail.stop, GRACE)
            last.callback(self._queue.stop, GRACE)
            # Once the host's communicator has left, this only ends the lanes that are still waiting to be joined.
            last.callback(self._host.abort)
            last.callback(self._host.close)
            for line in self._lines.values():
                # One's queued calls may stand behind another's that has failed.
                line.communicator._release()
                last.callback(line.communicator._close_within, patience)
            self._queue.stop(patience)
            self._mail.flush(GRACE)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _launch_batch(self) -> None:
        batch, self._batch = self._batch, None
        assert batch
        batch.launch(self._line("collectives", self._everyone, batch.transfers[0][1]))

    def _line(self, label: str, members: tuple[int, ...], tensor: Tensor) -> Line:
        """It is made on first use, since only a tensor shows which GPU the rank has."""
        if not tensor.is_cuda:
            raise ValueError(f"the tensor is on {tensor.device}; the back end serves cpu and cuda")
        if line := self._lines.get((label, members)):
            return line
        communicator = self._host._branch(label, members, tensor.device, self._timeout)
        line = self._lines[label, members] = Line(communicator, tensor.device, members, self._lines.values())
        return line


def _place_in_batch() -> tuple[bool, bool] | None:
    """Whether the transfer is the first of a `batch_isend_irecv`, and whether the last. None outside one.

    PyTorch announces a batch only to back ends that are written in C++, so this looks at the caller.
    """
    frame = inspect.currentframe()
    for _ in range(8):
        if frame is None:
            break
        if frame.f_code.co_name == "batch_isend_irecv" and "p2p_op_list" in frame.f_code.co_varnames:
            variables = frame.f_locals
            started = len(variables["reqs"])
            return started == 0, started == len(variables["p2p_op_list"]) - 1
        frame = frame.f_back
    return None
