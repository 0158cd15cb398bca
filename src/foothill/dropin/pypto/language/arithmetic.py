"""Pointwise operations, reductions and matmul."""

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from pypto.dtypes import DType, data_type, type_name
from pypto.errors import DTypeError, ShapeError
from pypto.language import hints, scalars
from pypto.language.memory import Kind, Place, allocate, computed
from pypto.language.scalars import SymbolicScalar, smaller
from pypto.language.tensor import (
    ANY,
    FLOATS,
    NUMBERS,
    Accepts,
    Operand,
    Tensor,
    axis_of,
    broadcast,
    check_fits,
    common_type,
    elementwise,
    place_of,
)

from foothill.kernel import language as tl

_BOOLS: Accepts = ("DT_BOOL", lambda dtype: dtype == torch.bool)
_FACTORS: Accepts = ("float types and DT_INT8", lambda dtype: dtype.is_floating_point or dtype == torch.int8)
LARGEST_UNROLLED_POWER = 8


def _unary(name: str, compute: Callable[..., tl.Tile], accepts: Accepts) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        return elementwise(name, compute, accepts, input)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, compute: Callable[..., tl.Tile], accepts: Accepts) -> Callable[[Operand, Operand], Any]:
    def function(input: Operand, other: Operand) -> Any:
        if scalars.is_scalar(input) and scalars.is_scalar(other):
            return SymbolicScalar(compute(tl.as_tile(scalars.operand(input)), scalars.operand(other)))
        return elementwise(name, compute, accepts, input, other)

    function.__name__ = function.__qualname__ = name
    return function


add = _binary("add", operator.add, NUMBERS)
sub = _binary("sub", operator.sub, NUMBERS)
mul = _binary("mul", operator.mul, NUMBERS)
div = _binary("div", operator.truediv, FLOATS)
maximum = _binary("maximum", tl.maximum, NUMBERS)
minimum = _binary("minimum", tl.minimum, NUMBERS)
eq, ne, lt, le, gt, ge = (_binary(name, getattr(operator, name), ANY) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
logical_and = _binary("logical_and", operator.and_, _BOOLS)
logical_or = _binary("logical_or", operator.or_, _BOOLS)
logical_not = _unary("logical_not", operator.invert, _BOOLS)
neg = _unary("neg", operator.neg, NUMBERS)
abs = _unary("abs", builtins.abs, NUMBERS)
relu = _unary("relu", lambda x: tl.maximum(x, 0), NUMBERS)
reciprocal = _unary("reciprocal", lambda x: 1.0 / x, FLOATS)
round = _unary("round", tl.round_even, FLOATS)
exp, expm1, log, log1p = (_unary(name, getattr(tl, name), FLOATS) for name in ("exp", "expm1", "log", "log1p"))
sqrt, rsqrt, sin, cos = (_unary(name, getattr(tl, name), FLOATS) for name in ("sqrt", "rsqrt", "sin", "cos"))
tanh, sigmoid, erf = (_unary(name, getattr(tl, name), FLOATS) for name in ("tanh", "sigmoid", "erf"))
floor, ceil, trunc = (_unary(name, getattr(tl, name), FLOATS) for name in ("floor", "ceil", "trunc"))


def pow(input: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float) and exponent in range(1, LARGEST_UNROLLED_POWER + 1):
        return elementwise("pow", lambda x: functools.reduce(operator.mul, [x] * int(exponent)), NUMBERS, input)
    return elementwise("pow", tl.power, FLOATS, input, exponent)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise DTypeError("clamp needs min, max or both")
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


def where(condition: Operand, input: Operand, other: Operand) -> Any:
    """Between two numbers, a tensor picks DT_FP32 if either is a float, and otherwise DT_INT32."""
    if all(map(scalars.is_scalar, (condition, input, other))):
        return SymbolicScalar(tl.where(*map(scalars.operand, (condition, input, other))))
    if not scalars.is_scalar(condition):
        common_type("the condition of where", _BOOLS, [condition])
    if scalars.is_scalar(input) and scalars.is_scalar(other):
        is_float = any(tl.as_tile(scalars.operand(choice)).dtype.is_floating_point for choice in (input, other))
        dtype = torch.float32 if is_float else torch.int32
        for choice in (input, other):
            check_fits("where", choice, dtype)
    else:
        dtype = common_type("where", ANY, [input, other])
    (test, *choices), shape, valid = broadcast("where", [condition, input, other])
    wide = torch.float32 if dtype.is_floating_point else dtype
    return Tensor.of(
        computed(tl.where(test, *(tl.as_tile(choice).to(wide) for choice in choices)), dtype, shape, valid)
    )


def cast(input: Tensor, dtype: DType) -> Tensor:
    """Floats round to the nearest value of a float type, and towards zero for an integer type."""
    place, target = place_of(input), data_type(dtype).value
    hints.note_vector_operation("cast", place.shape)
    return Tensor.of(computed(place.load().to(target), target, place.shape, place.valid))


def _reduction(name: str, fold: Callable[..., tl.Tile], accepts: Accepts) -> Callable[..., Tensor]:
    def function(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        place, dtype = place_of(input), common_type(name, accepts, [input])
        axis = axis_of(dim, len(place.shape))
        hints.note_vector_operation(name, place.shape)
        kept = (1,) if keepdim else ()
        shape = (*place.shape[:axis], *kept, *place.shape[axis + 1 :])
        valid = (*place.valid[:axis], *kept, *place.valid[axis + 1 :])
        return Tensor.of(computed(fold(place.load(), axis, bool(keepdim)), dtype, shape, valid))

    function.__name__ = function.__qualname__ = name
    return function


sum = _reduction("sum", tl.Tile.sum, NUMBERS)
prod = _reduction("prod", tl.Tile.prod, NUMBERS)
amax = _reduction("amax", tl.Tile.max, ANY)
amin = _reduction("amin", tl.Tile.min, ANY)
mean = _reduction("mean", lambda x, axis, keepdim: x.sum(axis, keepdim) / x.shape[axis], FLOATS)


def softmax(input: Tensor, dim: int) -> Tensor:
    def compute(x: tl.Tile) -> tl.Tile:
        axis = axis_of(dim, x.ndim)
        weights = tl.exp(x - x.max(axis, keepdim=True))
        return weights * (1.0 / weights.sum(axis, keepdim=True))

    return elementwise("softmax", compute, FLOATS, input)


def matmul(input: Tensor, other: Tensor, out_dtype: DType, a_trans: bool = False, b_trans: bool = False) -> Tensor:
    """Of matrices, or of batches of them with the same leading axes. Sums are DT_FP32, or DT_INT32 for DT_INT8."""
    left, right = place_of(input), place_of(other)
    dtype, result_type = common_type("matmul", _FACTORS, [input, other]), data_type(out_dtype).value
    if dtype.is_floating_point != result_type.is_floating_point or (dtype == torch.int8 and result_type != torch.int32):
        raise DTypeError(f"a matmul of {type_name(dtype)} cannot give {type_name(result_type)}")
    if len(left.shape) < 2 or len(left.shape) != len(right.shape) or left.shape[:-2] != right.shape[:-2]:
        raise ShapeError(f"matmul takes matrices, or equal batches of them, not {input.shape} and {other.shape}")
    hints.note_matmul(left.shape, right.shape)
    batch = list(range(len(left.shape) - 2))
    turned = [*batch, len(batch) + 1, len(batch)]
    left, right = left.arranged(turned) if a_trans else left, right.arranged(turned) if b_trans else right
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(f"matmul cannot multiply {list(left.shape)} by {list(right.shape)}, after any transposes")
    counts, depth = [*map(smaller, left.valid[:-2], right.valid[:-2])], smaller(left.valid[-1], right.valid[-2])
    left = left.narrowed([*counts, left.valid[-2], depth])
    right = right.narrowed([*counts, depth, right.valid[-1]])
    shape, valid = (*left.shape[:-1], right.shape[-1]), (*left.valid[:-1], right.valid[-1])
    if batch:
        return Tensor.of(_multiply_each(left, right, allocate(Kind.COMPUTED, result_type, shape).narrowed(valid)))
    product = tl.dot(left.load().to(dtype), right.load().to(dtype))
    return Tensor.of(computed(product.to(result_type), result_type, shape, valid))


def _multiply_each(left: Place, right: Place, result: Place) -> Place:
    left.note_read()
    right.note_read()

    def multiply(at: tuple[tl.Tile, ...]) -> None:
        if len(at) == len(result.shape) - 2:
            first, second = (place.ref()[at].load().to(place.dtype) for place in (left, right))
            return result.ref()[at].store(tl.dot(first, second))
        for index in tl.parallel(result.valid[len(at)]):
            multiply((*at, index))

    multiply(())
    return result
