"""From a Python function and its arguments to a step on a tape."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from foothill.kernel import ir, tracing
from foothill.kernel.memory import Ref
from foothill.kernel.pointwise import DTYPES
from foothill.kernel.target import Compiled, compile_function, current_target
from foothill.kernel.tiles import Size, Tile
from foothill.kernel.verify import verify
from foothill.runtime.tape import TapeBuilder, View

Word = View | int | float
SPECIALISATIONS_KEPT = 4096


@dataclass(frozen=True)
class Baked:
    """A view whose sizes and strides the kernel is specialised on."""

    view: View


class _Layout(NamedTuple):
    """What a kernel knows of a tensor. None stands for a size or stride that is an argument."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]


class Kernel:
    """A function in the tile language.

    Positional arguments are views, ints, floats, None, or lists of them. The function sees a `Ref` for a view and a
    scalar for a number, and is specialised only on types, ranks and which strides are 0, 1 or, on the last axis, 2.
    Keyword arguments are hashable constants, and reach the function as they are.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._compiled = functools.lru_cache(SPECIALISATIONS_KEPT)(self._compile)

    def launch(self, tape: TapeBuilder, *args: Any, **constants: Hashable) -> None:
        words: list[Word] = []
        self._compiled(_describe(args, words), current_target(), **constants).launch(tape, words)

    def trace(self, *args: Any, **constants: Hashable) -> tuple[ir.Function, list[Word]]:
        """The IR that `launch` would compile, and the value of each of its parameters."""
        words: list[Word] = []
        return self._trace(_describe(args, words), constants), words

    def _trace(self, signature: Any, constants: dict[str, Hashable]) -> ir.Function:
        parameters: list[ir.Buffer | ir.Argument] = []
        with tracing.record() as body:
            self.function(*_declare(signature, parameters), **constants)
        function = ir.Function(self.function.__name__, tuple(parameters), body)
        verify(function)
        return function

    def _compile(self, signature: Any, target: str, /, **constants: Hashable) -> Compiled:
        return compile_function(self._trace(signature, constants), target)


def kernel(function: Callable[..., None]) -> Kernel:
    return Kernel(function)


def _known_stride(size: int, stride: int, is_last: bool) -> int | None:
    if size == 1:
        return 1 if is_last else None
    return stride if stride in (0, 1) or (stride == 2 and is_last) else None


def _describe(arg: Any, words: list[Word]) -> Any:
    """What the kernel is specialised on. The rest goes to `words`, in the order in which `_declare` asks for it."""
    if arg is None:
        return None
    if isinstance(arg, Baked):
        words.append(arg.view)
        return _Layout(arg.view.dtype, arg.view.shape, arg.view.strides)
    if isinstance(arg, View):
        axes = enumerate(zip(arg.shape, arg.strides, strict=True), 1)
        known = tuple(_known_stride(size, stride, rank == arg.ndim) for rank, (size, stride) in axes)
        words += (arg, *arg.shape, *(stride for stride, fixed in zip(arg.strides, known, strict=True) if fixed is None))
        return _Layout(arg.dtype, (None,) * arg.ndim, known)
    if isinstance(arg, int | float):
        words.append(arg if isinstance(arg, float) else int(arg))
        return torch.float64 if isinstance(arg, float) else torch.int64
    if isinstance(arg, list | tuple):
        return tuple(_describe(item, words) for item in arg)
    raise ir.KernelError(f"a kernel cannot take a {type(arg).__name__} by position")


def _declare(signature: Any, parameters: list[ir.Buffer | ir.Argument]) -> Any:
    def scalar(dtype: torch.dtype) -> Tile:
        parameters.append(argument := ir.Argument(dtype, (), f"arg{len(parameters)}"))
        return Tile(argument, weak=True)

    def sizes(known: Sequence[int | None]) -> tuple[Size, ...]:
        return tuple(scalar(torch.int64) if size is None else size for size in known)

    if signature is None:
        return None
    if isinstance(signature, torch.dtype):
        return scalar(signature)
    if isinstance(signature, _Layout):
        if signature.dtype not in DTYPES:
            raise ir.KernelError(f"kernels do not take {signature.dtype}")
        parameters.append(buffer := ir.Buffer(f"buffer{len(parameters)}", signature.dtype))
        return Ref(buffer, 0, sizes(signature.shape), sizes(signature.strides))
    return tuple(_declare(item, parameters) for item in signature)
