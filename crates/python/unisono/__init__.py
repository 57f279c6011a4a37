"""Fast, reproducible collectives and one-sided access for NumPy, PyTorch and CuPy arrays.

It also gives `torch.distributed` the back end "unisono".
"""

import atexit
from pathlib import Path

from . import _native
from ._errors import Aborted, Error, RemoteError, Timeout, UsageError
from ._native import Collectives, Communicator, Group, Heap, Pattern, Request, Symmetric, unique_id
from ._objects import Objects

__all__ = [
    "PREFIX",
    "Aborted",
    "Collectives",
    "Communicator",
    "Error",
    "Group",
    "Heap",
    "Objects",
    "Pattern",
    "RemoteError",
    "Request",
    "Symmetric",
    "Timeout",
    "UsageError",
    "unique_id",
]
__version__: str = _native.VERSION

PREFIX: Path = Path(__file__).absolute().parent / "prefix"
"""The directory whose bin, lib and include hold the commands, the C libraries and their headers."""

atexit.register(_native.close_all)
