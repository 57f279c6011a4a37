"""The back end's streams and graphs, and CuPy's arrays. They need a GPU, but for the test with stand-in streams."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import unisono
from jobs import jobs

# isort: split
import communication
from job import expect_equal
from ranks import communicators, heaps, on_cpu, on_gpu
from test_failures import blames

CYCLES = 200_000_000
"""About a tenth of a second on a GPU."""


class Disguised(torch.Tensor):
    is_cpu, is_cuda = False, True


@on_cpu
@jobs(3)
def test_a_batch_is_one_launch_and_a_lone_transfer_involves_two_ranks(job):
    """The host's transfers block as a stream's would, so large ones around a ring pass only as a group."""
    streams = {
        name: mock.MagicMock()
        for name in ("Stream", "current_stream", "is_current_stream_capturing", "is_initialized")
    }
    with mock.patch.multiple(torch.cuda, stream=contextlib.nullcontext, **streams):
        own, theirs = (torch.full([1_000_000], job.rank).as_subclass(Disguised) for _ in range(2))
        if job.rank != 1:
            (dist.recv if job.rank else dist.send)(theirs, 2 - job.rank)
        assert (theirs == job.rank % 2).all()
        send, receive = (
            dist.P2POp(dist.isend, own, (job.rank + 1) % 3),
            dist.P2POp(dist.irecv, theirs, (job.rank - 1) % 3),
        )
        dist.batch_isend_irecv([send, receive, send, receive])
        assert (theirs == receive.peer).all()
        with dist._coalescing_manager(device=job.device):
            dist.isend(theirs.clone(), send.peer)
            dist.irecv(own, receive.peer)
        assert (own == send.peer).all()


@on_gpu
@jobs(2)
def test_calls_follow_the_current_stream_and_hold_no_host(job):
    values = torch.zeros(100_000, device=job.device)
    dist.all_reduce(values.add_(0) * 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        for is_async in (False, True):
            torch.cuda._sleep(5 * CYCLES)
            work = dist.all_reduce(values.fill_(job.rank + 1), async_op=is_async)
            if work:
                assert work.wait() and not work.is_completed()
            assert not torch.cuda.current_stream().query()
            expect_equal(values * 1, torch.full_like(values, 3))


@on_gpu
@jobs(2)
def test_a_dropped_input_is_not_reused_while_its_call_is_pending(job):
    output = torch.zeros(2, 100_000, device=job.device)
    dist.all_gather_into_tensor(output, torch.zeros_like(output[:1]))
    if job.rank == 1:
        torch.cuda._sleep(CYCLES)
    dist.all_reduce(torch.ones(1, device=job.device), async_op=True)
    dist.all_gather_into_tensor(output, torch.ones_like(output[:1]), async_op=True)
    torch.full_like(output[:1], 7)
    dist.barrier()
    expect_equal(output, torch.ones_like(output))


@on_gpu
@jobs(3)
def test_lone_transfers_and_graphs(job):
    values = torch.full([300_000], job.rank + 5, device=job.device)
    if job.rank != 1:
        (dist.recv if job.rank else dist.send)(values, 2 - job.rank)
    expect_equal(values, torch.full_like(values, 5 + job.rank % 2))
    communication.graph(job)


@on_gpu
@jobs(2)
def test_ranks_that_disagree(job):
    dist.all_reduce(torch.ones(4, device=job.device))
    with pytest.raises(unisono.Error, match="disagree"):
        dist.all_reduce(torch.ones(4 + job.rank, device=job.device))
        dist.barrier()


@on_gpu
@jobs(2)
def test_a_device_error_gives_way_to_its_cause(job):
    values = torch.ones(4 + job.rank, device=job.device)
    dist.all_reduce(values[:4])
    with pytest.raises(torch.AcceleratorError):
        dist.all_reduce(values)
        values[0].item()
    for call in (
        dist.barrier,
        lambda: dist.all_reduce(values),
        lambda: dist.all_reduce(values, async_op=True),
    ):
        with pytest.raises(unisono.Error, match="disagree"):
            call()


def libraries():
    """How each makes a stream current, holds it up, and fills an array."""
    import cupy

    spin = cupy.RawKernel(
        f'extern "C" __global__ void spin() {{ auto t = clock64(); while (clock64() - t < {CYCLES}); }}',
        "spin",
    )
    yield (
        torch.cuda.stream(torch.cuda.Stream()),
        lambda: torch.cuda._sleep(CYCLES),
        torch.zeros(1000, device="cuda"),
    )
    yield cupy.cuda.Stream(non_blocking=True), lambda: spin((1,), (1,), ()), cupy.zeros(1000, "float32")
    yield cupy.cuda.Stream.null, lambda: spin((1,), (1,), ()), cupy.zeros(1000, "float32")


@on_gpu
@communicators(2, device="cuda")
def test_pytorch_and_cupy_arrays_on_their_current_streams(on):
    for stream, delay, values in libraries():
        torch.cuda.synchronize()
        with stream:
            for expected in (2, 6, 14):
                delay()
                on.all_reduce(values + 1, values)
                assert (values == expected).all()
            whole = on.all_gather(values[: on.rank + 1], counts=[1, 2])
            part = on.scatter(whole if on.rank == 0 else None, root=0, counts=[2, 1])
            assert type(part) is type(values) and part.tolist() == [14] * (2 - on.rank)
            pattern = unisono.Pattern(2)
            pattern.fill(values, on.rank)
            on.all_reduce(values)
            assert pattern.count_wrong(values) == 0
            with pytest.raises(ValueError, match="the input is not contiguous"):
                on.all_reduce(values[::2])
    on.barrier()
    if on.rank == 1:
        return on.abort()
    with blames(unisono.RemoteError, 1):
        on.barrier()


@on_gpu
@heaps(2, device="cuda")
def test_a_heap_on_the_gpu(heap):
    import cupy

    inbox, arrived = heap.zeros(1000, torch.float32), heap.zeros(1, "int64")
    heap.put(torch.from_dlpack(inbox)[10:], torch.ones(990, device="cuda"), 1 - heap.rank, signal=arrived)
    heap.wait_until(arrived, "==", 1)
    assert torch.from_dlpack(inbox).sum() == cupy.from_dlpack(inbox).sum().item() == 990
    heap.barrier()
