"""Direct uses of torch.distributed, each compared exactly with the result of a single process."""

import torch
import torch.distributed as dist
from job import Job, expect_equal


def collectives(job: Job) -> None:
    for count in (1, 1000, 300_001):
        inputs = job.everyones(count, job.ranks, count)
        mine, root = inputs[job.rank], job.ranks - 1
        for op, expected in [(dist.ReduceOp.SUM, inputs.sum(0)), (dist.ReduceOp.MAX, inputs.amax(0))]:
            result = mine.clone()
            dist.all_reduce(result, op)
            expect_equal(result, expected)

        part = torch.empty_like(mine[0])
        dist.reduce_scatter_tensor(part, mine.flatten())
        expect_equal(part, inputs.sum(0)[job.rank])
        result = torch.empty_like(mine)
        dist.all_gather_into_tensor(result.view(-1), part)
        expect_equal(result, inputs.sum(0))
        dist.all_to_all_single(result, mine)
        expect_equal(result, inputs[:, job.rank])

        result = mine.clone()
        dist.broadcast(result, root)
        expect_equal(result, inputs[root])
        dist.scatter(part, list(mine) if job.rank == root else None, root)
        expect_equal(part, inputs[root, job.rank])
        result = mine.clone()
        dist.reduce(result, root)
        parts = [torch.empty_like(part) for _ in range(job.ranks)]
        dist.gather(mine[0], parts if job.rank == root else None, root)
        if job.rank == root:
            expect_equal(result, inputs.sum(0))
            expect_equal(torch.stack(parts), inputs[:, 0])


def pairwise_sum(terms: list[torch.Tensor]) -> torch.Tensor:
    while len(terms) > 1:
        terms = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
    return terms[0]


def bfloat16(job: Job) -> None:
    """unisono adds neighbouring ranks in float32 and rounds once, at any size."""
    for count in (7, 2_000_000):
        inputs = job.random(count, job.ranks, count).bfloat16()
        result = inputs[job.rank].clone()
        dist.all_reduce(result)
        expect_equal(result, pairwise_sum(list(inputs.float())).bfloat16())


def subgroups(job: Job) -> None:
    inputs = job.everyones(1, 5000)
    for members in (list(range(0, job.ranks, 2)), list(range(1, job.ranks, 2)), [0, job.ranks - 1]):
        group = dist.new_group(members)
        if job.rank in members:
            result = inputs[job.rank].clone()
            dist.all_reduce(result, group=group)
            expect_equal(result, inputs[members].sum(0))
            dist.destroy_process_group(group)


def send_receive(job: Job) -> None:
    after, before = (job.rank + 1) % job.ranks, (job.rank - 1) % job.ranks
    messages = [job.everyones(count, count) for count in (3, 3_000_000, 500)]
    received = [torch.empty_like(message[0]) for message in messages]
    sends = [dist.P2POp(dist.isend, message[job.rank], after) for message in messages]
    receives = [dist.P2POp(dist.irecv, buffer, before) for buffer in received]
    for request in dist.batch_isend_irecv(sends + receives):
        request.wait()
    for buffer, message in zip(received, messages, strict=True):
        expect_equal(buffer, message[before])


def graph(job: Job) -> None:
    source, result = (torch.zeros(100_000, device=job.device) for _ in range(2))

    def step() -> None:
        torch.mul(source, 2, out=result)
        dist.all_reduce(result)

    step()
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        step()
    for seed, run in enumerate([captured.replay, captured.replay, step, captured.replay]):
        inputs = job.everyones(seed, len(source))
        source.copy_(inputs[job.rank])
        run()
        expect_equal(result, 2 * inputs.sum(0))


def expandable_segments(job: Job) -> None:
    """As PYTORCH_ALLOC_CONF=expandable_segments:True, with memory unmapped and mapped again between calls."""
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # The allocator keeps memory by stream, so a new stream gets none of the earlier kind.
    with torch.cuda.stream(torch.cuda.Stream()):
        for count in (6_000_000, 1000, 6_000_000):
            inputs = job.everyones(count, count)
            result = inputs[job.rank].clone()[1:]
            dist.all_reduce(result)
            expect_equal(result, inputs.sum(0)[1:])
            assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            del inputs, result
            torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
