"""Fills the gaps that PyTorch leaves around a back end in Python. Other back ends behave as before."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from _unisono_torch import torch_version
from torch import DispatchKey, Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from .._native import Bypass
from ._methods import Methods
from ._work import INQUIRY, Results

QUESTIONS = [
    "is_completed",
    "is_success",
    "exception",
    "result",
    "source_rank",
    "_source_rank",
    "synchronize",
]

_kernels = torch.library.Library("c10d", "IMPL")


def fill() -> None:
    # DDP calls this from C++ after it has waited for a future, and turns any exception into a RuntimeError.
    torch._jit_internal._extract_tensors = Bypass(Results, torch._jit_internal._extract_tensors)
    DistributedDataParallel._register_builtin_comm_hook = _hooking(
        DistributedDataParallel._register_builtin_comm_hook
    )
    if torch_version() < (2, 14):
        return
    for name in QUESTIONS:
        setattr(dist.Work, name, _passing_on(name, getattr(dist.Work, name)))
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "ProcessGroup" in str(torch._C._get_schema(name, "")):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            for key in (DispatchKey.Negative, DispatchKey.Conjugate):
                _kernels.impl(operator, partial(_keeping_views, operator, key), key.name, with_keyset=True)
    c10d = dist.distributed_c10d
    c10d._create_shrunk_process_group = _shrinking(c10d._create_shrunk_process_group)
    if torch_version() == (2, 14):
        dist.ProcessGroup.gather_single = _gathering(dist.ProcessGroup.gather_single)
        dist.ProcessGroup.split_group = _splitting(dist.ProcessGroup.split_group)


def _own_backend(group: dist.ProcessGroup, tensor: Tensor) -> Methods | None:
    backend = group._get_backend(tensor.device)
    return backend if isinstance(backend, Methods) else None


def _hooking(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """The C++ form of DDP's hook for float16 takes no future that Python has made."""

    def register(model: Any, kind: Any) -> None:
        group = model.process_group
        if kind != dist.BuiltinCommHookType.FP16_COMPRESS or not _own_backend(
            group, next(model.parameters())
        ):
            return original(model, kind)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.logger._set_comm_hook_name(str(kind))
        dist._register_comm_hook(model.reducer, group, fp16_compress_hook)

    return register


def _keeping_views(operator: Any, key: DispatchKey, keys: Any, *arguments: Any, **options: Any) -> Any:
    """The dispatcher would replace a negated or conjugated view with a copy, and the result would be lost."""
    leaves = tree_leaves(arguments)
    group = dist.ProcessGroup.unbox(next(leaf for leaf in leaves if isinstance(leaf, torch.ScriptObject)))
    if _own_backend(group, next(leaf for leaf in leaves if isinstance(leaf, Tensor))) is None:
        resolve = Tensor.resolve_neg if key == DispatchKey.Negative else Tensor.resolve_conj
        arguments = tree_map_only(Tensor, resolve, arguments)
    return operator.redispatch(keys.remove(key), *arguments, **options)


def _shrinking(original: Callable[..., dist.ProcessGroup]) -> Callable[..., dist.ProcessGroup]:
    """PyTorch gives a shrunk group one device, and files its back end as Gloo's, to whose class DDP then casts it."""

    def create(backend: Any, *rest: Any, **options: Any) -> dist.ProcessGroup:
        group, kind = original(backend, *rest, **options), dist.ProcessGroup.BackendType.CUSTOM
        if isinstance(backend, Methods):
            for device in ("cpu", "cuda"):
                group._register_backend(torch.device(device), kind, backend)
            group._set_default_backend(kind)
        return group

    return create


def _gathering(original: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch 2.14 has this call, but does not pass it on to Python."""

    def gather_single(
        group: dist.ProcessGroup, output: Tensor, input: Tensor, *rest: Any, **options: Any
    ) -> Any:
        backend = _own_backend(group, input)
        return (backend.gather_single if backend else partial(original, group))(
            output, input, *rest, **options
        )

    return gather_single


def _splitting(original: Callable[..., Any]) -> Callable[..., Any]:
    def split_group(group: dist.ProcessGroup, ranks: list[int], *rest: Any, **options: Any) -> Any:
        child = original(group, ranks, *rest, **options)
        return child if group.rank() in ranks else None

    return split_group


def _passing_on(name: str, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """PyTorch wraps our handles in holders. That of 2.14 passes on only `wait` and `get_future`, so `is_completed`
    would never be true, and later ones still hide a failure. So a question first looks behind, through `get_future`.
    """

    def method(work: Any) -> Any:
        found: list[Any] = []
        # A subclass is no holder, and its `get_future` could do anything.
        if type(work) is dist.Work:
            INQUIRY.found = found
            try:
                with suppress(RuntimeError):
                    work.get_future()
            finally:
                INQUIRY.found = None
        return getattr(found[0], name)() if found else original(work)

    method.__name__, method.__doc__ = name, original.__doc__
    return method
