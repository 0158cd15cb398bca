"""pypto's names as its reference defines them, over torch tensors. It shares no code with pypto."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

loop = range


def __getattr__(name: str) -> Callable[..., Tensor]:
    """The other names mean what torch's do, but for numbers as operands and the types of results."""

    def call(*args: Any) -> Tensor:
        if name in ("maximum", "minimum") and not isinstance(args[1], Tensor):
            args = args[0], torch.tensor(args[1], dtype=args[0].dtype)
        result = getattr(torch, name)(*args)
        return result.to(args[0].dtype) if name == "sum" else result

    return call


def with_python_conditions(line: str) -> str:
    return re.sub(r"with pypto\.when\b", "if ", line).replace("with pypto.otherwise()", "else")


def view(x: Tensor, shape: Sequence[int], offsets: Sequence[int], valid_shape: Sequence[int] | None = None) -> Tensor:
    for axis, (offset, size, valid) in enumerate(zip(offsets, shape, valid_shape or shape, strict=True)):
        x = x.narrow(axis, offset, max(min(size, valid), 0))
    return x


def assemble(part: Tensor, offsets: Sequence[int], out: Tensor) -> None:
    view(out, part.shape, offsets).copy_(part.clone())


def tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def arange(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return x.gather(axis, index.long())


def expand_clone(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(shape).clone()


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, a_trans: bool = False, b_trans: bool = False) -> Tensor:
    return ((a.mT if a_trans else a).double() @ (b.mT if b_trans else b).double()).to(dtype)
