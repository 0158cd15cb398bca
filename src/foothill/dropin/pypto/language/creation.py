"""New tensors."""

from collections.abc import Sequence

import torch
from pypto.dtypes import DataType, DType, data_type
from pypto.errors import DTypeError, ShapeError
from pypto.language import scalars
from pypto.language.builder import active
from pypto.language.memory import Kind, allocate, computed
from pypto.language.scalars import Scalar, clamped, integers, static_shape
from pypto.language.tensor import Tensor, check_fits

from foothill.kernel import language as tl

ValidShape = Sequence[Scalar] | None


def tensor(shape: Sequence[int], dtype: DType, name: str = "") -> Tensor:
    """An unwritten tensor. Outside a kernel, the declaration of an argument for `pypto.function`."""
    if active() is None:
        return Tensor(static_shape(shape), dtype, name)
    return Tensor.of(allocate(Kind.DECLARED, data_type(dtype).value, static_shape(shape), name))


def full(
    shape: Sequence[int], value: Scalar, dtype: DType = DataType.DT_FP32, valid_shape: ValidShape = None
) -> Tensor:
    sizes, element = static_shape(shape), data_type(dtype).value
    check_fits("full", value, element)
    valid = sizes if valid_shape is None else [*map(clamped, integers(valid_shape, len(sizes), "valid_shape"), sizes)]
    return Tensor.of(computed(tl.full(valid, scalars.operand(value), element), element, sizes, valid))


def zeros(shape: Sequence[int], dtype: DType = DataType.DT_FP32, valid_shape: ValidShape = None) -> Tensor:
    return full(shape, 0, dtype, valid_shape)


def ones(shape: Sequence[int], dtype: DType = DataType.DT_FP32, valid_shape: ValidShape = None) -> Tensor:
    return full(shape, 1, dtype, valid_shape)


def arange(length: int, *, dtype: DType = DataType.DT_INT32) -> Tensor:
    """0, 1, ... up to `length`. Add a scalar to start elsewhere."""
    shape, element = static_shape([length]), data_type(dtype).value
    if element == torch.bool:
        raise DTypeError("arange takes numbers, not DT_BOOL")
    if not element.is_floating_point and shape[0] - 1 > torch.iinfo(element).max:
        raise ShapeError(f"{data_type(dtype)} cannot count to {length}")
    counted = tl.arange(shape[0], torch.int32 if shape[0] < 2**31 else torch.int64)
    return Tensor.of(computed(counted.to(element), element, shape, shape))
