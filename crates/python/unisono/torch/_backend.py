"""The back end for PyTorch 2.14 and later, which its dispatcher calls like one that is written in C++."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from _unisono_torch import torch_version
from torch._C import _distributed_c10d as c10d

from ._engine import Engine
from ._identity import Identity
from ._methods import Methods
from ._work import Work, unseen_by_compiler

_IN_USE: set["Backend"] = set()
"""PyTorch's wrapper for `TORCH_DISTRIBUTED_DEBUG=DETAIL` keeps only the C++ half of a back end alive."""


@unseen_by_compiler
class Backend(Methods, c10d.Backend):
    supports_splitting = supports_shrinking = True

    def __init__(self, engine: Engine) -> None:
        c10d.Backend.__init__(self, engine.rank, engine.ranks)
        Methods.__init__(self, engine)
        identity = engine.identity
        timeout = timedelta(seconds=identity.timeout) if identity.timeout else dist.default_pg_timeout
        self._options = c10d.Backend.Options(identity.backend, timeout)
        self._options.global_ranks_in_group = list(identity.world_ranks)
        _IN_USE.add(self)

    def shutdown(self) -> None:
        _IN_USE.discard(self)
        Methods.shutdown(self)

    def abort(self) -> None:
        _IN_USE.discard(self)
        Methods.abort(self)

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """A GPU needs a batch of transfers as one launch. Programs for Gloo expect a handle for each transfer."""
        return bool(torch.cuda.is_initialized())

    def start_coalescing(self) -> None:
        self._engine.start_coalescing()

    def end_coalescing(self) -> Work:
        return self._engine.end_coalescing()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._engine.monitored_barrier(getattr(opts, "timeout", opts), wait_all_ranks)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._engine.connect(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group involves only its own ranks."""

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> Any:
        if self._rank not in ranks:
            # PyTorch 2.14 crashes on None. `_gaps` discards the group that it makes of this stand-in.
            return c10d.Backend(0, 1) if torch_version() == (2, 14) else None
        parent = self._engine.identity
        members = [parent.world_ranks[rank] for rank in ranks]
        name, description = opts.group_name, getattr(opts, "group_desc", "")
        identity = Identity.of(parent.backend, name, description, members, opts._timeout)
        return Backend(Engine.join(dist.PrefixStore(name, store), ranks.index(self._rank), identity))

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        return Backend(self._engine.shrink(ranks_to_exclude))
