"""Element types."""

import enum

import torch
from pypto.errors import DTypeError


class DataType(enum.Enum):
    DT_FP32 = torch.float32
    DT_FP16 = torch.float16
    DT_BF16 = torch.bfloat16
    DT_INT8 = torch.int8
    DT_UINT8 = torch.uint8
    DT_INT16 = torch.int16
    DT_INT32 = torch.int32
    DT_INT64 = torch.int64
    DT_BOOL = torch.bool

    __hash__ = object.__hash__  # Enum's own runs Python, and kernels are looked up by their annotations

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


DType = DataType | torch.dtype
_KNOWN: dict[DType, DataType] = {key: member for member in DataType for key in (member, member.value)}


def data_type(dtype: DType) -> DataType:
    try:
        return _KNOWN[dtype]
    except (KeyError, TypeError):
        raise DTypeError(f"pypto has no type {dtype!r}; it has {', '.join(DataType.__members__)}") from None


def type_name(dtype: torch.dtype) -> str:
    return str(_KNOWN.get(dtype, dtype))
