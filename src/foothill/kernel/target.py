"""Which target compiles kernels."""

import os
from collections.abc import Sequence
from typing import Protocol

from foothill.kernel import ir
from foothill.runtime.tape import TapeBuilder, View

TARGETS = ("llvm", "triton")


class Compiled(Protocol):
    def launch(self, tape: TapeBuilder, words: Sequence[View | int | float]) -> None:
        """Add the kernel to `tape`, with a word for each of its parameters."""


def current_target() -> str:
    name = os.environ.get("FOOTHILL_TARGET") or "llvm"
    if name not in TARGETS:
        raise ir.KernelError(f"FOOTHILL_TARGET must be {' or '.join(TARGETS)}, not {name!r}")
    return name


def compile_function(function: ir.Function, target: str) -> Compiled:
    """A target is imported only here, since that is slow and Triton is optional."""
    if target == "triton":
        from foothill.kernel.triton.compiler import TritonKernel

        return TritonKernel(function)
    from foothill.kernel.llvm import compiler

    return compiler.compile_function(function)
