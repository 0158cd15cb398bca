"""Microscaled float4 with a second, coarser level of float32 scales."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import HALVES, check_tensor, require
from foothill.fused.define import fused_op
from foothill.fused.dtypes import FLOAT4, limits, power_of_two, unpack_float4
from foothill.fused.matmul import spread
from foothill.fused.quantise import npu_dynamic_mx_quant, target_dtype
from foothill.fused.schema import DtypeCode

_COARSE, _FINE = 512, 32  # how many values share a scale of each level


@fused_op()
def npu_dynamic_dual_level_mx_quant(
    input: Tensor, *, smooth_scale: Tensor | None = None, round_mode: str = "rint"
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed float4, a float32 scale for every 512 values, and an e8m0 scale for every 32."""
    check_tensor("input", input, HALVES, range(1, 8))
    length = input.shape[-1]
    check_tensor("smooth_scale", smooth_scale, [input.dtype], shape=[length])
    require(input.numel() > 0, "input must not be empty")
    x = input.float() if smooth_scale is None else input.float() * smooth_scale.float()
    coarse = F.pad(x, (0, -length % _COARSE)).unflatten(-1, (-1, _COARSE)).abs().amax(-1) / limits(FLOAT4)[1]
    scaled = x / spread("the scales", torch.where(coarse == 0, 1.0, coarse), -1, length, _COARSE)
    y, fine = npu_dynamic_mx_quant(scaled.to(input.dtype), round_mode=round_mode)
    return y, coarse, fine


@fused_op()
def npu_dual_level_quant_matmul(
    x1: Tensor, x2: Tensor, x1_level0_scale: Tensor, x2_level0_scale: Tensor, x1_level1_scale: Tensor,
    x2_level1_scale: Tensor, *, bias: Tensor | None = None, output_dtype: DtypeCode = 15,
) -> Tensor:  # fmt: skip
    """x1 @ x2ᵀ + bias, for packed float4 matrices with both levels of scales."""
    packed = (torch.uint8, torch.int8, FLOAT4)
    check_tensor("x1", x1, packed, [2])
    check_tensor("x2", x2, packed, shape=[None, x1.shape[1]])
    length = 2 * x1.shape[1]
    coarse_groups, fine_pairs = -(-length // _COARSE), -(-length // (2 * _FINE))
    check_tensor("x1_level0_scale", x1_level0_scale, [torch.float32], shape=[x1.shape[0], coarse_groups])
    check_tensor("x2_level0_scale", x2_level0_scale, [torch.float32], shape=[coarse_groups, x2.shape[0]])
    check_tensor("bias", bias, [torch.float32], shape=[x2.shape[0]])

    def values(name: str, x: Tensor, coarse: Tensor, fine: Tensor) -> Tensor:
        check_tensor(name, fine, (torch.uint8, torch.float8_e8m0fnu), shape=[x.shape[0], fine_pairs, 2])
        fine = power_of_two(fine).flatten(1)[:, : -(-length // _FINE)]
        return unpack_float4(x) * spread(name, fine, -1, length, _FINE) * spread(name, coarse, -1, length, _COARSE)

    left = values("x1_level1_scale", x1, x1_level0_scale, x1_level1_scale)
    right = values("x2_level1_scale", x2, x2_level0_scale.t(), x2_level1_scale)
    return F.linear(left, right, bias).to(target_dtype("output_dtype", output_dtype, HALVES))
