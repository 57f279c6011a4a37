"""The PyTorch back end's progress, matching and failures on the CPU."""

import os
import signal
import subprocess
import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import unisono
from jobs import jobs
from ranks import DEADLINE, die, launch, on_cpu
from test_failures import blames, interrupted

pytestmark = on_cpu
LARGE = 1_000_000


@jobs(2)
def test_transfers_in_either_order(job):
    peer = 1 - job.rank
    for sends_first in (True, False):
        own, theirs = torch.full([LARGE], job.rank), torch.empty(LARGE, 2, dtype=torch.int64)[:, 0]
        starts = [
            lambda own=own: dist.isend(own.clone(), peer),
            lambda theirs=theirs: dist.irecv(theirs, peer),
        ]
        for work in [start() for start in starts[:: 1 if sends_first else -1]]:
            work.wait()
        assert (theirs == peer).all()


@jobs(2)
def test_tags_match_in_any_order_and_equal_tags_in_order(job):
    tags = [5, 7, 5, 0]
    if job.rank == 0:
        for work in [dist.isend(torch.full([LARGE], float(at)), 1, tag=tag) for at, tag in enumerate(tags)]:
            work.wait()
        dist.send(torch.ones(2), 1)
        dist.send(torch.ones(9), 1)
        return
    received = torch.zeros(LARGE)
    for tag, expected in [(0, 3), (5, 0), (7, 1), (5, 2)]:
        dist.recv(received, 0, tag=tag)
        assert (received == expected).all()
    dist.recv(received[:4], 0)
    assert received[:4].tolist() == [1, 1, 2, 2]
    with blames(unisono.UsageError, 0, "sent 36 bytes with tag 0, but the receive has room for 16"):
        dist.recv(received[:4], 0)


@jobs(3)
def test_a_receive_from_any_source(job):
    for round in range(20):
        if job.rank == 0:
            received = torch.zeros(2)
            assert [dist.recv(received[at : at + 1], tag=round) for at in (0, 1)] == received.tolist()
            assert received.sum() == 3
        else:
            dist.send(torch.tensor([float(job.rank)]), 0, tag=round)


@jobs(3, machines="aab")
def test_many_short_messages_and_pending_receives(job):
    """There are more than an inbox holds, and more than a sender has credit for."""
    count, values = 3000, torch.zeros(2, 3000, 8)
    if job.rank == 0:
        works = [dist.irecv(values[0, at], 1, tag=at) for at in reversed(range(count))]
        dist.barrier()
        assert all(dist.recv(values[1, at], tag=-1) == 2 for at in range(count))
        assert all(work.wait() for work in works) and (values == torch.arange(count)[:, None]).all()
    else:
        dist.barrier()
        for at in range(count):
            dist.send(torch.full([8], float(at)), 0, tag=at if job.rank == 1 else -1)


@jobs(3)
def test_transfers_cost_one_thread_and_one_socket_and_keep_no_tensor(job):
    def resources():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    before, tensors = resources(), weakref.WeakSet()
    for peer in (1, 2, 1):
        tensor = torch.zeros(LARGE)
        tensors.add(tensor)
        if job.rank == 0:
            dist.send(tensor, peer)
            dist.recv(tensor)
        elif job.rank == peer:
            dist.recv(tensor, 0)
            dist.send(tensor, 0)
    del tensor
    assert resources() <= before + 2 and not tensors


@jobs(2)
def test_a_receive_whose_handle_is_dropped_still_ends(job):
    values = torch.full([2, LARGE], job.rank)
    if job.rank == 0:
        dist.irecv(values[0], 1)
        dist.recv(values[1], 1)
        assert values.all()
    else:
        for row in values:
            dist.send(row, 0)


@jobs(2)
def test_asynchronous_collectives_let_their_caller_go_on(job):
    groups, values, note = [dist.new_group(), dist.new_group()], torch.ones(2, LARGE), torch.zeros(1)
    if job.rank == 0:
        works = [dist.all_reduce(values[at], group=groups[at], async_op=True) for at in (0, 1)]
        with pytest.raises(unisono.Timeout, match="still pending"):
            works[0].wait(timedelta(milliseconds=50))
        assert not works[0].is_completed()
        dist.send(note, 1)
        # Nothing here waits in a way that could do the work.
        while not all(work.is_completed() for work in works):
            time.sleep(0.01)
    else:
        dist.recv(note, 0)
        for at in (1, 0):
            dist.all_reduce(values[at], group=groups[at])
    assert (values == 2).all()


@jobs(3)
def test_blocking_and_asynchronous_calls_keep_their_order(job):
    values = [torch.ones(length) for length in range(1, 200)]
    works = [dist.all_reduce(value, async_op=(at + job.rank) % 4 > 0) for at, value in enumerate(values)]
    assert all(work.wait() for work in reversed(works) if work) and all(
        (value == 3).all() for value in values
    )


@jobs(3, machines="aab")
def test_ranks_on_two_pretended_machines(job):
    values = torch.full([LARGE], job.rank)
    dist.all_reduce(values)
    assert (values == 3).all()
    # The senders leave as soon as their sends have ended.
    if job.rank != 1:
        return dist.send(values + job.rank, 1, tag=4)
    for _ in range(2):
        source = dist.recv(values, tag=4)
        assert (values == 3 + source).all()


@jobs(3, killed=[2])
def test_a_death_ends_every_kind_of_wait(job):
    if job.rank == 2:
        dist.recv(torch.zeros(1), 0)
        dist.recv(torch.zeros(1), 1)
        die()
    future, receive = dist.all_reduce(torch.ones(1), async_op=True).get_future(), dist.irecv(torch.ones(1))
    last = dist.isend(torch.zeros(1), 2)
    with pytest.raises(RuntimeError, match="rank 2"):
        future.wait()
    for call in (receive.wait, dist.barrier, lambda: dist.send(torch.ones(LARGE), 2)):
        with blames(unisono.RemoteError, 2):
            call()
    del last


@jobs(2)
def test_a_peer_that_leaves_without_sending(job):
    if job.rank == 0:
        with blames(unisono.RemoteError, 1, "rank 1 .* destroyed"):
            dist.recv(torch.zeros(1), 1)


@jobs(2)
def test_timeouts_name_the_late_rank(job):
    group = hasty_group()
    if job.rank == 0:
        for call in (lambda: dist.recv(torch.zeros(1), 1, group), lambda: dist.barrier(group)):
            with blames(unisono.Timeout, 1):
                call()
    dist.barrier()


def poll(work):
    while not work.is_completed():
        time.sleep(0.01)
    raise work.exception()


ASKS = [lambda work: work.wait(), poll, lambda work: work.get_future().wait()]


def hasty_group():
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=2))


@jobs(2)
def test_a_receive_that_has_failed_takes_no_message(job):
    group, abandoned, retry = hasty_group(), torch.zeros(5), torch.zeros(2)
    if job.rank == 0:
        for at, ask in enumerate([*ASKS, lambda work: work.wait(timedelta(milliseconds=10))]):
            with pytest.raises(RuntimeError, match="timed out after .* waiting for rank 1"):
                ask(dist.irecv(abandoned[at : at + 1], 1, group))
        with interrupted():
            dist.recv(abandoned[4:], 1, group)
    dist.barrier()
    for at in range(2):
        dist.send(torch.tensor([at + 1.0]), 0, group) if job.rank else dist.recv(retry[at : at + 1], 1, group)
    assert job.rank or (abandoned.tolist(), retry.tolist()) == ([0] * 5, [1, 2])


@jobs(2)
def test_a_call_that_cannot_be_withdrawn_fails_its_group(job):
    groups, values, soon = [dist.new_group() for _ in range(2)], torch.zeros(2), timedelta(milliseconds=10)
    if job.rank == 0:
        first, second = (dist.irecv(value, 1, groups[0]) for value in values)
        for work in (first, second, dist.isend(torch.ones(LARGE), 1, groups[1])):
            with blames(unisono.Timeout, 1):
                work.wait(soon)
    dist.barrier()
    large = torch.zeros(LARGE)
    with pytest.raises(unisono.Error, match="timed out"):
        dist.recv(large, 1 - job.rank, groups[1])
    assert not values.any() and not large.any()


@jobs(2)
def test_a_barrier_that_timed_out_is_not_taken_for_the_next(job):
    group, options = dist.new_group(), dist.BarrierOptions()
    options.timeout, options.asyncOp = timedelta(milliseconds=10), False
    if job.rank == 0:
        with pytest.raises(unisono.Timeout):
            group.barrier(options)
    dist.barrier()
    with pytest.raises(unisono.Error, match="timed out"):
        for _ in range(2):
            dist.barrier(group)


@jobs(2)
def test_polling_and_futures_end_when_the_peer_has_left(job):
    if job.rank == 0:
        works = [(ask, start(torch.zeros(LARGE), 1)) for ask in ASKS for start in (dist.irecv, dist.isend)]
        for _, work in works[2:]:
            work.is_completed()
        for ask, work in works:
            with pytest.raises(RuntimeError, match="rank 1 .* destroyed"):
                ask(work)


@jobs(2)
def test_time_before_the_first_wait_or_while_stopped_does_not_count(job):
    group, value = hasty_group(), torch.full([1], job.rank)
    processes = [None, None]
    dist.all_gather_object(processes, os.getpid())
    if job.rank == 0:
        work = dist.irecv(value, 1, group)
        time.sleep(2.2)
        work.is_completed()
        dist.barrier()
        assert work.wait() and value == 1
        return
    dist.barrier()
    for number, pause in [(signal.SIGSTOP, 2.5), (signal.SIGCONT, 0.2)]:
        os.kill(processes[0], number)
        time.sleep(pause)
    dist.send(value, 0, group)


@jobs(2)
def test_a_message_that_waited_fills_a_negated_view(job):
    values = torch.tensor([1.0, 2.0])
    if job.rank == 0:
        return [dist.send(values[:1], 1, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        view = torch._neg_view(values.clone())
        dist.recv(view, 0, tag=tag)
        assert view.tolist() == [1, -2]


@jobs(2)
def test_an_interrupted_call_that_was_queued_writes_nothing(job):
    group, values = dist.new_group(), torch.ones(2)
    if job.rank == 0:
        dist.all_reduce(values[:1], group=group, async_op=True)
        with interrupted():
            dist.all_reduce(values[1:], group=group)
    dist.barrier()
    if job.rank == 1:
        with blames(unisono.RemoteError, 0):
            for value in values:
                dist.all_reduce(value, group=group)
    dist.barrier()
    assert values[1] == 1


@jobs(2)
def test_ctrl_c(job):
    groups = [dist.new_group(), dist.new_group()]
    if job.rank == 0:
        with interrupted():
            dist.recv(torch.zeros(1), 1)
        with interrupted():
            dist.all_reduce(torch.zeros(1), group=groups[0])
        with interrupted():
            dist.all_reduce(torch.zeros(1), group=groups[1], async_op=True).wait()
    dist.barrier()


def test_a_store_serves_one_group_after_another_and_nothing_is_left():
    def body(rank, ranks, directory):
        store, counts = dist.FileStore(f"{directory}/store", -1), []
        for _ in range(5):
            dist.init_process_group("unisono", store=store, rank=rank, world_size=ranks)
            dist.barrier(async_op=True).get_future().wait()
            (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
            dist.destroy_process_group()
            time.sleep(0.1)
            counts.append(len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd")))
        assert counts[-1] <= counts[0] + 2

    launch(2, body)


def test_a_rank_that_is_done_waits_at_exit_for_a_late_peer(tmp_path):
    program = f"""
import os, time, torch, torch.distributed as dist, unisono.torch
rank, value = int(os.environ["UNISONO_RANK"]), torch.ones(1)
unisono.torch._engine.GRACE = 0.01
dist.init_process_group("unisono", "file://{tmp_path}/store", rank=rank, world_size=2)
time.sleep(rank)
dist.all_reduce(value, async_op=rank == 0)
assert rank == 0 or value == 2
"""
    subprocess.run(
        ["unisono", "run", "-n", "2", "--", sys.executable, "-c", program], timeout=DEADLINE, check=True
    )


def test_leaving_the_interpreter_with_calls_pending(tmp_path):
    program = f"""
import os, torch, torch.distributed as dist, unisono.torch
rank = int(os.environ["UNISONO_RANK"])
dist.init_process_group("unisono", "file://{tmp_path}/store", rank=rank, world_size=2)
dist.irecv(torch.ones(1))
dist.all_reduce(torch.ones(1), group=[dist.new_group(), dist.new_group()][rank], async_op=True)
"""
    command = ["unisono", "run", "-n", "2", "--", sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
