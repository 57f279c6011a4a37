"""Gives a test's ranks a process group, and the `Job` of the PyTorch examples."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import DEVICE, with_ranks

sys.path.insert(0, str(Path(__file__).parents[3] / "examples" / "pytorch"))
from job import Job


@contextmanager
def join(rank, ranks, directory, machines=None):
    if machines:
        os.environ["UNISONO_HOST_ID"] = machines[rank]
    torch.set_num_threads(1)
    device, options = torch.device(DEVICE), {}
    if device.type == "cuda":
        device = options["device_id"] = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("unisono", f"file://{directory}/store", rank=rank, world_size=ranks, **options)
    yield Job(rank, ranks, device)
    dist.destroy_process_group()


jobs = with_ranks(join)
