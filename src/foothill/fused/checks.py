"""Argument checks for compositions. The operator's name is added to their messages."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from foothill.card import faults, rules

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)

OPERATOR: ContextVar[str] = ContextVar("operator", default="a fused operator")  # whose composition is running


def refuse(message: str) -> NoReturn:
    faults.refuse(rules.FUSED_ARGUMENT, f"{OPERATOR.get()}: {message}")


def limit(condition: Any, message: str) -> None:
    """For a limit of the card's alone. The composition must be able to go on, since the rule can be switched off."""
    if not condition:
        faults.report(rules.FUSED_ARGUMENT, f"{OPERATOR.get()}: {message}")


def limit_on_910(condition: Any, message: str) -> None:
    """For a limit on sizes that is known of the A2 and A3 alone."""
    if not condition:
        faults.report(rules.FUSED_SIZE, f"{OPERATOR.get()}: {message}")


def built(condition: Any, feature: str) -> None:
    """For what the card has and foothill lacks."""
    if not condition:
        raise NotImplementedError(f"{OPERATOR.get()}: foothill does not implement {feature}")


def require(condition: Any, message: str) -> None:
    if not condition:
        refuse(message)


def check_tensor(
    name: str,
    tensor: Tensor | None,
    dtypes: Collection[torch.dtype] | None = None,
    ranks: Collection[int] | None = None,
    shape: Sequence[int | None] | None = None,
) -> None:
    """Check a tensor, unless it is an optional one that was left out. None in `shape` matches any size."""
    if tensor is None:
        return
    if dtypes is not None and tensor.dtype not in dtypes:
        limit(False, f"{name} must have dtype {_either(dtypes)}, but has {tensor.dtype}")
    if ranks is not None and tensor.ndim not in ranks:
        refuse(f"{name} must have {_either(ranks)} dimensions, but has shape {list(tensor.shape)}")
    if shape is not None and not fits(tensor, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        refuse(f"{name} must have shape [{wanted}], but has {list(tensor.shape)}")


def fits(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    sizes = tensor.shape
    if len(sizes) != len(shape):
        return False
    for got, want in zip(sizes, shape, strict=True):  # noqa: SIM110 (a generator takes twice as long)
        if want is not None and got != want:
            return False
    return True


def broadcasts(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(got == 1 or got == want for got, want in pairs)


def check_broadcast(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if not broadcasts(tensor, shape):
        refuse(f"{name} of shape {list(tensor.shape)} does not broadcast to {list(shape)}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        refuse(f"{name} must be {_either([repr(choice) for choice in choices])}, but is {value!r}")


def check_dim(name: str, dim: int, rank: int) -> int:
    """The dimension, counted from the front."""
    require(-rank <= dim < rank, f"{name} must be in the range [{-rank}, {rank - 1}], but is {dim}")
    return dim % rank


def given(name: str, value: Any) -> Any:
    """An argument that is optional in the schema, but needed in this call."""
    require(value is not None, f"{name} is required here, but is None")
    return value


def unbuilt(**arguments: Any) -> None:
    """Refuse features that foothill lacks. An argument asks for its feature unless it is None, False, 0 or []."""
    for name, value in arguments.items():
        built(not (isinstance(value, Tensor) or value), f"the argument {name} with this value")


def _either(choices: Collection[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
