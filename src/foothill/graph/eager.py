"""Fused kernels for single eager calls, where they clearly beat torch's. Importing this module registers them.

Each function here gives the layouts of its operator's results, or None for a call that is small, unusual or wrong.
torch then runs the call, and words any error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from foothill.graph.build import materialised, needed, node_of
from foothill.graph.composition import lower_composition
from foothill.graph.decompose import DECOMPOSITIONS, borrowed
from foothill.graph.layout import channels_last
from foothill.graph.lower import lower_nodes
from foothill.graph.nodes import Node, Strided
from foothill.graph.shapes import Layout
from foothill.graph.strides import dense, is_dense, same
from foothill.graph.trace import find, replace
from foothill.kernel.pointwise import HALF_TYPES
from foothill.ops.registry import LOWERINGS, lowers
from foothill.runtime.tape import TapeBuilder, View

aten = torch.ops.aten
FLOATS = (torch.float32, *HALF_TYPES)
SMALLEST = 65_536  # elements; a plan takes about a millisecond to make, which a smaller call is slow to earn back

Layouts = list[Layout] | None


def _fuses(*operators: OpOverload, dtypes: Sequence[torch.dtype] = FLOATS) -> Callable[[Any], Any]:
    def register(results: Callable[..., Layouts]) -> Any:
        LOWERINGS.update({op: functools.partial(_lower, op, results, dtypes) for op in operators})
        return results

    return register


def _lower(
    op: OpOverload, results: Callable[..., Layouts], dtypes: Any, tape: TapeBuilder, *args: Any, **kwargs: Any
) -> Any:
    x = args[0]
    if not isinstance(x, View) or x.dtype not in dtypes or x.numel < SMALLEST:
        return NotImplemented
    layouts = results(*args, **kwargs)
    if layouts is None:
        return NotImplemented
    since = Node().position
    values = DECOMPOSITIONS[op](layouts[0], *replace(args, View, lambda view: node_of(view).whole()), **kwargs)
    if values is NotImplemented:
        return NotImplemented
    if isinstance(values, Strided):
        outputs: Any = materialised(values, layouts[0], since).whole()
    else:
        outputs = tuple(materialised(*pair, Node().position).whole() for pair in zip(values, layouts, strict=True))
    return lower_nodes(tape, needed([], find(outputs, Strided)), outputs)


def _contiguous(dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    return Layout(dtype, tuple(shape), dense(shape), 0)


def _is_like(view: View | None, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return view is None or (view.dtype == dtype and view.shape == tuple(shape))


def _broadcasts(view: View, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(view.shape), reversed(shape), strict=False)
    return view.ndim <= len(shape) and all(size in (1, whole) for size, whole in pairs)


@_fuses(aten.gelu.default, aten.silu.default, aten.mish.default, aten.sigmoid.default, aten.softplus.default)
@_fuses(aten.tanh.default, aten.erf.default, aten.exp.default, aten.pow.Tensor_Scalar, dtypes=HALF_TYPES)
@_fuses(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, dtypes=HALF_TYPES)
def _pointwise(x: View, *others: Any, **named: Any) -> Layouts:
    for other in (*others, *named.values()):
        if isinstance(other, View) and (other.dtype != x.dtype or not _broadcasts(other, x.shape)):
            return None
        if not isinstance(other, View) and type(other) not in (int, float, str):
            return None
    if not is_dense(x.shape, x.strides):
        return None
    return [Layout(x.dtype, x.shape, dense(x.shape) if x.is_contiguous() else x.strides, 0)]


@_fuses(aten._softmax.default, aten._log_softmax.default)
def _softmax(x: View, axis: int, half_to_float: bool) -> Layouts:
    return [_contiguous(x.dtype, x.shape)] if -x.ndim <= axis < x.ndim and not half_to_float else None


@_fuses(aten.native_layer_norm.default)
def _layer_norm(x: View, shape: Sequence[int], weight: View | None, bias: View | None, eps: float) -> Layouts:
    if (
        not shape
        or x.shape[-len(shape) :] != tuple(shape)
        or not all(_is_like(v, x.dtype, shape) for v in (weight, bias))
    ):
        return None
    statistic = _contiguous(x.dtype, x.shape[: -len(shape)] + (1,) * len(shape))
    return [_contiguous(x.dtype, x.shape), statistic, statistic]


@_fuses(aten.native_group_norm.default)
def _group_norm(
    x: View, weight: View | None, bias: View | None, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Layouts:
    if x.shape[:2] != (batch, channels) or math.prod(x.shape[2:]) != pixels or groups < 1 or channels % groups:
        return None
    is_channels_last = x.ndim in (4, 5) and same(x.shape, x.strides, channels_last(x.shape))
    if not (x.is_contiguous() or is_channels_last) or not all(_is_like(v, x.dtype, [channels]) for v in (weight, bias)):
        return None
    statistic = _contiguous(x.dtype, (batch, groups))
    return [Layout(x.dtype, x.shape, x.strides, 0), statistic, statistic]


@_fuses(aten.sum.dim_IntList, aten.mean.dim, dtypes=HALF_TYPES)
def _sum(x: View, axes: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None) -> Layouts:
    if dtype is not None or not x.is_contiguous() or not all(-x.ndim <= axis < x.ndim for axis in axes or ()):
        return None
    folded = [axis % x.ndim for axis in axes or range(x.ndim)]
    shape = [1 if axis in folded else size for axis, size in enumerate(x.shape) if keepdim or axis not in folded]
    return [_contiguous(x.dtype, shape)] if len(set(folded)) == len(folded) else None


@lowers(aten.rms_norm.default)
def _rms_norm(tape: TapeBuilder, x: View, shape: Sequence[int], weight: View | None, eps: float | None) -> Any:
    if x.dtype not in FLOATS or x.numel < SMALLEST or not _is_like(weight, x.dtype, shape):
        return NotImplemented
    return lower_composition(tape, borrowed()[aten.rms_norm.default], (x, shape, weight, eps), {})
