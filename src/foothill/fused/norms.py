"""Normalisations, alone and after a residual sum."""

from __future__ import annotations

import torch
from torch import Tensor

from foothill.fused.checks import FLOATS, check_tensor, require
from foothill.fused.define import fused_op


def normalised_dims(x: Tensor, gamma: Tensor) -> list[int]:
    """The trailing dimensions of `x` that `gamma` covers."""
    require(
        0 < gamma.ndim <= x.ndim and x.shape[-gamma.ndim :] == gamma.shape,
        f"gamma of shape {list(gamma.shape)} must match the last dimensions of the input, {list(x.shape)}",
    )
    return list(range(-gamma.ndim, 0))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result and the reciprocal of the root mean square, both in float32."""
    x = x.float()
    rstd = torch.rsqrt((x * x).mean(normalised_dims(x, gamma), keepdim=True) + epsilon)
    return x * rstd * gamma.float(), rstd


def residual_sum(x1: Tensor, x2: Tensor) -> Tensor:
    check_tensor("x1", x1, FLOATS, range(1, 9))
    check_tensor("x2", x2, [x1.dtype], shape=x1.shape)
    return x1.float() + x2.float()


@fused_op(differentiable=True)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """RMSNorm, and the reciprocal of the root mean square."""
    check_tensor("self", self, FLOATS, range(1, 9))
    check_tensor("gamma", gamma, FLOATS if self.dtype == torch.float32 else [self.dtype, torch.float32])
    y, rstd = rms_norm(self, gamma, epsilon)
    return y.to(self.dtype), rstd.detach()


@fused_op()
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """RMSNorm of x1 + x2, its statistic, and the sum."""
    total = residual_sum(x1, x2)
    check_tensor("gamma", gamma, [x1.dtype])
    y, rstd = rms_norm(total, gamma, epsilon)
    return y.to(x1.dtype), rstd, total.to(x1.dtype)
