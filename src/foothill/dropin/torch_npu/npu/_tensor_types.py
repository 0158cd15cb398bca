"""The old constructors, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch


class _TensorType(type):
    dtype: torch.dtype
    is_npu, is_cuda, is_sparse, layout = True, False, False, torch.strided

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=kwargs.pop("device", "npu")).new(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == "npu" and value.dtype == cls.dtype


def _tensor_type(name: str, dtype: torch.dtype) -> _TensorType:
    # `Tensor.type` reads the device and the dtype from the full name.
    return _TensorType(f"torch.npu.{name}Tensor", (), {"dtype": dtype})


BFloat16Tensor = _tensor_type("BFloat16", torch.bfloat16)
BoolTensor = _tensor_type("Bool", torch.bool)
ByteTensor = _tensor_type("Byte", torch.uint8)
CharTensor = _tensor_type("Char", torch.int8)
DoubleTensor = _tensor_type("Double", torch.float64)
FloatTensor = _tensor_type("Float", torch.float32)
HalfTensor = _tensor_type("Half", torch.float16)
IntTensor = _tensor_type("Int", torch.int32)
LongTensor = _tensor_type("Long", torch.int64)
ShortTensor = _tensor_type("Short", torch.int16)
