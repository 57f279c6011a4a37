"""Becomes the `unisono` command, which lies beside the libraries that it preloads."""

import os
import signal
import sys
from typing import NoReturn

from . import PREFIX


def main() -> NoReturn:
    # Python ignores these, and the programs that the command starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PREFIX / "bin" / "unisono", ["unisono", *sys.argv[1:]])


if __name__ == "__main__":
    main()
