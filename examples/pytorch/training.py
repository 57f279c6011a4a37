"""Four ways to spread a model over ranks, each compared with the same training in a single process."""

from collections.abc import Callable

import torch
from job import Job
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WIDTH, ROWS_PER_RANK, STEPS = 64, 8, 3


def new_model(job: Job) -> nn.Sequential:
    """The same on every rank, with one block for each."""
    torch.manual_seed(0)
    hidden = WIDTH * job.ranks
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH)) for _ in range(job.ranks)
    ]
    return nn.Sequential(*blocks).to(job.device)


def train(job: Job, model: nn.Module, backward: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(STEPS):
        inputs, targets = job.random(step, 2, ROWS_PER_RANK * job.ranks, WIDTH)
        optimizer.zero_grad()
        backward(inputs, targets)
        optimizer.step()


def train_on_rows(job: Job, model: nn.Module, rows: slice) -> None:
    train(job, model, lambda inputs, targets: mse_loss(model(inputs[rows]), targets[rows]).backward())


def own_rows(job: Job) -> slice:
    return slice(job.rank * ROWS_PER_RANK, (job.rank + 1) * ROWS_PER_RANK)


def trained_alone(job: Job) -> nn.Sequential:
    model = new_model(job)
    train_on_rows(job, model, slice(None))
    return model


def expect_same_weights(model: nn.Module, reference: nn.Module) -> None:
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if isinstance(actual, DTensor) else actual
        torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-6)


def ddp(job: Job) -> None:
    model = DistributedDataParallel(new_model(job), bucket_cap_mb=0.05)
    train_on_rows(job, model, own_rows(job))
    expect_same_weights(model, trained_alone(job))


def compiled_ddp(job: Job) -> None:
    model = DistributedDataParallel(new_model(job))
    train_on_rows(job, torch.compile(model), own_rows(job))
    expect_same_weights(model, trained_alone(job))


def fsdp2(job: Job) -> None:
    model, mesh = new_model(job), init_device_mesh(job.device.type, (job.ranks,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    train_on_rows(job, model, own_rows(job))
    expect_same_weights(model, trained_alone(job))


def tensor_parallel(job: Job) -> None:
    model, mesh = new_model(job), init_device_mesh(job.device.type, (job.ranks,))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train_on_rows(job, model, slice(None))
    expect_same_weights(model, trained_alone(job))


def pipeline_parallel(job: Job) -> None:
    block = new_model(job)[job.rank]
    stage = PipelineStage(block, job.rank, job.ranks, job.device)
    schedule = ScheduleGPipe(stage, n_microbatches=job.ranks, loss_fn=mse_loss)

    def backward(inputs: torch.Tensor, targets: torch.Tensor) -> None:
        schedule.step(*([inputs] if stage.is_first else []), target=targets if stage.is_last else None)

    train(job, block, backward)
    expect_same_weights(block, trained_alone(job)[job.rank])
