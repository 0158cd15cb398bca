"""Normalisations and softmax. Variances take two passes, the second over the centred values."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.graph.decompose.reductions import (
    Axes,
    corrected_variance,
    count_of,
    finite_or_zero,
    mean,
    reduce,
    sum_of_squares,
    wide_moments,
)
from foothill.graph.decompose.table import aten, decomposes
from foothill.graph.nodes import Operand, Strided, apply
from foothill.graph.results import Layout
from foothill.kernel import language as tl
from foothill.kernel.language import Tile
from foothill.kernel.pointwise import compute_type


def _costly(function: Any, first: Strided, *others: Operand) -> Strided:
    return apply(function, first, *others, dtype=compute_type(first.dtype), is_costly=True)


def _inverse_deviation(squares: Tile, count: Tile, eps: Tile) -> Tile:
    return tl.rsqrt(squares / count + eps)


def _corrected(centre: Strided, squares: Strided, drift: Strided, count: float, eps: float) -> tuple[Strided, Strided]:
    """The mean and the inverse deviation, from sums about `centre`. Its rounding would show in a row with no spread."""
    variance = _costly(corrected_variance, squares, drift, count, count)
    return _costly(_moved, centre, drift, count), _costly(_inverse_deviation, variance, 1.0, eps)


def _moved(centre: Tile, drift: Tile, count: Tile) -> Tile:
    return tl.where(drift == drift, centre + drift / count, centre)  # an infinite mean stays so


def _affine(x: Strided, weight: Strided | None, bias: Strided | None) -> Strided:
    if weight is not None and bias is not None:
        return apply(tl.fma, x, weight, bias, dtype=compute_type(x.dtype))
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@decomposes(aten.native_layer_norm.default)
def _layer_norm(
    out: Layout, x: Strided, shape: Sequence[int], weight: Strided | None, bias: Strided | None, eps: float
) -> tuple[Strided, ...]:
    axes = range(-len(shape), 0)
    centre = mean(x, axes)
    sums = sum_of_squares(x - centre, axes), reduce("sum", x - centre, axes)
    centre, rstd = _corrected(centre, *sums, float(math.prod(shape)), eps)
    return _affine((x - centre) * rstd, weight, bias), centre, rstd


def _per_channel(x: Strided, centre: Strided, rstd: Strided, weight: Strided | None, bias: Strided | None) -> Strided:
    """Normalise axis 1 of `x`. The factors are stored first, so the pass over `x` suits any layout."""

    def spread(factor: Strided) -> Strided:
        return factor.reshape([factor.numel // x.shape[1], x.shape[1]] + [1] * (x.ndim - 2))

    scale = spread(rstd) if weight is None else spread(rstd) * spread(weight)
    return _affine(x - spread(centre).kept(), scale.kept(), None if bias is None else spread(bias))


@decomposes(aten.native_group_norm.default)
def _group_norm(
    out: Layout,
    x: Strided,
    weight: Strided | None,
    bias: Strided | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Strided, ...]:
    # Each channel is summed on its own first: a channels-last group is too narrow to fill a vector.
    grouped = x.reshape([batch, groups, channels // groups, pixels])
    count = float(channels // groups * pixels)

    def each_channel(statistic: Strided) -> Strided:
        return statistic.expand((batch, groups, channels // groups, 1)).reshape([batch, channels, 1]).kept()

    centre = reduce("sum", reduce("sum", grouped * (1 / count), 3), 2)  # a plain sum could overflow
    centred = x.reshape([batch, channels, pixels]) - each_channel(centre)
    squares, drift = (
        reduce("sum", sums.reshape([batch, groups, channels // groups, 1]), 2)
        for sums in (sum_of_squares(centred, 2), reduce("sum", centred, 2))
    )
    centre, rstd = _corrected(centre, squares, drift, count, eps)
    return _per_channel(x, each_channel(centre), each_channel(rstd), weight, bias), centre, rstd


@decomposes(aten._native_batch_norm_legit_no_training.default)
def _stored_batch_norm(
    out: Layout, x: Strided, weight: Any, bias: Any, centre: Strided, variance: Strided, momentum: float, eps: float
) -> tuple[Any, ...]:
    return _per_channel(x, centre, _costly(_inverse_deviation, variance, 1.0, eps), weight, bias), None, None


@decomposes(aten.native_batch_norm.default)
def _batch_norm(
    out: Layout,
    x: Strided,
    weight: Any,
    bias: Any,
    centre: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    return NotImplemented if training else _stored_batch_norm(out, x, weight, bias, centre, variance, momentum, eps)


@decomposes(aten._native_batch_norm_legit_functional.default)
def _training_batch_norm(out: Layout, x: Strided, weight: Any, bias: Any, *statistics_and_settings: Any) -> Any:
    running_centre, running_variance, training, momentum, eps = statistics_and_settings
    axes = [0, *range(2, x.ndim)]
    count = float(count_of(x, axes))
    if not training or count == 1 or x.dtype == torch.float64:
        return NotImplemented
    variance, centre = wide_moments(x, axes, count)
    centre, rstd = centre.to(torch.float32), _costly(_inverse_deviation, variance, 1.0, eps).to(torch.float32)
    updated = (
        running_centre * (1 - momentum) + centre.reshape(running_centre.shape) * momentum,
        running_variance * (1 - momentum) + variance.reshape(running_centre.shape) * (momentum * count / (count - 1)),
    )
    return _per_channel(x, centre, rstd, weight, bias), centre, rstd, *updated


def _exp_of_difference(x: Tile, top: Tile) -> Tile:
    return tl.exp(x - top)


def _reciprocal(x: Tile) -> Tile:
    return 1.0 / x


def _reciprocal_or_zero(x: Tile) -> Tile:
    return tl.where(x == 0, 0.0, 1.0 / x)


@decomposes(aten._softmax.default)
def _softmax(out: Layout, x: Strided, axis: int, half_to_float: bool) -> Any:
    rank = max(x.ndim, 1)
    if out.dtype == torch.float64 or not -rank <= axis < rank:  # torch checks this axis only when it has values
        return NotImplemented
    weights = _costly(_exp_of_difference, x, reduce("max", x, axis))
    return weights * _costly(_reciprocal, reduce("sum", weights, axis))


@decomposes(aten._safe_softmax.default)
def _safe_softmax(out: Layout, x: Strided, axis: int, dtype: torch.dtype | None) -> Any:
    """A row that is all -inf gives zeros."""
    if out.dtype == torch.float64:
        return NotImplemented
    x = x.to(out.dtype)
    weights = _costly(_exp_of_difference, x, _costly(finite_or_zero, reduce("max", x, axis)))
    return weights * _costly(_reciprocal_or_zero, reduce("sum", weights, axis))


def _log_sum(x: Strided, top: Strided, axes: Axes) -> Strided:
    return _costly(tl.log, reduce("sum", _costly(_exp_of_difference, x, top), axes))


@decomposes(aten._log_softmax.default)
def _log_softmax(out: Layout, x: Strided, axis: int, half_to_float: bool) -> Any:
    if out.dtype == torch.float64:
        return NotImplemented
    top = reduce("max", x, axis)
    return x - top - _log_sum(x, top, axis)


@decomposes(aten.logsumexp.default)
def _logsumexp(out: Layout, x: Strided, axes: Sequence[int], keepdim: bool) -> Any:
    if out.dtype == torch.float64 or not axes:
        return NotImplemented
    x = x.to(out.dtype)
    top = _costly(finite_or_zero, reduce("max", x, axes))
    return _log_sum(x, top, axes) + top
