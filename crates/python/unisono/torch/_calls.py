"""Expresses PyTorch's collectives as a communicator's, on tensors of any layout.

Each function takes what to call and a list of `Copies`, to which it adds what must be copied once the calls have run.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._native import Collectives, Communicator
from .._views import copy

Copies: TypeAlias = list[tuple[Tensor, Tensor]]
Body: TypeAlias = Callable[..., None]
Reduction: TypeAlias = tuple[Any, Any]
"""An operator's name, and a scale or None."""

_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}.items()


def reduction(options: Any) -> Reduction:
    if options is None:
        return "sum", None
    op = options.reduceOp
    # Comparing is several times as fast as a lookup.
    for kind, name in _NAMES:
        if op == kind:
            return name, None
    # Only its pickled form shows a pre-multiplied sum's factor in every version.
    factor = op.__getstate__()[1]
    if factor is None:
        raise ValueError(f"the operator {op.op} is not supported")
    return "sum", factor


def perform(on: Communicator, body: Body, arguments: tuple[Any, ...]) -> None:
    copies: Copies = []
    body(on, copies, *arguments)
    for target, source in copies:
        copy(target, source)


def read(tensor: Tensor) -> Tensor:
    """The tensor or a copy, contiguous and free of autograd."""
    if type(tensor) is Tensor and tensor.is_contiguous() and not tensor.requires_grad:
        return tensor
    return settled(tensor).detach().contiguous()


def written(copies: Copies, tensor: Tensor) -> Tensor:
    dense = read(tensor)
    if dense is not tensor and not tensor.is_contiguous():
        copies.append((settled(tensor), dense))
    return dense


def settled(tensor: Any) -> Tensor:
    """A functional collective's result is a wrapper, which has no memory of its own."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([read(tensor).view(-1) for tensor in tensors])


def _parts(copies: Copies, tensors: Sequence[Tensor]) -> Tensor:
    """One tensor whose parts will be copied to these."""
    whole = torch.empty(len(tensors), tensors[0].numel(), dtype=tensors[0].dtype, device=tensors[0].device)
    copies.extend(zip(map(settled, tensors), whole, strict=True))
    return whole


def _are_even(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def each(on: Communicator, copies: Copies, body: Body, calls: Iterable[tuple[Any, ...]]) -> None:
    with on.group() as group:
        for arguments in calls:
            body(group, copies, *arguments)


def all_reduce(on: Collectives, copies: Copies, tensor: Tensor, how: Reduction) -> None:
    on.all_reduce(written(copies, tensor), op=how[0], scale=how[1])


def all_reduce_sparse(on: Communicator, copies: Copies, tensor: Tensor) -> None:
    own = tensor.detach().coalesce()
    counts = torch.empty(on.ranks, dtype=torch.int64, device=own.device)
    on.all_gather(counts.new_tensor([len(own.values())]), counts)
    # A failed call would hold the stream, for which reading the results waits.
    on.synchronize()
    lengths, gathered = counts.tolist(), []
    for part in (own.indices().t(), own.values()):
        gathered.append(part.new_empty(sum(lengths), *part.shape[1:]))
        all_to_all(on, copies, [part] * on.ranks, gathered[-1].split(lengths))
    on.synchronize()
    total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def reduce(on: Collectives, copies: Copies, tensor: Tensor, how: Reduction, root: int) -> None:
    on.reduce(written(copies, tensor), root=root, op=how[0], scale=how[1])


def broadcast(on: Collectives, copies: Copies, tensor: Tensor, root: int, is_root: bool) -> None:
    on.broadcast(read(tensor) if is_root else written(copies, tensor), root=root)


def all_gather(on: Collectives, copies: Copies, input: Tensor, output: Tensor) -> None:
    on.all_gather(read(input), written(copies, output))


def all_gather_even(on: Collectives, copies: Copies, input: Tensor, outputs: Sequence[Tensor]) -> None:
    on.all_gather(read(input), _parts(copies, outputs))


def all_gather_list(on: Communicator, copies: Copies, input: Tensor, outputs: Sequence[Tensor]) -> None:
    if _are_even(outputs):
        all_gather_even(on, copies, input, outputs)
    else:
        all_to_all(on, copies, [read(input)] * on.ranks, outputs)


def reduce_scatter(on: Collectives, copies: Copies, input: Tensor, output: Tensor, how: Reduction) -> None:
    on.reduce_scatter(read(input), written(copies, output), op=how[0], scale=how[1])


def reduce_scatter_list(
    on: Communicator, copies: Copies, inputs: Sequence[Tensor], output: Tensor, how: Reduction
) -> None:
    if _are_even(inputs):
        return reduce_scatter(on, copies, _joined(inputs), output, how)
    result = written(copies, output)
    with on.group() as group:
        for root, input in enumerate(inputs):
            group.reduce(read(input), result, root=root, op=how[0], scale=how[1])


def gather(on: Collectives, copies: Copies, input: Tensor, outputs: Sequence[Tensor], root: int) -> None:
    on.gather(read(input), _parts(copies, outputs) if outputs else None, root=root)


def gather_single(on: Collectives, copies: Copies, input: Tensor, output: Tensor | None, root: int) -> None:
    on.gather(read(input), None if output is None else written(copies, output), root=root)


def scatter(on: Collectives, copies: Copies, inputs: Sequence[Tensor], output: Tensor, root: int) -> None:
    on.scatter(_joined(inputs) if inputs else None, written(copies, output), root=root)


def all_to_all(on: Communicator, copies: Copies, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    with on.group() as group:
        for peer, (input, output) in enumerate(zip(inputs, outputs, strict=True)):
            group.send(read(input), peer)
            group.receive(written(copies, output), peer)


def all_to_all_rows(
    on: Communicator,
    copies: Copies,
    input: Tensor,
    input_rows: list[int],
    output: Tensor,
    output_rows: list[int],
) -> None:
    def counts(tensor: Tensor, rows: list[int]) -> list[int]:
        return [row * prod(tensor.shape[1:]) for row in rows] or [tensor.numel() // on.ranks] * on.ranks

    # A rank with even parts may have peers without, so all must make transfers.
    source, target = read(input), written(copies, output)
    if source.data_ptr() == target.data_ptr():
        source = source.clone()
    on.all_to_all_v(source, counts(input, input_rows), target, counts(output, output_rows))


def transfer(on: Collectives, copies: Copies, is_send: bool, tensor: Tensor, peer: int) -> None:
    if is_send:
        on.send(read(tensor), peer)
    else:
        on.receive(written(copies, tensor), peer)


def barrier(on: Communicator, copies: Copies) -> None:
    on.barrier()
