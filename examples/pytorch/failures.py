"""Shows that a job with a faulty rank ends in seconds and names it: unisono preload -- python failures.py [FAULT...]

It starts the ranks itself and ends none of them, so each must end of its own accord.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 3
FAULTY_RANK = 1
FAULTY_STEP = 5
SECONDS_TO_END = 10
SECONDS_TO_START = 120
# What every other rank must say, beside the faulty rank's number and process id.
FAULTS = {"size": ["count 1000,", "count 1001,"], "kill": ["was killed"]}


def train(fault: str, mark: Path) -> None:
    import torch
    import torch.distributed as dist
    from job import join

    with join(gloo=False) as job:
        for step in range(1000):
            is_faulty = (job.rank, step) == (FAULTY_RANK, FAULTY_STEP)
            if is_faulty:
                mark.touch()
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
            gradients = torch.ones(1001 if is_faulty else 1000, device=job.device)
            dist.all_reduce(gradients)
            gradients.sum().item()


def check(fault: str, directory: Path) -> bool:
    mark, logs = directory / "fault", [directory / f"rank{rank}.log" for rank in range(RANKS)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(RANKS),
        }
    processes = []
    try:
        for rank, log in enumerate(logs):
            environment = os.environ | place | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.open("w") as output:
                command = [sys.executable, __file__, fault, f"--mark={mark}"]
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        start = time.time()
        while any(process.poll() is None for process in processes):
            if time.time() > (
                mark.stat().st_mtime + SECONDS_TO_END if mark.exists() else start + SECONDS_TO_START
            ):
                break
            time.sleep(0.05)
        end, statuses = time.time(), [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()

    words = [f"rank {FAULTY_RANK} (", f"pid {processes[FAULTY_RANK].pid})", *FAULTS[fault]]
    texts = [log.read_text(errors="replace") for rank, log in enumerate(logs) if rank != FAULTY_RANK]
    messages = [
        next((line for line in text.splitlines() if all(word in line for word in words)), "")
        for text in texts
    ]
    if not (mark.exists() and all(statuses) and all(messages)):
        print(*texts, f"{fault}: FAILED; the exit statuses are {statuses}", sep="\n")
        return False
    print(f"{fault}: ok, all ranks ended within {end - mark.stat().st_mtime:.1f} s\n  {messages[0]}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"by default all: {', '.join(FAULTS)}")
    parser.add_argument("--mark", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - set(FAULTS):
        parser.error(f"there is no fault {', '.join(unknown)}; choose from {', '.join(FAULTS)}")
    if arguments.mark:
        train(arguments.faults[0], arguments.mark)
        return
    outcomes = []
    for fault in arguments.faults or FAULTS:
        with tempfile.TemporaryDirectory() as directory:
            outcomes.append(check(fault, Path(directory)))
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
