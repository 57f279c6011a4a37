"""What the program knows a group as, and its errors in those terms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise

import torch.distributed as dist

from .._errors import Error
from ._work import seconds


@dataclass(frozen=True)
class Identity:
    backend: str
    name: str
    """Empty for the default group."""
    world_ranks: tuple[int, ...]
    timeout: float | None
    """None unless the program has chosen one, and then `UNISONO_TIMEOUT` counts."""

    @staticmethod
    def of(backend: str, name: str, description: str, ranks: Sequence[int], timeout: timedelta) -> "Identity":
        name = name if description in ("", "undefined") else description
        chosen = None if timeout == dist.default_pg_timeout else seconds(timeout)
        return Identity(backend, name if dist.is_initialized() else "", tuple(ranks), chosen)

    def title(self, members: Sequence[int] | None = None) -> str:
        """What warnings and traces call the communicator of these members, or of all."""
        ranks = self.world_ranks if members is None else tuple(self.world_ranks[rank] for rank in members)
        listed = ", ".join(map(str, ranks))
        if len(ranks) > 4 and len({after - before for before, after in pairwise(ranks)}) == 1:
            listed = f"{ranks[0]}, {ranks[1]} ... {ranks[-1]}"
        return f"{self.name or 'default'}: world ranks {listed}"

    def explain(self, error: Error, members: Sequence[int] | None = None) -> Error:
        """Rewrites an error of the communicator of these members, or of all, with the world's numbers."""
        ranks = self.world_ranks if members is None else [self.world_ranks[rank] for rank in members]

        def renumber(number: re.Match[str]) -> str:
            return str(ranks[int(number[0])]) if int(number[0]) < len(ranks) else number[0]

        named = r"\brank \d+|\blost ranks: [\d, ]+"
        message = re.sub(named, lambda found: re.sub(r"\d+", renumber, found[0]), str(error))
        if self.timeout:
            advice = f"raise the process group's timeout of {self.timeout:g} s"
            message = message.replace("raise UNISONO_TIMEOUT", advice)
        if self.name:
            message = f'in process group "{self.name}", with the ranks numbered as in the world: {message}'
        culprit = None if error.rank is None else ranks[error.rank]
        return type(error)(message, culprit, sorted(ranks[rank] for rank in error.lost))
