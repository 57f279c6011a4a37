"""Dispatch and combine for a mixture of experts, with the interface of DeepEP's first version."""

import sys

import torch

from . import buffer, utils
from .buffer import Buffer
from .utils import Config, EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "install", "topk_idx_t"]

topk_idx_t = torch.int64


def install() -> None:
    """Makes `import deep_ep` give this package."""
    sys.modules.update({"deep_ep": sys.modules[__name__], "deep_ep.buffer": buffer, "deep_ep.utils": utils})
