"""Runs the distributed tests in PyTorch's wheel on two ranks, by hand. It needs the package `expecttest`.

unisono preload --gloo -- python upstream.py gloo
unisono preload --gpus 2 -- python upstream.py nccl
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

FORK = multiprocessing.get_context("fork")
SKIPPED = range(70, 100)
"""The statuses with which PyTorch's tests say so."""


def suite():
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    return type("Suite", (TestDistBackend, DistributedTest._DistTestBase), {})


def survey():
    import torch._dynamo  # noqa: F401

    tests = [(name, test) for name, test in vars(suite().__bases__[1]).items() if name.startswith("test_")]
    return [name for name, test in tests if not getattr(test, "__unittest_skip__", False)]


def rank_main(rank, name, directory, log):
    os.environ["TEMP_DIR"] = directory
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    own, _parents = FORK.Pipe()
    suite()._run(rank, name, f"{directory}/store", own)


def run(name, logs, limit):
    with tempfile.TemporaryDirectory() as directory:
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{directory}/{part}")
        os.environ["INIT_METHOD"] = f"file://{directory}/init_dir/shared"
        ranks = [FORK.Process(target=rank_main, args=(rank, name, directory, logs / name)) for rank in (0, 1)]
        deadline = time.monotonic() + limit
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
    if any(status in SKIPPED for status in statuses):
        return "skipped"
    return "passed" if statuses == [0, 0] else "timed out" if None in statuses else "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--limit", type=float, default=120, help="seconds for each test")
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir(), "upstream"))
    arguments = parser.parse_args()
    arguments.logs.mkdir(exist_ok=True)
    os.environ.update(BACKEND=arguments.backend, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    # Otherwise importing the tests starts CUDA, which forked ranks then cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    names, counts = survey(), Counter()
    with ProcessPoolExecutor(arguments.jobs, FORK) as pool:
        outcomes = {
            pool.submit(run, name, arguments.logs, arguments.limit): name for name in arguments.names or names
        }
        for outcome in as_completed(outcomes):
            counts[outcome.result()] += 1
            print(outcome.result(), outcomes[outcome], flush=True)
    print(dict(counts))
    sys.exit(counts["failed"] + counts["timed out"] > 0)


if __name__ == "__main__":
    main()
