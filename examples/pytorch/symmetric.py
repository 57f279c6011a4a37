"""PyTorch's symmetric memory on its NCCL back end, in which each rank's kernels load and store the others' memory."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from job import Job, expect_equal


def symmetric_memory(job: Job) -> None:
    if job.device.type != "cuda":
        return
    symmetric.set_backend("NCCL")
    name, everyones = dist.group.WORLD.group_name, job.everyones(0, 4096)
    own = symmetric.empty(4096, device=job.device).copy_(everyones[job.rank])
    handle, peer = symmetric.rendezvous(own, name), (job.rank + 1) % job.ranks
    dist.barrier()
    expect_equal(handle.get_buffer(peer, own.shape, own.dtype).to(job.device), everyones[peer])
    expect_equal(torch.ops.symm_mem.one_shot_all_reduce(own, "sum", name), everyones.sum(0))
    expect_equal(torch.ops.symm_mem.two_shot_all_reduce_(own, "sum", name), everyones.sum(0))
    dist.all_reduce(own)
    expect_equal(own, everyones.sum(0) * job.ranks)
