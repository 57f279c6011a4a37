"""The all-reduce that ends in a norm, through the Python API and as PyTorch's operator."""

import runpy
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from jobs import jobs
from ranks import communicators, on_cpu
from unisono.torch import all_reduce_rms_norm

FP8 = torch.float8_e4m3fn


def operands(job, dtype):
    shape = (2, 3, 264)
    tensors = job.random(job.rank, *shape), job.random(10, *shape), job.random(11, shape[-1])
    return [tensor.to(dtype) for tensor in tensors]


@jobs(3)
def test_it_is_an_all_reduce_an_add_and_a_norm(job):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        input, residual, weight = operands(job, dtype)
        dist.all_reduce(added := input.clone())
        added += residual
        output, codes = torch.empty_like(input), torch.empty_like(input, dtype=FP8)
        scales = torch.empty(2, 3, 1, device=job.device)
        all_reduce_rms_norm(
            input, residual, weight, output, eps=1e-3, weight_bias=1, quantized=codes, row_scales=scales
        )
        assert torch.equal(residual, added)
        exact = torch.nn.functional.rms_norm(added.double(), [264], 1 + weight.double(), 1e-3)
        torch.testing.assert_close(output, exact.to(dtype))
        torch.testing.assert_close(scales, output.float().abs().amax(-1, keepdim=True) / 448)
        assert torch.equal(codes.float(), (output.float() * (1 / scales)).to(FP8).float())


@jobs(2)
def test_torch_compile_takes_it_whole(job):
    group, scale = dist.new_group([0, 1]), torch.tensor([0.01], device=job.device)

    def layer(input, residual, weight):
        output, codes = torch.empty_like(input), torch.empty_like(input, dtype=FP8)
        all_reduce_rms_norm(
            input * 2, residual, weight, output, group, eps=1e-6, quantized=codes, scale=scale
        )
        return output + 1, codes.float(), residual

    eager = layer(*operands(job, torch.float32))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)(*operands(job, torch.float32))
    assert all(map(torch.equal, eager, compiled))
    assert eager[1].abs().max() > 100


@jobs(2)
def test_the_example(job):
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "serving" / "llama.py")
    example["check"](job.rank, job.ranks, job.device, sequences=6)


@on_cpu
@jobs(1)
def test_a_group_of_another_back_end_is_refused(job):
    input, residual, weight = operands(job, torch.float32)
    with pytest.raises(TypeError, match=r'new_group\(backend="unisono"\)'):
        all_reduce_rms_norm(input, residual, weight, input, dist.new_group(backend="gloo"), eps=0)


@on_cpu
@communicators(1)
def test_a_bad_argument_is_named_and_changes_nothing(communicator):
    good = {name: torch.ones(4, 16) for name in ("input", "residual", "output")} | {"weight": torch.ones(16)}
    codes = torch.empty(4, 16, dtype=FP8)
    for error, words, changes in [
        (ValueError, "the input has rows of 16 elements but the weight has 8", {"weight": torch.ones(8)}),
        (ValueError, "the residual has rows of 4 elements", {"residual": torch.ones(16, 4)}),
        (ValueError, "the output has 48 elements but must have 64", {"output": torch.ones(3, 16)}),
        (TypeError, "the weight holds float16 but must hold float32", {"weight": torch.ones(16).half()}),
        (TypeError, "the input holds float64", {"input": torch.ones(4, 16).double()}),
        (ValueError, "the residual overlaps the input", {"residual": good["input"]}),
        (ValueError, "epsilon is -1", {"eps": -1}),
        (ValueError, "go together", {"quantized": codes}),
        (ValueError, "the row_scales has 3 elements", {"quantized": codes, "row_scales": torch.ones(3)}),
        (
            TypeError,
            "the quantized output holds float32",
            {"quantized": torch.ones(64), "scale": torch.ones(1)},
        ),
    ]:
        with pytest.raises(error, match=words):
            communicator.all_reduce_rms_norm(**{**good, "eps": 0, **changes})
    assert all((tensor == 1).all() for tensor in good.values())
