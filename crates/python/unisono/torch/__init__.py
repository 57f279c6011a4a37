"""Importing this registers the back end "unisono" with `torch.distributed`, for CPU and CUDA tensors."""

import torch.distributed

from . import _group

__all__: list[str] = []

torch.distributed.Backend.register_backend(_group.NAME, _group.Group, devices=["cpu", "cuda"])
