"""Runs the PyTorch examples in one job: unisono preload -- torchrun --nproc-per-node 2 check.py [NAME...]"""

import argparse
import time

import communication
import symmetric
import torch.distributed as dist
import training
from job import join

EXAMPLES = {
    example.__name__: example
    for example in [
        communication.collectives,
        communication.bfloat16,
        communication.subgroups,
        communication.send_receive,
        training.ddp,
        training.compiled_ddp,
        training.fsdp2,
        training.tensor_parallel,
        training.pipeline_parallel,
        communication.graph,
        communication.expandable_segments,
        symmetric.symmetric_memory,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(EXAMPLES)}")
    parser.add_argument("--gloo", action="store_true", help="use PyTorch's own CPU back end, for comparison")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(EXAMPLES):
        parser.error(f"there is no example {', '.join(unknown)}; choose from {', '.join(EXAMPLES)}")

    with join(arguments.gloo) as job:
        if job.ranks < 2:
            parser.error("the examples need at least 2 processes")
        for name in arguments.names or EXAMPLES:
            start = time.monotonic()
            EXAMPLES[name](job)
            dist.barrier()
            if job.rank == 0:
                print(f"{name}: ok ({time.monotonic() - start:.1f} s)", flush=True)
    if job.rank == 0:
        print("shutdown: ok")


if __name__ == "__main__":
    main()
