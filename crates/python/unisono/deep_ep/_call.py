"""What every call does with its tensors: checks them, allocates its own, and runs on the right stream."""

import torch

from .utils import EventHandle, EventOverlap

Fields = dict[str, int | str]
Shape = tuple[int | None, ...]


def current_stream(device: torch.device) -> int:
    return 0 if device.type == "cpu" else int(torch.cuda.current_stream(device).cuda_stream)


class Call:
    """Its block runs on the stream `aside`, or else on the current one. It keeps all that the call uses."""

    def __init__(
        self, device: torch.device, aside: torch.cuda.Stream | None = None, after: EventOverlap | None = None
    ) -> None:
        self.device, self.aside, self.after = device, aside, after and after.event
        self.tensors: list[torch.Tensor] = []
        self.event = EventOverlap()

    def __enter__(self) -> "Call":  # noqa: PYI034
        if self.aside is not None:
            self.caller = torch.cuda.current_stream(self.device)
            if self.after is None:
                self.aside.wait_stream(self.caller)
            self.context = torch.cuda.stream(self.aside)
            self.context.__enter__()
        if self.after is not None:
            self.after.current_stream_wait()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.aside is not None:
            self.event.event = EventHandle()
            self.context.__exit__(*exception)
            for tensor in self.tensors:
                tensor.record_stream(self.aside)
                tensor.record_stream(self.caller)

    def check(self, name: str, tensor: object, shape: Shape, *dtypes: torch.dtype) -> torch.Tensor:
        """`None` in the shape is any length."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, but the buffer is on {self.device}")
        found = tensor.shape
        if found != shape and (
            len(found) != len(shape) or any(wanted not in (None, size) for wanted, size in zip(shape, found))
        ):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} must have the shape [{sizes}], not {list(found)}")
        self.tensors.append(tensor)
        return tensor

    def read(self, name: str, tensor: object, shape: Shape, *dtypes: torch.dtype) -> torch.Tensor:
        """An input, or a copy of one that a kernel could not read."""
        checked = self.check(name, tensor, shape, *dtypes)
        if not is_plain(checked):
            checked = self.empty(tuple(checked.shape), checked.dtype).copy_(checked.detach())
        return checked

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        self.tensors.append(torch.empty(shape, dtype=dtype, device=self.device))
        return self.tensors[-1]


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()


def addresses(**tensors: torch.Tensor | None) -> Fields:
    return {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}
