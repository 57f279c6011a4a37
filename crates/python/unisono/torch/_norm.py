"""The operator `unisono::all_reduce_rms_norm`, which `torch.compile` takes into its graphs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Collectives
from . import _calls
from ._methods import Methods

_LIBRARY = torch.library.Library("unisono", "FRAGMENT")
_LIBRARY.define(
    "all_reduce_rms_norm(Tensor input, Tensor(a!) residual, Tensor weight, Tensor(b!) output, str group_name,"
    " float eps, float weight_bias, Tensor(c!)? quantized, Tensor? scale, Tensor(d!)? row_scales) -> ()",
    tags=[torch.Tag.needs_fixed_stride_order],
)


class _Blocking:
    asyncOp = False


def all_reduce_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    output: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    eps: float,
    weight_bias: float = 0.0,
    quantized: Tensor | None = None,
    scale: Tensor | None = None,
    row_scales: Tensor | None = None,
) -> None:
    """`Communicator.all_reduce_rms_norm` on a process group of this back end, by default the world. It has no gradient."""
    name = (dist.distributed_c10d._get_default_group() if group is None else group).group_name
    torch.ops.unisono.all_reduce_rms_norm(
        input, residual, weight, output, name, eps, weight_bias, quantized, scale, row_scales
    )


def _run(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    output: Tensor,
    group_name: Any,
    eps: float,
    weight_bias: float,
    quantized: Tensor | None,
    scale: Tensor | None,
    row_scales: Tensor | None,
) -> None:
    def body(on: Collectives, copies: _calls.Copies) -> None:
        on.all_reduce_rms_norm(
            _calls.read(input),
            _calls.written(copies, residual),
            _calls.read(weight),
            _calls.written(copies, output),
            eps=eps,
            weight_bias=weight_bias,
            quantized=None if quantized is None else _calls.written(copies, quantized),
            scale=None if scale is None else _calls.read(scale),
            row_scales=None if row_scales is None else _calls.written(copies, row_scales),
        )

    backend = dist.distributed_c10d._resolve_process_group(group_name)._get_backend(input.device)
    backend = getattr(backend, "wrapped_pg", backend)
    if not isinstance(backend, Methods):
        raise TypeError(
            'all_reduce_rms_norm needs a group of the back end "unisono": make one with '
            'torch.distributed.new_group(backend="unisono")'
        )
    backend._run([output], _Blocking, body)


torch.library.impl("unisono::all_reduce_rms_norm", "default", _run, lib=_LIBRARY)
torch.library.register_fake("unisono::all_reduce_rms_norm", lambda *_: None, lib=_LIBRARY)
