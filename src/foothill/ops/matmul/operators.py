"""ATen's matrix products. Arguments that torch would refuse are left to it, so that it words the error."""

from collections.abc import Callable
from typing import Any

import torch

from foothill.kernel.language import HALF_TYPES
from foothill.ops.copy import contiguous, copy
from foothill.ops.matmul.blocks import FLOAT_TYPES
from foothill.ops.matmul.product import FEW_ROWS, product
from foothill.ops.matmul.result import Result
from foothill.ops.registry import FUNCTIONAL_FORMS, Epilogue, lowers, takes_epilogue
from foothill.runtime.tape import TapeBuilder, View, broadcasts_to, dense_strides, may_overlap

aten = torch.ops.aten


def _multiply(
    tape: TapeBuilder,
    rank: int,
    left: View,
    right: View,
    bias: View | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: View | None = None,
    epilogue: Epilogue | None = None,
    types: tuple[torch.dtype, ...] = FLOAT_TYPES,
) -> Any:
    if not (left.ndim == right.ndim == rank and left.dtype == right.dtype and left.dtype in types):
        return NotImplemented
    if left.shape[-1] != right.shape[-2] or left.shape[:-2] != right.shape[:-2]:
        return NotImplemented
    shape = (*left.shape[:-1], right.shape[-1])
    if bias and not (bias.dtype == left.dtype and broadcasts_to(bias.shape, shape)):
        return NotImplemented
    if not all(isinstance(scale, int | float) for scale in (alpha, beta)) or (out and out.shape != shape):
        return NotImplemented
    if left.dtype == torch.float32 and _is_batch_of_tiny(shape, left.shape[-1]):
        return NotImplemented
    if alpha == 0:  # as in BLAS, a factor of zero hides even NaN
        left = left.as_strided((*shape[:-1], 0), left.strides)
        right = right.as_strided((*shape[:-2], 0, shape[-1]), right.strides)
    out = out or tape.empty(left.dtype if left.dtype.is_floating_point else torch.int32, shape)
    result = Result(out, bias.expand(shape) if bias and beta != 0 else None, epilogue, alpha, beta or 1)
    product(tape, _batched(left), _batched(right), result.map(_batched))
    return out


def _is_batch_of_tiny(shape: tuple[int, ...], depth: int) -> bool:
    """torch's plain loop is faster for these than a call of `dot` for each."""
    return len(shape) == 3 and shape[0] >= 64 and shape[1] < FEW_ROWS and shape[1] * shape[2] * depth < 100


def _batched(view: View) -> View:
    return view if view.ndim == 3 else view.as_strided((1, *view.shape), (0, *view.strides))


@takes_epilogue(aten.mm.default)
def mm(tape: TapeBuilder, left: View, right: View, **options: Any) -> Any:
    return _multiply(tape, 2, left, right, **options)


@takes_epilogue(aten.bmm.default)
def bmm(tape: TapeBuilder, left: View, right: View, **options: Any) -> Any:
    return _multiply(tape, 3, left, right, **options)


@takes_epilogue(aten.addmm.default)
def addmm(tape: TapeBuilder, bias: View, left: View, right: View, **options: Any) -> Any:
    return _multiply(tape, 2, left, right, bias, **options)


@takes_epilogue(aten.baddbmm.default)
def baddbmm(tape: TapeBuilder, bias: View, left: View, right: View, **options: Any) -> Any:
    return _multiply(tape, 3, left, right, bias, **options)


@takes_epilogue(aten._int_mm.default)
def int_mm(tape: TapeBuilder, left: View, right: View, **options: Any) -> Any:
    return _multiply(tape, 2, left, right, types=(torch.int8,), **options)


@lowers(aten.linear.default)
def linear(tape: TapeBuilder, x: View, weight: View, bias: View | None = None) -> Any:
    """Only the calls that torch makes one product of, so that the bits are the same when autograd splits this up."""
    if x.ndim < 2 or weight.ndim != 2 or not x.numel or not x.is_contiguous() or (bias and bias.ndim != 1):
        return NotImplemented
    depth = x.shape[-1]
    flat = _multiply(tape, 2, x.as_strided((x.numel // depth, depth), (depth, 1)), weight.permute((1, 0)), bias)
    if flat is NotImplemented:
        return NotImplemented
    shape = (*x.shape[:-1], weight.shape[0])
    return flat.as_strided(shape, dense_strides(shape))


def _column(vector: View) -> View:
    return vector.as_strided((*vector.shape, 1), (*vector.strides, 1))


@lowers(aten.addmv.default)
def addmv(
    tape: TapeBuilder, bias: View | None, matrix: View, vector: View, *, out: View | None = None, **scales: Any
) -> Any:
    made = _multiply(tape, 2, matrix, _column(vector), bias and _column(bias), out=out and _column(out), **scales)
    return made if made is NotImplemented else made.as_strided(made.shape[:1], made.strides[:1])


@lowers(aten.mv.default)
def mv(tape: TapeBuilder, matrix: View, vector: View) -> Any:
    return addmv(tape, None, matrix, vector)


@lowers(aten.addbmm.default)
def addbmm(tape: TapeBuilder, bias: View, left: View, right: View, *, out: View | None = None, **scales: Any) -> Any:
    """One product, whose depth runs through the batch."""
    if not (left.ndim == right.ndim == 3 and bias.dtype == left.dtype == right.dtype and left.dtype in HALF_TYPES):
        return NotImplemented
    (batches, rows, depth), columns = left.shape, right.shape[2]
    if right.shape[:2] != (batches, depth) or not broadcasts_to(bias.shape, (rows, columns)):
        return NotImplemented
    if not all(isinstance(scale, int | float) for scale in scales.values()) or (out and out.shape != (rows, columns)):
        return NotImplemented
    left = contiguous(tape, left.permute((1, 0, 2))).as_strided((rows, batches * depth), (batches * depth, 1))
    right = contiguous(tape, right).as_strided((batches * depth, columns), (columns, 1))
    return addmm(tape, bias, left, right, out=out, **scales)


def _is_writable(out: View, like: View) -> bool:
    return out.dtype == like.dtype and not may_overlap(out.shape, out.strides)


def _lower_writing_forms(name: str, lowering: Callable[..., Any]) -> None:
    FUNCTIONAL_FORMS[getattr(aten, name).out] = getattr(aten, name).default

    @lowers(getattr(aten, name).out)
    def into(tape: TapeBuilder, *args: View, out: View, **scales: Any) -> Any:
        if not _is_writable(out, args[-1]) or lowering(tape, *args, out=out, **scales) is NotImplemented:
            return NotImplemented
        return out

    def in_place(tape: TapeBuilder, target: View, left: View, right: View, **scales: Any) -> Any:
        if not _is_writable(target, left):
            return NotImplemented
        value = lowering(tape, target, left, right, out=tape.empty(target.dtype, target.shape), **scales)
        if value is NotImplemented:
            return NotImplemented
        copy(tape, value, target)
        return target

    if lowering not in (mm, bmm):
        lowers(getattr(aten, f"{name}_").default)(in_place)


for _lowering in (mm, bmm, addmm, baddbmm, addmv, addbmm):
    _lower_writing_forms(_lowering.__name__, _lowering)
