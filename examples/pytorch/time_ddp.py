"""Times a DDP step of a small transformer: unisono preload -- torchrun --nproc-per-node 4 time_ddp.py"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from job import expect_equal, join
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LAYERS, WIDTH, HEADS = 6, 512, 8
WARM_UP_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--gloo", action="store_true", help="use PyTorch's own CPU back end, for comparison")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")

    with join(arguments.gloo) as job:
        layers = [
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(LAYERS)
        ]
        model = DistributedDataParallel(nn.Sequential(*layers).to(job.device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        inputs, targets = job.random(job.rank, 2, arguments.batch, arguments.length, WIDTH)
        times = []
        for _ in range(WARM_UP_STEPS + arguments.steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            with torch.autocast(job.device.type, torch.bfloat16):
                loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            # Reading the loss waits for the whole step.
            assert loss.item() < float("inf")
            times.append(time.perf_counter() - start)

        # Each rank has its own data, so their weights agree only if the gradients were exchanged.
        weights = nn.utils.parameters_to_vector(model.parameters()).detach()
        first = weights.clone()
        dist.broadcast(first, 0)
        expect_equal(weights, first)
        if job.rank == 0:
            median = statistics.median(times[WARM_UP_STEPS:]) * 1000
            print(f"DDP step: {median:.1f} ms (median of {arguments.steps}, {job.ranks} processes)")


if __name__ == "__main__":
    main()
