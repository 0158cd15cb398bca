"""Normalisations, alone and after a residual sum."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from foothill.fused.checks import FLOATS, check_dim, check_tensor, require, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.schema import Written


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


@fused_op()
def npu_gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`npu_rms_norm` with 1 + gamma for its weight."""
    check_tensor("gamma", gamma, [self.dtype])
    return npu_rms_norm(self, 1 + gamma.float(), epsilon)


@fused_op("layernorm", namespace="mindiesd", differentiable=True)
@fused_op("npu_layer_norm_eval")
def layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm, whose parameters may have another type than its input."""
    check_tensor("input", input, FLOATS, range(1, 9))
    require(
        list(input.shape[-len(normalized_shape) :]) == list(normalized_shape),
        f"input of shape {list(input.shape)} must end in normalized_shape, {list(normalized_shape)}",
    )
    check_tensor("weight", weight, FLOATS, shape=normalized_shape)
    check_tensor("bias", bias, FLOATS, shape=normalized_shape)
    weight, bias = (None if factor is None else factor.float() for factor in (weight, bias))
    return F.layer_norm(input.float(), normalized_shape, weight, bias, eps).to(input.dtype)


@fused_op(differentiable=True)
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5, additional_output: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """LayerNorm of x1 + x2, its mean and rstd, and the sum, which the card fills only with `additional_output`."""
    check_tensor("x2", x2, FLOATS)
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    total = residual_sum(x1.to(dtype), x2.to(dtype))
    check_tensor("gamma", gamma, FLOATS)
    check_tensor("beta", beta, FLOATS, shape=gamma.shape)
    mean = total.mean(normalised_dims(total, gamma), keepdim=True)
    y, rstd = rms_norm(total - mean, gamma, epsilon)
    return (y + beta.float()).to(dtype), mean.detach(), rstd.detach(), total.to(dtype)


@fused_op()
def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-5
) -> tuple[Tensor, Tensor, Tensor]:
    """SiLU of GroupNorm, and each group's mean and rstd."""
    check_tensor("input", input, FLOATS, range(2, 9))
    batch, channels = input.shape[:2]
    require(group > 0 and channels % group == 0, f"group must divide the {channels} channels, but is {group}")
    check_tensor("weight", weight, FLOATS, shape=[channels])
    check_tensor("bias", bias, FLOATS, shape=[channels])
    x = input.float().reshape(batch, group, channels // group, input.shape[2:].numel())
    mean = x.mean((2, 3), keepdim=True)
    rstd = torch.rsqrt((x - mean).square().mean((2, 3), keepdim=True) + eps)
    y = (x - mean) * rstd
    if weight is not None:
        y = y * weight.float().view(group, -1, 1)
    if bias is not None:
        y = y + bias.float().view(group, -1, 1)
    mean, rstd = (statistic.view(batch, group).to(input.dtype) for statistic in (mean, rstd))
    return F.silu(y).to(input.dtype).reshape(input.shape), mean, rstd


@fused_op()
def batch_norm_reduce(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each channel's sum and sum of squares, in float32. They do not depend on `eps`."""
    check_tensor("input", input, FLOATS, range(2, 9))
    x, others = input.float(), [0, *range(2, input.ndim)]
    return x.sum(others), (x * x).sum(others)


@fused_op()
def batch_norm_gather_stats_update(
    input: Tensor, mean: Tensor, invstd: Tensor, running_mean: Written | None, running_var: Written | None,
    momentum: float, eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The mean and rstd of all cards. `mean` and `invstd` have a row from each card's `batch_norm_reduce`."""
    check_tensor("input", input, FLOATS, range(2, 9))
    check_tensor("mean", mean, FLOATS, shape=[counts.numel(), input.shape[1]])
    check_tensor("invstd", invstd, FLOATS, shape=mean.shape)
    check_tensor("running_mean", running_mean, FLOATS, shape=mean.shape[1:])
    check_tensor("running_var", running_var, FLOATS, shape=mean.shape[1:])
    average, square = (sums.float().sum(0) / counts.float().sum() for sums in (mean, invstd))
    variance = square - average * average
    for running, seen in ((running_mean, average), (running_var, variance)):
        if running is not None:
            running.copy_(running.float().lerp(seen, momentum))
    return average.to(mean.dtype), torch.rsqrt(variance + eps).to(mean.dtype)


@fused_op()
def npu_renorm_backward(grad: Tensor, self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """The gradient of `torch.renorm`."""
    check_tensor("self", self, FLOATS, range(2, 9))
    check_tensor("grad", grad, [self.dtype], shape=self.shape)
    require(p > 0 and maxnorm >= 0, f"p must be positive and maxnorm not negative, but they are {p} and {maxnorm}")
    unbuilt(p=p == torch.inf)
    others = [axis for axis in range(self.ndim) if axis != check_dim("dim", dim, self.ndim)]
    x, dy = self.float(), grad.float()
    norm = x.abs().pow(p).sum(others, keepdim=True).pow(1 / p)
    slope = torch.where(x == 0, 0.0, x.sign() * (x.abs() / norm).pow(p - 1))
    inverse = 1 / (norm + 1e-7)  # as in torch.renorm
    shrunk = maxnorm * inverse * (dy - inverse * (dy * x).sum(others, keepdim=True) * slope)
    return torch.where(norm > maxnorm, shrunk, dy).to(self.dtype)
