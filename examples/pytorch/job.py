"""Joins the job that torchrun started, and makes data that every rank can work out for itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Job:
    rank: int
    ranks: int
    device: torch.device

    def random(self, seed: int, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def integers(self, seed: int, *shape: int) -> torch.Tensor:
        """Small whole numbers as floats, whose sums are exact in any order."""
        return (self.random(seed, *shape) * 8).round()

    def everyones(self, seed: int, *shape: int) -> torch.Tensor:
        """The input of each rank, along a new first dimension."""
        return self.integers(seed, self.ranks, *shape)


@contextmanager
def join(gloo: bool) -> Iterator[Job]:
    """Ranks take the visible GPUs in turn. With `gloo` they use the CPU, and no NCCL library."""
    if gloo:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    else:
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU, which its NCCL back end needs")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    yield Job(dist.get_rank(), dist.get_world_size(), device)
    dist.barrier()
    dist.destroy_process_group()


def expect_equal(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
