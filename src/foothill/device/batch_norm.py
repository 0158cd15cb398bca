"""The pieces of SyncBatchNorm, which torch has for accelerators alone. Statistics are float32, one for each channel."""

from typing import Any

import torch
from torch import Tensor

from foothill.device.kernels import serves


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(statistic: Tensor, x: Tensor) -> Tensor:
    return statistic.float().view(-1, *[1] * (x.ndim - 2))


@serves("batch_norm_stats")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), _other_dims(x), correction=0)
    return mean, torch.rsqrt(variance + eps)


@serves("batch_norm_gather_stats_with_counts")
def _merge(
    x: Tensor, means: Tensor, rstds: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float,
    eps: float, counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = counts.float().sum()
    shares = counts.float().view(-1, 1) / total
    mean = (means * shares).sum(0)
    variance = ((rstds.float() ** -2 - eps + (means - mean).square()) * shares).sum(0)
    for running, seen in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(running.float().lerp(seen, momentum))
    return mean, torch.rsqrt(variance + eps)


@serves("batch_norm_elemt")
def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor, eps: float) -> Tensor:
    y = (x - _per_channel(mean, x)) * _per_channel(rstd if weight is None else rstd.float() * weight, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


@serves("batch_norm_elemt.out")
def _normalise_into(x: Tensor, *arguments: Any, out: Tensor) -> Tensor:
    return out.resize_(x.shape).copy_(_normalise(x, *arguments))


@serves("batch_norm_backward_reduce")
def _reduce_gradient(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = dy.float().sum(_other_dims(x))
    centred = (dy * (x - _per_channel(mean, x))).sum(_other_dims(x))
    dtype = torch.float32 if weight is None else weight.dtype
    return total, centred, (centred * rstd).to(dtype), total.to(dtype, copy=True)


@serves("batch_norm_backward_elemt")
def _input_gradient(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    projected = (x - _per_channel(mean, x)) * _per_channel(rstd.float().square() * centred / count, x)
    scale = _per_channel(rstd if weight is None else rstd.float() * weight, x)
    return ((dy - _per_channel(total / count, x) - projected) * scale).to(dy.dtype)
