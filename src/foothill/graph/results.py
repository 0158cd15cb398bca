"""The layouts of what the commonest operators return, for their usual arguments. torch's own answers take far longer.

Each function takes the operator's arguments, with a `Layout` for each tensor. The first is of a float type. It gives
None for a call that is unusual or wrong.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from foothill.graph.strides import channels_last, dense, is_dense, same
from foothill.runtime.internals import OpOverload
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


def _is_channels_last(x: Layout) -> bool:
    return len(x.shape) in (4, 5) and same(x.shape, x.strides, channels_last(x.shape))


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
    tensors = [x, *(other for other in others if isinstance(other, Layout))]
    if len(x.shape) == 4 and all(t.shape == x.shape and _is_channels_last(t) for t in tensors):
        return [Layout(x.dtype, x.shape, channels_last(x.shape), 0)]  # also the strides of axes of size 1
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
    if not (_is_contiguous(x) or _is_channels_last(x)):
        return None
    if not (_is_like(weight, x.dtype, [channels]) and _is_like(bias, x.dtype, [channels])):
        return None
    statistic = _contiguous(x.dtype, (batch, groups))
    return [x._replace(offset=0), statistic, statistic]


@_describes(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
def _folded(
    x: Layout, axes: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Layouts:
    rank = len(x.shape)
    if dtype is not None or not _are_axes(x, axes or ()):
        return None
    folded = [axis % rank for axis in axes or range(rank)]
    shape = [1 if axis in folded else size for axis, size in enumerate(x.shape) if keepdim or axis not in folded]
    return [_contiguous(x.dtype, shape)]


@_describes(aten.var.correction, aten.std.correction)
def _spread(
    x: Layout, axes: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> Layouts:
    return None if isinstance(correction, complex) else _folded(x, axes, keepdim)


@_describes(aten.linalg_vector_norm.default)
def _norm(x: Layout, order: float = 2, *args: Any, **kwargs: Any) -> Layouts:
    return _folded(x, *args, **kwargs) if type(order) in (int, float) else None


def _is_plainly_contiguous(x: Layout) -> bool:
    """An image with one channel or one pixel is channels-last too, and torch's kernels differ on which they take."""
    return _is_contiguous(x) and not _is_channels_last(x)


def _are_axes(x: Layout, axes: Sequence[int]) -> bool:
    rank = len(x.shape)
    return all(-rank <= axis < rank for axis in axes) and len({axis % rank for axis in axes}) == len(axes)


@_describes(aten.flip.default)
def _flip(x: Layout, axes: Sequence[int]) -> Layouts:
    return [x._replace(offset=0)] if is_dense(x.shape, x.strides) and _are_axes(x, axes) else None


@_describes(aten.roll.default)
def _roll(x: Layout, shifts: Sequence[int], axes: Sequence[int] = ()) -> Layouts:
    return _pointwise(x) if _is_plainly_contiguous(x) and len(shifts) == len(axes) > 0 and _are_axes(x, axes) else None


@_describes(aten.repeat.default)
def _repeat(x: Layout, counts: Sequence[int]) -> Layouts:
    if len(counts) != len(x.shape) or min(counts) < 1:
        return None
    return [_contiguous(x.dtype, [size * count for size, count in zip(x.shape, counts, strict=True)])]


@_describes(aten.constant_pad_nd.default)
def _pad(x: Layout, padding: Sequence[int], value: float = 0) -> Layouts:
    if not _is_plainly_contiguous(x) or len(padding) % 2 or len(padding) > 2 * len(x.shape):
        return None
    if not any(padding) or min(padding) < 0 or type(value) not in (int, float):
        return None
    added = [sum(padding[2 * back : 2 * back + 2]) for back in reversed(range(len(x.shape)))]
    return [_contiguous(x.dtype, [size + more for size, more in zip(x.shape, added, strict=True)])]


@_describes(aten.avg_pool2d.default)
def _avg_pool(
    x: Layout,
    taps: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Layouts:
    strides = strides or taps
    if len(x.shape) != 4 or any(len(pair) not in (1, 2) for pair in (taps, strides, padding)) or any(padding):
        return None
    if rounds_up or divisor == 0 or min(*taps, *strides) < 1 or taps[0] > x.shape[2] or taps[-1] > x.shape[3]:
        return None
    shape = (*x.shape[:2], (x.shape[2] - taps[0]) // strides[0] + 1, (x.shape[3] - taps[-1]) // strides[-1] + 1)
    if _is_contiguous(x):
        return [_contiguous(x.dtype, shape)] if _is_plainly_contiguous(x) else None
    return [Layout(x.dtype, shape, channels_last(shape), 0)] if x.strides == channels_last(x.shape) else None
