"""The layouts of what the commonest operators return, for their usual arguments. torch's own answers take far longer.

Each function takes the operator's arguments, with a `Layout` for each tensor. The first is of a float type. It gives
None for a call that is unusual or wrong.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from foothill.graph.strides import channels_last, dense, is_dense, same
from foothill.runtime.tape import broadcasts_to

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


Layouts = list[Layout] | None
_RULES: dict[OpOverload, Callable[..., Layouts]] = {}


def usual_results(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Layouts:
    first = args[0] if op in _RULES else None
    if not isinstance(first, Layout) or first.dtype not in FLOATS or not first.shape or not all(first.shape):
        return None
    return _RULES[op](*args, **kwargs)


def _describes(*operators: OpOverload) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _contiguous(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    return Layout(dtype, tuple(shape), dense(shape), 0)


def _is_contiguous(x: Layout) -> bool:
    return same(x.shape, x.strides, dense(x.shape))


def _is_like(tensor: Layout | None, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return tensor is None or (tensor.dtype == dtype and tensor.shape == tuple(shape))


def _broadcasts(tensor: Layout, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return tensor.dtype == dtype and broadcasts_to(tensor.shape, shape)


@_describes(
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar, aten.neg.default),
    *(aten.gelu.default, aten.silu.default, aten.mish.default, aten.sigmoid.default, aten.softplus.default),
    *(aten.relu.default, aten.tanh.default, aten.erf.default, aten.exp.default, aten.rsqrt.default),
    *(aten.log.default, aten.sin.default, aten.cos.default),
)
def _pointwise(x: Layout, *others: Any, **named: Any) -> Layouts:
    for other in (*others, *named.values()):
        if not (
            _broadcasts(other, x.dtype, x.shape) if isinstance(other, Layout) else type(other) in (int, float, str)
        ):
            return None
    if _is_contiguous(x):
        return [_contiguous(x.dtype, x.shape)]
    return [x._replace(offset=0)] if is_dense(x.shape, x.strides) else None


@_describes(aten.mm.default)
def _product(left: Layout, right: Layout) -> Layouts:
    if not len(left.shape) == len(right.shape) == 2 or left.shape[1] != right.shape[0] or left.dtype != right.dtype:
        return None
    return [_contiguous(left.dtype, (left.shape[0], right.shape[1]))]


@_describes(aten.addmm.default)
def _product_with_bias(bias: Layout, left: Layout, right: Layout, **factors: Any) -> Layouts:
    results = _product(left, right)
    return results if results and _broadcasts(bias, left.dtype, results[0].shape) else None


@_describes(aten._softmax.default, aten._log_softmax.default)
def _softmax(x: Layout, axis: int, half_to_float: bool) -> Layouts:
    return [_contiguous(x.dtype, x.shape)] if -len(x.shape) <= axis < len(x.shape) and not half_to_float else None


@_describes(aten.native_layer_norm.default)
def _layer_norm(x: Layout, shape: Sequence[int], weight: Layout | None, bias: Layout | None, eps: float) -> Layouts:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        return None
    if not (_is_like(weight, x.dtype, shape) and _is_like(bias, x.dtype, shape)):
        return None
    statistic = _contiguous(x.dtype, x.shape[: -len(shape)] + (1,) * len(shape))
    return [_contiguous(x.dtype, x.shape), statistic, statistic]


@_describes(aten.native_group_norm.default)
def _group_norm(
    x: Layout,
    weight: Layout | None,
    bias: Layout | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Layouts:
    if x.shape[:2] != (batch, channels) or math.prod(x.shape[2:]) != pixels or groups < 1 or channels % groups:
        return None
    if not (_is_contiguous(x) or (len(x.shape) in (4, 5) and same(x.shape, x.strides, channels_last(x.shape)))):
        return None
    if not (_is_like(weight, x.dtype, [channels]) and _is_like(bias, x.dtype, [channels])):
        return None
    statistic = _contiguous(x.dtype, (batch, groups))
    return [x._replace(offset=0), statistic, statistic]


@_describes(aten.sum.dim_IntList, aten.mean.dim)
def _sum(x: Layout, axes: Sequence[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Layouts:
    rank = len(x.shape)
    if dtype is not None or not _is_contiguous(x) or not all(-rank <= axis < rank for axis in axes or ()):
        return None
    folded = [axis % rank for axis in axes or range(rank)]
    shape = [1 if axis in folded else size for axis, size in enumerate(x.shape) if keepdim or axis not in folded]
    return [_contiguous(x.dtype, shape)] if len(set(folded)) == len(folded) else None
