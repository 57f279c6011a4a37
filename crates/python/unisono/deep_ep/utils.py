"""The small classes of DeepEP's interface: a call's options, and events."""

from dataclasses import dataclass

import torch

from .._native import Exchange


@dataclass
class Config:
    """`num_sms` is the most blocks that a call takes. The sizes of chunks are chosen here, so the rest is unused."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A good size for the normal pair. A call that does not fit in a buffer takes more rounds through it."""
        tokens = max(4096 // num_ranks, self.num_sms)
        return Exchange.staging_for(num_ranks, 4096, 0, tokens, hidden_bytes)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """0, since one buffer serves near and far ranks."""
        return 0


class EventHandle:
    """Marks the work that has been queued on the current stream."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of a call. The current stream waits for it on leaving a `with` block."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.current_stream_wait()
