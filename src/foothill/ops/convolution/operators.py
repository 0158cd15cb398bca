"""ATen's convolution and its gradients. Arguments that torch would refuse are left to it, to word the error."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from foothill.ops.convolution.forward import convolution
from foothill.ops.convolution.geometry import Axis
from foothill.ops.convolution.gradient import filter_gradient
from foothill.ops.copy import copy
from foothill.ops.matmul.blocks import FLOAT_TYPES
from foothill.ops.matmul.result import Result
from foothill.ops.registry import Epilogue, lowers, takes_epilogue
from foothill.ops.tiling import is_channels_last, memory_order
from foothill.runtime.tape import AtenCall, TapeBuilder, View, dense_strides

aten = torch.ops.aten
FEWEST_GROUP_CHANNELS = 8  # below this a filter's gradient leaves most lanes idle, and oneDNN's kernels are faster
LARGEST_SETTING = 2**31 - 1  # of a stride, padding or dilation; beyond it, torch's own arithmetic overflows
MOST_RESULT_BYTES = 1 << 48  # more than a process can address
MOST_PHASES = 4096  # each is a launch of its own
FREE_PADDING, MOST_PADDING_GROWTH = 1 << 26, 16  # elements of a padded copy, and its size over the tensors' own


def _understand(x: View, weight: View, *arguments: Any) -> tuple[list[Axis], tuple[int, ...]] | None:
    """The spatial axes and the result's shape, if the call is valid, not empty, and suits our kernels."""
    strides, paddings, dilations, transposed, extras, groups = arguments
    rank = x.ndim - 2
    if not (1 <= rank <= 3 and weight.ndim == x.ndim and x.dtype == weight.dtype and x.dtype in FLOAT_TYPES):
        return None
    lists = [list(values) * rank if len(values) == 1 else values for values in (strides, paddings, dilations, extras)]
    if not (x.numel and weight.numel and groups > 0) or any(len(values) != rank for values in lists):
        return None
    for name, values in zip(("stride", "padding", "dilation", "output_padding"), lists, strict=True):
        if max(values) > LARGEST_SETTING:
            raise RuntimeError(f"convolution: {name} must be at most {LARGEST_SETTING}, but is {list(values)}")
    *settings, extras = lists
    axes = [Axis(*values) for values in zip(weight.shape[2:], *settings, strict=True)]
    inputs, outputs = (weight.shape[0], weight.shape[1] * groups)[:: 1 if transposed else -1]
    if x.shape[1] != inputs or weight.shape[0] % groups:
        return None
    space = []
    for axis, size, extra in zip(axes, x.shape[2:], extras, strict=True):
        if axis.stride < 1 or axis.dilation < 1 or axis.padding < 0 or not 0 <= extra < max(axis.stride, axis.dilation):
            return None
        if transposed:
            space.append((size - 1) * axis.stride - 2 * axis.padding + axis.reach + extra)
        else:
            space.append((size + 2 * axis.padding - axis.reach) // axis.stride + 1)
    shape = (x.shape[0], outputs, *space)
    if min(space) <= 0:
        return None
    if math.prod(shape) * x.dtype.itemsize > MOST_RESULT_BYTES:
        raise RuntimeError(
            f"convolution: a result of shape {list(shape)} is too large for any memory; "
            f"check stride {list(strides)}, padding {list(paddings)} and dilation {list(dilations)}"
        )
    return None if _is_mostly_gaps(axes, x.shape, shape) else (axes, shape)


def _is_mostly_gaps(axes: Sequence[Axis], x: Sequence[int], out: Sequence[int]) -> bool:
    """Whether a padded copy or the phases of the stride, forwards or backwards, would dwarf the tensors themselves."""
    sides = [max(sizes) + 2 * max(axis.padding, axis.reach) for axis, *sizes in zip(axes, x[2:], out[2:], strict=True)]
    padded = x[0] * max(x[1], out[1]) * math.prod(sides)
    own = x[0] * max(x[1], out[1]) * max(math.prod(x[2:]), math.prod(out[2:]))
    phases = math.prod(axis.stride for axis in axes)
    return padded > max(FREE_PADDING, MOST_PADDING_GROWTH * own) or phases > MOST_PHASES


def _empty(tape: TapeBuilder, shape: Sequence[int], x: View, weight: View) -> View:
    channels_last = is_channels_last(x) or is_channels_last(weight)
    order = (0, *range(2, x.ndim), 1) if channels_last else range(x.ndim)
    return tape.empty(x.dtype, shape, dense_strides(shape, order))


@takes_epilogue(aten.convolution.default)
def forward(
    tape: TapeBuilder,
    x: View,
    weight: View,
    bias: View | None,
    *arguments: Any,
    out: View | None = None,
    epilogue: Epilogue | None = None,
) -> Any:
    if (understood := _understand(x, weight, *arguments)) is None:
        return NotImplemented
    (axes, shape), transposed, groups = understood, arguments[3], arguments[5]
    if bias and (bias.shape != shape[1:2] or bias.dtype != x.dtype):
        return NotImplemented
    is_fused = out is not None  # and so need not give the bits of an eager call
    out = out or _empty(tape, shape, x, weight)
    bias = bias and bias.as_strided(shape, (0, *bias.strides, *[0] * len(axes)))
    convolution(tape, x, weight, Result(out, bias, epilogue), axes, groups, transposed, is_fused)
    return out


@lowers(aten._convolution.default)
def forward_from_script(tape: TapeBuilder, *arguments: Any) -> Any:
    """What traced TorchScript calls. Its last arguments are switches for cuDNN."""
    return forward(tape, *arguments[:9])


@lowers(aten.convolution_backward.default)
def backward(tape: TapeBuilder, gradient: View, x: View, weight: View, bias_shape: Any, *arguments: Any) -> Any:
    *arguments_of_forward, wanted = arguments
    understood = _understand(x, weight, *arguments_of_forward)
    if understood is None or gradient.shape != understood[1] or gradient.dtype != x.dtype:
        return NotImplemented
    axes, transposed, groups = understood[0], arguments[3], arguments[5]
    of_x = of_weight = of_bias = None
    if wanted[0]:
        of_x = _empty(tape, x.shape, x, weight)
        convolution(tape, gradient, weight, Result(of_x), axes, groups, not transposed)
    if wanted[1]:
        of_weight = _empty(tape, weight.shape, x, weight)
        if groups == 1 or weight.shape[1] >= FEWEST_GROUP_CHANNELS:
            filter_gradient(tape, *((gradient, x) if transposed else (x, gradient)), of_weight, axes, groups)
        else:
            operands = [_as_float32(tape, view) for view in (gradient, x, weight)]
            wide = tape.result(torch.float32, weight.shape)
            call = (*operands, None, *arguments_of_forward, [False, True, False])
            tape.steps.append(AtenCall(aten.convolution_backward.default, call, {}, (None, wide, None)))
            copy(tape, wide, of_weight)
    if wanted[2]:
        of_bias = tape.result(x.dtype, gradient.shape[1:2])
        tape.steps.append(AtenCall(aten.sum.dim_IntList, (gradient, [0, *range(2, x.ndim)]), {}, (of_bias,)))
    return of_x, of_weight, of_bias


def _as_float32(tape: TapeBuilder, view: View) -> View:
    if view.dtype == torch.float32:
        return view
    wide = tape.empty(torch.float32, view.shape, dense_strides(view.shape, memory_order(view)))
    copy(tape, view, wide)
    return wide
