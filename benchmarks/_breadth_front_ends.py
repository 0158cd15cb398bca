"""The calls of torch_npu, mindiesd and pypto in the breadth suite, each with its formula in plain torch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mindiesd
import ops_multimodal_fusion
import pypto
import torch
import torch.nn.functional as F
import torch_npu

from benchmarks import fused_ops, mindiesd_layers, pypto_kernels

# Tokens, heads and head size. Their width is that of all the heads.
SIZES = {"small": (5, 3, 16), "large": (1111, 14, 96), "few long rows": (3, 160, 128), "many short rows": (2903, 1, 32)}


class Work(NamedTuple):
    family: str
    name: str
    ours: Callable[..., Any]
    formula: Callable[..., Any]
    operands: tuple[torch.Tensor, ...]
    has_gradient: bool = False


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def _first(function: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    return lambda *operands: function(*operands)[0]


def work(size: str, dtype: torch.dtype, kernels: Any) -> Iterator[Work]:
    tokens, heads, head_size = SIZES[size]
    width = heads * head_size
    x, y, z = torch.randn(3, tokens, width).to(dtype)
    row, (scale, shift) = torch.randn(width).to(dtype), torch.randn(2, 1, width).to(dtype)
    q, k, v = (tensor.view(1, tokens, heads, head_size) for tensor in (x, y, z))
    cos, sin = torch.rand(2, 1, tokens, 1, head_size).to(dtype)

    npu = partial(Work, "torch_npu")
    yield npu("rms_norm", _first(torch_npu.npu_rms_norm), _first(fused_ops.rms_norm), (x, row), True)
    yield npu("add_rms_norm", torch_npu.npu_add_rms_norm, fused_ops.add_rms_norm, (x, y, row))
    yield npu("rotary_mul", torch_npu.npu_rotary_mul, fused_ops.rotary, (q, cos, sin), True)
    yield npu("swiglu", torch_npu.npu_swiglu, fused_ops.swiglu, (x,), True)
    yield npu("geglu", _first(torch_npu.npu_geglu), _first(fused_ops.geglu), (x,), True)
    yield npu("fast_gelu", torch_npu.npu_fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), (x,), True)
    attend = partial(torch_npu.npu_fusion_attention, head_num=heads, input_layout="BSND", scale=head_size**-0.5)
    yield npu("fusion_attention", _first(attend), _attention, (q, k, v), True)

    layer = partial(Work, "mindiesd")
    norm = torch.nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
    modulate = partial(mindiesd.layernorm_scale_shift, norm)
    yield layer("layernorm_scale_shift", modulate, mindiesd_layers.modulated, (x[None], scale, shift))
    yield layer("fast_layernorm", partial(mindiesd.fast_layernorm, norm), norm, (x[None],))
    rotate = partial(mindiesd.rotary_position_embedding, rotated_mode="rotated_interleaved")
    yield layer("rotary", rotate, mindiesd_layers.rotated, (q, cos[0, :, 0], sin[0, :, 0]))
    yield layer("attention_forward", mindiesd.attention_forward, _attention, (q, k, v))

    upsample = partial(ops_multimodal_fusion.upsample_linear1d, output_size=2 * width + 1, align_corners=False)
    interpolate = partial(F.interpolate, size=2 * width + 1, mode="linear")
    yield Work("ops_multimodal_fusion", "upsample_linear1d", upsample, interpolate, (x[None].float(),))

    kernel = partial(Work, "pypto")
    data_type = {torch.float32: pypto.DT_FP32, torch.bfloat16: pypto.DT_BF16, torch.float16: pypto.DT_FP16}[dtype]
    yield kernel("softmax", kernels.softmax, pypto_kernels.softmax, (x,))
    yield kernel("RMSNorm", kernels.make_rms_norm(width, data_type), _first(fused_ops.rms_norm), (x, row))
    gated = lambda *operands: kernels.gated_residual(*operands, 0.5)  # noqa: E731
    yield kernel("gated residual", gated, pypto_kernels.gated_residual, (x, y, z))
    yield kernel("matmul", kernels.matmul, torch.mm, (x, torch.randn(width, 77).to(dtype)))
