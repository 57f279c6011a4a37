"""Starts the ranks of an example as processes of this machine."""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Callable


def launch(rank_main: Callable[[int, int, int], None], description: str | None) -> None:
    """Runs the script again for each rank, where it calls `rank_main(rank, ranks, port)` and exits.

    The port is a free one of 127.0.0.1. If one rank fails, the others are ended.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("processes", type=int, nargs="?", default=2, choices=range(2, 9))
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ranks = arguments.processes
    if arguments.rank is not None:
        rank_main(arguments.rank, ranks, arguments.port)
        sys.exit()

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, sys.argv[0], str(ranks), f"--port={probe.getsockname()[1]}"]
    processes = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(ranks)]
    try:
        while (statuses := [process.poll() for process in processes]) != [0] * ranks:
            if any(statuses):
                sys.exit(f"a rank failed; the exit statuses are {statuses}")
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    print(f"{ranks} processes: ok")
