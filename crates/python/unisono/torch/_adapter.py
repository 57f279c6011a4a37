"""Serves PyTorch 2.10 to 2.13, where Python cannot subclass a back end, with a process group that is its own."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ._engine import Engine
from ._methods import Methods
from ._work import Work, unseen_by_compiler


@unseen_by_compiler
class Adapter(Methods, dist.ProcessGroup):
    supports_coalescing = True
    supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(self, engine: Engine, store: dist.Store) -> None:
        dist.ProcessGroup.__init__(self, engine.rank, engine.ranks)
        Methods.__init__(self, engine)
        self._store, self._name, self._description = store, "", ""

    _allgather_base = Methods.all_gather_single
    allgather_into_tensor_coalesced = Methods.all_gather_single_coalesced
    _reduce_scatter_base = Methods.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Methods.reduce_scatter_single_coalesced
    alltoall_base = Methods.all_to_all_single

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._engine.monitored_barrier(timeout, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self._engine.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._engine.end_coalescing()

    def _get_backend(self, device: torch.device) -> "Adapter":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


_check_batch = dist.distributed_c10d._check_p2p_op_list


def _announce_batch(transfers: Sequence[dist.P2POp]) -> None:
    """`batch_isend_irecv` tells only groups that are written in C++ of a batch, but checks each with this first."""
    _check_batch(transfers)
    if isinstance(group := transfers[0].group or dist.group.WORLD, Adapter):
        group._engine.expect_batch(sum(transfer.tensor.is_cuda for transfer in transfers))


dist.distributed_c10d._check_p2p_op_list = _announce_batch
