"""Which target compiles kernels."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol

import torch

from foothill.kernel import ir
from foothill.runtime.backing import is_gpu
from foothill.runtime.tape import TapeBuilder, View

TARGETS = ("llvm", "triton")
_for_host = ContextVar("for_host", default=False)


class Compiled(Protocol):
    def launch(self, tape: TapeBuilder, words: Sequence[View | int | float]) -> None:
        """Add the kernel to `tape`, with a word for each of its parameters."""


def current_target() -> str:
    """That of npu tapes, unless `for_device` says otherwise."""
    name = os.environ.get("FOOTHILL_TARGET") or "llvm"
    if name not in TARGETS:
        raise ir.KernelError(f"FOOTHILL_TARGET must be {' or '.join(TARGETS)}, not {name!r}")
    if is_gpu():
        return "llvm" if _for_host.get() else "triton"
    return name


@contextlib.contextmanager
def for_device(device: torch.device) -> Iterator[None]:
    """Compiles for a tape on `device`: beside a GPU, tapes on CPU tensors still need the CPU's kernels."""
    token = _for_host.set(device.type == "cpu")
    try:
        yield
    finally:
        _for_host.reset(token)


def compile_function(function: ir.Function, target: str) -> Compiled:
    """A target is imported only here, since that is slow and Triton is optional."""
    if target == "triton":
        from foothill.kernel.triton.compiler import TritonKernel

        return TritonKernel(function)
    from foothill.kernel.llvm import compiler

    return compiler.compile_function(function)


def lowering_passes(target: str) -> Sequence[Callable[[ir.Function], ir.Function]]:
    """Those that `compile_function` runs."""
    if target == "triton":
        from foothill.kernel.triton.compiler import PASSES

        return PASSES
    from foothill.kernel.llvm import compiler, processor

    return compiler.passes(processor.host())
