"""The back end "unisono" of `torch.distributed`, for CPU and CUDA tensors.

PyTorch finds it by itself. Importing this registers it where PyTorch has been told to load no extensions.
"""

from typing import Any

import _unisono_torch
import torch

if _unisono_torch.torch_version() < (2, 10):
    raise ImportError(f"unisono's back end needs PyTorch 2.10 or later, and this is {torch.__version__}")

from . import _gaps
from ._engine import Engine
from ._identity import Identity
from ._methods import Methods
from ._norm import all_reduce_rms_norm

__all__ = ["all_reduce_rms_norm"]

_unisono_torch.register()
_gaps.fill()


def _create(name: str, group: Any) -> Methods:
    ranks = group.global_ranks_in_group or range(group.group_size)
    identity = Identity.of(name, group.group_id, getattr(group, "group_desc", ""), ranks, group.timeout)
    engine = Engine.join(group.store, group.group_rank, identity)
    if _unisono_torch.torch_version() >= (2, 14):
        from ._backend import Backend

        return Backend(engine)
    from ._adapter import Adapter

    return Adapter(engine, group.store)
