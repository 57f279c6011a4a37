"""The exceptions for failures. A bad argument raises TypeError or ValueError instead."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A failure. It is of none of the subclasses if a resource ran out or a GPU failed."""

    __module__ = "unisono"

    rank: int | None
    """The rank at fault, where one is known."""

    lost: list[int]
    """Every rank that was known to be dead, unreachable or done with the communicator. A shrink must exclude them."""

    def __init__(self, message: str, rank: int | None = None, lost: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rank = rank
        self.lost = list(lost)


class UsageError(Error):
    """The calls do not fit together, as when ranks disagree on a length."""

    __module__ = "unisono"


class RemoteError(Error):
    """Another rank failed, was aborted, died or left too early."""

    __module__ = "unisono"


class Timeout(Error):
    """Another rank did not arrive in time."""

    __module__ = "unisono"


class Aborted(Error):
    """This rank aborted, or was interrupted in a call."""

    __module__ = "unisono"
