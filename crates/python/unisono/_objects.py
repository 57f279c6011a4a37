"""A communicator's calls for anything that can be pickled."""

import operator
import pickle
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NoReturn, TypeAlias

from ._errors import RemoteError, UsageError
from ._native import Communicator, Request

Operator: TypeAlias = str | Callable[[Any, Any], Any]

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    "avg": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_FAILED = -1
"""Stands for the length of a pickle that could not be made."""


class Objects:
    """The calls of a communicator for numbers and other objects. They give back copies, and run on the CPU.

    Loading a pickle can run any code, so the ranks must trust each other. If a rank cannot pickle its object, it
    raises, the ranks that wait for it get a `RemoteError`, and the communicator stays usable.
    """

    __module__ = "unisono"

    def __init__(self, communicator: Communicator) -> None:
        self._on = communicator

    def broadcast(self, value: Any = None, *, root: int) -> Any:
        """Gives every rank the value of `root`."""
        return self._broadcast("broadcast", value, root)

    def gather(self, value: Any, *, root: int) -> list[Any] | None:
        """Gives `root` a list of all values, and the other ranks None."""
        return self._gather("gather", value, root)

    def all_gather(self, value: Any) -> list[Any]:
        """Gives every rank a list of all values."""
        return self._all_gather("all_gather", value)

    def scatter(self, values: Iterable[Any] | None = None, *, root: int) -> Any:
        """Gives rank `r` item `r` of the values of `root`."""
        parts = self._one_each("scatter", values) if self._is_root(root) else []
        host, pickles, _ = self._begin(f"scatter from {root}", parts)
        counts = array("q", map(len, pickles) if pickles else [0] * host.ranks)
        host.broadcast(counts, root=root)
        return pickle.loads(
            host.scatter(b"".join(pickles), bytearray(counts[host.rank]), root=root, counts=counts)
        )

    def all_to_all(self, values: Iterable[Any]) -> list[Any]:
        """Gives rank `r` a list of item `r` of every rank's values."""
        host, pickles, _ = self._begin("all_to_all", self._one_each("all_to_all", values))
        sent = [len(part) for part in pickles]
        counts = host.all_to_all(array("q", sent))
        return _load_each(host.all_to_all_v(b"".join(pickles), sent, None, counts), counts)

    def reduce(self, value: Any, *, root: int, op: Operator = "sum") -> Any:
        """Gives `root` the reduction of all values, and the other ranks None."""
        name, fold = _reduction(op)
        values = self._gather(f"reduce with {name}", value, root)
        return None if values is None else fold(values)

    def all_reduce(self, value: Any, *, op: Operator = "sum") -> Any:
        """Gives every rank the reduction of all values. `op` is an operator's name, or a function of two values."""
        name, fold = _reduction(op)
        return fold(self._all_gather(f"all_reduce with {name}", value))

    def send(self, value: Any, peer: int, *, tag: int = 0) -> None:
        """It may wait for its receive."""
        self.isend(value, peer, tag=tag).wait()

    def receive(self, peer: int | None = None, *, tag: int = 0) -> Any:
        """Gives the next value with this tag from `peer`, or with None from any rank."""
        return self.ireceive(peer, tag=tag).wait()

    def isend(self, value: Any, peer: int, *, tag: int = 0) -> Request:
        """Starts a send. The value is pickled at once, so the program may change it."""
        try:
            message = _dump(value)
        except Exception as error:
            self._on.isend(_dump(_Unpicklable(_describe(value, error))), peer, tag=tag)
            raise
        return self._on.isend(message, peer, tag=tag)

    def ireceive(self, peer: int | None = None, *, tag: int = 0) -> Request:
        """Starts a receive. The request's `wait` gives the value."""
        return self._on._mailbox().receive_message(_load_message, peer, tag)

    def _broadcast(self, call: str, value: Any, root: int) -> Any:
        host, pickles, counts = self._begin(f"{call} from {root}", [value] if self._is_root(root) else [])
        return pickle.loads(host.broadcast(bytearray(pickles[0] if pickles else counts[root]), root=root))

    def _gather(self, call: str, value: Any, root: int) -> list[Any] | None:
        is_root = self._is_root(root)
        host, pickles, counts = self._begin(f"{call} to {root}", [value])
        whole = host.gather(pickles[0], root=root, counts=counts)
        return _load_each(whole, counts) if is_root else None

    def _all_gather(self, call: str, value: Any) -> list[Any]:
        host, pickles, counts = self._begin(call, [value])
        return _load_each(host.all_gather(pickles[0], counts=counts), counts)

    def _begin(self, call: str, values: list[Any]) -> tuple[Communicator, list[bytes], Sequence[int]]:
        """Pickles the values, and checks that all ranks could, for the same call. It also gives each rank's bytes."""
        host, pickles, failure, problem = self._on._on_host(), [], None, ""
        try:
            for value in values:
                pickles.append(_dump(value))
        except Exception as error:  # noqa: BLE001
            failure, problem = error, _describe(value, error)
        own = _FAILED if failure else sum(map(len, pickles))
        heads = host.all_gather(array("q", [own, zlib.crc32(call.encode())]))
        counts = heads[::2]
        if _FAILED in counts or len(set(heads[1::2])) > 1:
            _raise_everywhere(host, call, failure, problem)
        return host, pickles, counts

    def _is_root(self, root: int) -> bool:
        if not 0 <= operator.index(root) < self._on.ranks:
            raise ValueError(f"root {root} is out of range; the ranks are 0 to {self._on.ranks - 1}")
        return bool(root == self._on.rank)

    def _one_each(self, call: str, values: Iterable[Any] | None) -> list[Any]:
        parts = [] if values is None else list(values)
        if len(parts) != self._on.ranks:
            raise ValueError(f"{call}: there are {len(parts)} values for {self._on.ranks} ranks")
        return parts


@dataclass(frozen=True)
class _Unpicklable:
    """Is sent in the place of a value, so that its receiver does not wait."""

    problem: str


def _dump(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _describe(value: Any, error: Exception) -> str:
    return f"could not pickle its {type(value).__name__}: {type(error).__name__}: {error}"


def _load_message(message: bytes, peer: int) -> Any:
    if isinstance(value := pickle.loads(message), _Unpicklable):
        raise RemoteError(f"rank {peer} {value.problem}", peer)
    return value


def _load_each(whole: bytearray, counts: Sequence[int]) -> list[Any]:
    view = memoryview(whole)
    return [pickle.loads(view[end - count : end]) for count, end in zip(counts, accumulate(counts))]


def _raise_everywhere(host: Communicator, call: str, failure: Exception | None, problem: str) -> NoReturn:
    own = _dump((call, problem))
    counts = host.all_gather(array("q", [len(own)]))
    reports = _load_each(host.all_gather(own, counts=counts), counts)
    if failure:
        raise failure
    for rank, (_, theirs) in enumerate(reports):
        if theirs:
            raise RemoteError(f"rank {rank} {theirs}", rank)
    rank, other = next((rank, other) for rank, (other, _) in enumerate(reports) if other != reports[0][0])
    raise UsageError(
        f"the ranks disagree on a call for objects: rank 0 has {reports[0][0]}, and rank {rank} has {other}",
        rank,
    )


def _reduction(op: Operator) -> tuple[str, Callable[[list[Any]], Any]]:
    """Its name, and what folds the values in the order of the arrays' reductions: pairwise, with an odd one carried up."""
    name = "a function" if callable(op) else str(op).strip().lower()
    combine = op if callable(op) else _OPERATORS.get(name)
    if combine is None:
        raise ValueError(f'unknown operator "{op}"; choose from {", ".join(_OPERATORS)}, or pass a function')

    def fold(values: list[Any]) -> Any:
        count = len(values)
        while len(values) > 1:
            values = [*map(combine, values[::2], values[1::2]), *values[len(values) // 2 * 2 :]]
        return values[0] / count if name == "avg" else values[0]

    return name, fold
