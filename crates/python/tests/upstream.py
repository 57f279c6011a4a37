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
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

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


def rank_main(rank, names, directory, logs, parent):
    """Stops at the first test that does not pass, which may have left anything behind."""
    for name in names:
        for descriptor in (1, 2):
            os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
        own = f"{directory}/{name}"
        for part in ("barrier", "test_dir", "init_dir"):
            os.makedirs(f"{own}/{part}", exist_ok=True)
        with mock.patch.dict(os.environ, TEMP_DIR=own, INIT_METHOD=f"file://{own}/init_dir/shared"):
            try:
                pipe, _parents = FORK.Pipe()
                suite()._run(rank, name, f"{own}/store", pipe)
            except SystemExit as end:
                parent.send(end.code)
                if end.code:
                    return


def status(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else None
    except EOFError:
        return 1


def run_until_one_does_not_pass(names, logs, limit):
    """Gives the outcomes as they come. The ranks go from test to test, since starting CUDA takes longer than most."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        pipes = []
        for rank in (0, 1):
            pipe, theirs = FORK.Pipe(duplex=False)
            process = FORK.Process(target=rank_main, args=(rank, names, directory, logs, theirs))
            process.start()
            stack.callback(process.kill)
            theirs.close()
            pipes.append(pipe)
        for _ in names:
            deadline = time.monotonic() + limit
            statuses = [status(pipe, deadline) for pipe in pipes]
            if statuses != [0, 0]:
                is_skipped = any(status in SKIPPED for status in statuses)
                yield "skipped" if is_skipped else "timed out" if None in statuses else "failed"
                return
            yield "passed"


def run(names, logs, limit):
    counts = Counter()
    while names:
        for earlier, outcome in enumerate(run_until_one_does_not_pass(list(names), logs, limit)):
            # Only a failure in fresh processes counts.
            if outcome in ("passed", "skipped") or not earlier:
                counts[outcome] += 1
                print(f"{outcome} {names.pop(0)}\n", end="", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--limit", type=float, default=120, help="seconds for each test")
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir(), "upstream"))
    arguments = parser.parse_intermixed_args()
    arguments.logs.mkdir(exist_ok=True)
    os.environ.update(BACKEND=arguments.backend, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    # Otherwise importing the tests starts CUDA, which forked ranks then cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    known = survey()
    names, jobs = arguments.names or known, arguments.jobs
    with ProcessPoolExecutor(jobs, FORK) as pool:
        shares = [pool.submit(run, names[job::jobs], arguments.logs, arguments.limit) for job in range(jobs)]
    counts = sum((share.result() for share in shares), Counter())
    print(dict(counts))
    sys.exit(counts["failed"] + counts["timed out"] > 0)


if __name__ == "__main__":
    main()
