"""Which operators have a kernel of ours."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from foothill.kernel.target import current_target
from foothill.runtime.backing import is_gpu
from foothill.runtime.internals import OpOverload, packet_name
from foothill.runtime.tape import View

# A lowering takes a TapeBuilder and then the operator's arguments, with a View for each tensor. It adds steps and
# returns what the operator returns, again as views. It returns NotImplemented, having added nothing, to leave the call
# to torch, which also words the errors for bad arguments. Its choice depends on its arguments alone.
Lowering = Callable[..., Any]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[OpOverload, Lowering] = {}

# Operators that are defined by a Python function over tensors. A graph inlines them, unless they have a lowering.
COMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}

# Lowerings with one result that also take the keywords `out` and `epilogue`, which only a fusing graph passes. `out` is
# where the result goes: it has the result's shape, but any type, and any strides that do not overlap.
TAKES_EPILOGUE: set[OpOverload] = set()

# These kernels are blocked for a CPU's caches. On a GPU, torch reaches cuBLAS, cuDNN and its flash attention instead.
_OURS = "foothill.ops."
_LEFT_TO_LIBRARIES = ("foothill.ops.matmul", "foothill.ops.convolution", "foothill.ops.attention")

# Lowerings with an `out` argument, and the operators that serve them where `out` needs resizing or overlaps an input.
FUNCTIONAL_FORMS: dict[OpOverload, OpOverload] = {}

# Lowerings that give only an operator's first result. A graph takes them where it needs no other.
FIRST_RESULT_ONLY: dict[OpOverload, Lowering] = {}


class Epilogue(NamedTuple):
    """Pointwise work to do on a result before it is stored: `function(float32 or int32 tile, *operands as tiles)`."""

    function: Callable[..., Any]  # hashable, so a kernel can take it as a constant
    operands: tuple[View | int | float, ...]  # views have the result's shape, with stride 0 where they broadcast


def lowers(*operators: OpOverload) -> Callable[[_Function], _Function]:
    """Serve `operators` with the decorated function, in eager calls and in tapes alike."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def takes_epilogue(*operators: OpOverload) -> Callable[[_Function], _Function]:
    """Like `lowers`, for a function that also takes `out` and `epilogue`."""
    TAKES_EPILOGUE.update(operators)
    return lowers(*operators)


@functools.cache
def load_lowerings() -> dict[OpOverload, Lowering]:
    """`LOWERINGS`, once every module of this package has added to it. This imports the kernel compiler."""
    package = importlib.import_module(__package__)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    for operator, lowering in list(LOWERINGS.items()):
        if _is_left_to_torch(operator, lowering):
            del LOWERINGS[operator]
            TAKES_EPILOGUE.discard(operator)
    return LOWERINGS


def _is_left_to_torch(operator: OpOverload, lowering: Lowering) -> bool:
    if is_gpu():  # cuBLAS refuses many shapes of an int8 product
        return (
            operator.namespace == "aten"
            and packet_name(operator) != "_int_mm"
            and lowering.__module__.startswith(_OURS)
        )
    return current_target() == "triton" and lowering.__module__.startswith(_LEFT_TO_LIBRARIES)
