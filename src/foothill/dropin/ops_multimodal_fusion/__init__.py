"""Importing this package defines `torch.ops.ops_multimodal_fusion`."""

from __future__ import annotations

import math

import torch
import torch_npu  # noqa: F401
from torch import Tensor

from foothill.fused.checks import FLOATS, check_tensor, require
from foothill.fused.define import fused_op


@fused_op(namespace="ops_multimodal_fusion", differentiable=True)
def upsample_linear1d(
    input: Tensor, output_size: int, align_corners: bool = False, scale: float | None = None
) -> Tensor:
    """`F.interpolate` in linear mode. With `scale`, positions follow that factor and not the ratio of the sizes."""
    check_tensor("input", input, FLOATS, [3])
    require(input.numel() > 0, f"input must have no empty dimension, but has shape {list(input.shape)}")
    require(output_size > 0, f"output_size must be positive, but is {output_size}")
    if scale is not None:
        scaled = input.shape[2] * scale
        require(0 < scale < math.inf, f"scale must be positive and finite, but is {scale}")
        require(
            output_size <= scaled < output_size + 1,
            f"output_size must be the input's length times scale, {scaled}, rounded down, but is {output_size}",
        )
    return torch.ops.aten.upsample_linear1d.default(input, [output_size], align_corners, scale)
