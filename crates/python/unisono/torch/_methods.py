"""The calls that the back end and its adapter have in common: checks their lists, and hands them to the engine."""

import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor

from . import _calls
from ._calls import reduction
from ._engine import Engine
from ._work import DONE, GRACE, Work, seconds, unseen_by_compiler

Item = TypeVar("Item")
Tensors = Sequence[Tensor]


@unseen_by_compiler
class Methods:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._run, self._rank, self._ranks = engine, engine.run, engine.rank, engine.ranks

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, how = _only(tensors), reduction(opts)
        if not tensor.is_sparse:
            return self._run(tensors, opts, _calls.all_reduce, tensor, how)
        if how != ("sum", None):
            raise ValueError("sparse tensors can only be summed")
        return self._run(tensors, opts, _calls.all_reduce_sparse, tensor)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        how = reduction(opts)
        return self._each(tensors, opts, _calls.all_reduce, [(tensor, how) for tensor in tensors])

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(tensors, opts, _calls.reduce, _only(tensors), reduction(opts), opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        return self._run(tensors, opts, _calls.broadcast, _only(tensors), root, root == self._rank)

    def allgather(self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any = None) -> Work:
        input = _only(input_tensors)
        outputs = self._parts("output", _only(output_tensors), input, are_even=False)
        return self._run(outputs, opts, _calls.all_gather_list, input, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run([output], opts, _calls.all_gather, input, output)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._each(outputs, opts, _calls.all_gather, list(zip(inputs, outputs, strict=True)))

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(input_list, zip(*output_lists, strict=True), strict=True)
        calls = [(input, self._parts("output", outputs, input)) for input, outputs in pairs]
        return self._each(
            [part for parts in output_lists for part in parts], opts, _calls.all_gather_even, calls
        )

    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any = None
    ) -> Work:
        output = _only(output_tensors)
        inputs = self._parts("input", _only(input_tensors), output, are_even=False)
        return self._run([output], opts, _calls.reduce_scatter_list, inputs, output, reduction(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run([output], opts, _calls.reduce_scatter, input, output, reduction(opts))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        calls = [(input, output, reduction(opts)) for input, output in zip(inputs, outputs, strict=True)]
        return self._each(outputs, opts, _calls.reduce_scatter, calls)

    def gather(self, output_tensors: Sequence[Tensors], input_tensors: Tensors, opts: Any) -> Work:
        input, is_root = _only(input_tensors), opts.rootRank == self._rank
        outputs = self._parts("output", _only(output_tensors), input) if is_root else []
        return self._run(outputs or [input], opts, _calls.gather, input, outputs, opts.rootRank)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        whole = output if opts.rootRank == self._rank else None
        return self._run(
            [input if whole is None else whole], opts, _calls.gather_single, input, whole, opts.rootRank
        )

    def scatter(self, output_tensors: Tensors, input_tensors: Sequence[Tensors], opts: Any) -> Work:
        output, is_root = _only(output_tensors), opts.rootRank == self._rank
        inputs = self._parts("input", _only(input_tensors), output) if is_root else []
        return self._run([output], opts, _calls.scatter, inputs, output, opts.rootRank)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        inputs = self._parts("input", input_tensors)
        outputs = self._parts("output", output_tensors, inputs[self._rank], are_even=False)
        return self._run(outputs, opts, _calls.all_to_all, inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> Work:
        input_rows, output_rows = list(map(int, input_split_sizes)), list(map(int, output_split_sizes))
        return self._run([output], opts, _calls.all_to_all_rows, input, input_rows, output, output_rows)

    def barrier(self, opts: Any = None) -> Work:
        self._engine.synchronize()
        if opts and not getattr(opts, "asyncOp", True) and seconds(opts.timeout):
            self._engine.barrier_within(opts.timeout)
            return DONE
        return self._run([], opts, _calls.barrier)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._engine.transfer(True, _only(tensors), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._engine.transfer(False, _only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._engine.transfer(False, _only(tensors), None, tag)

    def getBackendName(self) -> str:
        return self._engine.identity.backend

    def _get_sequence_number_for_group(self) -> int:
        return self._engine.calls

    def set_timeout(self, timeout: timedelta) -> None:
        """PyTorch's own would do nothing, silently."""
        warnings.warn("a unisono group keeps the timeout that it was made with", stacklevel=3)

    def shutdown(self) -> None:
        self._engine.close(None)

    def abort(self) -> None:
        self._engine.abort()
        self._engine.close(GRACE)

    def _each(self, results: Tensors, opts: Any, body: _calls.Body, calls: Sequence[tuple[Any, ...]]) -> Work:
        return self._run(results, opts, _calls.each, body, calls)

    def _parts(
        self, role: str, parts: Tensors, own: Tensor | None = None, are_even: bool = True
    ) -> list[Tensor]:
        """Checks a list with a tensor for each rank against `own`, the tensor for this rank's."""
        if len(parts) != self._ranks:
            raise ValueError(f"the {role} list has {len(parts)} tensors for {self._ranks} ranks")
        for rank, part in enumerate(parts if own is not None else []):
            assert own is not None
            is_sized = part.numel() == own.numel() or not (are_even or rank == self._rank)
            if not is_sized or (part.dtype, part.device) != (own.dtype, own.device):
                found, needed = (
                    f"{tensor.numel()} {tensor.dtype} on {tensor.device}" for tensor in (part, own)
                )
                raise ValueError(f"tensor {rank} of the {role} list has {found} but must have {needed}")
        return list(parts)


def _only(items: Sequence[Item]) -> Item:
    if type(items) is not list or len(items) != 1:
        raise ValueError(
            "a process group's methods take a list of one tensor; use the functions of torch.distributed"
        )
    return items[0]
