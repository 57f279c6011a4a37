"""Gives PyTorch's negated and conjugated views, whose bytes are not their values, a copy whose bytes are."""

from collections.abc import Callable

import torch
from torch import Tensor


def resolve(view: Tensor) -> tuple[Tensor, Callable[[], None]]:
    """The values, and what writes them back to the view on the stream that is current now."""
    values = view.detach().resolve_conj().resolve_neg()
    if view.is_cpu:
        return values, lambda: copy(view, values)
    stream = torch.cuda.current_stream(view.device)

    def write_back() -> None:
        with torch.cuda.stream(stream):
            copy(view, values)

    return values, write_back


def copy(target: Tensor, source: Tensor) -> None:
    """Like a collective, it is unseen by autograd, and works on any thread."""
    with torch.inference_mode():
        target.data.copy_(source.view(target.shape))
