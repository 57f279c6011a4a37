"""Gives PyTorch's profiler an event for each call, named and shaped like Gloo's."""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _calls


def begin(name: str, inputs: list[Tensor]) -> Callable[[], None]:
    """Gives what ends the event, from any thread."""
    ended: torch.futures.Future[None] = torch.futures.Future()
    record = torch.autograd._record_function_with_args_enter(name, *inputs)
    torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)

    def end() -> None:
        # The profiler takes an event that another thread ends for an asynchronous one, which may overlap others.
        thread = threading.Thread(target=ended.set_result, args=[None], name="unisono")
        thread.start()
        thread.join()

    return end


def timed(backend: str, body: _calls.Body, arguments: tuple[Any, ...]) -> _calls.Body:
    """The same body, with an event from now until it has run."""
    one, calls = arguments if body is _calls.each else (body, [arguments])
    name = re.sub("_(even|list|rows|single)$", "", one.__name__).replace(
        "all_reduce_sparse", "sparse_all_reduce"
    )
    inputs = [call[0] for call in calls if call]
    end = begin(
        f"{backend}:{name}",
        [part for input in inputs for part in ([input] if isinstance(input, Tensor) else input)],
    )

    def run(*everything: Any) -> None:
        try:
            body(*everything)
        finally:
            end()

    return run
