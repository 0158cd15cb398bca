"""Which operators have a kernel of ours."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

# A lowering takes a TapeBuilder and then the operator's arguments, with a View for each tensor. It adds steps and
# returns what the operator returns, again as views. It returns NotImplemented, having added nothing, to leave the call
# to torch, which also words the errors for bad arguments. Its choice depends on its arguments alone.
Lowering = Callable[..., Any]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[OpOverload, Lowering] = {}

# Operators that are defined by a Python function over tensors. A graph inlines them, unless they have a lowering.
COMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def lowers(*operators: OpOverload) -> Callable[[_Function], _Function]:
    """Serve `operators` with the decorated function, in eager calls and in tapes alike."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register
