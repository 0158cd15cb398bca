"""The pointwise operations of the IR: the types that each takes, its cost, and its meaning in torch."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

HALF_TYPES = (torch.float16, torch.bfloat16)
INTEGER_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGER_TYPES, *HALF_TYPES, torch.float32, torch.float64)


class Typing(enum.Enum):
    NUMBER = enum.auto()  # operands and result share a type
    FLOAT = enum.auto()  # the same, with integers made float32
    INTEGER = enum.auto()  # the same, for integers and bool alone
    COMPARE = enum.auto()  # operands share a type, and the result is bool
    SPECIAL = enum.auto()


class Operation(NamedTuple):
    typing: Typing
    cost: int  # about the vector instructions that it takes
    reference: Callable[..., torch.Tensor]


def _or_zero(divide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An integer division by zero gives zero, since a kernel cannot raise."""
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


OPERATIONS: dict[str, Operation] = {
    "add": Operation(Typing.NUMBER, 1, torch.add),
    "sub": Operation(Typing.NUMBER, 1, torch.sub),
    "mul": Operation(Typing.NUMBER, 1, torch.mul),
    "neg": Operation(Typing.NUMBER, 1, torch.neg),
    "abs": Operation(Typing.NUMBER, 1, torch.abs),
    "maximum": Operation(Typing.NUMBER, 2, torch.maximum),
    "minimum": Operation(Typing.NUMBER, 2, torch.minimum),
    "fma": Operation(Typing.FLOAT, 1, lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype)),
    "div": Operation(Typing.FLOAT, 8, torch.div),
    "sqrt": Operation(Typing.FLOAT, 12, torch.sqrt),
    "floor": Operation(Typing.FLOAT, 1, torch.floor),
    "ceil": Operation(Typing.FLOAT, 1, torch.ceil),
    "trunc": Operation(Typing.FLOAT, 1, torch.trunc),
    "round": Operation(Typing.FLOAT, 1, torch.round),
    "copysign": Operation(Typing.FLOAT, 1, torch.copysign),
    "exp": Operation(Typing.FLOAT, 14, torch.exp),
    "exp2": Operation(Typing.FLOAT, 10, torch.exp2),
    "expm1": Operation(Typing.FLOAT, 18, torch.expm1),
    "log": Operation(Typing.FLOAT, 26, torch.log),
    "log1p": Operation(Typing.FLOAT, 38, torch.log1p),
    "tanh": Operation(Typing.FLOAT, 26, torch.tanh),
    "erf": Operation(Typing.FLOAT, 26, torch.erf),
    "sin": Operation(Typing.FLOAT, 24, torch.sin),
    "cos": Operation(Typing.FLOAT, 24, torch.cos),
    "pow": Operation(Typing.FLOAT, 400, torch.pow),  # one element at a time
    "floordiv": Operation(Typing.INTEGER, 16, _or_zero(torch.floor_divide)),
    "mod": Operation(Typing.INTEGER, 16, _or_zero(torch.remainder)),
    "and": Operation(Typing.INTEGER, 1, torch.bitwise_and),
    "or": Operation(Typing.INTEGER, 1, torch.bitwise_or),
    "xor": Operation(Typing.INTEGER, 1, torch.bitwise_xor),
    "not": Operation(Typing.INTEGER, 1, torch.bitwise_not),
    "shl": Operation(Typing.INTEGER, 1, torch.bitwise_left_shift),
    "shr": Operation(Typing.INTEGER, 1, torch.bitwise_right_shift),
    "eq": Operation(Typing.COMPARE, 1, torch.eq),
    "ne": Operation(Typing.COMPARE, 1, torch.ne),
    "lt": Operation(Typing.COMPARE, 1, torch.lt),
    "le": Operation(Typing.COMPARE, 1, torch.le),
    "where": Operation(Typing.SPECIAL, 1, torch.where),
    "cast": Operation(Typing.SPECIAL, 1, torch.Tensor.to),  # these two references also take the result's type
    "bitcast": Operation(Typing.SPECIAL, 0, torch.Tensor.view),
}


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def identity(op: str, dtype: torch.dtype) -> bool | int | float:
    """What a reduction with `op` starts from."""
    if op in ("add", "mul"):
        return int(op == "mul")
    if dtype == torch.bool:
        return op == "minimum"
    if dtype.is_floating_point:
        return float("inf" if op == "minimum" else "-inf")
    return torch.iinfo(dtype).max if op == "minimum" else torch.iinfo(dtype).min
