"""Finds the stream that an array's library would use now, where DLPack does not say."""

import sys
from typing import Any


def current(array: Any) -> int:
    """0 is the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    if cupy and isinstance(array, cupy.ndarray):
        with array.device:
            return int(cupy.cuda.get_current_stream().ptr)
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0


def in_use(device: int) -> list[int]:
    """The current streams that the libraries have on a GPU, or else its default stream."""
    torch, cupy, streams = sys.modules.get("torch"), sys.modules.get("cupy"), []
    if torch and torch.cuda.is_initialized():
        streams.append(int(torch.cuda.current_stream(device).cuda_stream))
    if cupy:
        with cupy.cuda.Device(device):
            streams.append(int(cupy.cuda.get_current_stream().ptr))
    return streams or [0]
