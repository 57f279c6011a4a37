"""The PyTorch back end's progress, matching and failures on the CPU."""

import os
import subprocess
import sys
import time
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
        with blames(unisono.RemoteError, 1, "rank 1 left"):
            dist.recv(torch.zeros(1), 1)


@jobs(2)
def test_timeouts_name_the_late_rank(job):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if job.rank == 0:
        for call in (lambda: dist.recv(torch.zeros(1), 1, group), lambda: dist.barrier(group)):
            with blames(unisono.Timeout, 1):
                call()
    dist.barrier()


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
