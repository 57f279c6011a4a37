"""Times all-reduce on CPU tensors beside Gloo: torchrun --nproc-per-node 2 time_all_reduce.py"""

import time
from statistics import median

import torch
import torch.distributed as dist
import unisono.torch  # noqa: F401

SIZES, TURNS, TURN_SECONDS = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20], 9, 0.15


def microseconds(group: dist.ProcessGroup, values: torch.Tensor, calls: int) -> float:
    """The mean time of a call, on the slowest rank."""
    dist.all_reduce(values, group=group)
    began = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values, group=group)
    elapsed = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls * 1e6


def main() -> None:
    dist.init_process_group("unisono")
    groups, ranks = [dist.new_group(backend=name) for name in ("unisono", "gloo")], dist.get_world_size()
    lines = [f"{'bytes':>10} {'unisono µs':>12} {'Gloo µs':>12} {'ratio':>8}"]
    for size in SIZES:
        for group in groups:
            values = torch.ones(size // 4)
            dist.all_reduce(values, group=group)
            assert (values == ranks).all()
        values.zero_()
        calls = [max(3, int(TURN_SECONDS * 1e6 / microseconds(group, values, 5))) for group in groups]
        # The two take turns, so that a change in the machine's state affects both.
        turns = [
            [microseconds(group, values, count) for group, count in zip(groups, calls)] for _ in range(TURNS)
        ]
        ours, gloo = map(median, zip(*turns))
        lines.append(f"{size:>10} {ours:>12.1f} {gloo:>12.1f} {gloo / ours:>8.1f}")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
